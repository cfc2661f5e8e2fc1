"""Reduced precision costs an attack nothing, and back ends are chosen by their speed and remembered."""

import dataclasses
import time

import numpy as np
import pytest
import torch

from sweep.engine import oracle
from sweep.kernels.backends import Forms
from sweep.kernels.choosing import Chooser
from sweep.kernels.execution import Runner
from sweep.testing.harness import (
    DEVICE,
    attack,
    batcher_for,
    essence,
    pictures,
    runner_for,
    settings_for,
    succeeded,
    tasks_for,
)
from tests import nets
from tests.rough import pretend_reduced_precision


def both(name, settings, count=24):
    runner = runner_for(fast=True)
    tasks = tasks_for(runner, pictures(count), settings)
    return runner, tasks, *(attack(name, runner, tasks, precision=each) for each in ("float32", "auto"))


@pytest.mark.parametrize("name", ["square", "simba"])
def test_screened_scores_lead_to_the_very_same_decisions(name, monkeypatch):
    pretend_reduced_precision(monkeypatch, size=1e-4)
    monkeypatch.setattr(oracle, "WARM_UP_ROUNDS", 16)
    runner, tasks, exact, auto = both(name, settings_for(name, 150, eps=4 / 255, step=0.02, area=0.3))
    assert [(run.queries, run.stop_reason) for run in auto] == [(run.queries, run.stop_reason) for run in exact]
    won = succeeded(runner, tasks, exact)
    assert any(won) and all(
        np.array_equal(a.adversarial, b.adversarial) for a, b, own in zip(exact, auto, won, strict=True) if own
    )
    assert {run.precision for run in auto} == {"float32", "bfloat16"} and {run.precision for run in exact} == {
        "float32"
    }


def test_a_short_attack_on_scores_builds_no_second_back_end():
    runner, _, _, auto = both("square", settings_for("square", 150, eps=1 / 255), count=4)
    assert max(run.queries for run in auto) == 150 and [*runner.backends] == [("scores", "float32")]


@pytest.mark.parametrize("name", ["square", "ea", "mga", "fab"])
def test_errors_as_large_as_the_differences_keep_an_attack_in_float32(name, monkeypatch):
    pretend_reduced_precision(monkeypatch, size=0.5)
    monkeypatch.setattr(oracle, "WARM_UP_ROUNDS", 16)
    *_, exact, auto = both(name, settings_for(name, 60, eps=1 / 255), count=4)
    assert {run.precision for run in auto} == {"float32"} and [*map(essence, auto)] == [*map(essence, exact)]


@pytest.mark.parametrize("name", ["pgd", "apgd", "cascade"])
@pytest.mark.parametrize("bias", [-0.3, 0.3])
def test_rough_logits_neither_hide_a_success_nor_end_a_search(name, bias, monkeypatch, caplog):
    pretend_reduced_precision(monkeypatch, size=0.0, bias=bias, claimed=0.15)
    runner, tasks, exact, auto = both(name, settings_for(name, 10 if name == "pgd" else 60, eps=3 / 255), count=40)
    won = succeeded(runner, tasks, auto)
    assert won == succeeded(runner, tasks, exact) and 3 < sum(won) < 37 and not caplog.text
    assert name == "pgd" or [run.stop_reason == "goal" for run in auto] == won
    assert "bfloat16" in {run.precision for run in auto}


def test_a_precision_that_is_far_worse_than_it_seemed_is_given_up(monkeypatch, caplog):
    pretend_reduced_precision(monkeypatch, size=0.0, bias=5.0, claimed=0.01)
    *_, exact, auto = both("pgd", settings_for("pgd", 5, eps=1 / 255), count=6)
    assert "bfloat16 is no longer used" in caplog.text and {run.precision for run in auto} == {"float32"}
    assert [*map(essence, auto)] == [*map(essence, exact)]


def test_a_snapshot_in_reduced_precision_is_resumed_only_by_auto(monkeypatch):
    runner = runner_for(fast=True)
    (task,) = tasks_for(runner, pictures(1), settings_for("pgd", 30, eps=1 / 255), tau=1 - 1e-12)
    with monkeypatch.context() as patch:
        pretend_reduced_precision(patch)
        batcher = batcher_for("pgd", runner_for(fast=True), [task], precision="auto")
        while batcher.rounds < 10:
            batcher.run(1e-9)
    resumed = dataclasses.replace(task, snapshot=batcher.release(1)[task.key])
    for precision, expected, queries in (("auto", "bfloat16", 20), ("float32", "float32", 30)):
        runner.backends["gradients", "auto"] = None  # as on a machine that has no reduced precision
        batcher = batcher_for("pgd", runner, [resumed], precision=precision)
        ((_, run),) = batcher.run(float("inf"))
        assert (run.precision, batcher.oracle.queries) == (expected, queries)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["square", "apgd"])
def test_a_named_precision_is_used_and_its_stops_hold_in_float32(name, precision):
    runner = runner_for(fast=True)
    tasks = tasks_for(runner, pictures(12), settings_for(name, 40, eps=8 / 255))
    runs = attack(name, runner, tasks, precision=precision)
    won = succeeded(runner, tasks, runs)
    assert [run.stop_reason == "goal" for run in runs] == won and any(won)
    assert precision in {run.precision for run in runs}


def test_the_fastest_form_wins_and_later_runs_time_nothing(tmp_path, monkeypatch):
    def dawdling(forms, name, *rest):
        def forward(images):
            end = time.thread_time() + 2e-3 * len(images)
            while time.thread_time() < end and not name.endswith("channels-first"):
                pass
            return form(images)

        form = build(forms, name, *rest)
        return forward

    def chosen():
        return Runner(nets.convnet(), torch.rand(3, 12, 12).to(DEVICE), exported=tmp_path / "toy.onnx").scores

    build = Forms._build
    monkeypatch.setattr(Forms, "_build", dawdling)
    first = chosen()
    assert first.name.endswith("channels-first")
    with monkeypatch.context() as patch:
        patch.delattr(Chooser, "_seconds")
        assert dataclasses.replace(chosen(), forward=first.forward) == first
    next(tmp_path.glob("*.json")).write_text("{")
    assert chosen().name == first.name


@pytest.mark.skipif(DEVICE.type != "cpu", reason="OpenVINO runs only on the CPU")
def test_a_backward_pass_that_is_slightly_wrong_is_used_in_no_precision(monkeypatch):
    rules = pytest.importorskip("sweep.kernels.backward_graph")._RULES
    assert runner_for(fast=True).gradients.name == "openvino"
    monkeypatch.setitem(rules, "Reshape", lambda node, g, rule=rules["Reshape"]: rule(node, g * np.float32(1.05)))
    monkeypatch.setattr(Forms, "native_precisions", lambda _: ["bfloat16"])
    runner = runner_for(fast=True)
    assert "openvino" not in {runner.backend("gradients", each).name for each in ("float32", "auto", "bfloat16")}


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: x.data, torch.no_grad()(lambda x: x * 1)])
def test_a_straight_through_estimator_keeps_the_modules_own_gradient(cut):
    class Clamping(nets.Spy):
        def forward(self, images):
            return self.network(images + cut(images.clamp(max=0.999) - images))

    assert runner_for(Clamping(nets.convnet()), fast=True).backend("gradients", "auto").name == "torch"
