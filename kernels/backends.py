"""The forms in which a network can run faster than its own module does. `choosing.py` picks among them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from sweep.kernels.cuda_graphs import GraphedForward, GraphedGradient
from sweep.kernels.folding import folded
from sweep.kernels.memory import release_memory

Forward = Callable[[torch.Tensor], torch.Tensor]
Objective = Callable[[torch.Tensor, slice], torch.Tensor]  # from the logits of those rows of a batch, to a value each
Use = Literal["scores", "gradients"]

PLAIN, OPENVINO = "torch", "openvino"
FLOAT32, AUTO = "float32", "auto"


@dataclass(frozen=True)
class Backend:
    """One form of a network in one precision, with what is known of its speed and its error."""

    name: str
    precision: str
    forward: Forward
    batch_size: int = 1
    seconds_per_image: float = 1.0
    error: float = 0.0  # in reduced precision: an image's largest error in a logit, typically, in `logit_margin`s

    def differentiate(self, images: torch.Tensor, objective: Objective) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives logits, and each image's gradient of the objective."""
        if hasattr(self.forward, "differentiate"):
            return self.forward.differentiate(images, objective)
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            logits = self.forward(images)
            if not logits.requires_grad:
                return logits, torch.zeros_like(images)
            return logits.detach(), torch.autograd.grad(objective(logits, slice(None)).sum(), images)[0]


class Forms:
    """Builds the forms of one network. `exported` is where its ONNX graph may be kept."""

    def __init__(self, network: nn.Module, plain: Forward, example: torch.Tensor, exported: Path | None) -> None:
        self._network, self._plain, self._example, self._exported = network, plain, example, exported
        self._threads, self._is_on_gpu = torch.get_num_threads(), example.is_cuda
        self._built: dict[tuple[str, str, bool], Forward] = {}
        self._folded = functools.cache(partial(folded, network))

    def names(self, precision: str) -> list[str]:
        """Lists the fast forms, the likeliest to win first."""
        if self._is_on_gpu:
            return ["cuda-graph-folded", "cuda-graph-channels-first", "cuda-graph", "torch-folded"]
        has_openvino = self._example.device.type == "cpu" and precision in (FLOAT32, *self.native_precisions())
        return [*[OPENVINO] * has_openvino, "torch-folded", "torch-channels-first"]

    def native_precisions(self) -> list[str]:
        """Lists the reduced precisions that the device computes in, and does not merely emulate."""
        if self._is_on_gpu:
            return [*["bfloat16"] * torch.cuda.is_bf16_supported(including_emulation=False), "float16"]
        if self._example.device.type != "cpu":
            return []
        from sweep.kernels.openvino_backend import native_precisions

        return native_precisions()

    def get(self, name: str, precision: str, use: Use) -> Forward:
        """Gives a form. It raises, now or when it is called, if it cannot take the network."""
        key = name, precision, use == "gradients" and name.startswith("cuda-graph")
        if key not in self._built:
            self._built[key] = self._build(*key)
        return self._built[key]

    def keep_only(self, backends: list[Backend]) -> None:
        """Lets the other forms go, with their memory."""
        kept, before = [each.forward for each in backends], len(self._built)
        self._built = {key: form for key, form in self._built.items() if any(form is each for each in kept)}
        self._folded.cache_clear()
        if self._is_on_gpu and len(self._built) < before:
            release_memory()

    def _build(self, name: str, precision: str, graphs_gradient: bool) -> Forward:
        if name == OPENVINO:
            from sweep.kernels.openvino_backend import OpenVinoNetwork

            return OpenVinoNetwork(self._graph, precision, self._threads)
        forward = self._plain if name == PLAIN else self._network
        if name.endswith(("folded", "channels-first")):
            forward = self._folded(channels_last=name.endswith("folded"))
        if precision != FLOAT32:
            forward = partial(_in_precision, forward, getattr(torch, precision))
        if name.startswith("cuda-graph"):
            return GraphedGradient(forward) if graphs_gradient else GraphedForward(forward)
        return forward

    @functools.cached_property
    def _graph(self) -> Callable[[], Any]:
        from sweep.kernels.openvino_backend import exported

        return functools.cache(partial(exported, self._network, self._example, self._exported))


def _in_precision(forward: Forward, kind: torch.dtype, images: torch.Tensor) -> torch.Tensor:
    # A CUDA graph must not capture weights from autocast's cache, which is emptied on leaving.
    with torch.autocast(images.device.type, kind, cache_enabled=False):
        return forward(images).float()
