"""`sweep merge`."""

import shutil
from pathlib import Path

import pytest
from polars.testing import assert_frame_equal

import sweep
from sweep.errors import InputError
from sweep.store.writer import Writer
from tests.product.jobs import assert_same_rows, files_in, run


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
    assert (merged.rows, merged.shared, merged.left_out, merged.jobs) == (12, 6, 6, {"a": "a-2"})
    assert "now 'a-2'" in str(merged) and run(jobs[1] | {"name": "a-2"}, tmp_path / "a").computed == 6


def test_what_cannot_be_merged_is_refused_before_anything_is_written(job, out, tmp_path):
    run(job, out)
    for sources, into, words in (
        ([out, tmp_path / "no"], tmp_path / "new", "not a store"),
        ([out], out, "both a source"),
    ):
        with pytest.raises(InputError, match=words):
            sweep.merge(*sources, into=into)
    assert not (tmp_path / "new").exists()
