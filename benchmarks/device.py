"""The engine alone against its bare back end and the peers that are installed, on a GPU where there is one.

It needs no network, data, Ray, Polars or pydantic.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchvision

from benchmarks.stopwatch import HARD, peer_rate
from sweep.attacks import ATTACKS
from sweep.attacks.base import Feedback
from sweep.attacks.goals import Goal
from sweep.engine.batcher import Batcher
from sweep.engine.messages import AttackTask
from sweep.kernels.execution import Runner
from sweep.models.cifar_resnet import small_resnet

HEADER = "device", "model", "attack", "back end", "cells", "queries/s", "bare", "of bare", "peers", "× the fastest"
_NETWORKS: dict[str, tuple[Callable[[], torch.nn.Module], int]] = {
    "resnet20": (lambda: small_resnet(20, 10, projection=False), 32),
    "resnet50": (torchvision.models.resnet50, 224),
}
_SECONDS = 2.5
_PEER_BATCHES = {"cpu": (8,), "cuda": (64, 256)}


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for model, (build, side) in _NETWORKS.items():
        torch.manual_seed(0)
        images = np.random.default_rng(0).integers(
            0, 256, (max(_PEER_BATCHES[device.type]), 3, side, side), dtype=np.uint8
        )
        runner = Runner(_calibrated(build(), side), (torch.from_numpy(images[0]) / 255).to(device))
        querying = (name for name, kind in ATTACKS.items() if kind.feedback is not Feedback.TRANSFER)
        for name in (name for name in querying if only in f"{model} {name}"):
            batcher = Batcher(ATTACKS[name], runner)
            batcher.waiting.extend(_endless_tasks(name, runner, images, batcher.capacity))
            batcher.run(_SECONDS)
            backend, before, start = batcher.oracle.backend, batcher.oracle.queries, time.perf_counter()
            batcher.run(_SECONDS)
            if device.type == "cuda":
                torch.cuda.synchronize()
            rate, bare = (
                (batcher.oracle.queries - before) / (time.perf_counter() - start),
                1 / backend.seconds_per_image,
            )
            label = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
            peers = _peer_rates(name, runner, images)
            yield (
                label,
                model,
                name,
                backend.name,
                len(batcher.running),
                f"{rate:,.0f}",
                f"{bare:,.0f}",
                f"{rate / bare:.0%}",
                ", ".join(f"{by} {each:,.0f}" for by, each in peers.items()) or "none installed",
                f"{rate / max(peers.values()):.1f}" if peers else "",
            )


def _peer_rates(name: str, runner: Runner, images: np.ndarray) -> dict[str, float]:
    try:
        from benchmarks.peers import PEERS
    except ImportError:
        return {}
    if name not in PEERS:
        return {}
    labels = runner.plain((torch.from_numpy(images) / 255).to(runner.device)).argmax(dim=1).cpu().numpy()
    attack, batches = HARD[name] | {"max_queries": 1000}, _PEER_BATCHES[runner.device.type]
    return {
        by: max(peer_rate(peer, runner.network, images, labels, batch, attack) for batch in batches)
        for by, peer in PEERS[name].items()
    }


def _calibrated(network: torch.nn.Module, side: int) -> torch.nn.Module:
    """Random weights, with batch norm's statistics set so that logits are of a usual size and vary with the image."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        network.train()(torch.rand(8, 3, side, side) * torch.rand(8, 3, 1, 1))
    return network.eval()


def _endless_tasks(name: str, runner: Runner, images: np.ndarray, count: int) -> list[AttackTask]:
    attack = ATTACKS[name]
    budget = "max_queries" if hasattr(attack.settings, "max_queries") else "steps"
    tau = None if attack.feedback is Feedback.LABELS else 1 - 1e-12
    labels = runner.plain((torch.from_numpy(images) / 255).to(runner.device)).argmax(dim=1).tolist()
    settings, picks = attack.settings(**{budget: 10**6}), [seed % len(images) for seed in range(count)]
    return [
        AttackTask(str(seed), images[at], Goal(labels[at], None, tau), settings, seed, ())
        for seed, at in enumerate(picks)
    ]
