"""What the driver does for each cell does not grow into a limit: images are decoded once, and snapshots share files."""

import contextlib
import tempfile
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sweep
from sweep.driver import clean_images, executor, scheduler
from sweep.driver.executor import Executor
from sweep.driver.head_start import HeadStart
from sweep.driver.pool import LocalPool
from sweep.engine import worker
from sweep.engine.running import Running
from sweep.images import source
from sweep.store import writer as writing
from sweep.store.mending import open_for_writing
from tests.product.jobs import NETS, assert_same_rows, results_of, run, save_picture, toy_images


def test_attacks_and_models_share_one_decoding_of_each_image(job, out, tmp_path, monkeypatch):
    for number, image in enumerate(toy_images(6)):
        save_picture(tmp_path / f"photos/{number}.png", image)
    job["images"]["path"] = str(tmp_path / "photos")
    job["models"].append({"name": "other", "factory": f"{NETS}:convnet", "args": {"scale": 2}})
    job["attacks"] = [{"name": name, "steps": [1, 2]} for name in ("bim", "pgd")]
    decoded, decode = [], source.decode
    monkeypatch.setattr(source, "decode", lambda file: decoded.append(file) or decode(file))
    rows = results_of(job, out)
    # Once for its id, which later runs remember, and once for its pixels.
    assert len(rows) == 48 and len(decoded) == 12
    monkeypatch.setattr(clean_images, "_MOST_BYTES", 3 * 432)
    assert_same_rows(results_of(job, tmp_path / "short-of-room"), rows)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(["save", "save", "finish", "commit", "restart"]), st.integers(0, 3))))
def test_each_unfinished_task_has_its_last_snapshot_and_no_file_outlives_them(actions):
    with tempfile.TemporaryDirectory() as out:
        writer, expected, keys = open_for_writing(out)[0].__enter__(), {}, [f"{each:032x}" for each in range(4)]
        for step, (action, number) in enumerate([*actions, ("restart", 0), *(("finish", each) for each in range(4))]):
            key = keys[number]
            if action == "save":
                writer.save_snapshot(key, expected.__setitem__(key, b"%d" % step) or expected[key])
            elif action == "finish":
                writer.add({"results": [{"attack_id": key, "status": "misclassified"}]}, finished=key)
                expected.pop(key, None)
                keys[number] = f"{step + 10:032x}"
            elif action == "commit":
                writer.flush()
            else:
                writer.close()
                writer = open_for_writing(out)[0].__enter__()
            assert {key: writer.saved_snapshot(key) for key in writer.interrupted} == expected
        writer.close()
        assert not writer.layout.files("snapshots")


def test_a_thousand_snapshots_take_a_few_files(out):
    with open_for_writing(out)[0] as writer:
        for number in range(1000):
            writer.save_snapshot(f"{number:032x}", bytes(100))
    assert 4 <= len(writer.layout.files("snapshots")) <= 6


@pytest.mark.parametrize("fatal", ["journal", "adversarial_images"])
def test_images_that_skip_the_journal_are_stored_once_even_if_the_driver_dies(fatal, job, out, tmp_path, monkeypatch):
    def dying(self, path, content):
        if path.startswith(fatal) and "clean_images" in " ".join(written) and len(written) > 3:
            raise OSError("killed")
        written.extend([path] if self.layout.entries() else [])
        write(self, path, content)

    expected, written, write = results_of(job, tmp_path / "through-the-journal"), [], writing.Writer.write
    monkeypatch.setattr(writing, "BULK_BYTES", 0)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(writing.Writer, "write", dying)
        run(job, out)
    assert_same_rows(results_of(job, out), expected)
    store = sweep.open(out)
    assert len(list(store.adversarial_images(expected["attack_id"]))) == 6
    assert len(list(store.clean_images(expected["clean_id"]))) == 6


def test_a_small_job_never_starts_ray(job, out, monkeypatch):
    monkeypatch.delattr(Executor, "_pool")
    assert sweep.run(job, out).computed == 6


def test_a_large_job_loads_no_model_for_attacks_into_the_driver(job, out, monkeypatch):
    monkeypatch.setattr(executor, "MOST_TASKS", 5)
    monkeypatch.delattr(Executor, "_head_start")
    monkeypatch.setattr(Executor, "_pool", LocalPool("cpu"))
    assert sweep.run(job, out).computed == 6


def test_work_that_the_driver_began_goes_on_in_the_workers(job, out, tmp_path, monkeypatch):
    job["attacks"] = [{"name": "square", "eps": "1/255", "max_queries": 300}]
    expected, rounds, play = results_of(job, tmp_path / "in-one-place"), [], Running.play_round
    monkeypatch.setattr(Running, "play_round", lambda *given: rounds.append(1) or play(*given))
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0.005)
    monkeypatch.setattr(HeadStart, "is_over", lambda *_: len(rounds) > 100)
    monkeypatch.setattr(Executor, "_pool", pool := LocalPool("cpu"))
    assert_same_rows(results_of(job, out, workers=None), expected)
    assert pool._worker._models.runners and 300 <= len(rounds) < 350


def test_a_model_that_hangs_in_the_driver_is_timed_out_and_its_cells_go_on(job, out, monkeypatch):
    def play(*given):
        if threading.current_thread().name == "head-start":
            released.wait()
        return play_round(*given)

    released, play_round = threading.Event(), Running.play_round
    monkeypatch.setattr(Running, "play_round", play)
    monkeypatch.setattr(Executor, "_pool", LocalPool("cpu"))
    monkeypatch.setattr(worker, "_warnings_as_notes", lambda _: contextlib.nullcontext())
    assert len(results_of(job, out, workers=None, patience=3)) == 6
    released.set()
