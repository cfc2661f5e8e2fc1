"""Whole cells against the bare back end and the peers that are installed, on a GPU where there is one.

It needs no network, data, Ray, Polars or pydantic, so its networks have random weights. It skips the cases that it has
no time for.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchvision

from benchmarks.engine import COMPARED, Engine, compared, goals_for
from benchmarks.stopwatch import HARD, peer_rate, rate_of
from sweep.kernels.backends import Backend
from sweep.kernels.execution import Runner
from sweep.kernels.precision import full_precision
from sweep.models.cifar_resnet import small_resnet
from sweep.models.classifier import Classifier

HEADER = "model", "attack", "precision", "back end", "queries/s", "of bare", "peers", "× the fastest", *COMPARED
_NETWORKS: dict[str, tuple[Callable[[], torch.nn.Module], int]] = {
    "resnet20": (lambda: small_resnet(20, 10, projection=False), 32),
    "resnet50": (torchvision.models.resnet50, 224),
}
_GRADIENT_ATTACKS = "pgd", "apgd", "bim", "mi_fgsm"
_ATTACKS = "pgd", "square", "ea", "hopskipjump", "apgd", "simba", "boundary", "mga", "rays", "bim", "mi_fgsm"
_CASE_SECONDS, _ALL_SECONDS, _QUERIES = 1.5, 330, 200
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_PEER_BATCHES = (64, 256) if _DEVICE == "cuda" else (8,)


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    deadline = time.monotonic() + _ALL_SECONDS
    print(torch.cuda.get_device_name() if _DEVICE == "cuda" else "no GPU, so on the CPU")
    for name, model in ((name, model) for name in _ATTACKS for model in _NETWORKS if only in f"{model} {name}"):
        try:
            yield from _rows(model, name) if time.monotonic() < deadline else [(model, name, "no time left")]
        except Exception as error:  # One fault must not cost the rest of a rare chance to measure.
            yield model, name, f"failed: {error!r:.200}"
    if _DEVICE == "cuda" and not only and time.monotonic() < deadline:
        yield _compiled("resnet50")


def _rows(model: str, name: str) -> Iterator[tuple[Any, ...]]:
    network, images, engine, runner = _loaded(model)
    use: Any = "gradients" if name in _GRADIENT_ATTACKS else "scores"
    attack = {"name": name, **HARD[name]} | ({} if name in _GRADIENT_ATTACKS else {"max_queries": _QUERIES})
    with full_precision():
        bare = {each: 1 / runner.backend(use, each).seconds_per_image for each in ("float32", "auto")}
    count = max(2, round(_CASE_SECONDS * bare["float32"] / attack.get("steps", _QUERIES)))
    goals, peers, exact = goals_for(network, images, count), _peer_rates(name, runner.network, images), None
    is_label_only = name in ("hopskipjump", "boundary", "rays")
    others = ["auto", *["float16", "bfloat16"] * (_DEVICE == "cuda" and name in ("pgd", "square", "ea"))]
    for precision in ["float32", *others * (not is_label_only)]:
        engine.run(attack, images, goals[: max(1, count // 4)], precision)  # Graphs are captured when first needed.
        done = engine.run(attack, images, goals, precision)
        rate, exact = done.queries.sum() / done.seconds, exact or done
        of_bare = f"{rate / bare[precision if done.is_reduced.any() else 'float32']:.0%}" if precision in bare else ""
        listed = ", ".join(f"{by} {each:,.0f}" for by, each in peers.items()) or "none installed"
        ratio = f"{rate / max(peers.values()):.1f}" if peers else ""
        yield model, name, precision, done.backend, f"{rate:,.0f}", of_bare, listed, ratio, *compared(exact, done)


def _compiled(model: str) -> tuple[Any, ...]:
    """Shows whether `torch.compile`, which sweeps do not use, would repay its start on long work."""
    _, images, _, runner = _loaded(model)
    start, batch = time.perf_counter(), torch.from_numpy(images).to(_DEVICE) / 255
    backend = Backend(
        "torch.compile", "bfloat16", torch.autocast("cuda", torch.bfloat16)(torch.compile(runner.network))
    )
    rate = rate_of(lambda given: backend.differentiate(given, lambda logits, _: logits[:, 0])[0].cpu(), batch)
    return model, "bare gradients", "bfloat16", f"torch.compile, in {time.perf_counter() - start:.0f} s", f"{rate:,.0f}"


@functools.cache
def _loaded(model: str) -> tuple[Classifier, np.ndarray, Engine, Runner]:
    torch.manual_seed(0)
    build, side = _NETWORKS[model]
    network = Classifier(_calibrated(build(), side), (0.0,), (1.0,))
    coarse = torch.nn.functional.interpolate(torch.rand(max(_PEER_BATCHES), 3, 8, 8), side, mode="bilinear")
    images, engine = (coarse * 255).byte().numpy(), Engine(f"random {model}", network, _DEVICE)
    with full_precision():
        return network, images, engine, Runner(copy.deepcopy(network), coarse[0].to(_DEVICE))


def _peer_rates(name: str, network: torch.nn.Module, images: np.ndarray) -> dict[str, float]:
    """Peers run at torch's defaults, which on a GPU have TF32 convolutions."""
    try:
        from benchmarks.peers import PEERS
    except ImportError:
        from benchmarks.plain import STAND_INS as PEERS
    labels = network(torch.from_numpy(images).to(_DEVICE) / 255).argmax(dim=1).cpu().numpy()
    attack = HARD[name] | {"max_queries": 1000}
    return {
        by: max(peer_rate(peer, network, images, labels, batch, attack, seconds=1) for batch in _PEER_BATCHES)
        for by, peer in PEERS.get(name, {}).items()
    }


def _calibrated(network: torch.nn.Module, side: int) -> torch.nn.Module:
    """Sets batch norm's statistics, and damps the residual branches, so that the logits vary as a trained net's do."""
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            module.weight.data.fill_(0.2 if name.endswith("bn3") else 1)
    with torch.no_grad():
        network.train()(torch.nn.functional.interpolate(torch.rand(8, 3, 8, 8), side, mode="bilinear"))
    return network.eval()
