"""The hashes that a model's id is first made from. Stores hold these ids, so what goes into them must not change."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sweep.images.pixels import Shape
from sweep.models.classifier import Classifier, probe_images
from sweep.models.contents import tensor_bytes
from sweep.models.weights import is_counter


def fingerprint(classifier: Classifier, origin: str) -> str:
    """Hashes the weights, with those in buffers and plain attributes that no checkpoint has."""
    tensors = dict(classifier.named_parameters()) | dict(classifier.named_buffers())
    for prefix, module in classifier.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
                tensors[f"{prefix}.{name}"] = torch.as_tensor(value)
    digest = hashlib.sha256(origin.encode())
    for name, tensor in sorted(tensors.items()):
        if not is_counter(name):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor_bytes(tensor))
    return digest.hexdigest()[:32]


def module_origin(classifier: Classifier, shape: Shape) -> str:
    """Stands in for the source file of a module that a program hands over: it hashes the calls of a forward pass."""
    images = probe_images(2, shape)
    with torch.no_grad(), _Recorder() as recorder:
        classifier(images)
    return recorder.digest.hexdigest()


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        # Results vary between machines in their last bits, and are left out. They are kept, so no id is used again.
        self._results: dict[int, Any] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._add([getattr(func, "__name__", ""), args, *(kwargs or {}).items()])
        result = func(*args, **(kwargs or {}))
        self._results |= {id(each): each for each in (result if isinstance(result, tuple | list) else [result])}
        return result

    def _add(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            for each in value:
                self._add(each)
        elif isinstance(value, bool | int | float | str | slice | np.generic):
            self.digest.update(f"{value} ".encode())
        elif isinstance(value, torch.Tensor | np.ndarray) and id(value) not in self._results:
            tensor = torch.as_tensor(value).detach().cpu()
            self.digest.update((tensor.dequantize() if tensor.is_quantized else tensor).double().numpy().tobytes())
