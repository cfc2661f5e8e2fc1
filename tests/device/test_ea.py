import numpy as np
import pytest
import torch

from sweep.attacks.base import Cells
from sweep.attacks.ea import ELITE, Ea, EaSettings, plan_generation
from sweep.attacks.threat import Threat
from sweep.testing.harness import attack, batcher_for, finish, pictures, runner_for, spied_on, tasks_for
from tests import nets


@pytest.mark.parametrize(
    ("variant", "sizes"), [("authors", [50, 55, 58, 59, 60, 60]), ("constant", [40, 40, 40, 40, 40, 40])]
)
def test_only_offspring_are_scored(variant, sizes):
    runner = runner_for(nets.Constant())
    (run,) = attack("ea", runner, tasks_for(runner, pictures(1), EaSettings(iterations=6, variant=variant)))
    assert (run.steps, run.stop_reason) == (6, "steps")
    assert run.queries == 1 + sum(size - ELITE for size in sizes)


def test_the_noise_moves_in_whole_steps_and_the_result_is_the_best_image_seen():
    (runner, spy), clean = spied_on(nets.convnet()), pictures(1).clip(8, 247)
    tasks = tasks_for(runner, clean, EaSettings(iterations=60), targeted=True, tau=1 - 1e-12)
    batcher = batcher_for("ea", runner, tasks)
    spy.seen.clear()
    (run,) = finish(batcher, tasks)
    seen = (torch.cat(spy.seen) * 255).round()
    assert set((seen - torch.from_numpy(clean)).unique().tolist()) == {-8, -6, -4, -2, 0, 2, 4, 6, 8}
    p_target = runner.plain(seen.to(runner.device) / 255).double().log_softmax(dim=1)[:, tasks[0].goal.target]
    np.testing.assert_array_equal(run.adversarial, seen[p_target.argmax().item()])


def planned(variant, count=3000):
    """The first generation of many cells whose individuals rank in slot order."""
    zeros = np.zeros(count, dtype=np.int64)
    clean = torch.zeros((1, 3, 32, 32), dtype=torch.uint8).expand(count, -1, -1, -1)
    cells = Cells(
        clean,
        Threat.join([Threat("linf", 8 / 255)] * count),
        None,
        np.arange(count, dtype=np.uint64),
        zeros,
        zeros,
        zeros,
        zeros,
    )
    tiny = Cells(clean[:, :1, :1, :1], cells.threat, None, cells.seed, zeros, zeros, zeros, zeros)
    return plan_generation(cells, Ea().start(tiny, [EaSettings(variant=variant)] * count))[0]


def test_the_authors_shuffle_favours_the_elite_as_pythons_does():
    import random

    random.seed(0)
    rows = [np.arange(30)[:, None] for _ in range(3000)]
    for each in [*rows, *rows]:
        random.shuffle(each)
    keep = planned("authors").parent[:, 20:50]
    assert (keep < ELITE).mean() == pytest.approx((np.array(rows) < ELITE).mean(), abs=0.01)
    assert (keep == 0).mean() == pytest.approx((np.array(rows) == 0).mean(), abs=0.015)


def test_mutation_sizes_follow_their_beta_distribution():
    draws = planned("constant").draws
    assert not draws[:, :ELITE].any() and not draws[:, ELITE:20, 1].any()
    assert (draws[:, 20:40] == draws[:, ELITE : ELITE + 1, :1]).all()
    assert draws[:, ELITE, 0].mean() == pytest.approx(3072 / 62 - 0.5, rel=0.05)


@pytest.mark.parametrize(("variant", "swaps"), [("authors", False), ("constant", True)])
def test_crossover_is_a_copy_or_a_swap(variant, swaps):
    generation = planned(variant, 100)
    cell, child = np.nonzero(generation.box[..., 3] * generation.box[..., 4])
    assert len(cell) and (child >= ELITE).all()
    np.testing.assert_array_equal(
        generation.box[cell, generation.donor[cell, child]], generation.box[cell, child] * swaps
    )
