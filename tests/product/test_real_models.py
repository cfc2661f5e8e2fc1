"""Real weights and images, against the figures that other implementations reach."""

import json
import subprocess
import sys

import polars as pl
import pytest

import sweep
from tests.product.jobs import command, results_of, undefended

PAPER_PAIRS = {398: 421, 988: 306, 429: 618, 462: 273, 294: 724, 472: 176, 344: 927, 355: 42, 641: 112, 671: 828}
# Uses nothing of ours.
CLASSIFY = """
import json, pathlib, sys, numpy, timm, torch
from PIL import Image
network = timm.create_model(sys.argv[1], pretrained=True).eval()
mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
for file in pathlib.Path(sys.argv[2]).glob("*.png"):
    image = (torch.tensor(numpy.array(Image.open(file))) / 255 - mean) / std
    confidence, predicted = network(image.permute(2, 0, 1)[None]).softmax(dim=1)[0].max(dim=0)
    print(json.dumps([file.stem, predicted.item(), confidence.item()]))
"""


@pytest.mark.strength
def test_the_ea_wins_on_resnet20_in_about_the_expected_queries(cifar_job, out):
    cifar_job["attacks"] = [{"name": "ea", "target": "random", "tau": 0.999, "max_queries": 26_000}]
    cifar_job["images"]["count"] = 5
    rows = results_of(cifar_job, out)
    # A plain implementation of the authors' code needs a median of 13,000.
    assert rows["success"].sum() >= 3 and rows["queries"].median() > 4000
    assert rows.filter("success")["p_target"].min() >= 0.999 and rows["linf"].max() <= 8 / 255


@pytest.mark.strength
def test_bim_on_resnet50_as_in_paper_1(data, out):
    job = {
        "images": {"path": data / "ten-classes", "fit": "squash", "select": "correct-on-all"},
        "models": [{"name": "resnet50"}],
        "attacks": [{"name": "bim", "target": PAPER_PAIRS, "tau": 0.999}],
    }
    rows = results_of(job, out)
    assert set(rows["label"]) <= set(PAPER_PAIRS)
    # torchattacks, on the 35 images that are correct when clean: 32 reach the target, and 22 do so with 0.999.
    # It gives its last iterate, so ours, which keeps a success that it passed, must do at least as well.
    assert len(rows) == pytest.approx(35, abs=3)
    assert (rows["predicted"] == rows["target"]).sum() >= 32 and rows["success"].sum() >= 22


@pytest.mark.slow
def test_the_demo_has_successes_that_hold_in_a_fresh_process(tmp_path):
    command("run", "demo", "--set", "attacks.ea.max_queries=500", cwd=tmp_path)
    out, model = tmp_path / "runs/demo", "mobilenetv2_100.ra_in1k"
    rows = undefended(sweep.open(out).results.collect()).filter("success")
    assert set(rows["attack"]) == {"ea", "bim"} and (rows["linf"] <= rows["eps"]).all()

    condition = f"success AND defense = 'none' AND model = 'timm/{model}'"
    command("export", out, "--to", tmp_path / "png", "--where", condition)
    lines = subprocess.check_output([sys.executable, "-c", CLASSIFY, model, tmp_path / "png"], text=True).splitlines()
    own = rows.filter(pl.col("model") == f"timm/{model}").sort("attack_id")
    attack_ids, predicted, confidence = zip(*sorted(map(json.loads, lines)), strict=True)
    assert (attack_ids, predicted) == (tuple(own["attack_id"]), tuple(own["predicted"]))
    assert confidence == pytest.approx(own["confidence"].to_list(), abs=1e-4)


@pytest.mark.strength
def test_black_box_attacks_on_resnet20_are_as_strong_as_the_peers(cifar_job, out):
    cifar_job["attacks"] = [
        {"name": "hopskipjump", "max_queries": 3000},
        {"name": "boundary", "max_queries": 3000},
        {"name": "simba", "max_queries": 4000, "step": 0.05},
        {"name": "square", "max_queries": 1000},
    ]
    cifar_job["images"]["count"] = 5
    rows = results_of(cifar_job, out)
    assert rows["success"].all()
    medians = {name: own["l2"].median() for (name,), own in rows.group_by("attack")}
    assert medians["hopskipjump"] < 0.3 and medians["boundary"] < 0.8


@pytest.mark.strength
def test_mga_needs_fewer_queries_with_real_surrogates(cifar_job, out, data):
    cifar_job["images"]["count"] = 10
    cifar_job["models"] += [
        {
            "name": f"cifar10/resnet{depth}",
            "weights": data / f"weights/cifar10-resnet{depth}.th",
            "helper": True,
            "tags": "deep",
        }
        for depth in (32, 56)
    ]
    cifar_job["attacks"] = [{"name": "mga", "eps": "8/255", "max_queries": 300, "surrogates": [["deep"], []]}]
    aided, unaided = results_of(cifar_job, out).partition_by("attack_params")
    assert aided["success"].all() and aided["queries"].mean() < unaided["queries"].mean() / 5
