"""The ensembles break exactly what arithmetic says can be broken, and do so where gradients mislead."""

import numpy as np
import pytest
import torch
from torch import nn

from sweep.attacks import ATTACKS
from sweep.testing.harness import attack, logits_of, pictures, runner_for, succeeded, tasks_for
from sweep.testing.nets import convnet


def linear(classes):
    torch.manual_seed(classes)
    layer = nn.Linear(432, classes)
    with torch.no_grad():
        # Classes of unequal steepness, so that the likeliest wrong class is not always the nearest.
        layer.weight *= 10 * torch.linspace(0.5, 2, classes)[:, None]
        layer.bias.copy_(-layer.weight.sum(dim=1) / 2)
    return nn.Sequential(nn.Flatten(), layer)


def broken(name, runner, images, **settings):
    tasks = tasks_for(runner, images, ATTACKS[name].settings(**settings))
    runs = attack(name, runner, tasks)
    return np.array(succeeded(runner, tasks, runs)), runs


@pytest.mark.parametrize(("norm", "eps"), [("linf", 1 / 255), ("l2", 0.1)])
@pytest.mark.parametrize("classes", [2, 3, 8])
def test_on_a_linear_model_they_find_exactly_the_images_that_can_be_broken(classes, norm, eps):
    # Far from black and white, so that the nearest point of a boundary is an image.
    runner, images = runner_for(linear(classes)), pictures(60) // 2 + 64
    logits, weights = logits_of(runner, images).double(), runner.network[1].weight.cpu().double()
    steepness = (weights[logits.argmax(dim=1), None] - weights).norm(p=1 if norm == "linf" else 2, dim=2)
    distance = ((logits.amax(dim=1, keepdim=True) - logits) / steepness).nan_to_num(np.inf).amin(dim=1).numpy()
    # In L2 the nearest 8-bit image lies a little beyond the nearest point, so a thin shell is undecided.
    is_clear = (distance > eps) | (distance < eps * (0.999 if norm == "linf" else 0.95))
    images, breakable = images[is_clear], distance[is_clear] < eps
    assert 5 < breakable.sum() < len(images) - 5
    for name, budget in (("cascade", None), ("autoattack", 101 * classes + 50)):
        assert (broken(name, runner, images, eps=eps, norm=norm, max_queries=budget)[0] == breakable).all(), name


class Rounding(nn.Module):
    def forward(self, images):
        return (images * 255).round() / 255


def test_the_cascade_notices_zero_gradients_and_ignores_the_scale_of_the_logits():
    images = pictures(12)
    usual, runs = broken("cascade", runner_for(convnet(classes=2)), images, eps=2 / 255)
    assert 2 < usual.sum() < 12 and max(run.queries for run in runs) < 300
    assert (broken("cascade", runner_for(convnet(classes=2, scale=1000)), images, eps=2 / 255)[0] == usual).all()

    masked = runner_for(nn.Sequential(Rounding(), convnet(classes=2)))
    found, runs = broken("cascade", masked, images[usual], eps=4 / 255)
    assert found.all() and "square" in {run.stage for run in runs}


def test_fab_and_rays_store_nothing_that_they_found_outside_the_bound():
    runner, images = runner_for(linear(3)), pictures(20) // 2 + 64
    for name, settings in (("fab", {"steps": 10}), ("rays", {"max_queries": 300})):
        found, runs = broken(name, runner, images, eps=2 / 255, **settings)
        assert 0 < found.sum() < 20
        assert np.abs(np.stack([run.adversarial for run in runs]).astype(int) - images).max() == 2
