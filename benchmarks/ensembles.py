"""Survivors and CPU time of `autoattack` and `cascade`, beside pyautoattack on the same images and bounds."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pyautoattack import AutoAttack

from benchmarks import robust_nets
from benchmarks.workloads import Workload, data_folder
from sweep.attacks import ATTACKS
from sweep.attacks.goals import Goal
from sweep.engine.messages import AttackTask
from sweep.kernels.execution import Runner, torch_threads
from sweep.models.classifier import Classifier
from sweep.models.weights import load_weights, read_checkpoint
from sweep.settings import fraction
from sweep.testing.harness import attack, runner_for, succeeded

HEADER = "model", "bound", "images", "clean", "by", "survivors", "of them, broken by the original", "CPU seconds"
CASES = [
    ("resnet4b", "linf", "2/255", 200),
    ("resnet4b", "l2", "0.5", 60),
    ("resnet20", "linf", "1/255", 200),
    ("trades", "linf", "76/255", 25),
]
_ROBUST = {
    "resnet4b": ("cifar10-resnet4b.pth", (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "trades": ("mnist-trades-smallcnn.pt", (0.0,), (1.0,)),
}


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for model, norm, bound, count in (case for case in CASES if only in " ".join(case[:3])):
        with torch_threads(1):
            yield from ((model, f"{norm} {bound}", count, *row) for row in _rows(model, norm, fraction(bound), count))


def network_of(model: str) -> Classifier:
    if model not in _ROBUST:
        return Workload(model).network()
    (name, mean, std), network = _ROBUST[model], getattr(robust_nets, model)()
    load_weights(network, read_checkpoint(file := data_folder() / "weights" / name), file)
    return Classifier(network, mean, std).eval()


def images_of(model: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the first of a seeded order, as uint8 [N, C, H, W], with their labels."""
    test = np.load(data_folder() / ("mnist-test.npz" if model == "trades" else "cifar10-test.npz"))
    order = np.random.default_rng(0).permutation(len(test["labels"]))[:count]
    images = test["images"][order].reshape(count, *test["images"].shape[1:3], -1)
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2)), test["labels"][order].astype(np.int64)


def survivors_of(name: str, runner: Runner, images: np.ndarray, labels: np.ndarray, **settings: Any) -> set[int]:
    """Gives the images that are still classified correctly after one of our attacks, as 8-bit images."""
    clean = np.flatnonzero(runner.plain(torch.from_numpy(images) / 255).argmax(dim=1).numpy() == labels).tolist()
    chosen = ATTACKS[name].settings(**settings)
    tasks = [AttackTask(str(at), images[at], Goal(int(labels[at])), chosen, at, ()) for at in clean]
    verdicts = succeeded(runner, tasks, attack(name, runner, tasks))
    return {at for at, is_broken in zip(clean, verdicts, strict=True) if not is_broken}


def _rows(model: str, norm: str, eps: float, count: int) -> Iterator[tuple[Any, ...]]:
    network, (images, labels) = network_of(model), images_of(model, count)
    pixels, start = torch.from_numpy(images) / 255, time.process_time()
    original = AutoAttack(network, norm=norm.capitalize(), eps=eps, seed=0)
    adversarial, _ = original.run_standard_evaluation(pixels, torch.from_numpy(labels))
    seconds = time.process_time() - start
    clean, theirs = (set(np.flatnonzero(network(each).argmax(dim=1) == labels)) for each in (pixels, adversarial))
    yield len(clean), "pyautoattack", len(theirs), "", f"{seconds:.1f}"

    runner = runner_for(network, images.shape[1:], fast=True)
    _ = runner.scores, runner.gradients
    for name in ("cascade", "autoattack"):
        start = time.process_time()
        ours = survivors_of(name, runner, images, labels, eps=eps, norm=norm)
        yield len(clean), name, len(ours), len(ours - theirs), f"{time.process_time() - start:.1f}"
