"""The GPU's branches, without a GPU: they keep CUDA's rules, and a round's cost does not grow with its cells."""

import pytest
import torch

from sweep.attacks import ATTACKS
from sweep.attacks.generators import GeneratorAttack
from sweep.defenses.base import NoDefense
from sweep.engine.judge import judge
from sweep.engine.messages import JudgeTask
from sweep.testing import harness
from sweep.testing.harness import batcher_for, pictures, runner_for, settings_for, tasks_for
from tests.device.simulated import CUDA, simulated_gpu

pytestmark = pytest.mark.skipif(harness.DEVICE.type != "cpu", reason="the other tests are running on a GPU")


@pytest.fixture
def counts(monkeypatch):
    monkeypatch.setattr(harness, "DEVICE", CUDA)
    with simulated_gpu() as counts:
        yield counts


def test_the_simulation_refuses_what_cuda_does(counts):
    there = torch.ones(3, device="cuda")
    assert there.is_cuda and (there * 2)[:1].is_cuda and not there.cpu().is_cuda
    assert counts == {"launches": 2, "synchronisations": 1}
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        there.sum().item()


def whole_cells(name, runner, count, budget=8):
    """Runs cells to their ends, with one snapshot each and their verdicts. Gives the rounds that it took."""
    tasks = tasks_for(runner, pictures(1).repeat(count, axis=0), settings_for(name, budget, eps=1 / 255))
    batcher = batcher_for(name, runner, tasks)
    batcher.capacity, ended = count, []
    while batcher.rounds < 2 and len(batcher):
        ended += batcher.run(1e-9)
    batcher.snapshots(batcher.running)
    ended += batcher.run(float("inf"))
    judge(runner, [JudgeTask("", t.clean, (NoDefense(),), run.adversarial, t.goal, run.logits) for t, run in ended])
    assert len(ended) == count and all(run.backend.startswith(("cuda-graph", "torch")) for _, run in ended)
    return batcher.rounds


@pytest.mark.parametrize("name", ATTACKS)
def test_more_cells_cost_a_batched_attack_no_more_waiting(name, counts, caplog):
    runner, waits = runner_for(fast=True), []
    for count in (2, 2, 24, 24):
        before = counts["synchronisations"]
        rounds = whole_cells(name, runner, count)
        waits.append((counts["synchronisations"] - before) / rounds)
    assert not caplog.text
    # A generator makes each of its cell's decisions on the host.
    assert waits[3] < (waits[1] * 1.5 + 3 if not issubclass(ATTACKS[name], GeneratorAttack) else waits[1] + 3 * 22)
