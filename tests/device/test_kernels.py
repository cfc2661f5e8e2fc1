"""Each kernel's CPU path and its Triton form against a plain reference. Without a GPU, Triton is interpreted."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sweep.kernels.draws import Draws
from sweep.kernels.evolve import _breed_with_torch, breed, individuals
from sweep.kernels.generation import MUTATIONS, Generation
from sweep.kernels.noise import random_signs
from sweep.kernels.sign_step import sign_step
from sweep.kernels.tensors import as_input
from sweep.testing.harness import DEVICE

pytest.importorskip("triton")
from sweep.kernels.evolve_triton import breed_triton
from sweep.kernels.noise_triton import signs_triton
from sweep.kernels.sign_step_triton import sign_step_triton

shapes = st.sampled_from([(1, 1, 1), (1, 7, 5), (3, 17, 31), (3, 32, 32)])
seeds = st.integers(0, 2**32 - 1)
few = settings(max_examples=8)


def on_device(*arrays):
    return [torch.from_numpy(array).to(DEVICE) for array in arrays]


def random_population(rng, shape, bound, slots=4):
    clean = rng.choice([0, 1, 100, 200, 254, 255], (len(bound), *shape))
    reach = bound.reshape(-1, 1, 1, 1, 1)
    pixels = (clean[:, None] + rng.integers(-reach, reach + 1, (len(bound), slots, *shape))).clip(0, 255)
    return (pixels - clean[:, None]).astype(np.uint8), clean.astype(np.uint8), pixels


def murmur(value):
    value &= 0xFFFFFFFF
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        value = (value ^ value >> shift) * factor & 0xFFFFFFFF
    return value ^ value >> 16


def plain_generation(pixels, clean, generation):
    children = np.empty_like(pixels)
    places = list(itertools.product(*map(range, pixels.shape[:2])))
    for cell, slot in places:
        child, base, bound = (
            pixels[cell, generation.parent[cell, slot]].copy(),
            clean[cell].astype(int),
            generation.bound[cell],
        )
        for key, draws in zip(generation.key[cell, slot].tolist(), generation.draws[cell, slot].tolist(), strict=True):
            for position in {murmur(key + draw) * child.size >> 32 for draw in range(draws)}:
                child.flat[position] += generation.step[cell] * (1 if murmur(~key + position) & 1 else -1)
            child = child.clip(base - bound, base + bound).clip(0, 255)
        children[cell, slot] = child
    mutated = children.copy()
    for cell, slot in places:
        channel, top, left, height, width = generation.box[cell, slot]
        box = channel, slice(top, top + height), slice(left, left + width)
        children[cell, slot][box] = mutated[cell, generation.donor[cell, slot]][box]
    return children


@few
@given(shapes, seeds)
def test_a_generation_matches_the_plain_one(shape, seed):
    rng, bound, grid = np.random.default_rng(seed), np.array([8, 255]), (2, 4)
    population, clean, pixels = random_population(rng, shape, bound)
    sides = rng.integers(0, np.array(shape[1:]) + 1, (*grid, 2))
    corner = rng.integers(0, np.array(shape[1:]) - sides + 1)
    generation = Generation(
        parent=rng.integers(0, 4, grid),
        key=rng.integers(0, 2**32, (*grid, MUTATIONS), dtype=np.uint32),
        draws=rng.choice([0, 1, 40, 1500], (*grid, MUTATIONS)),
        donor=rng.integers(0, 4, grid),
        box=np.concatenate([rng.integers(0, shape[0], (*grid, 1)), corner, sides], axis=-1),
        step=np.array([2, 200]),
        bound=bound,
    )
    expected = plain_generation(pixels, clean, generation)
    on_cpu = breed(torch.from_numpy(population), torch.from_numpy(clean), generation)
    on_gpu = [form(*on_device(population, clean), generation).cpu() for form in (breed_triton, _breed_with_torch)]
    for children in (on_cpu, *on_gpu):
        np.testing.assert_array_equal(children.numpy() + clean[:, None], expected)


@few
@given(shapes, seeds)
def test_offsets_become_exactly_the_judges_input(shape, seed):
    rng = np.random.default_rng(seed)
    population, clean, pixels = random_population(rng, shape, np.array([3, 255]))
    cell, slot = rng.integers(0, 2, 5), rng.integers(0, 4, 5)
    expected = torch.from_numpy(pixels[cell, slot].astype(np.uint8)) / 255
    assert torch.equal(as_input(individuals(*on_device(population, clean), cell, slot)).cpu(), expected)


@few
@given(shapes, seeds)
def test_fused_signs_are_the_cpus(shape, seed):
    keys = np.random.default_rng(seed).integers(0, 2**64, 3, dtype=np.uint64)
    expected = random_signs(keys, shape, torch.zeros(1)).flatten(1)
    assert torch.equal(signs_triton(keys, expected.shape[1], torch.zeros(1, device=DEVICE)).cpu(), expected)


@few
@given(shapes, seeds)
def test_a_sign_step_matches_the_formula(shape, seed):
    rng, bound, step = np.random.default_rng(seed), np.float32([8, 1]), np.float32([2, 0.25])
    _, clean, pixels = random_population(rng, shape, bound.astype(int))
    levels, gradient = np.float32(pixels[:, 0]), np.float32(rng.choice([-3, -1e-30, 0, 1e-30, 5], clean.shape))
    expected = [
        np.clip(np.clip(z + alpha * np.sign(slope), x - eps, x + eps), 0, 255)
        for z, slope, x, alpha, eps in zip(levels, gradient, clean, step, bound, strict=True)
    ]
    arrays = levels, gradient, clean, step, bound
    np.testing.assert_array_equal(sign_step(*map(torch.from_numpy, arrays)), expected)
    np.testing.assert_array_equal(sign_step_triton(*on_device(*arrays)).cpu(), expected)


@given(st.lists(st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 10**9)), min_size=2, max_size=5, unique=True))
def test_a_cells_draws_ignore_its_batch_mates(cells):
    seed, rounds = (np.array(column, dtype=np.uint64) for column in zip(*cells, strict=True))
    together = Draws(seed, rounds).uniform("a", 4)
    np.testing.assert_array_equal(together[-1:], Draws(seed[-1:], rounds[-1:]).uniform("a", 4))
    assert len(np.unique([together, Draws(seed, rounds).uniform("b", 4)])) == 2 * together.size


def test_draws_are_uniform_and_uncorrelated():
    from scipy.stats import kstest

    draws = Draws(np.arange(200, dtype=np.uint64).repeat(10), np.tile(np.arange(10), 200)).uniform("a", 50)
    assert kstest(draws.ravel(), "uniform").pvalue > 0.01
    for first, second in ((draws[1:], draws[:-1]), (draws[10:], draws[:-10]), (draws[:, 1:], draws[:, :-1])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.01
