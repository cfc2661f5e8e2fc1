"""What each attack achieves on equal queries.

A peer is credited with the nearest misclassified image among all that it queried within the budget, unrounded. Ours is
the stored 8-bit image. Peers get OpenVINO's logits here, which only saves time. Seconds are queries over the
speed benchmark's rates.
"""

import contextlib
import functools
import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from benchmarks.bare import single_threaded
from benchmarks.ours import run_sweep
from benchmarks.peers import PEERS
from benchmarks.speed import OURS, rates_of
from benchmarks.workloads import Workload
from sweep.kernels.backends import Forward

HEADER = "model", "attack", "budget", "by", "successes", "median L2", "queries to an equal result", "seconds to it"
IMAGES = {"resnet20": 20, "mobilenetv3": 8}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("resnet20", {"name": "hopskipjump", "max_queries": 6500}),
    ("resnet20", {"name": "boundary", "max_queries": 3000}),
    ("resnet20", {"name": "simba", "max_queries": 4000, "step": 0.05}),
    ("mobilenetv3", {"name": "hopskipjump", "max_queries": 2500}),
    # One run's median of 8 swings by a third with the start that each image happens to get.
    ("mobilenetv3", {"name": "boundary", "max_queries": 1000, "repeats": 3}),
    ("mobilenetv3", {"name": "simba", "max_queries": 2500, "step": 0.2}),
]


class _BudgetSpent(Exception):
    pass


class _Witness(nn.Module):
    def __init__(self, network: Forward, image: np.ndarray, label: int, budget: int) -> None:
        super().__init__()
        self.network, self.image, self.label, self.budget = network, torch.from_numpy(image), label, budget
        self.queries, self.nearest = 0, np.full(budget + 1, math.inf)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.queries >= self.budget:
            raise _BudgetSpent
        logits, paid = self.network(images.detach().float().contiguous()), min(len(images), self.budget - self.queries)
        wrong = logits[:paid].argmax(dim=1) != self.label
        distances = (images[:paid].detach() - self.image).flatten(1).norm(dim=1).where(wrong, math.inf)
        self.nearest[self.queries + 1 : self.queries + 1 + paid] = distances.numpy()
        self.queries += paid
        return logits


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, attack in (case for case in CASES if only in f"{case[0]} {case[1]['name']}"):
        images, labels = Workload(name).images(IMAGES[name])
        cells = [(*each, seed) for each in zip(images, labels, strict=True) for seed in range(attack.get("repeats", 1))]
        nearest = {OURS: _ours(name, attack)}
        with ProcessPoolExecutor(torch.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
            for peer in PEERS[attack["name"]]:
                runs = pool.map(functools.partial(_peer_run, name, peer, attack), *zip(*cells, strict=True))
                nearest[peer] = np.array(list(runs))
        medians = {by: np.median(np.minimum.accumulate(each, axis=1), axis=0) for by, each in nearest.items()}
        # SimBA stops at its first success, so its result is that half of the images are broken.
        equal = max(medians[OURS][-1], min(medians[by][-1] for by in PEERS[attack["name"]]))
        rates = rates_of(name, attack["name"])
        for by, median in medians.items():
            reached = np.flatnonzero(np.isfinite(median) if attack["name"] == "simba" else median <= equal)
            cost = (f"{reached[0]:,}", f"{reached[0] / rates[by]:.2f}") if len(reached) else ("never", "")
            successes = f"{np.isfinite(nearest[by]).any(axis=1).sum()}/{len(cells)}"
            yield name, attack["name"], f"{attack['max_queries']:,}", by, successes, f"{median[-1]:.3g}", *cost


def _ours(name: str, attack: dict[str, Any]) -> np.ndarray:
    """[runs, queries]: the distance of the verified success found with that query, or infinity."""
    done = run_sweep(Workload(name), IMAGES[name], attack, from_python=True)
    nearest = np.full((len(done.rows), attack["max_queries"] + 1), math.inf)
    for row, attack_id in zip(nearest, done.rows["attack_id"], strict=True):
        found = done.traces.filter("met", attack_id=attack_id)
        row[found["queries"].to_numpy()] = found["l2"].to_numpy()
    return nearest


def _peer_run(name: str, peer: str, attack: dict[str, Any], image: np.ndarray, label: int, seed: int) -> np.ndarray:
    image = image.astype(np.float32) / 255
    witness = _Witness(single_threaded(Workload(name)), image, label, attack["max_queries"]).eval()
    np.random.seed(seed)
    torch.manual_seed(seed)
    # ART draws its start from a generator of its own, which takes no seed.
    starts = np.random.RandomState(seed)
    with contextlib.suppress(_BudgetSpent), mock.patch("numpy.random.RandomState", lambda: starts):
        # Foolbox takes its batch from the images, and ART's only chunks its predictions.
        PEERS[attack["name"]][peer](witness, image[None], np.array([label]), 8, attack)
    return witness.nearest
