"""The one seam through which models run: the plain float32 module, and the fastest back ends that agree with it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import nn

from sweep.kernels.cuda_graphs import GraphedForward
from sweep.kernels.folding import folded
from sweep.kernels.frozen_convolution import with_frozen_convolutions
from sweep.kernels.margins import logit_margin
from sweep.kernels.memory import is_out_of_memory

Forward = Callable[[torch.Tensor], torch.Tensor]

PRECISION = "float32"
_MAX_BATCH = {"cpu": 64, "cuda": 4096}
_MAX_BATCH_VALUES = {"cpu": 2**21, "cuda": 2**25}
# On a CPU a tie goes to the larger batch, which also spreads the cost of the calls around it.
_WORTHWHILE_GAIN = {"cpu": 0.95, "cuda": 1.03}
_TUNING_SECONDS = 0.03
_LONG_BATCH_SECONDS = 0.4  # a larger batch has nothing left to spread

log = logging.getLogger(__name__)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Backend:
    name: str
    forward: Forward
    batch_size: int
    seconds_per_image: float

    @property
    def torch_threads(self) -> int:
        """Beside ONNX Runtime, torch gets one: its idle threads would spin, and its sums would depend on them."""
        return 1 if self.name == "onnxruntime" else torch.get_num_threads()


class Runner:
    """A resident model. Back ends are built, checked and tuned when first needed."""

    def __init__(
        self, network: nn.Module, example: torch.Tensor, fast: bool = True, exported: Path | None = None
    ) -> None:
        """`example` is one [0, 1] image, on the device to run on. `exported` is where its ONNX graph may be kept."""
        self.device, self.shape = example.device, example.shape
        self.network = network.to(self.device).eval().requires_grad_(False)
        self._fast, self._exported = fast, exported
        noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        self._sample = torch.stack([example, (example + (noise - 0.5) / 8).clamp(0, 1), noise])
        self.limit_memory(1.0)

    def limit_memory(self, share: float) -> None:
        """To a share of what batches and attacks' state usually take. Back ends are let go, with their buffers."""
        usual = min(_MAX_BATCH[self.device.type], _MAX_BATCH_VALUES[self.device.type] // self.shape.numel())
        self.memory_share, self._largest_batch = share, max(1, int(usual * share))
        self.plain_batch_size = max(1, self._largest_batch // 3)
        for name in ("scores", "gradients"):
            vars(self).pop(name, None)

    @torch.no_grad()
    def plain(self, images: torch.Tensor) -> torch.Tensor:
        """Logits from the module as it was given. Every verdict comes from here."""
        return torch.cat([self.network(batch) for batch in images.split(self.plain_batch_size)])

    @cached_property
    def scores(self) -> Backend:
        name, forward = self._first_faithful(self._score_candidates(), lambda forward: forward)
        return self._tuned(name, forward, forward)

    @cached_property
    def gradients(self) -> Backend:
        """Its `forward` is for `input_gradient`."""
        candidates = [("torch-folded", partial(folded, self.network))]
        if self.device.type == "cpu" and torch.backends.mkldnn.is_available():
            candidates.insert(0, ("onednn-folded", partial(with_frozen_convolutions, self.network)))
        name, network = self._first_faithful(iter(candidates), _with_backward_pass)
        return self._tuned(name, network, _with_backward_pass(network))

    def input_gradient(
        self, images: torch.Tensor, objective: Forward, before: Forward = lambda images: images
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits of `before(images)`, and the gradient of `objective(logits)` for each image."""
        logits, gradient = _differentiate(lambda images: self.gradients.forward(before(images)), images, objective)
        if gradient is not None:
            return logits, gradient
        if (self._expected != self._expected[0]).any():
            raise RuntimeError("the model gives no gradient for its input; remove its detach() or no_grad()")
        return logits, torch.zeros_like(images)

    @cached_property
    def _expected(self) -> torch.Tensor:
        return self.plain(self._sample)

    def _score_candidates(self) -> Iterator[tuple[str, Callable[[], Forward]]]:
        if self.device.type == "cuda":
            yield "cuda-graph-folded", lambda: GraphedForward(folded(self.network))
            yield "cuda-graph", lambda: GraphedForward(self.network)
        else:
            from sweep.kernels.onnx_backend import onnx_forward

            yield "onnxruntime", partial(onnx_forward, self.network, self._sample[:2], self._exported)
        yield "torch-folded", partial(folded, self.network)

    def _first_faithful(
        self, candidates: Iterator[tuple[str, Callable[[], Forward]]], exercise: Callable[[Forward], Forward]
    ) -> tuple[str, Forward]:
        for name, build in candidates if self._fast else ():
            try:
                forward = build()
                # Two batch sizes, neither the one traced, expose a graph that fixed its batch.
                logits = torch.cat([exercise(forward)(batch) for batch in (self._sample, self._sample[:1])])
                expected = torch.cat([self._expected, self._expected[:1]])
                if ((logits - expected).abs().amax(dim=1) <= logit_margin(expected) / 2).all():
                    return name, forward
                log.warning("%s is not used: it disagrees with the plain model", name)
            except Exception as error:  # Exporters and tracers raise whatever the user's module does.
                if is_out_of_memory(error):
                    raise
                log.warning("%s is not used: %s", name, str(error).partition("\n")[0][:200])
        return "torch", self.network

    def _tuned(self, name: str, forward: Forward, timed: Forward) -> Backend:
        """Doubles the batch until two doublings in a row gain nothing."""
        best = Backend(name, forward, 1, self._seconds_per_image(timed, 1))
        size = 2
        while size <= min(self._largest_batch, 4 * best.batch_size, 2 * _LONG_BATCH_SECONDS / best.seconds_per_image):
            try:
                seconds = self._seconds_per_image(timed, size)
            except Exception as error:
                if is_out_of_memory(error):
                    break
                raise
            if seconds * _WORTHWHILE_GAIN[self.device.type] < best.seconds_per_image:
                best = Backend(name, forward, size, min(seconds, best.seconds_per_image))
            size *= 2
        return best

    def _seconds_per_image(self, forward: Forward, size: int) -> float:
        images = self._sample[:1].repeat(size, 1, 1, 1)
        times: list[float] = []
        # The first pass warms up.
        while len(times) < 2 or sum(times[1:]) < _TUNING_SECONDS:
            start = time.perf_counter()
            forward(images).cpu()
            times.append(time.perf_counter() - start)
        return min(times) / size


@torch.enable_grad()
def _differentiate(
    forward: Forward, images: torch.Tensor, objective: Forward
) -> tuple[torch.Tensor, torch.Tensor | None]:
    images = images.detach().requires_grad_()
    logits = forward(images)
    if not logits.requires_grad:
        return logits, None
    return logits.detach(), torch.autograd.grad(objective(logits).sum(), images)[0]


def _with_backward_pass(forward: Forward) -> Forward:
    return lambda images: _differentiate(forward, images, lambda logits: logits[:, 0])[0]
