"""Behind a random defense, gradients are means over draws and verdicts are votes. A linear model says what is right."""

from statistics import NormalDist

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sweep.attacks import ATTACKS
from sweep.attacks.goals import Goal
from sweep.defenses.chain import Chain
from sweep.defenses.randomised import Noise, ResizePad
from sweep.engine.batcher import Batcher
from sweep.engine.judge import judge
from sweep.engine.messages import JudgeTask
from sweep.testing import nets
from sweep.testing.harness import DEVICE, essence, finish, logits_of, pictures, runner_for, settings_for, tasks_for
from tests.device.test_ensembles import linear

SIGMA = 0.03


def through(defense, name, runner, tasks, capacity=None):
    batcher = Batcher(ATTACKS[name], runner, defense=defense)
    batcher.capacity = capacity or batcher.capacity
    batcher.waiting.extend(tasks)
    return finish(batcher, tasks)


def verdicts(runner, defense, tasks, images):
    asked = [JudgeTask(t.key, t.clean, (defense,), image, t.goal) for t, image in zip(tasks, images, strict=True)]
    return [own for (own,), _ in judge(runner, asked)]


def share_wrong(runner, tasks, images, helped_by=0.0):
    """In closed form: of two classes, the share of noisy draws that the wrong one wins."""
    weights, logits = runner.network[1].weight.cpu(), logits_of(runner, images)
    lead = np.array([(own[1 - t.goal.label] - own[t.goal.label]).item() for t, own in zip(tasks, logits, strict=True)])
    gap = weights[0] - weights[1]
    lead += helped_by * gap.abs().sum().item()
    return np.vectorize(NormalDist(0, SIGMA * gap.norm().item()).cdf)(lead)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("pgd", {"eot": 2}), ("apgd", {"steps": 10, "eot": 2}), ("autoattack", {"eot": 1, "max_queries": 400})],
)
def test_successes_are_the_images_that_most_draws_can_be_made_to_get_wrong(name, settings):
    runner, images = runner_for(linear(2)), pictures(60) // 2 + 64
    tasks = tasks_for(runner, images, ATTACKS[name].settings(eps=2 / 255, **settings))
    runs = through(Noise(SIGMA), name, runner, tasks)
    found = np.array([each.success for each in verdicts(runner, Noise(SIGMA), tasks, [r.adversarial for r in runs])])
    best = share_wrong(runner, tasks, images, helped_by=2 / 255)
    # Some can be broken for most draws but never for all, and some get many lucky draws but never most.
    assert ((best > 0.75) & (best < 0.9)).any() and ((best > 0.05) & (best < 0.25)).any()
    assert found[best > 0.75].all() and not found[best < 0.25].any()
    assert all(won for won, run in zip(found, runs, strict=True) if run.stop_reason == "goal")


def test_a_lucky_draw_does_not_stop_an_attack_on_scores():
    runner, images = runner_for(linear(2)), pictures(30) // 2 + 64
    tasks = tasks_for(runner, images, settings_for("square", 100, eps=1 / 255))
    runs = through(Noise(SIGMA), "square", runner, tasks)
    share = share_wrong(runner, tasks, [run.adversarial for run in runs])
    assert ((share > 0.1) & (share < 0.5)).sum() > 3
    assert all(run.stop_reason == "max_queries" for run, own in zip(runs, share, strict=True) if own < 0.6)


def test_with_no_attack_an_image_keeps_its_clean_verdict():
    runner, images, defense = runner_for(linear(2)), pictures(80) // 2 + 64, Noise(0.1)
    tasks = tasks_for(runner, images, None)
    clean = [own.predicted for (own,), _ in judge(runner, [JudgeTask("", each, (defense,)) for each in images])]
    unchanged = verdicts(runner, defense, tasks[::-1], images[::-1])[::-1]
    assert [each.success for each in unchanged] == [own != t.goal.label for own, t in zip(clean, tasks, strict=True)]
    one_draw = runner.plain(defense.draw(torch.from_numpy(images).to(DEVICE) / 255, np.arange(80, dtype=np.uint64)))
    plain = logits_of(runner, images).argmax(dim=1)
    assert 2 * (torch.tensor(clean) != plain).sum() < (one_draw.argmax(dim=1).cpu() != plain).sum()


class Dice(torch.nn.Module):
    """Under noise on a grey image, it gives class 0 with a chance of 0.4, and each other class with 0.3."""

    def forward(self, images):
        edges = [0.5 + SIGMA * NormalDist().inv_cdf(share) for share in (0.4, 0.7)]
        return torch.nn.functional.one_hot(sum((images[:, 0, 0, 0] > edge).long() for edge in edges), 3).float()


def test_a_label_that_leads_but_loses_most_draws_is_broken():
    images = pictures(40)
    images[:, 0, 0, 0] = 127
    asked = [JudgeTask("", each, (Noise(SIGMA),), each, Goal(0)) for each in images]
    assert sum(own.success for (own,), _ in judge(runner_for(Dice()), asked)) >= 38


@pytest.mark.parametrize("name", ["pgd", "square", "hopskipjump", "cascade"])
def test_batch_mates_change_no_draw(name):
    runner, defense = runner_for(nets.InDouble(nets.convnet())), Chain((Noise(0.01), ResizePad()))
    tasks = tasks_for(runner, pictures(4), settings_for(name, 5 if name == "pgd" else 60, eps=2 / 255, eot=3))
    alone = through(defense, name, runner, tasks[::-1], capacity=1)[::-1]
    assert list(map(essence, through(defense, name, runner, tasks))) == list(map(essence, alone))


@given(st.integers(0, 2**63), st.integers(1, 40), st.integers(1, 40), st.floats(0.05, 1))
def test_resize_pad_is_a_nearest_neighbour_resize_on_black(key, height, width, smallest):
    image = torch.arange(1.0, height * width + 1, device=DEVICE).view(1, 1, height, width)
    drawn = ResizePad(smallest).draw(image, np.array([key], dtype=np.uint64))[0, 0]
    kept = drawn[drawn.any(dim=1)][:, drawn.any(dim=0)]
    assert smallest * height - 0.5 <= len(kept) <= height and kept.all()
    rows, columns = (torch.arange(new) * old // new for old, new in zip((height, width), kept.shape, strict=True))
    assert torch.equal(kept, image[0, 0][rows][:, columns])
