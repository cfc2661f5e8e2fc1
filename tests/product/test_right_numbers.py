"""Whole jobs on which a careless engine would find too few successes, or too many."""

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sweep.attacks.square import SquareSettings
from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.planning import grid
from tests import awkward_nets
from tests.product.jobs import assert_same_rows, results_of, run, toy_images

AWKWARD = awkward_nets.__file__


@pytest.fixture
def unlabelled(job):
    images = toy_images(6)
    images[::2, 0, 0] = 0
    np.savez(job["images"]["path"], images=images)
    return job


def test_only_the_cells_that_a_trace_got_wrong_have_new_ids(unlabelled, out, monkeypatch):
    job = unlabelled
    job["models"] = [{"name": name, "factory": f"{AWKWARD}:{name}"} for name in ("Base", "StraightThrough", "Branch")]
    job["attacks"] = [{"name": "pgd", "eps": "32/255"}, {"name": "square", "eps": "32/255", "max_queries": 200}]
    with monkeypatch.context() as patch:
        patch.setattr(grid, "engine_revisions", lambda *_: [])
        before = results_of(job, out)
    after = results_of(job, out)
    assert after["success"].all() and not after.filter(model="Branch")["backend"].ne("torch").any()
    again = set(after.join(before, "task_id", "anti").select("model", "attack").rows())
    assert again == {("StraightThrough", "pgd"), ("Branch", "pgd"), ("Branch", "square")}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_no_row(job, out, tmp_path, mode):
    with mode():
        inside = results_of(job, out)
    assert inside["success"].all()
    assert_same_rows(inside, results_of(job, tmp_path / "outside"))


def test_a_defense_may_edit_its_input(unlabelled, out, tmp_path):
    (tmp_path / "own.py").write_text(
        "from sweep.methods import Defense\n"
        "class Pale(Defense):\n"
        "    differentiable = True\n"
        "    edits: bool = False\n"
        "    def apply(self, images):\n"
        "        return images.mul_(0.75).add_(0.125) if self.edits else images * 0.75 + 0.125\n"
    )
    unlabelled["attacks"].append({"name": "square", "eps": "32/255", "max_queries": 100})
    unlabelled["defenses"] = [
        {"name": "pale", "factory": f"{tmp_path}/own.py:Pale", "edits": [False, True], "adaptive": [False, True]}
    ]
    rows = results_of(unlabelled, out).filter(defense="pale").sort("attack", "adaptive", "image")
    copying, editing = (own.select("success", "queries", "l2") for own in rows.partition_by("defense_params"))
    assert copying.equals(editing) and copying["success"].sum() > 12


def test_an_exact_tie_is_no_success(out):
    """In whole numbers, the first image ends exactly on the boundary, and the second one level past it."""
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    network[1].weight.data, network[1].bias.data = torch.tensor([[0.0], [1.0]]).repeat(1, 48), torch.tensor([0.0, 0])
    network[1].bias.data[0] = 48 * 108 / 255 - 1e-5
    job = {
        "images": {"array": np.full((2, 4, 4, 3), [[[[100]]], [[[101]]]], dtype=np.uint8)},
        "models": [{"name": "linear", "module": network}],
        "attacks": [{"name": "pgd", "eps": "8/255", "steps": 20}],
    }
    assert results_of(job, out).sort("image").select("predicted", "success").rows() == [(1, False), (1, True)]


def test_more_steps_never_break_fewer_images(cifar_job, out):
    cifar_job["images"] |= {"select": "all", "count": 20}
    cifar_job["attacks"] = [{"name": "pgd", "eps": "2/255", "steps": [6, 7, 8, 12]}]
    cifar_job["defenses"] = [{"name": "jpeg", "adaptive": True}]
    rows = results_of(cifar_job, out).filter("adaptive", status="ok")
    counts = rows.group_by(pl.col("steps")).agg(pl.sum("success")).sort("steps")["success"].to_list()
    assert counts == sorted(counts) and 0 < counts[0] < len(rows) / 4


@pytest.mark.parametrize(
    ("eps", "levels"),
    [(0.031, 8), (0.0314, 8), (0.03137, 8), (0.047, 12), (0.0157, 4), (0.0039, 1), (0.03, 7), (0.05, 12), (0.0312, 7)],
)
def test_a_rounded_level_means_that_level(eps, levels):
    assert SquareSettings(eps=eps).bound == levels
    assert int(AdversarialTraining(form="madry", eps=eps).eps * 255 + 1e-9) == levels


@given(st.integers(1, 254), st.integers(4, 12))
def test_any_level_is_understood_at_any_number_of_places(levels, places):
    eps = round(levels / 255, places)
    if len(str(eps)) > 4:
        assert SquareSettings(eps=eps).bound == levels


def test_spellings_of_a_bound_share_rows_unless_that_would_rename_a_cell(job, out):
    job["attacks"] = [{"name": "square", "eps": "8/255", "max_queries": 5}]
    run(job, out)
    job["attacks"][0]["eps"] = 0.031
    assert run(job, out).computed == 0
    job["attacks"][0]["eps"] = 0.0157
    rows = results_of(job, out)
    assert set(rows["eps"]) == set(rows["linf"]) == {4 / 255} and '"eps":0.0157' in rows["attack_params"][0]


def test_a_model_without_gradients_fails_its_gradient_attack_once_and_runs_the_others(unlabelled, out):
    network = torch.ao.quantization.quantize_dynamic(awkward_nets.convnet().eval(), {torch.nn.Linear})
    unlabelled["models"] = [{"name": "int8", "module": network}]
    unlabelled["attacks"].append({"name": "square", "eps": "32/255", "max_queries": 200})
    store = run(unlabelled, out).store
    errors, rows = store.errors.collect(), store.results.collect()
    assert (
        set(errors["attack"]) == {"bim"} and errors["message"].n_unique() == 1 and "no gradient" in errors["message"][0]
    )
    assert set(rows["attack"]) == {"square"} and rows["success"].all()
    for row in rows.iter_rows(named=True):
        image = torch.tensor(store.adversarial_image(row["attack_id"])).permute(2, 0, 1)[None] / 255
        assert network(image).argmax() == row["predicted"]
