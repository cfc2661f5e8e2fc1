"""`sweep merge`."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from polars.testing import assert_frame_equal

import sweep
from sweep.errors import InputError
from sweep.store.writer import Writer
from tests.product.jobs import assert_same_rows, files_in, labels_by, run, toy_images
from tests.rough import pretend_reduced_precision


def assert_same_store(first, second):
    stores = sweep.open(first), sweep.open(second)
    assert_same_rows(*(each.all_results.collect() for each in stores))
    assert_same_rows(*(each.results.collect() for each in stores))
    for table in ("traces", "shuffle", "robustness"):
        assert_frame_equal(*(getattr(each, table).collect() for each in stores), check_row_order=False)
    rows = stores[0].results.collect()
    for read, ids in (("adversarial_images", "attack_id"), ("clean_images", "clean_id")):
        one, other = ([*getattr(each, read)(rows[ids])] for each in stores)
        assert sorted((key, image.tobytes()) for key, image in one) == sorted(
            (key, image.tobytes()) for key, image in other
        )


@pytest.fixture
def jobs(job):
    first = job | {"name": "a", "probes": [{"name": "shuffle"}]}
    more = {"name": "square", "eps": "32/255", "max_queries": 30}
    return first, first | {"name": "b", "attacks": [*job["attacks"], more], "defenses": [{"name": "jpeg"}]}


def test_a_store_of_format_1_and_one_that_overlaps_it_give_one_that_ran_both(tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "fixtures/format-1.tar.gz", old := tmp_path / "old", filter="data"
    )
    store, mine, both = old / "store", tmp_path / "mine", tmp_path / "both"
    shutil.copytree(store, both)
    grown = {"overrides": ["name=grown", "repeats=2"], "workers": 0}
    for place in (mine, both):
        sweep.run(old / "study.toml", place, **grown)
    before = files_in(store), files_in(mine)
    first, second = sweep.merge(store, mine, into=tmp_path / "merged")
    assert first.rows and second.rows and second.shared and (files_in(store), files_in(mine)) == before
    assert_same_store(tmp_path / "merged", both)
    assert sweep.run(old / "study.toml", tmp_path / "merged", **grown).computed == 0


def test_a_merge_that_is_killed_at_any_write_is_finished_by_the_next(jobs, tmp_path, monkeypatch):
    def dying(writer, path, content):
        if (left.pop() if left else None) is None:
            raise OSError("killed")
        write(writer, path, content)

    sources, write = [tmp_path / "a", tmp_path / "b"], Writer.write
    for job, source in zip(jobs, sources, strict=True):
        run(job, source), run(job, tmp_path / "both")
    for writes in range(2, 200, 9):
        left = [1] * writes
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "write", dying)
            try:
                sweep.merge(*sources, into=tmp_path / "merged")
                break
            except OSError:
                sweep.open(tmp_path / "merged").results.collect()
    assert writes > 20 and [each.rows for each in sweep.merge(*sources, into=tmp_path / "merged")] == [0, 0]
    assert_same_store(tmp_path / "merged", tmp_path / "both")
    assert all(run(job, tmp_path / "merged").probe_cells_computed == 0 for job in jobs)


def test_verdicts_on_another_image_are_left_out_and_a_taken_name_is_changed(jobs, tmp_path, monkeypatch):
    run(jobs[0], tmp_path / "a")
    with monkeypatch.context() as patch:  # as on a machine whose sums differ
        patch.setattr("sweep.attacks.threat.sign_step", lambda levels, *_: (levels + 1).clamp(max=255))
        run(jobs[1] | {"name": "a"}, tmp_path / "b")
    (merged,) = sweep.merge(tmp_path / "b", into=tmp_path / "a")
    assert (merged.rows, merged.shared, merged.left_out, merged.jobs) == (12, 0, 12, {"a": "a-2"})
    assert "now 'a-2'" in str(merged) and run(jobs[1] | {"name": "a-2"}, tmp_path / "a").computed == 6


@pytest.mark.parametrize(("mine", "theirs"), [*itertools.product(["float32", "bfloat16"], repeat=2)])
def test_a_success_outlives_a_merge_with_a_failure_on_its_cell(job, tmp_path, monkeypatch, mine, theirs):
    def figures():
        return sweep.open(tmp_path / "mine").robustness.filter(defense="none").collect()["robust"].to_list()

    job |= {"name": "study"}
    for name, precision in (("theirs", theirs), ("mine", mine)):
        with monkeypatch.context() as patch:
            if precision != "float32":
                pretend_reduced_precision(patch)
            if name == "mine":
                patch.setattr("sweep.attacks.threat.sign_step", lambda levels, *_: (levels + 1).clamp(max=255))
            run(job | {"defenses": [{"name": "jpeg"}] * (name == "mine")}, tmp_path / name)
    before, source = sweep.open(tmp_path / "mine").results.collect(), sweep.open(tmp_path / "theirs")
    won = source.results.filter("success").collect()
    assert figures() == [6] and len(won) > 2

    for _ in range(2):
        (merged,) = sweep.merge(tmp_path / "theirs", into=tmp_path / "mine")
        assert merged.other_runs == {"study-2-other-runs": len(won)} and "only in the source" in str(merged)
        assert figures() == [6 - len(won), 6 - len(won), 0]
    assert_same_rows(sweep.open(tmp_path / "mine", "study").results.collect(), before)
    store = sweep.open(tmp_path / "mine", "study-2-other-runs")
    kept = store.results.collect()
    for ours, their in zip(kept.sort("image")["attack_id"], won.sort("image")["attack_id"], strict=True):
        assert (store.adversarial_image(ours) == source.adversarial_image(their)).all()
    assert set(store.traces.collect()["attack_id"]) == set(kept["attack_id"])
    assert run(job, tmp_path / "mine").computed == 0 and figures()[0] == 6 - len(won)
    assert mine != theirs or "study-2-other-runs" in sweep.report(tmp_path / "mine").read_text()


def test_one_training_that_ended_at_different_weights_is_refused(job, tmp_path, monkeypatch):
    job["models"][0] |= {"train": {"epochs": 1}, "check_accuracy": False}
    np.savez(tmp_path / "train.npz", images=(images := toy_images(20, seed=1)), labels=labels_by(images))
    job["train_images"] = {"path": str(tmp_path / "train.npz")}
    run(job, tmp_path / "a"), run(job, tmp_path / "same")
    monkeypatch.setattr(torch.optim.SGD, "step", lambda _: None)
    run(job, tmp_path / "b")
    assert sweep.merge(tmp_path / "same", into=tmp_path / "a")[0].shared == 6
    with pytest.raises(InputError, match="different weights"):
        sweep.merge(tmp_path / "b", into=tmp_path / "a")


def test_what_cannot_be_merged_is_refused_before_anything_is_written(job, out, tmp_path):
    run(job, out)
    for sources, into, words in (
        ([out, tmp_path / "no"], tmp_path / "new", "not a store"),
        ([out], out, "both a source"),
    ):
        with pytest.raises(InputError, match=words):
            sweep.merge(*sources, into=into)
    assert not (tmp_path / "new").exists()
