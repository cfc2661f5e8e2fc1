"""What an attack can ask for, and the forms that it can be written in."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sweep.attacks.bim import Bim, BimSettings
from sweep.attacks.square import Square, SquareSettings
from sweep.errors import InputError
from sweep.methods import (
    BoundedSettings,
    Checkpoint,
    Ensemble,
    Feedback,
    GeneratorAttack,
    LabelOnlyAttack,
    Query,
    Stage,
    Threat,
    margin,
)
from sweep.testing import nets
from sweep.testing.checks import AttackChecks
from sweep.testing.harness import DEVICE, attack, pictures, runner_for, spied_on, succeeded, tasks_for


def answers_to(feedback, queries):
    """What a generator is told about each of its queries of the clean image."""
    told = []

    class Asking(GeneratorAttack):
        def run(self, cell, saved):
            for options in queries:
                told.append((yield Query(cell.clean, **options)))

    Asking.feedback = feedback
    runner = runner_for()
    (task,) = tasks_for(runner, pictures(1), Asking())
    (run,) = attack(Asking, runner, [task])
    assert (run.queries, run.stop_reason) == (len(queries), "converged")
    return told, task


def test_a_query_names_its_loss_and_an_attack_mixes_gradients_with_scores():
    def squared(logits, _):
        return logits.square().sum(dim=1)

    queries = [{"loss": margin, "rival": 4}, {"loss": squared}, {"loss": squared, "without_gradient": True}]
    (first, second, third), task = answers_to(Feedback.GRADIENTS, queries)
    image = (torch.tensor(task.clean) / 255).requires_grad_()
    logits = nets.convnet().eval()(image[None])[0]
    for answer, loss in ((first, logits[4] - logits[task.goal.label]), (second, logits.square().sum())):
        assert answer.loss == pytest.approx(loss.item(), abs=1e-4) and task.goal.label != 4
        torch.testing.assert_close(answer.gradient.cpu(), torch.autograd.grad(loss, image, retain_graph=True)[0])
        torch.testing.assert_close(answer.logits.cpu(), logits.detach())
    assert third.gradient is None and third.loss == pytest.approx(second.loss)


def test_an_attack_is_told_only_what_its_threat_model_allows():
    (scores,), (labels,) = (answers_to(feedback, [{}])[0] for feedback in (Feedback.SCORES, Feedback.LABELS))
    assert scores.logits.shape == (5,) and scores.gradient is None
    assert [name for name, value in vars(labels).items() if value is not None] == ["met"]


@given(st.sampled_from(["linf", "l2"]), st.floats(1 / 255, 1), st.floats(0.01, 300), st.integers(0, 99))
def test_a_rounded_image_has_8_bits_and_lies_inside_the_ball(norm, eps, spread, seed):
    threat, clean = Threat(norm, eps), torch.from_numpy(pictures(3, seed=seed)).to(DEVICE)
    levels = clean + spread * torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    rounded = threat.round(levels, clean)
    sizes = np.linalg.norm((rounded - clean).double().flatten(1).cpu(), 2 if norm == "l2" else np.inf, axis=1)
    assert (sizes <= eps * 255 + 1e-9).all() and torch.equal(rounded, rounded.round().clamp(0, 255))
    assert (rounded - threat.project(levels, clean)).abs().max() < 1
    assert torch.equal(threat.round(rounded, clean), rounded)


def test_rounding_fills_an_l2_ball_whose_values_are_below_a_level():
    clean = torch.full((1, 3, 12, 12), 128, dtype=torch.uint8)
    rounded = Threat("l2", 6 / 255).round(clean + torch.full(clean.shape, 6 / 432**0.5), clean)
    assert (rounded - clean).sum() == 36


@dataclass(frozen=True)
class Restarts(GeneratorAttack, BoundedSettings):
    """A restart is a loop around a phase."""

    feedback = Feedback.GRADIENTS

    def climb(self, cell, image):
        clean = cell.clean[None] * 255
        for _ in range(3):
            gradient = (yield Query(image[0] / 255, loss=margin)).gradient
            image = cell.threat.step(image, gradient[None], clean, np.array([self.eps * 255 / 1.7]))

    def run(self, cell, saved):
        while True:
            yield Checkpoint(saved)
            yield from self.climb(cell, cell.threat.random_start(cell.clean[None] * 255, cell.keys("start", 1)))


@dataclass(frozen=True)
class Mixed(Ensemble):
    """Chains a batched attack that keeps its last iterate, one that stops at the goal, and a generator."""

    def stages(self, goal):
        yield Stage(Bim, BimSettings(eps=self.eps, alpha=self.eps / 2, steps=2))
        while True:
            yield Stage(Square, SquareSettings(eps=self.eps, max_queries=30))
            yield Stage(Restarts, Restarts(eps=self.eps, max_queries=6))


class TestComposed(AttackChecks):
    @pytest.fixture(params=[Restarts, Mixed])
    def kind(self, request):
        return request.param


def test_an_ensemble_leaves_at_its_first_success_and_its_stages_have_their_own_draws():
    runner = runner_for()
    tasks = tasks_for(runner, pictures(4), Mixed(eps=32 / 255, max_queries=100))
    runs = attack(Mixed, runner, tasks)
    assert {(run.queries, run.stop_reason) for run in runs} == {(2, "goal")} and all(succeeded(runner, tasks, runs))

    runner, spy = spied_on(nets.Constant())
    (run,) = attack(Mixed, runner, tasks_for(runner, pictures(1), Mixed(max_queries=2 + 36 + 30)))
    squares = torch.cat(spy.seen)[[-66, -30]]
    assert (run.queries, run.stop_reason) == (68, "max_queries") and not torch.equal(*squares)


def test_a_stage_cannot_leave_the_ensembles_bound():
    class Wide(Ensemble):
        def stages(self, goal):
            yield Stage(Square, SquareSettings(eps=2 * self.eps))

    runner = runner_for()
    with pytest.raises(ValueError, match="keep to the ensemble's norm and eps"):
        attack(Wide, runner, tasks_for(runner, pictures(1), Wide()))


def test_the_checks_fail_an_attack_that_keeps_state_outside_its_checkpoint():
    class Forgetful(Restarts):
        def run(self, cell, saved):
            scale = 1
            while True:
                yield Checkpoint(saved)
                scale *= 0.99
                yield Query(
                    cell.image(
                        scale * self.eps * torch.tensor(cell.rng().choice([-1.0, 1], cell.clean.shape)).to(cell.clean)
                    )
                )

    Forgetful.feedback = Feedback.SCORES
    checks = AttackChecks()
    runner = runner_for(nets.InDouble(nets.convnet()))
    tasks = [
        dataclasses.replace(task, goal=dataclasses.replace(task.goal, tau=0.999))
        for task in checks.mixed_tasks(Forgetful, runner)
    ]
    checks.mixed_tasks = lambda *_: tasks
    with pytest.raises(AssertionError):
        checks.test_resuming_from_snapshots_changes_nothing(Forgetful, runner)


def returns_its_query(self, cell, saved):
    return Query(cell.clean)


def asks_in_numpy(self, cell, saved):
    yield Query(cell.clean.cpu().numpy())


def asks_in_levels(self, cell, saved):
    yield Query(cell.clean * 255)


def yields_a_phase(self, cell, saved):
    yield asks_in_levels(self, cell, saved)


def misspells(self, cell, saved):
    yield Query(cell.claen)


def stays_outside(self, cell, saved):
    while True:
        yield Query(1 - cell.clean)


def with_run(run, *bases):
    return dataclass(frozen=True)(type("Mine", bases or (GeneratorAttack, BoundedSettings), {"run": run}))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (returns_its_query, "must yield its queries"),
        (asks_in_numpy, "takes a tensor"),
        (asks_in_levels, r"in \[0, 1\]"),
        (yields_a_phase, "yield from"),
        (misspells, r"in test_contract.py, line \d+"),
    ],
)
def test_a_beginners_mistake_is_named(run, message):
    kind, runner = with_run(run), runner_for()
    with pytest.raises(Exception, match=message):
        attack(kind, runner, tasks_for(runner, pictures(1), kind()))


def test_an_attack_that_never_asks_within_its_bound_fails_instead_of_clearing_the_image():
    kind, runner = with_run(stays_outside), runner_for()
    (run,) = attack(kind, runner, tasks_for(runner, pictures(1), kind(max_queries=120)))
    assert "no image within its bound" in run.message
    with pytest.raises(InputError, match="give max_queries too"):
        kind(iterations=3)


def test_a_label_only_success_counts_even_if_it_was_never_kept():
    kind, runner = with_run(stays_outside, LabelOnlyAttack), runner_for()
    tasks = tasks_for(runner, pictures(3), kind(max_queries=40))
    assert sum(succeeded(runner, tasks, attack(kind, runner, tasks))) >= 2
