"""A cell is named by its content."""

import copy
import hashlib
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import sweep
from sweep.attacks import ATTACKS
from sweep.defenses import DEFENSES
from sweep.engine.batcher import Batcher
from sweep.job.load import load_job
from sweep.planning.plan import plan_job
from sweep.planning.study import Study
from tests import nets
from tests.product.jobs import NETS, assert_same_rows, results_of, run, undefended


def reasons(job, out):
    return plan_job(Study(load_job(job)), out).reasons


def test_only_new_cells_run_and_the_result_is_that_of_one_run(job, out, tmp_path, monkeypatch):
    job["attacks"] = [{"name": "ea", "eps": ["32/255"], "max_queries": 200}]
    assert run(job, out).computed == 6
    assert (reasons(job, out), run(job, out).computed) == ({}, 0)

    job["attacks"][0]["eps"].append("16/255")
    assert (reasons(job, out), run(job, out).computed) == ({"new attack settings": 6}, 6)
    job["models"].append({"name": "other", "factory": f"{NETS}:convnet", "args": {"scale": 2}})
    assert (reasons(job, out), run(job, out).computed) == ({"new model": 12}, 12)

    job["defenses"] = [{"name": "jpeg"}, {"name": "median", "models": "other"}]
    with monkeypatch.context() as patch:
        patch.delattr(Batcher, "run")
        assert reasons(job, out) == {"new defense, on a stored attack": 36}
        grown = results_of(job, out)
    assert len(grown) == 60
    assert_same_rows(grown, results_of(job, tmp_path / "at-once"))


def test_a_retrained_checkpoint_is_never_pooled_with_its_old_rows(job, out, tmp_path):
    job["models"][0]["weights"] = tmp_path / "toy.pt"
    torch.save(nets.convnet().state_dict(), tmp_path / "toy.pt")
    before = results_of(job, out)
    torch.save(nets.convnet(scale=2).state_dict(), tmp_path / "toy.pt")
    assert reasons(job, out) == {"changed model": 6}
    after = results_of(job, out)
    assert len(after) == 6 and set(after["model_id"]).isdisjoint(before["model_id"])
    assert len(sweep.open(out).all_results.collect()) == 12


def test_a_changed_pixel_reruns_its_image_and_a_new_name_reruns_nothing(job, out):
    run(job, out)
    arrays = dict(np.load(job["images"]["path"]))
    arrays["images"][2, 0, 0, 0] ^= 1
    np.savez(job["images"]["path"], **arrays)
    assert (reasons(job, out), run(job, out).computed) == ({"changed image": 1}, 1)
    job["models"][0]["name"] = "renamed"
    summary = run(job, out)
    assert summary.computed == 0 and set(summary.store.results.collect()["model"]) == {"renamed"}


def test_jobs_share_a_store_and_their_common_cells(job, out):
    other = copy.deepcopy(job) | {"name": "other", "repeats": 2}
    run(job, out)
    assert run(other, out).computed == 6
    assert [len(sweep.open(out, name).results.collect()) for name in ("job", "other", None)] == [6, 12, 12]


def test_random_targets_are_paired_across_models_and_attacks(job, out):
    job["repeats"] = 4
    job["models"].append({"name": "other", "factory": f"{NETS}:convnet", "args": {"scale": 2}})
    job["attacks"] = [{"name": name, "target": "random", "steps": 1} for name in ("bim", "pgd")]
    rows = results_of(job, out)
    assert (rows.group_by("image", "repeat").agg(pl.col("target").n_unique())["target"] == 1).all()
    assert (rows["target"] != rows["label"]).all() and rows["target"].n_unique() >= 4


# A method whose results change must get a new `revision`, or stores would mix its old rows with its new ones.
GOLDEN = {
    "ea": (1, "9ea1b8c06c6e"),
    "bim": (2, "7404941b924e"),
    "pgd": (2, "c16834354905"),
    "simba": (1, "b93c4b96c5c1"),
    "hopskipjump": (1, "76bd81766597"),
    "hopskipjump paper": (1, "6b05603e9d43"),
    "boundary": (1, "49af8c39e5da"),
    "boundary paper": (1, "4462791d0026"),
    "mga": (1, "daef741e2182"),
    "square": (1, "63c90d878b15"),
    "rays": (1, "500c3b7ac353"),
    "apgd": (1, "6bafae6c4a74"),
    "fab": (1, "bbd73d018dc6"),
    "autoattack": (1, "227e15fd314a"),
    "cascade": (2, "da9c664fd8c2"),
    "mi_fgsm": (1, "8fc81d82c2dd"),
    "noise": (1, "7880307d3efb"),
    "resize_pad": (1, "f88d5972fd3b"),
    "bit_squeeze": (1, "1e9dcbaf0571"),
    "median": (1, "737b11d8e80d"),
    "jpeg": (1, "f5ff863d87bc"),
}


@pytest.mark.parametrize("case", sorted({*GOLDEN, *ATTACKS, *DEFENSES} - {"adversarial_training", "chain"}))
def test_results_change_only_with_the_revision(job, out, tmp_path, case):
    name, _, variant = case.partition(" ")
    # The fixture's model, since a model's source is part of what its cells draw.
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format-1.tar.gz", tmp_path / "old", filter="data")
    job["models"][0] |= {"factory": f"{tmp_path}/old/net.py:Ramp", "check_accuracy": False}
    np.savez(job["images"]["path"], images=np.load(job["images"]["path"])["images"])
    if name in DEFENSES:
        job |= {"defenses": [{"name": name}], "attacks": [{"name": "square", "tau": 0.9, "max_queries": 250}]}
    else:
        budget = {"bim": {}, "pgd": {}, "mi_fgsm": {"surrogates": "toy", "diversity": 0.5, "smoothing": 3}}.get(
            name, {"max_queries": 250}
        )
        job["attacks"] = [{"name": name, "tau": 0.9, **budget, **({"variant": variant} if variant else {})}]
    rows = results_of(job, out).sort("image", "defense")
    assert (undefended(rows)["status"] == "ok").sum() >= 5
    facts = rows.select("attack", "image", "queries", "predicted", pl.col("l2", "defended_noise_rate").round(4)).rows()
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    assert ((ATTACKS | DEFENSES)[name].revision, digest) == GOLDEN.get(case)


def test_ids_stay_the_same_from_one_version_to_the_next(job, out, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())"
    )
    np.savez(job["images"]["path"], images=np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3), labels=[2])
    job["models"][0]["factory"] = f"{tmp_path}/net.py:build"
    released = {
        "ea": "4c6ae7f65d96938a",
        "simba": "80886ac83cf625ee",
        "square": "c45fc2c59673171c",
        "mga": "f80f285c2a09dad4",
        "hopskipjump": "0084c345fc94be62",
        "boundary": "a17e6397dab1cc29",
    }
    job["attacks"] = [{"name": name, "max_queries": 5} for name in released]
    for attack in job["attacks"][-2:]:
        attack["variant"] = "paper"
    assert dict(results_of(job, out).select("attack", pl.col("task_id").str.head(16)).rows()) == released
