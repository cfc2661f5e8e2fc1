"""Forward passes replayed from CUDA graphs, which removes the cost of launching each layer."""

import logging

import torch
from torch import nn

_WARM_UP_PASSES = 2
_Capture = tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]  # with the buffers of its images and its logits

log = logging.getLogger(__name__)


def padded_size(count: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, ...: few graphs, and at most a third of a batch is padding."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


class GraphedForward:
    """A network whose passes are replayed from one graph for each batch size, captured when that size first comes."""

    def __init__(self, network: nn.Module) -> None:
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
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            # `torch.cuda.graph` leaves its stream current when a capture fails to begin or end. This context does not.
            with torch.cuda.stream(self._stream):
                # cuDNN picks its algorithms on first use, which must happen outside a capture and on a side stream.
                for _ in range(_WARM_UP_PASSES):
                    self._network(images)
                return self._record(images)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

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
