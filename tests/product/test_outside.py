"""Attacks of other libraries: the manual's recipes, and functions that misbehave."""

import threading
import tomllib

import numpy as np
import polars as pl
import pytest
import torch

from sweep import InputError
from sweep.engine.outside import OutsideBatcher
from sweep.plugins import load_outside
from sweep.testing.harness import pictures, runner_for, succeeded, tasks_for
from tests import nets
from tests.product.docs import blocks
from tests.product.jobs import results_of, run

FUNCTIONS = """
import torch

def fgsm(model, images, labels, eps=8 / 255, reach=1, calls=1):
    for _ in range(calls):
        loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels)
    return (images + reach * eps * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1)

def to_the_boundary(model, images, labels):
    low, high = images, fgsm(model, images, labels, 0.2)
    for _ in range(20):
        is_wrong = (model(middle := (low + high) / 2).argmax(dim=1) != labels).view(-1, 1, 1, 1)
        low, high = low.where(is_wrong, middle), middle.where(is_wrong, high)
    return high

def vandal(model, images, labels, eps):
    __import__("copy").deepcopy(model)(images)
    model.train().half()
    for parameter in model.parameters():
        parameter.data.zero_()
    return images.zero_().add_(0.5)

def late(model, images, labels, **settings):
    import neighbour
    assert settings in ({}, {"eps": 3.0, "norm": "l2"})
    return fgsm(model, images, labels, neighbour.EPS)

def first_is_nan(model, images, labels):
    images[0, 0, 0, 0] = torch.nan
    return images

idle = lambda model, images, labels, eps: images
nothing = lambda model, images, labels: None
levels = lambda model, images, labels: images * 255
cropped = lambda model, images, labels: images[..., 1:]
exits = lambda model, images, labels: __import__("sys").exit(3)
"""


@pytest.fixture
def using(job, tmp_path):
    (tmp_path / "own.py").write_text(FUNCTIONS)
    (tmp_path / "neighbour.py").write_text("EPS = 0.1")
    return lambda name, **keys: job | {"attacks": [{"name": "theirs", "outside": f"{tmp_path}/own.py:{name}", **keys}]}


def test_the_recipes_break_the_model_and_give_what_the_libraries_do(job, out, tmp_path, monkeypatch):
    (tmp_path / "peers.py").write_text(code := blocks("outside.md", "python")[0])
    monkeypatch.chdir(tmp_path)
    job |= tomllib.loads(blocks("outside.md", "toml")[0])
    job["attacks"].append(job["attacks"][-1] | {"eps": "64/255", "target": "random"})
    rows, arrays = results_of(job, out), np.load(job["images"]["path"])
    assert rows.group_by("attack", "goal").agg(pl.mean("success"))["success"].min() >= 0.5
    assert (rows["queries"] > 0).all() and rows.filter(attack="cw")["eps"].is_null().all()

    exec(code, recipes := {})
    images, labels = torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2) / 255, torch.from_numpy(arrays["labels"])
    direct = recipes["art_pgd"](network := nets.convnet().eval(), images, labels, 8 / 255)
    ours = rows.filter(attack="art_pgd", goal="untargeted").sort("image")
    assert ours["predicted"].to_list() == network(torch.from_numpy(direct)).argmax(dim=1).tolist()
    assert run(job, out).computed == 0


def test_an_image_outside_the_bound_is_projected_and_the_default_eps_binds(using, out, capsys):
    rows = results_of(using("fgsm", reach=[1, 5]), out)
    assert len(rows) == 12 and rows["linf"].to_list() == pytest.approx([8 / 255] * 12)
    assert "outside its bound" in capsys.readouterr().err
    in_l2 = results_of(using("fgsm", eps=0.3, norm="l2"), out)["l2"]
    assert 0.29 < in_l2.min() <= in_l2.max() <= 0.3


def test_a_success_on_the_boundary_survives_rounding(using, out):
    rows, far = results_of(using("to_the_boundary"), out), results_of(using("fgsm", eps=0.2), out)
    assert rows["success"].all() and rows["l2"].median() < far["l2"].median() / 4


def test_a_function_cannot_harm_the_judge_or_pass_for_a_search(using, out):
    store = run(using("vandal", eps="1/255"), out).store
    for row in store.results.collect().iter_rows(named=True):
        image = torch.from_numpy(store.adversarial_image(row["attack_id"])).permute(2, 0, 1)[None] / 255
        assert nets.convnet().eval()(image).softmax(dim=1).max().item() == pytest.approx(row["confidence"], abs=1e-5)
    assert run(using("idle", eps="8/255"), out).store.robustness.collect()["robust"].is_null().all()


def test_it_meets_an_adaptive_defense_and_imports_its_neighbours_late(using, out):
    rows = results_of(using("late") | {"defenses": [{"name": "noise", "adaptive": True}]}, out)
    assert rows.filter("adaptive")["success"].mean() > 0.5 and set(rows["feedback"]) == {"gradients"}
    assert set(results_of(using("late", eps=3, norm="l2", black_box=True), out)["feedback"]) == {"scores"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("nothing", "not as a NoneType"), ("levels", r"in \[0, 1\]"), ("cropped", "the shape"), ("exits", r"exit\(3\)")],
)
def test_a_bad_return_fails_its_cells_with_the_cause(using, out, name, message):
    summary = run(using(name), out)
    assert summary.failed == 6 and summary.store.errors.collect()["message"].str.contains(message).all()


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("fgsm", {"raech": 2}, "unknown key 'raech'.*reach"),
        ("fgsm", {"target": 1}, "needs a parameter `targets`"),
        ("fgsm", {"eps": 8}, "8/255"),
        ("fgsm", {"factory": "a.py:B"}, "only one of"),
        ("idle", {}, "missing a required argument: 'eps'"),
    ],
)
def test_a_bad_block_is_refused_before_any_work(using, out, name, keys, message):
    with pytest.raises(InputError, match=message):
        run(using(name, **keys), out)
    assert not out.exists()


def test_a_long_call_is_paused_and_can_be_abandoned_and_nan_fails_one_cell(using, tmp_path):
    def batcher_of(name, **options):
        kind = load_outside(tmp_path / "own.py", name, name)
        batcher = OutsideBatcher(kind, runner := runner_for())
        batcher.waiting += tasks_for(runner, pictures(4), kind.settings(0.2, options=tuple(options.items())))
        return batcher

    batcher = batcher_of("fgsm", calls="1000000000")
    assert batcher.run(0.05) == [] and batcher.release(2) == {} and batcher.oracle.queries > 0
    threads = set(threading.enumerate())
    assert len(batcher.release(4)) == 4

    batcher, ended = batcher_of("fgsm", calls="20"), []
    while len(batcher):
        ended += batcher.run(1e-4)
    assert all(succeeded(batcher.runner, *zip(*ended, strict=True))) and {run.queries for _, run in ended} == {20}
    assert [hasattr(run, "message") for _, run in batcher_of("first_is_nan").run(60)] == [True, False, False, False]
    # One thread has made all three calls, since each new one would keep a heap of its own.
    assert len(batcher_of("fgsm").run(60)) == 4 and set(threading.enumerate()) <= threads
