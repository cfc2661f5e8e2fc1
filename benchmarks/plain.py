"""Attacks that no library has, as one would script them: NumPy and eager torch, an image at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn


def _scorer(network: nn.Module, label: int, batch: int) -> Callable[[np.ndarray], tuple[np.ndarray, bool]]:
    device = next(network.parameters()).device

    @torch.no_grad()
    def score(images: np.ndarray) -> tuple[np.ndarray, bool]:
        logits = torch.cat([network(part.to(device)) for part in torch.from_numpy(images).split(batch)]).cpu()
        return -logits.log_softmax(dim=1)[:, label].numpy(), bool((logits.argmax(dim=1) != label).any())

    return score


def ea(network: nn.Module, image: np.ndarray, label: int, batch: int, eps: float, max_queries: int) -> None:
    """The authors' variant, with the elite's scores cached."""
    rng, score = np.random.default_rng(0), _scorer(network, label, batch)
    low, high = (image - eps).clip(0, 1), (image + eps).clip(0, 1)
    population, fitness, queries, alpha = np.repeat(image[None], 40, axis=0), np.zeros(40), 0, max(eps / 4, 1 / 255)

    def mutate(group: np.ndarray, count: int) -> np.ndarray:
        group = group[rng.integers(0, np.arange(len(group)) + 1)]
        for member in group:
            member.reshape(-1)[rng.integers(0, image.size, count)] += rng.choice([-alpha, alpha], count)
        return group.clip(low, high, out=group)

    while queries < max_queries:
        ranking = np.argsort(-fitness)
        elite, middle = ranking[:10], ranking[10 : len(ranking) - len(ranking) // 2][::-1]
        keep = np.concatenate([elite, rng.choice(np.setdiff1d(np.arange(40), elite), 20, replace=False)])
        count = int(image.size * (1 - rng.random() ** (1 / 61)))
        offspring = np.concatenate([mutate(population[middle], count), mutate(mutate(population[keep], count), count)])
        pairs = rng.permutation(len(offspring))[: 2 * rng.integers((len(offspring) + 1) // 2)].reshape(-1, 2)
        for first, second in pairs:
            height, width = rng.integers(30, size=2)
            channel, top, left = rng.integers([len(image), image.shape[1] - height, image.shape[2] - width])
            box = channel, slice(top, top + height), slice(left, left + width)
            offspring[first][box] = offspring[second][box]
        scores, won = score(offspring)
        if won:
            return
        population, fitness = np.concatenate([population[elite], offspring]), np.concatenate([fitness[elite], scores])
        queries += len(offspring)


def mga(network: nn.Module, image: np.ndarray, label: int, batch: int, eps: float, max_queries: int) -> None:
    """Without surrogates."""
    rng, score = np.random.default_rng(0), _scorer(network, label, batch)
    signs, fitness, queries = rng.choice(np.float32([-1, 1]), (5, *image.shape)), np.full(5, np.nan), 0
    while queries < max_queries:
        pair = rng.choice(5, 2, replace=False)
        if len(stale := pair[np.isnan(fitness[pair])]):
            fitness[stale], won = score((image + eps * signs[stale]).clip(0, 1))
            queries += len(stale)
            if won:
                return
        loser, winner = pair[np.argsort(fitness[pair])]
        signs[loser] = np.where(rng.random(image.shape, dtype=np.float32) < 0.7, signs[winner], signs[loser])
        signs[loser][rng.random(image.shape, dtype=np.float32) < 0.001] *= -1
        fitness[loser] = np.nan


def rays(network: nn.Module, image: np.ndarray, label: int, batch: int, eps: float, max_queries: int) -> None:
    score, signs, best, queries = _scorer(network, label, batch), np.ones(image.size, np.float32), 1.0, 0

    def is_adversarial(direction: np.ndarray, radius: float) -> bool:
        nonlocal queries
        queries += 1
        return score((image + radius * direction.reshape(image.shape)).clip(0, 1)[None])[1]

    for level in range(image.size.bit_length()):
        for block in np.array_split(np.arange(image.size), 2**level):
            if best <= eps or queries >= max_queries:
                return
            (flipped := signs.copy())[block] *= -1
            if is_adversarial(flipped, best):
                signs, low = flipped, 0.0
                while best - low > 1e-3 / image.size**0.5:
                    middle = (low + best) / 2
                    low, best = (low, middle) if is_adversarial(signs, middle) else (middle, best)


def pgd(network: nn.Module, images: np.ndarray, labels: np.ndarray, batch: int, settings: dict[str, Any]) -> None:
    """Batched PGD in eager torch, which is what torchattacks runs."""
    device = next(network.parameters()).device
    clean, truth = torch.from_numpy(images[:batch]).to(device), torch.from_numpy(labels[:batch]).to(device)
    x = clean.clone()
    for _ in range(settings["steps"]):
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(network(x.requires_grad_()), truth), x)
        x = (clean + (x.detach() + gradient.sign() * 2 / 255 - clean).clamp(-8 / 255, 8 / 255)).clamp(0, 1)


def forward(network: nn.Module, images: np.ndarray, labels: np.ndarray, batch: int, settings: dict[str, Any]) -> None:
    """Batches through the eager model and nothing else, which no black-box peer can beat."""
    given = torch.from_numpy(images[:batch]).to(next(network.parameters()).device)
    for _ in range(100):
        network(given).argmax(dim=1).cpu()


# For a machine that has none of the libraries.
STAND_INS = dict.fromkeys(("pgd", "bim", "apgd", "mi_fgsm"), {"eager PGD": pgd}) | dict.fromkeys(  # noqa: RUF024
    ("square", "ea", "hopskipjump", "simba", "boundary", "mga", "rays"),
    {"eager forward": forward},
)
