"""The operations that a network runs on an image, with their weights and constants, and how they are wired."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sweep.kernels.hazards import tensors_in
from sweep.models.contents import ObjectDigest

_SQUASHING = frozenset(("sigmoid", "hardsigmoid", "special_expit", "softmax", "exp", "tanh", "erf"))
_LAYERS = ("linear", "conv")  # by name, since a quantised layer hides its weights


@dataclass(frozen=True)
class Origin:
    """Where a tensor came from."""

    number: int  # of the results so far
    from_image: bool
    since_layer: frozenset[str] = frozenset()  # the operations since the last layer of weights
    squashed: bool = False  # every path from that layer goes through a sigmoid or the like


class Operations(TorchFunctionMode):
    """Records what is done to `images` while it is active.

    Results differ between machines in their last bits, so a result counts by its number and not by its values.
    """

    def __init__(self, images: torch.Tensor, record: ObjectDigest | None = None) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary({images: Origin(0, True)})
        self.asks_for_device = False  # then it may do something else on a GPU
        self._record, self._count = record, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name  # type: ignore[attr-defined]
        self.asks_for_device |= name in ("is_cuda", "is_cpu")
        if made := list(tensors_in(args[0] if name == "__setitem__" else result)):
            given = args, *sorted((kwargs or {}).items())
            if self._record:
                self._record.add(name, self._numbered(given), *((each.dtype, each.requires_grad) for each in made))
            traits = self._traits(name.strip("_"), list(tensors_in(given)))
            for each in made:
                self._count += 1
                self.origins[each] = Origin(self._count, *traits)
        return result

    def note_output(self, output: torch.Tensor) -> None:
        if self._record:
            self._record.add(self._numbered(output))

    def _numbered(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._numbered, value))
        if isinstance(value, slice):
            return "slice", *self._numbered((value.start, value.stop, value.step))
        return ("result", self.origins[value].number) if torch.is_tensor(value) and value in self.origins else value

    def _traits(self, name: str, given: list[torch.Tensor]) -> tuple[bool, frozenset[str], bool]:
        origins = [self.origins.get(each) for each in given]
        inputs = [origin for origin in origins if origin and origin.from_image]
        has_matrix = any(
            each.ndim > 1 and not (origin and origin.from_image) for each, origin in zip(given, origins, strict=True)
        )
        if not inputs or has_matrix or name.startswith(_LAYERS):
            return bool(inputs), frozenset(), False
        since_layer = frozenset([name]).union(*(each.since_layer for each in inputs))
        return True, since_layer, name in _SQUASHING or all(each.squashed for each in inputs)
