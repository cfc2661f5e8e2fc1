"""Damaged files, full disks, rival drivers, and dropping rows."""

import errno
import json
import os
import shutil
import stat
import time
from pathlib import Path

import pytest

import sweep
from sweep import InputError
from sweep.analyses.report import write_report
from sweep.cli.status import status_text
from sweep.store import lease
from sweep.store.mending import open_for_writing
from sweep.store.parts import scan
from sweep.store.pruning import prune
from tests.product.jobs import assert_same_rows, files_in, results_of, run, save_picture, toy_images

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


@pytest.mark.parametrize("writes", [0, 6, 40, 60, 76])
def test_a_full_disk_stops_the_run_and_loses_nothing(job, out, tmp_path, monkeypatch, writes):
    left, fsync = iter(range(writes)), os.fsync

    def filling(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises((OSError, InputError), match=r"cannot write .* No space left"):
        patch.setattr(os, "fsync", filling)
        run(job, out)
    assert not list(out.glob(".unfinished/*-????????????????*"))
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    assert_same_rows(results_of(job, out), results_of(job, tmp_path / "roomy"))
    assert keys_of(out) == keys_of(tmp_path / "roomy")


def test_a_driver_that_died_elsewhere_shows_in_status_and_is_replaced(job, out):
    run(job, out)
    claim = {"pid": 1, "host": "node7", "space": 0, "time": time.time(), "job": "job", "progress": "attacking, 3/6"}
    (file := out / f"drivers/{'0' * 32}.claim").write_text(json.dumps(claim))
    assert "A run is live on node7. job: attacking, 3/6" in status_text(sweep.open(out))
    file.write_text(json.dumps(claim | {"time": time.time() - 600}))
    os.utime(file, (time.time() - 600,) * 2)
    assert "The last one died 10 min ago. job: attacking, 3/6" in status_text(sweep.open(out))
    assert run(job, out).already_done == 6 and not file.exists()


@pytest.mark.parametrize("frozen_before", ["_put", "move"])
def test_a_driver_that_wakes_after_it_was_replaced_writes_nothing(out, monkeypatch, frozen_before):
    replace_a_frozen_driver(out, monkeypatch, frozen_before)


def replace_a_frozen_driver(out, monkeypatch, frozen_before):
    """Before `move`, it has just seen that the store is still its own."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.3)
    with pytest.raises(OSError, match="took the store over"), open_for_writing(out)[0] as sleeper:
        step = getattr(sleeper.layout, frozen_before)

        def frozen(*arguments, **options):
            with open_for_writing(out)[0] as successor:
                successor.add({"results": [{"task_id": "new"}]})
            step(*arguments, **options)

        setattr(sleeper.layout, frozen_before, frozen)
        sleeper.add({"results": [{"task_id": "stale"}]})
    assert not sleeper.layout.entries()
    assert scan(sleeper.layout, "results").collect()["task_id"].to_list() == ["new"]


@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_driver_whose_store_was_moved_writes_nothing_at_the_old_path(out, tmp_path, is_made_again):
    with pytest.raises(OSError, match="the store was moved"), open_for_writing(out)[0] as writer:
        writer.add({"results": [{"task_id": "before"}]})
        writer.flush()
        out.rename(tmp_path / "moved")
        if is_made_again:
            open_for_writing(out)[0].close()
        writer.add({"results": [{"task_id": "after"}]})
    assert sweep.open(out).all_results.collect().is_empty() if is_made_again else not out.exists()
    assert sweep.open(tmp_path / "moved").all_results.collect()["task_id"].to_list() == ["before"]


def test_a_store_works_where_folders_cannot_be_synced(job, out, monkeypatch):
    fsync = os.fsync

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    assert len(results_of(job, out)) == 6


def test_status_groups_errors_by_cause(job, out, tmp_path):
    save_picture(tmp_path / "flat/good.png", toy_images(1)[0])
    for name in "abc":
        (tmp_path / f"flat/{name}.png").write_text("no picture")
    job["images"]["path"] = tmp_path / "flat"
    assert "3 in read, such as image a.png: UnidentifiedImageError" in status_text(run(job, out).store)


def test_results_are_not_left_in_rays_temporary_copy(job, tmp_path, monkeypatch):
    (copy := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(copy)
    with pytest.raises(InputError, match="deleted when the job ends"):
        run(job, None)


def unpacked(name, folder):
    shutil.unpack_archive(Path(__file__).parents[1] / f"fixtures/{name}.tar.gz", folder, filter="data")
    return folder / "store"


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_store_of_each_format_opens_reports_and_resumes(tmp_path, fixture):
    """Each was killed with rows in its journal and cells in its snapshots. Never write one anew: add another."""
    out = unpacked(fixture, tmp_path)
    untouched, store = files_in(out), sweep.open(out)
    before = store.results.collect()
    assert store.layout.entries() and store.layout.files("snapshots")
    assert (len(before), len(store.shuffle.collect())) == (12, 9)
    assert "cells have no result yet" in write_report(store, to=tmp_path / "report").read_text()
    assert len(dict(store.adversarial_images(before["attack_id"]))) == 12 and files_in(out) == untouched

    summary = run(tmp_path / "study.toml", out)
    # A later revision of an attack computes its cells again.
    assert (summary.already_done + summary.left_out, summary.failed) == (12, 0) and summary.already_done >= 6
    assert_same_rows(summary.store.all_results.collect().join(before, "task_id", "semi"), before)
    assert_same_rows(summary.store.results.collect(), results_of(tmp_path / "study.toml", tmp_path / "fresh"))
    assert not (out / "damaged").exists() and len(prune(out).rows.filter("dropped")) == summary.left_out


def test_the_files_of_format_1_are_guarded_once_a_run_has_seen_them(tmp_path):
    out = unpacked("format-1", tmp_path)
    (out / "traces/000000000003.parquet").unlink()
    open_for_writing(out)[0].close()
    assert sweep.open(out).all_results.collect()["attack"].to_list() == ["square"] * 6
    file = out / "clean_images/000000000003.parquet"
    file.write_bytes((content := file.read_bytes())[:2000] + bytes([content[2000] ^ 1]) + content[2001:])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        list(sweep.open(out).clean_images(["any"]))
