"""Passes that are replayed from CUDA graphs, which removes the cost of launching each layer."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_WARM_UP_PASSES = 2
_Forward = Callable[[torch.Tensor], torch.Tensor]
_Capture = tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]  # with the buffers of its images and its logits

log = logging.getLogger(__name__)


def padded_size(count: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, ...: few graphs, and at most a third of a batch is padding."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


class GraphedForward:
    """A network whose passes are replayed from one graph for each batch size, captured when that size first comes."""

    def __init__(self, network: _Forward) -> None:
        self._network = network
        self._captures: dict[int, _Capture | None] = {}  # None for a size that runs eagerly
        # Graphs can share memory because they replay one at a time and each result is copied out at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    @torch.no_grad()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        count = len(images)
        size = padded_size(count)
        if size not in self._captures:
            self._captures[size] = self._capture(images.new_zeros((size, *images.shape[1:])))
        if (capture := self._captures[size]) is None:
            return self._network(images)
        graph, inputs, logits = capture
        inputs[:count].copy_(images)
        graph.replay()
        return logits[:count].clone()

    def _capture(self, images: torch.Tensor) -> _Capture | None:
        with _capturing_on(self._stream):
            # cuDNN picks its algorithms on first use, which must happen outside a capture and on a side stream.
            for _ in range(_WARM_UP_PASSES):
                self._network(images)
            return self._record(images)

    def _record(self, images: torch.Tensor) -> _Capture | None:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                logits = self._network(images)
        except Exception as error:  # The network has just run without a graph, so it can go on that way.
            if None not in self._captures.values():
                log.warning("some batches run without a CUDA graph: %s", str(error).partition("\n")[0][:200])
            # The allocator may count the old pool as being captured into for good.
            self._pool = torch.cuda.graph_pool_handle()
            return None
        return graph, images, logits


class GraphedGradient:
    """A network that autograd can follow, whose forward and backward passes are replayed from a graph each."""

    def __init__(self, network: _Forward) -> None:
        self._network, self._graphed = network, dict[int, _Forward]()
        # Sizes can share memory because each backward pass follows its forward pass at once.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if not images.requires_grad:
            return self._network(images)
        count, size = len(images), padded_size(len(images))
        if size not in self._graphed:
            sample = images.new_zeros((size, *images.shape[1:])).requires_grad_()
            with _capturing_on(self._stream):
                # Given a module, torch would replace its `forward` for every other size too.
                self._graphed[size] = torch.cuda.make_graphed_callables(  # type: ignore[assignment]
                    lambda given: self._network(given), (sample,), _WARM_UP_PASSES, pool=self._pool
                )
        # The product's backward pass copies the gradient out of a buffer that the next replay overwrites.
        padded = torch.nn.functional.pad(images, (0, 0, 0, 0, 0, 0, 0, size - count))
        return self._graphed[size](padded * 1)[:count].clone()


@contextmanager
def _capturing_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Inside, cuDNN times its algorithms, which pays only for a size that will come again and again."""
    stream.wait_stream(torch.cuda.current_stream())
    # A dropped graph is freed only by a collection, which in the middle of a capture would spoil that.
    was_collecting = gc.isenabled()
    gc.disable()
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        # `torch.cuda.graph` leaves its stream current when a capture fails to begin or end. This context does not.
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.backends.cudnn.benchmark = before
        if was_collecting:
            gc.enable()
        torch.cuda.current_stream().wait_stream(stream)
