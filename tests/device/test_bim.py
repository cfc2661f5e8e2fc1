import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sweep.attacks.bim import BimSettings
from sweep.attacks.goals import Goal, Goals
from sweep.attacks.pgd import PgdSettings
from sweep.kernels.errors import CannotRun
from sweep.testing.harness import DEVICE, attack, pictures, runner_for, succeeded, tasks_for
from tests import nets


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_its_steps_agree_with_torchattacks(targeted, steps):
    torchattacks = pytest.importorskip("torchattacks")
    network, images = nets.convnet().eval(), pictures(8)
    runner = runner_for(network, fast=True)
    tasks = tasks_for(runner, images, BimSettings(alpha=2 / 255, steps=steps), targeted)
    peer = torchattacks.BIM(network, eps=8 / 255, alpha=2 / 255, steps=steps)
    if targeted:
        peer.set_mode_targeted_by_label(quiet=True)
    classes = torch.tensor([task.goal.target if targeted else task.goal.label for task in tasks])
    expected = (peer(torch.from_numpy(images).to(DEVICE) / 255, classes) * 255).round().cpu().numpy()
    ours = np.stack([run.adversarial for run in attack("bim", runner, tasks)])
    assert (ours == expected).mean() > 0.999


def test_pgd_starts_uniformly_within_the_bound():
    runner, images = runner_for(nets.Constant()), pictures(20).clip(8, 247)
    runs = attack("pgd", runner, tasks_for(runner, images, PgdSettings(steps=1)))
    noise = np.stack([run.adversarial for run in runs]).astype(int) - images
    shares = np.bincount(noise.ravel() + 8) / noise.size
    np.testing.assert_allclose(shares, [1 / 32, *[1 / 16] * 15, 1 / 32], atol=0.012)


def test_a_model_that_hides_its_gradient_is_an_error_and_not_robust():
    class Detached(nets.Spy):
        def forward(self, images):
            return self.network(images.detach())

    runner = runner_for(Detached(nets.convnet()))
    with pytest.raises(CannotRun, match="no gradient"):
        attack("bim", runner, tasks_for(runner, pictures(1), BimSettings()))


class Ripple(nn.Module):
    """Class 1 wins only in a narrow band of brightness, which large steps jump over and back across."""

    def forward(self, images):
        lead = 1 - ((images.mean(dim=(1, 2, 3)) * 255 - 131).abs() / 1.2)
        return torch.stack([-lead, lead], dim=1)


def plain_loop(network, clean, label, alpha, bound, steps):
    """Each rounded iterate after the first, with the other class's lead."""
    clean = torch.tensor(clean[None], dtype=torch.float32)
    levels, passed = clean, []
    for _ in range(steps):
        levels = levels.detach().requires_grad_()
        slope = torch.autograd.grad(nn.functional.cross_entropy(network(levels / 255), torch.tensor([label])), levels)[
            0
        ]
        levels = (levels + alpha * slope.sign()).clamp(clean - bound, clean + bound).clamp(0, 255).detach()
        logits = network(levels.round() / 255)[0]
        passed.append((levels.round()[0].numpy(), float(logits[1 - label] - logits[label])))
    return passed


@given(st.integers(120, 128), st.sampled_from([2, 3, 4, 5, 1.5, 2.25, 3.4]), st.integers(1, 9))
def test_the_result_is_the_last_iterate_or_else_the_strongest_success_on_the_way(grey, alpha, steps):
    runner, images = runner_for(Ripple()), np.full((1, 3, 12, 12), grey, dtype=np.uint8)
    (run,) = attack("bim", runner, tasks_for(runner, images, BimSettings(eps=16 / 255, alpha=alpha / 255, steps=steps)))
    passed = plain_loop(Ripple(), images[0], 0, alpha, 16, steps)
    expected = (
        passed[-1] if passed[-1][1] > 0 or max(lead for _, lead in passed) < 0 else max(passed, key=lambda p: p[1])
    )
    assert (run.steps, run.queries, run.trace[-1, 2]) == (steps, steps, expected[1] > 0)
    assert abs(int(run.adversarial.mean()) - 131) == abs(int(expected[0].mean()) - 131)
    assert run.trace[-1, 4] == pytest.approx(np.abs(run.adversarial.astype(int) - grey).max() / 255)


class Rivals(nn.Module):
    """Each of two wrong classes has its own half of the image. Raising both leaves neither confident."""

    def forward(self, images):
        top, bottom = (255 * half.mean(dim=(1, 2, 3)) - 128 for half in images.chunk(2, dim=2))
        return torch.stack([torch.ones_like(top), top, bottom - 0.1], dim=1)


def test_with_a_tau_it_climbs_one_wrong_class():
    runner, images = runner_for(Rivals()), np.full((1, 3, 12, 12), 128, dtype=np.uint8)
    tasks = tasks_for(runner, images, BimSettings(), tau=0.99)
    (run,) = attack("bim", runner, tasks)
    assert succeeded(runner, tasks, [run]) == [True]
    assert (run.adversarial[:, :6] == 136).all() and (run.adversarial[:, 6:] == 120).all()


@pytest.mark.parametrize("target", [None, 1])
def test_a_tie_is_no_success_and_a_masked_class_hides_none(target):
    logits = torch.tensor([[2.0, 2.0, 0], [2.0, 2.000001, 0], [2.0, 2.01, 0], [2.0, 2.01, -1e9]])
    goals = Goals.of([Goal(0, target)] * 4)
    assert goals.are_reached(logits).tolist() == goals.assess(logits).met.tolist() == [False, False, True, True]
