"""Our ensembles and their parts are as strong as the original AutoAttack, on real networks."""

import json
from pathlib import Path

import pytest
import torch

from sweep.testing.harness import runner_for

peer = pytest.importorskip("pyautoattack")


@pytest.mark.parametrize(("norm", "eps"), [("linf", 4 / 255), ("l2", 0.5)])
def test_the_parts_leave_no_more_survivors_than_the_originals(data, norm, eps):
    from benchmarks.ensembles import survivors_of
    from benchmarks.references import images_of, network_of

    network, (images, labels) = network_of("resnet4b"), images_of("resnet4b", 40)
    runner, pixels = runner_for(network, images.shape[1:]), torch.from_numpy(images) / 255
    for name, theirs, settings, slack in (
        ("apgd", "apgd-ce", {"steps": 20}, 1),
        ("fab", "fab-t", {"steps": 10, "targets": 2}, 1),
        ("square", "square", {"max_queries": 200, "area": 0.8, "schedule": 10_000}, 2),
    ):
        original = peer.AutoAttack(network, attacks=[theirs], version="custom", norm=norm.capitalize(), eps=eps, seed=0)
        original.apgd.n_iter, original.fab.n_iter, original.square.n_queries = 20, 10, 200
        original.apgd.n_restarts, original.fab.n_restarts, original.fab.n_target_classes = 1, 1, 2
        adversarial, _ = original.run_standard_evaluation(pixels, torch.from_numpy(labels))
        clean, left = (int((network(each).argmax(dim=1).numpy() == labels).sum()) for each in (pixels, adversarial))
        ours = len(survivors_of(name, runner, images, labels, eps=eps, norm=norm, **settings))
        assert ours <= left + slack and ours < clean, name


@pytest.mark.parametrize(
    "name",
    [
        "resnet4b linf 2/255 1000",
        *(
            pytest.param(name, marks=pytest.mark.strength)
            for name in (
                "resnet4b linf 4/255 1000",
                "resnet4b l2 0.5 1000",
                "resnet20 linf 1/255 200",
                "trades linf 76/255 500",
            )
        ),
    ],
)
def test_the_cascade_breaks_what_the_original_did(data, name):
    """The fixture has the original's survivors, from `python -m benchmarks ensembles`."""
    from benchmarks.ensembles import survivors_of
    from benchmarks.references import Case, images_of, network_of

    theirs = json.loads((Path(__file__).parents[1] / "fixtures/autoattack-survivors.json").read_text())[name]
    case = Case(*name.split()[:3], int(name.split()[3]))
    images, labels = images_of(case.model, case.count)
    runner, broken = runner_for(network_of(case.model), images.shape[1:], fast=True), set(range(case.count)) - {*theirs}
    assert len(survivors_of("cascade", runner, images, labels, broken, eps=case.eps, norm=case.norm)) <= 1
