"""Whether `precision = "auto"` costs an attack anything: the same cells in both, on one thread."""

from collections.abc import Iterator
from typing import Any

from benchmarks.engine import COMPARED, Engine, compared, goals_for
from benchmarks.workloads import Workload
from sweep.kernels.execution import torch_threads

HEADER = "model", "attack", *(name.replace("the other", "auto") for name in COMPARED)
_LEVEL = 1 / 255
# Each is hard enough that some cells fail, since equal strength shows only there. A rank is that of the target.
_SMALL = [
    ({"name": "pgd", "eps": _LEVEL, "alpha": _LEVEL / 4}, None, 400),
    ({"name": "apgd", "eps": 2 * _LEVEL, "steps": 20}, 9, 400),
    ({"name": "square", "eps": 4 * _LEVEL, "max_queries": 500}, None, 64),
    ({"name": "simba", "max_queries": 500}, None, 64),
]
_LARGE = [
    ({"name": "apgd", "eps": _LEVEL, "steps": 10}, 500, 48),
    ({"name": "square", "max_queries": 100}, None, 12),
]
# No threshold was chosen on ResNet-32.
CASES = {"resnet20": _SMALL, "resnet32": _SMALL, "mobilenetv3": _LARGE, "resnet50": _LARGE}


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    for name, cases in CASES.items():
        if not (cases := [case for case in cases if only in f"{name} {case[0]['name']}"]):
            continue
        network, (images, _) = Workload(name).network(), Workload(name).images(max(count for *_, count in cases))
        with torch_threads(1):
            engine = Engine(name, network)
            for attack, rank, count in cases:
                goals = goals_for(network, images[:count], count, rank)
                runs = (engine.run(attack, images, goals, precision) for precision in ("float32", "auto"))
                yield name, attack["name"] + ", targeted" * bool(rank), *compared(*runs)
