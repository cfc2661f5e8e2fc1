"""Scores and input gradients on the CPU, from a network that is exported to ONNX and compiled by OpenVINO."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from sweep.kernels.backward_graph import input_gradient
from sweep.kernels.kept_files import keep
from sweep.kernels.openvino_import import openvino, passes

Objective = Callable[[torch.Tensor, slice], torch.Tensor]  # of the logits of those rows of a batch
_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_CAPABILITIES = {"BF16": "bfloat16", "FP16": "float16"}
SIZE_STEP = 4  # A graph is compiled for each batch size, so sizes are its powers.


@functools.cache
def _core() -> Any:
    return openvino.Core()


def native_precisions() -> list[str]:
    """Lists the reduced precisions that this processor has instructions for."""
    has = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [name for capability, name in _CAPABILITIES.items() if capability in has]


def exported(network: nn.Module, example: torch.Tensor, kept: Path | None = None) -> Any:
    """Gives the network as OpenVINO's graph, or raises. `kept` is a file that is named after the network's content."""
    if kept and kept.is_file():
        with contextlib.suppress(Exception):  # It is damaged.
            return _core().read_model(kept)
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The TorchScript exporter takes seconds where the default one takes tens of them.
        torch.onnx.export(
            network,
            (example,),
            graph,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            dynamo=False,
        )
    if kept:
        keep(graph.getvalue(), kept)
    return _core().read_model(graph.getvalue())


class OpenVinoNetwork:
    """Gives a network's logits, or its logits and input gradients. Each graph is compiled when it is first needed."""

    def __init__(self, graph: Callable[[], Any], precision: str, threads: int) -> None:
        self._graph, self._requests = graph, dict[tuple[Any, ...], Any]()
        # Left to itself, OpenVINO picks a reduced precision, and pins every worker to the first core.
        self._settings = {
            "INFERENCE_PRECISION_HINT": _TYPES[precision],
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        self._loss = _Loss()

    def load(self, shape: tuple[int, ...], takes_levels: bool, with_gradient: bool) -> Any:
        """Gives the graph for batches of that shape, which it compiles once."""
        if (key := (shape, takes_levels, with_gradient)) not in self._requests:
            self._requests[key] = self._compiled(*key)
        return self._requests[key]

    def unload(self) -> None:
        """Frees the compiled graphs, each of which has its own copy of the weights."""
        self._requests.clear()

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([self._run(batch, False) for batch in _batches(images)]))

    def differentiate(self, images: torch.Tensor, objective: Objective) -> tuple[torch.Tensor, ...]:
        logits, gradients, start = [], [], 0
        for batch in _batches(images):
            self._loss.begin(objective, slice(start, start + len(batch)))
            gradients.append(torch.from_numpy(self._run(batch, True)))
            logits.append(self._loss.end())
            start += len(batch)
        return tuple(each[0] if len(each) == 1 else torch.cat(each) for each in (logits, gradients))

    def _run(self, images: np.ndarray, with_gradient: bool) -> np.ndarray:
        count, size = len(images), _size_for(len(images))
        request = self.load((size, *images.shape[1:]), images.dtype == np.uint8, with_gradient)
        if size > count:
            images = np.concatenate([images, images[: size - count]])
        given = openvino.Tensor(images, shared_memory=True)
        return request.infer(given, share_outputs=True)[0][:count].copy()

    def _compiled(self, shape: tuple[int, ...], takes_levels: bool, with_gradient: bool) -> Any:
        model = self._graph().clone()
        layers = (node for node in model.get_ops() if node.get_type_name().endswith(("MatMul", "Convolution")))
        if any(node.get_element_type() == openvino.Type.f64 for node in layers):
            raise NotImplementedError("it would run a network of float64 in float32")
        model.reshape(list(shape))
        if takes_levels:
            steps = openvino.preprocess.PrePostProcessor(model)
            steps.input().tensor().set_element_type(openvino.Type.u8)
            steps.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
            model = steps.build()
        if with_gradient:
            folding = passes.Manager()
            folding.register_pass(passes.ConstantFolding())
            folding.run_passes(model)
            of_logits = _LossGradient([model.get_result().input_value(0)], self._loss)
            model = openvino.Model([input_gradient(model, of_logits).output(0)], model.get_parameters())
        return _core().compile_model(model, "CPU", self._settings).create_infer_request()


class _Loss:
    """Differentiates an objective of the logits with torch, in the middle of one of OpenVINO's passes."""

    def begin(self, objective: Objective, rows: slice) -> None:
        self._objective, self._rows, self._error = objective, rows, list[BaseException]()

    @torch.enable_grad()
    def fill(self, slopes: np.ndarray, logits: np.ndarray) -> None:
        count = self._rows.stop - self._rows.start  # The others are padding.
        self._logits, slopes[:] = torch.tensor(logits[:count], requires_grad=True), 0
        try:
            total = self._objective(self._logits, self._rows).sum()
            slopes[:count] = torch.autograd.grad(total, self._logits)[0].numpy()
        except BaseException as error:  # OpenVINO would turn it into an error of its own.
            self._error.append(error)

    def end(self) -> torch.Tensor:
        if self._error:
            raise self._error.pop()
        return self._logits.detach()


class _LossGradient(openvino.Op):
    """The operation that joins the forward pass to the backward one, so that they are one graph for any objective."""

    def __init__(self, inputs: list[Any], loss: _Loss) -> None:
        self._loss = loss
        super().__init__(self, inputs)

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def clone_with_new_inputs(self, inputs: list[Any]) -> "_LossGradient":
        return _LossGradient(inputs, self._loss)

    def visit_attributes(self, visitor: Any) -> bool:
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: list[Any], inputs: list[Any]) -> bool:
        self._loss.fill(outputs[0].data, inputs[0].data)
        return True


def _size_for(count: int) -> int:
    return SIZE_STEP ** -(-(count - 1).bit_length() // 2)


def _batches(images: torch.Tensor) -> Iterator[np.ndarray]:
    """Cuts images into batches that fill a compiled size, or at least three quarters of one."""
    left = images.detach().contiguous().numpy()
    while len(left):
        size = _size_for(len(left))
        count = len(left) if 4 * len(left) >= 3 * size else size // SIZE_STEP
        batch, left = left[:count], left[count:]
        yield batch
