import importlib.metadata
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from sweep import InputError
from sweep.attacks import ATTACKS
from sweep.cli import app
from tests.product.jobs import command, run, save_picture, toy_images, write_job


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_plan_run_status_query_and_export(job, out, tmp_path):
    path = write_job(job, tmp_path / "study.toml")
    plan = printed("plan", path, "--out", out)
    assert "to do: 6" in plan and "queries: at most 30" in plan and not out.exists()
    assert "study: 6 of 6 cells done, 6 in this run" in printed("run", path, "--out", out, "--workers", 0)
    assert "done: 6\n  to do: 0" in printed("plan", path, "--out", out)
    assert "6 of 6 cells done" in printed("status", out)

    sql = "SELECT attack, COUNT(*) AS n FROM results GROUP BY attack"
    assert json.loads(printed("query", out, sql, "--format", "json")) == [{"attack": "bim", "n": 6}]
    assert printed("query", out, sql, "--format", "csv") == "attack,n\nbim,6\n"
    assert printed("query", out, sql).splitlines()[-1].split() == ["bim", "6"]
    with pytest.raises(InputError, match="tables: results"):
        printed("query", out, "SELECT * FROM result")

    printed("export", out, "--to", tmp_path / "png", "--where", "image IN ('0', '4')")
    wanted = printed("query", out, "SELECT attack_id FROM results WHERE image IN ('0', '4')", "--format", "csv")
    assert {file.stem for file in (tmp_path / "png").glob("*.png")} == set(wanted.split()[1:])


def test_an_estimate_bounds_the_disk_that_the_run_then_takes(job, out, tmp_path):
    np.savez(job["images"]["path"], images=toy_images(1500))
    path = write_job(job, tmp_path / "study.toml")
    plan = printed("plan", path, "--out", out, "--estimate")
    assert (
        re.search(r"toy: [\d,]+ scored.*whole budget: [\d.]+ h \(attacks .*, judging", plan, re.DOTALL)
        and not out.exists()
    )
    run(path, out)
    used = sum(file.stat().st_size for file in out.rglob("*")) / 1e6
    assert used == pytest.approx(float(re.search(r"about ([\d.]+) MB", plan)[1]), rel=0.35)


def test_version_and_completion():
    assert printed("--version") == f"advsweep {importlib.metadata.version('advsweep')}\n"
    asking = {"_SWEEP_COMPLETE": "complete_bash", "COMP_WORDS": "sweep pr", "COMP_CWORD": "1"}
    assert command(env=os.environ | asking).stdout == "prune\n"


def test_list_has_every_setting():
    text = printed("list")
    assert all(word in text for word in [*ATTACKS, "resnet50", "bit_squeeze", "demo", "variant", "min_confidence"])


def test_exit_statuses_and_streams(job, out, tmp_path):
    refused = command("status", tmp_path, status=2)
    assert not refused.stdout and refused.stderr.startswith("error: ") and "Traceback" not in refused.stderr
    save_picture(tmp_path / "flat/a.png", toy_images(1)[0])
    (tmp_path / "flat/b.png").write_bytes(b"")
    path = write_job(job, tmp_path / "study.toml")
    done = command("run", path, "--out", out, "--set", "images.path=flat", "--workers", 0, status=1, cwd=tmp_path)
    assert "1 of 1 cells done" in done.stdout and "b.png" in done.stdout
    assert "attacking" in done.stderr and "\x1b" not in done.stderr


def test_reading_a_store_imports_neither_torch_nor_ray(job, out):
    run(job, out)
    script = f"""
import sys
from sweep.cli import app
import sweep.analyses.report
for arguments in (["--help"], ["status", {str(out)!r}], ["query", {str(out)!r}, "SELECT image FROM results"]):
    app(arguments, standalone_mode=False)
assert "torch" not in sys.modules and "ray" not in sys.modules
"""
    assert "6 of 6 cells done" in subprocess.check_output([sys.executable, "-c", script], text=True)
