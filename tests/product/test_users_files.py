"""No command deletes or overwrites a file that it did not write."""

import os
import random
import shutil

import numpy as np
import pytest

from sweep import InputError
from sweep.analyses import report
from sweep.cache import cache_folder
from sweep.store.outputs import RECORD
from tests.product.jobs import files_in, labels_by, run, toy_images, write_job
from tests.product.test_commands import printed

# Some are like our own, and some are what another program might leave.
NAMES = [
    *("notes.txt", ".hidden", "untidy", "2024.parquet", "7.entry", "mine.parquet", "mine.probes", "mine.safetensors"),
    *("mine.csv", "mine.png", "config.json", f"{'ab' * 16}.json", "mine.claim", "mine.onnx", "more/mine.txt"),
]


@pytest.fixture(autouse=True)
def short_reports(monkeypatch):
    """Two tables and a figure show as much here as a whole report, in a tenth of the time."""
    exhibits = report.exhibits

    def first_few(*arguments, **options):
        for exhibit in exhibits(*arguments, **options):
            yield exhibit
            if exhibit.figure is not None:
                return

    monkeypatch.setattr(report, "exhibits", first_few)


def test_every_command_leaves_a_users_files_in_every_folder_as_they_were(job, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    np.savez(tmp_path / "train.npz", images=toy_images(8, 1), labels=labels_by(toy_images(8, 1)))
    job |= {"train_images": {"path": "train.npz"}, "defenses": [{"name": "median"}]}
    job["models"][0]["train"] = {"epochs": 1, "rate": 1e-5}
    path, out, luck, planted = write_job(job, tmp_path / "study.toml"), tmp_path / "project", random.Random(0), {}
    others = "drivers", ".unfinished", "report/tables", "report/figures", "report/jobs/study", "../to/tables", "../png"
    for folder in [*(out / name for name in others), cache_folder() / "facts", cache_folder() / "from-s3"]:
        folder.mkdir(parents=True)

    def plant():
        for folder in [tmp_path, *tmp_path.rglob("*")]:
            if folder.is_dir() and folder.name != "more" and folder / NAMES[0] not in planted:
                (folder / "more").mkdir()
                for file in (folder / name for name in NAMES):
                    planted[file] = luck.choice([b"", b"{}", b"[1]", b'{"pid": 1}', luck.randbytes(50)])
                    file.write_bytes(planted[file])
                    os.utime(file, (1, 1))

    running = "run", path, "--out", out, "--workers", 0
    for command in [
        running,
        ("plan", path, "--out", out),
        (*running, "--set", "images.count=4"),
        ("status", out),
        ("evaluate", job["models"][0]["factory"], job["images"]["path"], "--attack", "bim", "--out", "evaluated"),
        ("evaluate", job["models"][0]["factory"], job["images"]["path"], "--attack", "pgd", "--out", "evaluated"),
        ("query", out, "SELECT * FROM results"),
        ("report", out),
        ("report", out, "--job", "study"),
        ("report", out, "--to", "to"),
        ("export", out, "--to", "png"),
        ("export", out, "--to", "png", "--weights"),
        ("prune", out, "--yes", "--unasked"),
        "damage",
        running,
        ("export", out, "--to", "png"),
        ("report", out),
        ("prune", out, "--yes", "--unasked", "--forget", "study"),
    ]:
        plant()
        if command == "damage":
            os.truncate(max(out.glob("results/0*.parquet")), 10)
        else:
            printed(*command)
        assert {file: file.read_bytes() for file in planted} == planted, command
    assert (out / "damaged" / NAMES[0]) in planted and len(list(tmp_path.glob("png/????????????*.png"))) >= 4


def test_each_report_has_its_place_and_replaces_only_its_own_files(job, out, tmp_path):
    run(job | {"name": "a"}, out)
    run(job | {"name": "../B"}, out)
    pages = [printed("report", out, *options).strip() for options in ([], ["--job", "a"], ["--job", "../B"])]
    assert len(set(pages)) == 3 and all(page.startswith(f"{out}/report/") and ".." not in page for page in pages)
    assert all(map(os.path.exists, pages))

    edited = next(out.glob("report/tables/*.tex"))
    edited.write_text("my own caption")
    before = files_in(out)
    with pytest.raises(InputError, match=f"{edited} is not a file that sweep wrote, or was changed since"):
        printed("report", out)
    assert printed("report", out, "--to", tmp_path / "to").strip() == f"{tmp_path}/to/index.html"
    assert files_in(out) == before

    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("my home page")
    with pytest.raises(InputError, match=r"site/index\.html is not a file that sweep wrote"):
        printed("report", out, "--to", tmp_path / "site")
    assert list(files_in(tmp_path / "site").values()) == [b"my home page"]


@pytest.mark.parametrize("has_record", [True, False])
def test_files_that_a_report_no_longer_has_are_deleted_unless_they_were_edited(job, out, monkeypatch, has_record):
    """A report from release 0.1.0 has no record of its files."""
    run(job, out)
    printed("report", out)
    if not has_record:
        (out / "report" / RECORD).unlink()
    (edited := next(out.glob("report/figures/*.png"))).write_text("edited")
    os.utime(edited, (2**32, 2**32))
    monkeypatch.setattr(report, "exhibits", lambda *_, **__: ())
    printed("report", out)
    assert {file.name for file in files_in(out / "report")} == {"index.html", RECORD, edited.name}


def test_export_writes_the_rest_and_names_a_file_that_is_in_the_way(job, out, tmp_path):
    run(job, out)
    printed("export", out, "--to", to := tmp_path / "png")
    exported = files_in(to)
    mine, deleted, other = sorted(exported)[:3]
    deleted.unlink()
    shutil.copy(other, mine)
    with pytest.raises(InputError, match=f"{mine} is not a file that sweep wrote"):
        printed("export", out, "--to", to)
    assert files_in(to) == exported | {mine: exported[other]}
