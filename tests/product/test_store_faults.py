"""Damaged files, full disks, rival drivers, and dropping rows."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import polars as pl
import pytest

import sweep
from sweep import InputError
from sweep.analyses.report import write_report
from sweep.cli.status import status_text
from sweep.store import lease, upkeep
from sweep.store.parts import scan
from sweep.store.writer import Writer
from tests.product.jobs import assert_same_rows, results_of, run, save_picture, toy_images
from tests.product.test_commands import printed

TABLES = {
    "results": ["task_id"],
    "adversarial_images": ["attack_id"],
    "clean_images": ["clean_id"],
    "traces": ["attack_id", "queries"],
    "measurements": ["probe_id", "tile", "draw"],
    "probe_parts": ["probe_id", "part"],
}


def keys_of(store):
    layout = sweep.open(store).layout
    return {table: sorted(scan(layout, table).select(key).collect().rows()) for table, key in TABLES.items()}


@pytest.fixture
def job(job):
    attacks = [{"name": "square", "eps": "32/255", "max_queries": 40}]
    job["models"][0]["backend"] = "torch"
    return job | {"attacks": attacks, "probes": [{"name": "shuffle", "on": "all"}]}


@pytest.mark.parametrize("folder", [*TABLES, "predictions", "jobs"])
def test_a_truncated_file_is_named_and_the_next_run_makes_the_store_whole(job, out, folder):
    run(job, out)
    victim = max((out / folder).glob("*.parquet"))
    # Rows of a later run depend on those in the damaged file.
    job["defenses"] = [{"name": "median"}]
    rows, keys = results_of(job, out), keys_of(out)
    os.truncate(victim, victim.stat().st_size // 2)
    with pytest.raises(InputError, match=f"{victim.name} is cut short"):
        keys_of(out), sweep.open(out).predictions
    assert_same_rows(results_of(job, out), rows)
    assert keys_of(out) == keys and len(list((out / "damaged").iterdir())) == 1


def test_a_part_that_is_damaged_inside_is_set_aside_too(job, out):
    rows, victim = results_of(job, out), max((out / "results").glob("*.parquet"))
    victim.write_bytes(b"PAR1" + bytes(1000) + victim.read_bytes()[1004:])
    assert_same_rows(results_of(job, out), rows)


@pytest.mark.parametrize("suffix", ["parquet", "probes"])
def test_rows_whose_list_was_damaged_are_not_pruned(job, out, suffix):
    run(job, out)
    keys = keys_of(out)
    os.truncate(next((out / "jobs").glob(f"*.{suffix}")), 10)
    upkeep.open_for_writing(out)[0].close()
    with pytest.raises(InputError, match="run that job again"):
        upkeep.prune(out)
    assert run(job, out).computed == 0 and upkeep.prune(out).rows == 0 and keys_of(out) == keys


def test_a_truncated_journal_entry_is_set_aside(job, out):
    rows = results_of(job, out)
    (out / "journal/000000000099.entry").write_bytes(b"PAR1 cut sho")
    with pytest.raises(InputError, match="is cut short"):
        sweep.open(out).results.collect()
    assert_same_rows(results_of(job, out), rows)


@pytest.mark.parametrize("writes", [0, 4, 30, 44, 52])
def test_a_full_disk_stops_the_run_and_loses_nothing(job, out, tmp_path, monkeypatch, writes):
    left, fsync = iter(range(writes)), os.fsync

    def filling(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises((OSError, InputError), match=r"cannot write .* No space left"):
        patch.setattr(os, "fsync", filling)
        run(job, out)
    assert not list((out / ".unfinished").iterdir())
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    assert_same_rows(results_of(job, out), results_of(job, tmp_path / "roomy"))
    assert keys_of(out) == keys_of(tmp_path / "roomy")


def test_a_driver_that_died_elsewhere_shows_in_status_and_is_replaced(job, out):
    run(job, out)
    claim = {"pid": 1, "host": "node7", "space": 0, "time": time.time(), "job": "job", "progress": "attacking, 3/6"}
    (file := out / "drivers/other.json").write_text(json.dumps(claim))
    assert "A run is live on node7. job: attacking, 3/6" in status_text(sweep.open(out))
    file.write_text(json.dumps(claim | {"time": time.time() - 600}))
    os.utime(file, (time.time() - 600,) * 2)
    assert "The last one died 10 min ago. job: attacking, 3/6" in status_text(sweep.open(out))
    assert run(job, out).already_done == 6 and not file.exists()


def test_a_driver_that_wakes_after_it_was_replaced_writes_nothing(out, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.3)
    with pytest.raises(OSError, match="took the store over"), Writer(out) as sleeper:
        with Writer(out) as successor:
            successor.add({"results": [{"task_id": "new"}]})
        sleeper.add({"results": [{"task_id": "stale"}]})
    assert pl.read_parquet(out / "results/*.parquet")["task_id"].to_list() == ["new"]


def test_status_groups_errors_by_cause(job, out, tmp_path):
    save_picture(tmp_path / "flat/good.png", toy_images(1)[0])
    for name in "abc":
        (tmp_path / f"flat/{name}.png").write_text("no picture")
    job["images"]["path"] = tmp_path / "flat"
    assert "3 in read, such as image a.png: UnidentifiedImageError" in status_text(run(job, out).store)


@pytest.mark.parametrize("is_killed", [False, True])
def test_pruning_drops_only_superseded_rows_and_only_when_told(job, out, tmp_path, monkeypatch, is_killed):
    old = job | {"attacks": [{"name": "square", "eps": "16/255", "max_queries": 40}]}
    other = job | {"name": "other", "seed": 1}
    for each in (old, job, other):
        run(each, out)
    rows, everything = sweep.open(out).results.collect(), keys_of(out)
    assert "No job asks for 6 rows, 6 adversarial images" in printed("prune", out) and keys_of(out) == everything
    if is_killed:
        with monkeypatch.context() as patch, pytest.raises(NameError):
            patch.delattr(upkeep, "_drop_incomplete")
            upkeep.prune(out)
        run(job, out)
    else:
        assert "Dropped 6 rows" in printed("prune", out, "--yes")
    for each in (job, other):
        run(each, tmp_path / "fresh")
    assert keys_of(out) == keys_of(tmp_path / "fresh")
    assert_same_rows(sweep.open(out).all_results.collect(), rows)
    assert run(old, out).computed == 6 and all(len(set(keys)) == len(keys) for keys in keys_of(out).values())


def test_results_are_not_left_in_rays_temporary_copy(job, tmp_path, monkeypatch):
    (copy := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(copy)
    with pytest.raises(InputError, match="deleted when the job ends"):
        run(job, None)


def test_a_store_of_format_1_opens_reports_and_resumes(tmp_path):
    """It was killed with rows in its journal and cells in its snapshots. Never write it anew: add another."""
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format-1.tar.gz", tmp_path, filter="data")
    store = sweep.open(tmp_path / "store")
    before = store.results.collect()
    assert (
        store.layout.entries() and store.layout.snapshots() and (len(before), len(store.shuffle.collect())) == (12, 9)
    )
    assert "cells have no result yet" in write_report(store).read_text()
    summary = run(tmp_path / "study.toml", tmp_path / "store")
    assert (summary.already_done, summary.computed, summary.failed) == (12, 6, 0)
    after = summary.store.results.collect()
    assert_same_rows(after.join(before, "task_id", "semi"), before)
    assert_same_rows(after, results_of(tmp_path / "study.toml", tmp_path / "fresh"))
