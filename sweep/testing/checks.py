"""What must hold for any attack. Subclass `AttackChecks` in a pytest file, under a name that starts with Test."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch

from sweep.attacks.base import AttackKind, Feedback
from sweep.attacks.ensemble import Ensemble
from sweep.attacks.settings import ROUNDING_QUERIES
from sweep.engine.messages import AttackRun, AttackTask, Failure
from sweep.images.pixels import Shape
from sweep.kernels.execution import Runner
from sweep.plugins import load_method
from sweep.testing import nets
from sweep.testing.harness import (
    attack,
    batcher_for,
    essence,
    finish,
    pictures,
    runner_for,
    settings_for,
    spied_on,
    succeeded,
    tasks_for,
)

_UNREACHABLE = 1 - 1e-15


class AttackChecks:
    factory: ClassVar[str]  # "file.py:Class", relative to the test's file
    other_settings: ClassVar[dict[str, Any]] = {}  # for cells that share a batch with those on the defaults

    @pytest.fixture
    def kind(self, request: pytest.FixtureRequest) -> type[AttackKind]:
        file, _, symbol = self.factory.rpartition(":")
        return load_method("attack", Path(request.path).parent / file, symbol, symbol)

    @pytest.fixture
    def runner(self) -> Runner:
        return runner_for(nets.InDouble(nets.convnet()))

    def mixed_tasks(self, kind: type[AttackKind], runner: Runner) -> list[AttackTask]:
        images, budget = pictures(6, seed=1), _budget_of(kind, 400)
        first = tasks_for(runner, images, settings_for(kind, budget, eps=4 / 255, step=0.05), targeted=True)
        second = tasks_for(runner, images, settings_for(kind, budget * 3 // 4, eps=0.02, **self.other_settings))
        return [*first[::2], *second[1::2]]

    @pytest.mark.parametrize("targeted", [False, True])
    @pytest.mark.parametrize("scale", [10, 10_000])
    def test_it_succeeds_whatever_the_scale_of_the_logits(
        self, kind: type[AttackKind], targeted: bool, scale: float
    ) -> None:
        runner = runner_for(nets.convnet(scale=scale))
        tasks = tasks_for(runner, pictures(6), settings_for(kind, _budget_of(kind, 3000), eps=32 / 255), targeted)
        runs = attack(kind, runner, tasks)
        verdicts = succeeded(runner, tasks, runs)
        assert sum(verdicts) >= 5
        assert all(
            won for won, run in zip(verdicts, runs, strict=True) if run.stop_reason == "goal" or run.trace[-1:, 2].any()
        )

    @pytest.mark.parametrize("budget", [1, 7, 100])
    def test_a_spy_counts_the_queries_that_the_engine_reports(self, kind: type[AttackKind], budget: int) -> None:
        runner, spy = spied_on(nets.convnet())
        tasks = tasks_for(
            runner,
            pictures(3),
            settings_for(kind, budget),
            tau=None if kind.feedback is Feedback.LABELS else _UNREACHABLE,
        )
        batcher = batcher_for(kind, runner, tasks, [runner_for()] * (kind.feedback is Feedback.TRANSFER))
        spy.seen.clear()
        runs = finish(batcher, tasks)
        if kind.feedback is Feedback.TRANSFER:
            assert not spy.seen and [(run.queries, run.steps) for run in runs] == [(0, budget)] * 3
            return
        seen = torch.cat(spy.seen)
        assert len(seen) == sum(run.queries for run in runs) == batcher.oracle.queries
        least = [1 if run.stop_reason == "goal" else budget - ROUNDING_QUERIES for run in runs]
        assert all(low <= run.queries <= budget for low, run in zip(least, runs, strict=True))
        assert kind.feedback is Feedback.LABELS or [run.queries for run in runs] == [budget] * 3
        assert 0 <= seen.min() <= seen.max() <= 1

    @pytest.mark.parametrize("eps", [0.03, 1 / 255, 8 / 255, 0.4, 1.0])
    def test_it_asks_only_within_its_bound_and_ends_there(self, kind: type[AttackKind], eps: float) -> None:
        if not hasattr(kind.settings, "eps"):
            pytest.skip("it has no bound")
        runner, spy = spied_on(nets.convnet())
        settings = settings_for(kind, _budget_of(kind, 150), eps=eps)
        (task,) = tasks_for(
            runner, pictures(1), settings, tau=None if kind.feedback is Feedback.LABELS else _UNREACHABLE
        )
        batcher = batcher_for(kind, runner, [task])
        spy.seen.clear()
        (run,) = finish(batcher, [task])
        assert not isinstance(run, Failure), run.message
        assert run.adversarial.dtype == np.uint8
        order = 2 if settings.threat.is_l2.all() else np.inf
        moved = np.linalg.norm((run.adversarial.astype(int) - task.clean).ravel(), order) / 255
        # A search from outside may never come nearer than the clean image.
        assert moved <= settings.eps and (moved > 0 or kind.leaves_the_ball)
        assert run.trace[:, 4].max(initial=0) <= settings.eps + 1e-6
        if kind.for_settings(settings).asks_8_bit_images:
            asked = torch.cat(spy.seen).numpy() * 255 - task.clean
            assert np.abs(asked - asked.round()).max() < 1e-3 and np.abs(asked).round().max() / 255 <= settings.eps

    def test_batch_mates_and_order_change_nothing(self, kind: type[AttackKind], runner: Runner) -> None:
        tasks = self.mixed_tasks(kind, runner)
        alone = [attack(kind, runner, [task])[0] for task in tasks]
        _assert_same(attack(kind, runner, tasks), alone)
        # With room for two, cells of different ages share a batch.
        batcher = batcher_for(kind, runner, tasks[::-1])
        batcher.capacity = 2
        _assert_same(finish(batcher, tasks), alone)

    def test_resuming_from_snapshots_changes_nothing(self, kind: type[AttackKind], runner: Runner) -> None:
        tasks = self.mixed_tasks(kind, runner)
        unbroken, left, resumed = attack(kind, runner, tasks), tasks, 0
        ended: dict[str, Any] = {}
        while left:
            batcher = batcher_for(kind, runner, left)
            for _ in range(3 + resumed):
                ended |= {task.key: run for task, run in batcher.run(1e-9)}
            saved = batcher.release(len(batcher))
            left = [
                dataclasses.replace(task, snapshot=saved[task.key] or task.snapshot)
                for task in left
                if task.key in saved
            ]
            resumed += sum(snapshot is not None for snapshot in saved.values())
        assert resumed
        _assert_same([ended[task.key] for task in tasks], unbroken)

    def test_a_damaged_snapshot_restarts_its_cell(self, kind: type[AttackKind], runner: Runner) -> None:
        tasks = self.mixed_tasks(kind, runner)[:2]
        damaged = [dataclasses.replace(task, snapshot=b"cut sho") for task in tasks]
        _assert_same(attack(kind, runner, damaged), attack(kind, runner, tasks))

    @pytest.mark.parametrize(("shape", "classes"), [((1, 28, 28), 10), ((3, 17, 31), 2), ((1, 1, 2), 2)])
    def test_it_runs_on_odd_shapes(self, kind: type[AttackKind], shape: Shape, classes: int) -> None:
        runner = runner_for(nets.convnet(shape[0], classes), shape)
        tasks = tasks_for(runner, pictures(4, shape), settings_for(kind, _budget_of(kind, 600), eps=0.25))
        runs = attack(kind, runner, tasks)
        assert all(run.adversarial.shape == shape and not np.isnan(run.trace).any() for run in runs)
        assert any(succeeded(runner, tasks, runs)) or shape == (1, 1, 2)

    @pytest.mark.parametrize("targeted", [False, True])
    def test_a_constant_model_ends_it_within_budget(self, kind: type[AttackKind], targeted: bool) -> None:
        runner, budget = runner_for(nets.Constant()), _budget_of(kind, 1000)
        tasks = tasks_for(runner, pictures(2), settings_for(kind, budget), targeted)
        runs = attack(kind, runner, tasks)
        assert all(run.queries <= budget for run in runs)
        assert not any(succeeded(runner, tasks, runs))

    def test_nan_logits_fail_their_own_cell_only(self, kind: type[AttackKind]) -> None:
        runner, images = runner_for(nets.Fragile()), pictures(3)
        images[1, :, 0] = 254 if kind.leaves_the_ball else 255
        tasks = tasks_for(runner, images, settings_for(kind, _budget_of(kind, 300), step=0.05), tau=_UNREACHABLE)
        if kind.feedback is Feedback.LABELS:
            tasks[1].start = images[1] - (images[1] > 0)
        runs = attack(kind, runner, tasks)
        assert [isinstance(run, Failure) for run in runs] == [False, True, False]
        assert "NaN" in runs[1].message

    def test_the_trace_only_improves_and_ends_at_the_result(self, kind: type[AttackKind], runner: Runner) -> None:
        if kind.feedback is Feedback.TRANSFER:
            pytest.skip("it makes no query, and so has no trace")
        tasks = tasks_for(runner, pictures(2), settings_for(kind, _budget_of(kind, 500)), targeted=True)
        for task, run in zip(tasks, attack(kind, runner, tasks), strict=True):
            queries, score, met, l2, _ = run.trace.T
            assert (np.diff(queries) > 0).all() and queries[-1] == run.queries
            assert (np.diff(met) >= 0).all(), "a success was lost"
            assert ((score[1:] >= score[:-1]) | (np.diff(met) > 0)).all(), "the best score fell"
            assert bool(met[-1]) == succeeded(runner, [task], [run])[0]
            if kind.feedback is Feedback.LABELS:
                assert (np.diff(l2[met > 0]) <= 0).all()
            assert l2[-1] == pytest.approx(np.linalg.norm(run.adversarial.astype(int) - task.clean) / 255)


def _budget_of(kind: type[AttackKind], queries: int) -> int:
    return 8 if kind.feedback in (Feedback.GRADIENTS, Feedback.TRANSFER) and not issubclass(kind, Ensemble) else queries


def _assert_same(runs: list[AttackRun], expected: list[AttackRun]) -> None:
    assert list(map(essence, runs)) == list(map(essence, expected))
