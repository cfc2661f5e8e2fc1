"""What is particular to SimBA, Square, MGAAttack, HopSkipJump and the boundary attack."""

import dataclasses

import numpy as np
import pytest
import scipy.fft
import torch
from torch import nn

from sweep.attacks.boundary import Boundary
from sweep.attacks.hopskipjump import HopSkipJump
from sweep.attacks.mga import MgaSettings
from sweep.attacks.simba import SimbaSettings
from sweep.attacks.square import SquareSettings
from sweep.kernels.draws import GOLDEN_RATIO, mix64
from sweep.kernels.noise import _words_with_torch, random_signs, random_uniform, random_words, upsampled
from sweep.testing.harness import (
    DEVICE,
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
from tests import nets

GREY = np.full((1, 3, 12, 12), 128, dtype=np.uint8)


def spied(name, network, images, settings, tau=None, surrogates=()):
    """The run, and every image that the model saw, in levels."""
    runner, spy = spied_on(network, images[0].shape)
    tasks = tasks_for(runner, images, settings, tau=tau)
    batcher = batcher_for(name, runner, tasks, surrogates)
    spy.seen.clear()
    return finish(batcher, tasks)[0], torch.cat(spy.seen).double().numpy() * 255


class Plane(nn.Module):
    """Class 1 lies beyond a plane at an L2 distance `gap` from grey."""

    def __init__(self, normal, gap):
        super().__init__()
        self.register_buffer("normal", torch.tensor(normal / np.linalg.norm(normal), dtype=torch.float32).flatten())
        self.gap = gap

    def forward(self, images):
        height = (images.flatten(1) - 128 / 255) @ self.normal - self.gap
        return 10 * torch.stack([-height, height], dim=1)


@pytest.mark.parametrize("seed", range(8))
def test_upsampled_noise_is_torchs_bilinear_resize(seed):
    draws = np.random.default_rng(seed)
    count, channels, *coarse = [*draws.integers(1, 5, 2).tolist(), *draws.integers(1, 2 + 2 * seed, 2).tolist()]
    shape = torch.Size([channels, *(side + int(draws.integers(1, 40)) for side in coarse)])
    noise = torch.from_numpy(draws.normal(size=(count, channels, *coarse))).float()
    expected = torch.nn.functional.interpolate(noise, shape[1:], mode="bilinear")
    torch.testing.assert_close(upsampled(noise.to(DEVICE), shape).cpu(), expected)


def test_device_noise_is_splitmix_and_has_no_pattern():
    keys, like = mix64(np.arange(300, dtype=np.uint64)), torch.empty(0, device=DEVICE)
    expected = mix64(keys[:, None] + np.arange(5, dtype=np.uint64) * GOLDEN_RATIO)
    for words in (random_words, _words_with_torch):
        np.testing.assert_array_equal(words(keys, 5, like).cpu().numpy().view(np.uint64), expected)
    signs = random_signs(keys, (3, 17, 31), like).flatten(1).cpu().numpy()
    assert set(np.unique(signs)) == {-1, 1}
    assert np.abs(np.corrcoef(signs) - np.eye(300)).max() < 0.13
    assert np.abs(np.corrcoef(signs.T) - np.eye(1581)).max() < 0.32
    assert random_uniform(keys, (999,), like).std().item() == pytest.approx(12**-0.5, abs=0.002)


@pytest.mark.parametrize("shape", [(3, 12, 12), (1, 7, 10)])
def test_simba_walks_the_dct_basis_in_block_order_and_then_again(shape):
    size, grey = np.prod(shape), np.full((1, *shape), 128, dtype=np.uint8)
    run, seen = spied("simba", nets.Constant(), grey, SimbaSettings(step=0.2, iterations=size + 3, stride=3))
    assert (run.queries, run.stop_reason) == (1 + 2 * (size + 3), "steps")
    coefficients = scipy.fft.dctn((seen[1:] - 128) / 255, axes=(2, 3), norm="ortho").reshape(-1, 2, size)
    order = np.abs(coefficients[:, 0]).argmax(axis=1)
    np.testing.assert_allclose(coefficients, np.eye(size)[order][:, None] * [[-0.2], [0.2]], atol=1e-5)
    assert sorted(order[:size]) == list(range(size)) and list(order[size:]) == list(order[:3])
    band = np.maximum(np.max(np.unravel_index(order[:size], shape)[1:], axis=0) - 1, 0) // 3
    assert (np.diff(band) >= 0).all()


def test_simba_asks_the_second_sign_only_when_the_first_fails():
    settings = SimbaSettings(step=0.1, basis="pixel", iterations=30)
    downhill, seen = spied("simba", Plane(-np.ones(432), 9), GREY, settings)
    uphill, _ = spied("simba", Plane(np.ones(432), 9), GREY, settings)
    assert (downhill.queries, uphill.queries) == (31, 61)
    assert (np.abs(np.diff(seen, axis=0)) > 1).sum(axis=(1, 2, 3)).tolist() == [1] * 30


def test_square_paints_stripes_and_then_shrinking_squares_that_always_change_something():
    grey = np.full((1, 3, 40, 40), 128, dtype=np.uint8)
    _, seen = spied("square", nets.Constant(), grey, SquareSettings(eps=8 / 255, max_queries=1000, area=0.25))
    noise = np.rint(seen) - 128
    assert set(np.unique(noise)) == {-8, 8} and (noise[0] == noise[0][:, :1]).all()
    heights = (noise[1:] != noise[0]).any(axis=(1, 3)).sum(axis=1)
    halvings = np.searchsorted([1, 5, 20, 50, 100, 200, 400, 600, 800], np.arange(999))
    np.testing.assert_array_equal(heights, np.rint(np.sqrt(0.25 / 2**halvings * 1600)))


def test_mga_crosses_over_and_mutates_at_its_rates():
    grey = np.full((1, 3, 100, 100), 128, dtype=np.uint8)
    for crossover, mutation in ((0.7, 0.001), (1.0, 0.05)):
        settings = MgaSettings(max_queries=6, crossover_rate=crossover, mutation_rate=mutation)
        signs = np.sign(spied("mga", nets.Constant(), grey, settings)[1] - 128).reshape(6, -1)
        loser, winner = np.sort(signs[:5] @ signs[5] / signs.shape[1])[-2:]
        assert (winner, loser) == pytest.approx(np.array([crossover, 1 - crossover]) * (1 - 2 * mutation), abs=0.02)


def test_mga_starts_from_its_surrogates_whose_passes_are_not_queries():
    normal, settings = np.random.default_rng(0).normal(size=432), MgaSettings(surrogates=("near",))
    surrogate = runner_for(Plane(normal, 1))
    run, seen = spied("mga", Plane(normal, 0.7), GREY, settings, surrogates=[surrogate])
    assert (run.stop_reason, run.queries, len(seen)) == ("goal", 5, 5)
    np.testing.assert_array_equal(run.adversarial.ravel(), 128 + 12 * np.sign(normal))
    assert spied("mga", Plane(normal, 0.7), GREY, MgaSettings())[0].queries > 200


def test_mga_resumes_in_the_middle_of_its_transfer():
    runner, surrogates = runner_for(fast=True), [runner_for(Plane(np.arange(432.0) - 200, 1))]
    (task,) = tasks_for(runner, GREY, MgaSettings(surrogates=("near",), max_queries=40, eps=0.01), tau=0.999)
    task.goal = dataclasses.replace(task.goal, label=0)
    batcher = batcher_for("mga", runner, [task], surrogates)
    for _ in range(8):
        batcher.run(1e-9)
    assert batcher.oracle.queries == 0
    resumed = dataclasses.replace(task, snapshot=batcher.release(1)[task.key])
    assert essence(*attack("mga", runner, [resumed], surrogates)) == essence(*attack("mga", runner, [task], surrogates))


@pytest.mark.parametrize(
    ("name", "settings", "slack"),
    [
        ("hopskipjump", HopSkipJump(max_queries=5000), 1.15),
        ("hopskipjump", HopSkipJump(max_queries=8000, norm="linf"), 1.25),
        ("boundary", Boundary(max_queries=25_000), 1.25),
    ],
)
def test_label_only_attacks_come_near_the_closed_form_distance_to_a_plane(name, settings, slack):
    normal, gap = np.random.default_rng(0).normal(size=432), 0.6
    runner = runner_for(Plane(normal, gap))
    tasks = tasks_for(runner, GREY, settings)
    tasks[0].start = (
        (128 + 60 * np.sign(normal + np.random.default_rng(1).normal(size=432) * 3)).astype(np.uint8).reshape(3, 12, 12)
    )
    runs = attack(name, runner, tasks)
    noise = (runs[0].adversarial.ravel() - 128.0) / 255
    order, least = (
        (np.inf, gap * np.linalg.norm(normal) / np.abs(normal).sum()) if settings.threat.norm == "linf" else (2, gap)
    )
    assert succeeded(runner, tasks, runs) == [True]
    assert least <= np.linalg.norm(noise, order) <= slack * least


def test_a_subspace_finds_a_smooth_normal_sooner():
    grey, wave = np.full((1, 3, 32, 32), 128, dtype=np.uint8), np.sin(np.arange(32) / 5)
    runner = runner_for(Plane(np.broadcast_to(np.outer(wave, wave), (3, 32, 32)), 0.8), (3, 32, 32))
    distances = [
        attack("hopskipjump", runner, tasks_for(runner, grey, HopSkipJump(max_queries=800, subspace=subspace)))[
            0
        ].trace[-1, 3]
        for subspace in (1, 4)
    ]
    assert distances[1] < 0.7 * distances[0] and distances[1] < 1.3 * 0.8


def test_iterations_mean_what_they_mean_in_art():
    runner = runner_for(fast=True)
    (hopped,) = attack("hopskipjump", runner, tasks_for(runner, pictures(1), HopSkipJump()))
    assert hopped.steps == 20 and 6159 < hopped.queries < 6600 <= HopSkipJump().query_bound
    (walked,) = attack("boundary", runner, tasks_for(runner, pictures(1), Boundary(iterations=50)))
    assert walked.steps == 50 and 21 * 50 <= walked.queries <= 45 * 50


LABEL_ONLY = ["hopskipjump", "boundary"]


@pytest.mark.parametrize("name", LABEL_ONLY)
def test_no_start_ends_one_cell_and_the_rest_finish(name):
    runner = runner_for()
    tasks = tasks_for(runner, pictures(3), settings_for(name, 400))
    tasks[1].goal = dataclasses.replace(tasks[1].goal, tau=1 - 1e-15)
    runs = attack(name, runner, tasks)
    assert [run.stop_reason for run in runs] == ["max_queries", "no_start", "max_queries"]
    assert succeeded(runner, tasks, runs) == [True, False, True]


@pytest.mark.parametrize("name", [*LABEL_ONLY, "simba"])
def test_a_boundary_nearer_than_one_level_still_gives_an_8_bit_success(name):
    runner = runner_for(Plane(np.random.default_rng(0).normal(size=432), 0.02))
    tasks = tasks_for(runner, GREY, settings_for(name, 3000, step=0.01))
    runs = attack(name, runner, tasks)
    assert succeeded(runner, tasks, runs) == [True] and runs[0].trace[-1, 2] and runs[0].trace[-1, 3] < 0.12
