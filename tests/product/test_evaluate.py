"""One line gives the accuracies that arithmetic gives, and a second call loses nothing."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import sweep
from sweep import evaluate
from sweep.cli import app
from tests.product import test_robustness
from tests.product.jobs import files_in
from tests.product.test_robustness import brightness, grey

LEVELS = [level for level in range(94, 107) if level != 100]
LABELS = [int(level > 100) for level in LEVELS]
MODEL = f"{test_robustness.__file__}:brightness"


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(file := 'a "grey" set.npz', images=grey(LEVELS), labels=LABELS)
    return file


def quick(images, **options):
    return evaluate(MODEL, images, **{"attack": "bim", "eps": "2/255", "report": False, "workers": 0} | options)


def test_the_command_prints_the_curve_and_leaves_a_report_and_a_job_that_is_done(images, tmp_path):
    # With this normalisation, the boundary stays at 100 levels only if both numbers are applied.
    options = ["--mean", str(50 / 255), "--std", "0.5", "--eps", "2/255", "--eps", "4/255,0.02", "--workers", "0"]
    done = CliRunner().invoke(app, ["evaluate", MODEL, images, *options], catch_exceptions=False)
    lines = [line.split()[2:6] for line in done.stdout.splitlines() if "L∞" in line]
    assert lines == [[f"{bound}/255", "12", "100.0%", f"{(7 - bound) / 6:.1%}"] for bound in (2, 4, 5)]

    out = tmp_path / "runs/brightness"
    page = (out / "report/index.html").read_text()
    assert page.index("<h3>Accuracy, clean") < page.index("<h3>Accuracy against eps") < page.index("<h3>Success")
    (file,) = out.glob("*.toml")
    again = sweep.run(file, out, workers=0)
    assert (again.already_done, again.computed, list(sweep.open(out).jobs)) == (36, 0, [file.stem])


def test_a_module_and_tensors_in_l2(images):
    # Moving all 48 values by a level is √48 long. 2.5 such moves pass the boundary from 2 away, and not from 3.
    eps = np.array([0.5, 2.5]) * 48**0.5 / 255
    pixels = torch.tensor(grey(LEVELS)).permute(0, 3, 1, 2) / 255
    result = evaluate(brightness(), pixels, torch.tensor(LABELS), eps=eps, norm="l2", report=False, workers=0)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, {eps[0]: 1, eps[1]: 8 / 12})
    assert result.job_file is None and "L2 0.0679236" in repr(result)


def test_a_name_is_what_the_tables_call_the_model_and_runs_nothing_again(images):
    first, second = (quick(images, out="both", name=name) for name in (None, "epoch 3"))
    assert second.robustness["model"].to_list() == ["epoch 3"] and second.robust_accuracy == first.robust_accuracy
    assert len(sweep.open("both").all_results.collect()) == 12


def shifted(by, options):
    return torch.nn.Sequential(torch.nn.Hardtanh(0, by / 255), brightness(), torch.nn.Flatten(options["from"]))


def test_arguments_reach_the_function_and_the_job_file(images):
    options = ["--arg", "by=102.5", "--arg", "options={from = 1, 'a b' = [inf, 'é']}", "--workers", "0", "--out", "out"]
    done = CliRunner().invoke(app, ["evaluate", f"{__file__}:shifted", images, "--attack", "bim", *options])
    (file,) = Path("out").glob("*.toml")
    args = {"by": 102.5, "options": {"from": 1, "a b": [float("inf"), "é"]}}
    assert done.exit_code == 0 and tomllib.loads(file.read_text())["models"][0]["args"] == args
    assert sweep.run(file, "out", workers=0).computed == 0
    # Capped below the boundary, it calls every image dark. A tuple has no form in a job file.
    args = {"by": 99, "options": {"from": 1, "unused": (1, 2)}}
    capped = evaluate(f"{__file__}:shifted", images, args=args, attack="bim", report=False, workers=0)
    assert capped.clean_accuracy == 0.5 and capped.job_file is None
    assert "depth=28" in str(CliRunner().invoke(app, ["evaluate", MODEL, images, "--arg", "28"]).exception)


def test_a_second_call_extends_and_keeps_the_users_edits(images, tmp_path):
    first = quick(images)
    second = quick(images, eps=["2/255", 4 / 255])
    assert second.job_file == first.job_file and len(second.store.all_results.collect()) == 24
    assert tomllib.loads(second.job_file.read_text())["attacks"] == [{"name": "bim", "eps": ["2/255", 4 / 255]}]

    first.job_file.write_text(edited := first.job_file.read_text() + "steps = 3\n")
    third = quick(images)
    assert first.job_file.read_text() == edited and third.job_file != first.job_file

    sweep.run(shutil.copy(third.job_file, tmp_path), "runs/brightness", overrides=["attacks.bim.eps=0.1"], workers=0)
    quick(images)
    assert sweep.open("runs/brightness", third.job_file.stem).results.collect()["eps"].to_list() == [0.1] * 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, '^eps: 8 is above 1.*"8/255"'),
        ({"norm": "l1"}, "unknown norm"),
        ({"norm": "l2"}, "bim takes no bound in l2.*cascade"),
        ({"attack": "simba"}, "simba takes no bound in linf"),
        ({"mean": 0.5}, "^give both mean and std"),
        ({"weights": "absent.pt"}, "absent.pt"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(images, tmp_path, options, message):
    before = files_in(tmp_path)
    with pytest.raises(sweep.InputError, match=message):
        quick(images, **options)
    assert files_in(tmp_path) == before
