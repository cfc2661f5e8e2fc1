"""The models that a worker keeps loaded, the least recently used leaving first."""

import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import torch

from sweep.cache import cache_folder
from sweep.errors import describe
from sweep.images.pixels import Shape
from sweep.kernels.execution import Runner
from sweep.kernels.memory import release_memory

_CPU_BYTES = 2 * 2**30
_GPU_SHARE = 0.3  # of the card, for weights
_COPIES = 3  # the plain module, and the back ends for scores and for gradients
_LEAST_SHARE = 2**-12
_WORTH_A_COLLECTION = 2**26  # bytes; a smaller model can wait for Python's own


class CannotLoad(Exception):
    """This worker cannot load a model, whichever cell asks for it."""


class ModelCache:
    def __init__(self, device: torch.device, memory_share: float = 1.0) -> None:
        self._device, self._share = device, memory_share
        self._budget = _CPU_BYTES * memory_share
        if device.type == "cuda":
            self._budget = torch.cuda.get_device_properties(device).total_memory * _GPU_SHARE
        self._runners: OrderedDict[str, tuple[Runner, int]] = OrderedDict()
        self._in_use: frozenset[str] = frozenset()

    def ids(self) -> frozenset[str]:
        return frozenset(self._runners)

    def get(self, names: Sequence[str], pickles: Mapping[str, bytes], shape: Shape) -> list[Runner]:
        """Models that are needed together all stay, even past the budget. A name is made of the model's content."""
        # Captured graphs hold far more of the card than weights do.
        if self._device.type == "cuda" and (idle := self._in_use.intersection(self._runners).difference(names)):
            for name in idle:
                self._runners[name][0].limit_memory(self._runners[name][0].memory_share)
            release_memory()
        self._in_use = frozenset(names)
        for name in names:
            if name not in self._runners:
                try:
                    self._make_room(size := _COPIES * len(pickles[name]), names)
                    self._runners[name] = self._load(name, pickles[name], shape), size
                except Exception as error:
                    raise CannotLoad(describe(error)) from error
            self._runners.move_to_end(name)
        return [self._runners[name][0] for name in names]

    def free_memory(self, needed: Sequence[str]) -> str | None:
        """Says what it did, or None if nothing is left to do."""
        if idle := [name for name in self._runners if name not in needed]:
            for name in idle:
                del self._runners[name]
            return "idle models were unloaded"
        runners = [runner for runner, _ in self._runners.values()]
        can_shrink = len(runners) == len(needed) > 0 and runners[0].memory_share > _LEAST_SHARE
        for runner in runners:
            # If even the least is too much, one cell is to blame, and the others should not crawl for it.
            runner.limit_memory(runner.memory_share / 2 if can_shrink else self._share)
        return "batches were made smaller" if can_shrink else None

    def _load(self, name: str, pickled: bytes, shape: Shape) -> Runner:
        # No user's image, since a bad one would spoil the checks of the back ends for all the others.
        colours = torch.rand((1, shape[0], 4, 4), generator=torch.Generator().manual_seed(0))
        example = torch.nn.functional.interpolate(colours, shape[1:], mode="bilinear")[0].to(self._device)
        classifier = pickle.loads(pickled)
        key = hashlib.sha256(f"{name} {shape} {torch.__version__}".encode()).hexdigest()[:32]
        runner = Runner(classifier, example, classifier.allows_fast_backend, cache_folder() / "graphs" / f"{key}.onnx")
        runner.limit_memory(self._share)
        return runner

    def _make_room(self, size: int, staying: Sequence[str]) -> None:
        for name in [name for name in self._runners if name not in staying]:
            if size + sum(taken for _, taken in self._runners.values()) <= self._budget:
                break
            if self._runners.pop(name)[1] > _WORTH_A_COLLECTION:
                release_memory()
