"""Queries per second on the CPU: ours through each interface, each peer at its best batch, and the bare model."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.bare import bare_model
from benchmarks.ours import run_sweep
from benchmarks.peers import PEERS
from benchmarks.stopwatch import HARD, peer_rate
from benchmarks.workloads import Workload

HEADER = "model", "attack", "images", "ours", "peers", "× the fastest", "of bare", "start-up", "peak"
OURS = "advsweep"
_BLACK_BOX = "ea", "simba", "square", "mga", "hopskipjump", "boundary"
# Ours leave an image at its first success, so on ordinary images they would make too few queries to time.
_LEAVE_AT_ONCE = "apgd", "fab", "autoattack", "cascade"
# Tune nothing on DenseNet or DeiT, which show what carries over.
CASES = [
    *(("resnet20", attack, 128) for attack in (*_BLACK_BOX, "bim")),
    ("resnet20", "simba", 1),
    *(("resnet20", attack, 128) for attack in ("apgd", "fab", "autoattack", "cascade", "rays", "mi_fgsm", "outside")),
    *(("mobilenetv3", attack, 48) for attack in (*_BLACK_BOX, "pgd")),
    ("mobilenetv3", "hopskipjump", 1),
    ("resnet50", "pgd", 12),
    ("densenet121", "boundary", 4),
    ("densenet121", "bim", 16),
    ("deit", "ea", 4),
    ("deit", "square", 16),
    ("vgg16", "square", 4),
    ("vgg16", "pgd", 4),
]
_FROM_PYTHON = False, True  # one repeat each
_OUR_SECONDS = 8.0
_GRADIENT_COST = 2.5  # in bare passes
_RATES: dict[tuple[str, str], dict[str, float]] = {}


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    chosen = (case for case in CASES if only in f"{case[0]} {case[1]}")
    for name, cases in itertools.groupby(chosen, lambda case: case[0]):
        with bare_model(Workload(name)) as bare_rate:
            yield from (
                _row(Workload(name, attack in _LEAVE_AT_ONCE), attack, count, bare_rate) for _, attack, count in cases
            )


def rates_of(model: str, attack: str) -> dict[str, float]:
    """Ours and each peer's, on many images."""
    if (model, attack) not in _RATES:
        next(measure(f"{model} {attack}"))
    return _RATES[model, attack]


def sized(name: str, count: int, rate: float) -> dict[str, Any]:
    """An attack that keeps a model of that bare speed busy for a few seconds."""
    attack, each = {"name": name, **HARD[name]}, _OUR_SECONDS * rate / count
    if "steps" in attack:
        return attack | {"repeats": max(1, round(each / _GRADIENT_COST / attack["steps"]))}
    # A lone image cannot fill the batches of an attack that asks one query at a time.
    return attack | {"max_queries": max(12, round(each / (4 if count == 1 and name == "simba" else 1)))}


def _row(workload: Workload, name: str, count: int, bare_rate: Callable[[], float]) -> tuple[Any, ...]:
    bare = [bare_rate()]
    attack, network, (images, labels) = sized(name, count, bare[0]), workload.network(), workload.images(count)

    def timed(peer: str, batch: int) -> float:
        # With no less than a usual budget, or a peer would spend its time starting.
        settings = attack | {"max_queries": max(300, attack.get("max_queries", 0))}
        return peer_rate(PEERS[name][peer], network, images, labels, batch, settings)

    batches = (32, 128) if workload.is_cifar else (4, 16)
    trials = {(peer, batch): timed(peer, batch) for peer in PEERS[name] for batch in batches}
    fastest, sweeps, theirs = max(trials, key=trials.__getitem__), [], []
    for from_python in _FROM_PYTHON:
        sweeps.append(run_sweep(workload, count, attack, from_python=from_python))
        theirs.append(timed(*fastest))
        bare.append(bare_rate())
    rates = {peer: max(trials[peer, batch] for batch in batches) for peer in PEERS[name]}
    rates[fastest[0]], ours = statistics.median(theirs), statistics.median(each.rate for each in sweeps)
    _RATES.setdefault((workload.name, name), rates | {OURS: ours})

    ratios = [each.rate / rate for each, rate in zip(sweeps, theirs, strict=True)]
    shares = [each.rate / statistics.mean(pair) for each, pair in zip(sweeps, itertools.pairwise(bare), strict=True)]
    start_ups = " / ".join(f"{each.seconds - each.stages['attacking']:.0f}" for each in (sweeps[0], sweeps[-1]))
    return (
        *(workload.name, name, count, f"{ours:,.0f}", ", ".join(f"{by} {rate:,.0f}" for by, rate in rates.items())),
        *(_spread(ratios, ".1f"), _spread(shares, ".0%") if name in (*_BLACK_BOX, "rays") else ""),
        *(f"{start_ups} s", f"{sweeps[0].largest_actor_bytes / 1e9:.1f} GB"),
    )


def _spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
