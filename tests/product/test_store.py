import json
import threading

import numpy as np
import polars as pl
import pyarrow.dataset
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sweep
from sweep import InputError
from sweep.images.packing import pack_image
from sweep.store import parts
from sweep.store import writer as writer_module
from sweep.store.layout import Layout
from sweep.store.mending import open_for_writing
from sweep.store.parts import scan
from sweep.store.writer import Writer
from tests.product.jobs import labels_by, results_of, run, toy_images, undefended

CONTRACT = """
task_id attack_id model model_id dataset image image_id label target seed repeat attack attack_params eps tau
max_queries defense defense_params adaptive status stop_reason success predicted confidence p_label p_target
clean_predicted queries steps seconds l2 linf noise_rate defended_noise_rate noise_rate_paper device backend precision
"""


def task_ids(layout):
    return scan(layout, "results").collect()["task_id"].to_list()


def test_rows_describe_the_stored_images_and_any_reader_sees_them(job, out):
    job["defenses"] = [{"name": "bit_squeeze", "bits": [1, 8]}]
    rows, store = results_of(job, out), sweep.open(out)
    outside = pyarrow.dataset.dataset(out / "results").to_table()
    assert sorted(outside["task_id"].to_pylist()) == sorted(rows["task_id"]) and len(rows) == 18
    assert set(CONTRACT.split()) <= set(outside.column_names)
    assert json.loads((out / "store.json").read_text()) == {"format": 2}
    for row in undefended(rows).iter_rows(named=True):
        clean = store.clean_image(row["clean_id"])
        np.testing.assert_array_equal(clean, toy_images(6)[int(row["image"])])
        noise = (store.adversarial_image(row["attack_id"]).astype(int) - clean) / 255
        assert (row["l2"], row["linf"]) == pytest.approx((np.linalg.norm(noise), np.abs(noise).max()))
        assert row["success"] == (row["predicted"] != row["label"])
    eight_bits = rows.filter(pl.col("defense_params") == '{"bits":8}')
    assert eight_bits["confidence"].to_list() == pytest.approx(undefended(rows)["confidence"].to_list(), abs=1e-5)


class Killed(Exception):
    pass


@settings(max_examples=15)
@given(st.integers(0, 40))
def test_a_death_at_any_write_loses_and_doubles_nothing(tmp_path_factory, survived):
    root, acknowledged, publishing = tmp_path_factory.mktemp("store"), [], Writer.write
    with open_for_writing(root)[0]:
        pass
    writes = iter(range(survived))

    def dying(writer, path, content):
        if next(writes, None) is None:
            raise Killed
        publishing(writer, path, content)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Writer, "write", dying)
        patch.setattr(writer_module, "SEAL_BYTES", 20_000)
        try:
            with Writer(root) as writer:
                for key in "abcdefgh":
                    writer.add({"results": [{"task_id": key}], "adversarial_images": [{"attack_id": key}]})
                    writer.flush()
                    acknowledged.append(key)
        except Killed:
            pass
    found = task_ids(Layout(root))
    assert found in (acknowledged, list("abcdefgh"[: len(acknowledged) + 1]))
    with open_for_writing(root)[0]:
        pass
    for table, column in (("results", "task_id"), ("adversarial_images", "attack_id")):
        assert pl.read_parquet(root / table / "*.parquet")[column].to_list() == found


def test_a_reader_sees_each_row_once_while_the_driver_seals(out, monkeypatch):
    monkeypatch.setattr(writer_module, "SEAL_BYTES", 15_000)
    with open_for_writing(out)[0] as writer:

        def write():
            for number in range(60):
                writer.add({"results": [{"task_id": str(number)}]})
                writer.flush()

        thread = threading.Thread(target=write)
        thread.start()
        seen = []
        while thread.is_alive():
            before, seen = seen, task_ids(writer.layout)
            assert seen == list(map(str, range(len(seen)))) and len(seen) >= len(before)
    assert len(task_ids(writer.layout)) == 60 and len(writer.layout.parts("results")) > 3


def test_a_second_driver_is_refused(job, out):
    with Writer(out), pytest.raises(InputError, match="another sweep is writing"):
        run(job, out)


def test_a_later_format_and_a_strangers_folder_are_left_alone(job, out):
    (out / "results").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a store"):
        run(job, out)
    (out / "store.json").write_text('{"format": 99}')
    for use in (lambda: run(job, out), lambda: sweep.open(out)):
        with pytest.raises(InputError, match="has format 99"):
            use()
    assert sorted(path.name for path in out.rglob("*")) == ["results", "store.json"]


def test_a_failed_cell_is_an_error_row_that_the_next_run_tries_again(job, out):
    images = toy_images(3)
    images[1, 0] = 255
    np.savez(job["images"]["path"], images=images)
    job["models"][0] |= {"factory": job["models"][0]["factory"].replace("convnet", "Fragile")}
    job["attacks"][0]["eps"] = "8/255"
    first, second = run(job, out), run(job, out)
    assert (first.computed, first.failed, second.computed, second.failed) == (2, 1, 0, 1)
    assert second.store.errors.collect().select("image", "stage").rows() == [("1", "attack")]
    assert second.store.results.collect()["image"].to_list() == ["0", "2"]


def test_a_row_has_its_clean_image_even_if_no_attack_ran(job, out):
    images = toy_images(6)
    np.savez(job["images"]["path"], images=images, labels=(labels_by(images) + 1) % 2)
    rows, store = results_of(job, out), sweep.open(out)
    assert "misclassified" in rows["status"]
    for row in rows.iter_rows(named=True):
        np.testing.assert_array_equal(store.clean_image(row["clean_id"]), images[int(row["image"])])


def test_images_are_found_across_row_groups_parts_and_the_journal(out, monkeypatch):
    monkeypatch.setattr(parts, "_IMAGE_GROUP_BYTES", 3000)
    images, luck = dict(zip(map(str, range(90)), toy_images(90), strict=True)), np.random.default_rng(0)
    rows = [{"clean_id": key, **pack_image(image.transpose(2, 0, 1))} for key, image in images.items()]
    for some in (rows[:40], rows[40:80]):
        with open_for_writing(out)[0] as writer:
            writer.add({"clean_images": some})
    with open_for_writing(out)[0] as writer:
        writer.add({"clean_images": rows[80:]})
        writer.flush()
        for count in (0, 1, 5, 30, 90):
            wanted = luck.choice(list(images), count, replace=False).tolist()
            found = list(sweep.open(out).clean_images([*wanted, "absent"]))
            assert [key for key, _ in found] == sorted(wanted, key=int)
            assert all(np.array_equal(image, images[key]) for key, image in found)
