"""Keeps models loaded on a worker within a memory budget, and unloads the least recently used first."""

import hashlib
import pickle
from collections.abc import Mapping, Sequence

import torch

from sweep.cache import cache_folder
from sweep.errors import describe
from sweep.images.pixels import Shape
from sweep.kernels.errors import CannotRun
from sweep.kernels.execution import Runner
from sweep.kernels.memory import release_memory

_CPU_BYTES = 2 * 2**30
_GPU_SHARE = 0.3  # of the card, for weights
_COPIES = 3  # the plain module, and the back ends for scores and for gradients
_LEAST_SHARE = 2**-12
_WORTH_A_COLLECTION = 2**26  # bytes; a smaller model can wait for Python's next garbage collection


class CannotLoad(Exception):
    """This worker cannot load a model, whichever cell asks for it."""


class ModelCache:
    def __init__(self, device: torch.device, memory_share: float = 1.0) -> None:
        self._device, self._share = device, memory_share
        self._budget = _CPU_BYTES * memory_share
        if device.type == "cuda":
            self._budget = torch.cuda.get_device_properties(device).total_memory * _GPU_SHARE
        self.runners: dict[str, Runner] = {}  # the least recently used first
        self._sizes: dict[str, int] = {}
        self._in_use: frozenset[str] = frozenset()

    def get(self, names: Sequence[str], pickles: Mapping[str, bytes], shape: Shape) -> list[Runner]:
        """Gives the models, loading those that it lacks. They all stay, even past the budget."""
        # CUDA graphs hold far more of the card than weights do, so idle models let theirs go once it is half full.
        if self._device.type == "cuda" and torch.cuda.memory_reserved() > self._budget / _GPU_SHARE / 2:
            for name in self.runners.keys() - {*names}:
                self.runners[name].limit_memory(self.runners[name].memory_share)
            release_memory()
        self._in_use = frozenset(names)
        for name in names:
            try:
                runner = self.runners.pop(name) if name in self.runners else self._load(name, pickles, shape)
            except CannotRun:
                raise
            except Exception as error:
                raise CannotLoad(describe(error)) from error
            self.runners[name] = runner
        return [self.runners[name] for name in names]

    def free_memory(self, needed: Sequence[str]) -> str | None:
        """Unloads idle models, or else halves the batches. Says which it did, or gives None if nothing is left."""
        if idle := [name for name in self.runners if name not in needed]:
            for name in idle:
                del self.runners[name]
            return "idle models were unloaded"
        runners = list(self.runners.values())
        can_shrink = len(runners) == len(needed) > 0 and runners[0].memory_share > _LEAST_SHARE
        for runner in runners:
            # If even the least is too much, one cell is to blame, and the others should not crawl for it.
            runner.limit_memory(runner.memory_share / 2 if can_shrink else self._share)
        return "batches were made smaller" if can_shrink else None

    def _load(self, name: str, pickles: Mapping[str, bytes], shape: Shape) -> Runner:
        self._sizes[name] = _COPIES * len(pickles[name])
        for idle in [each for each in self.runners if each not in self._in_use]:
            if sum(self._sizes[each] for each in (name, *self.runners)) <= self._budget:
                break
            del self.runners[idle]
            if self._sizes[idle] > _WORTH_A_COLLECTION:
                release_memory()
        classifier = pickle.loads(pickles[name])
        if classifier.quantised and self._device.type != "cpu":
            raise CannotRun("a quantised model runs only on a CPU; run the job again with --device cpu")
        # Back ends are checked on a made-up image, since a user's bad one would spoil the checks for all the others.
        colours = torch.rand((1, shape[0], 4, 4), generator=torch.Generator().manual_seed(0))
        example = torch.nn.functional.interpolate(colours, shape[1:], mode="bilinear")[0].to(self._device)
        key = hashlib.sha256(f"{name} {shape} {torch.__version__}".encode()).hexdigest()[:32]
        runner = Runner(classifier, example, classifier.allows_fast_backend, cache_folder() / "graphs" / f"{key}.onnx")
        runner.limit_memory(self._share)
        return runner
