"""What a network does that a trace of it, or a shared batch, would get wrong."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sweep.kernels.margins import same_logits

_LIBRARIES = "torch.nn.", "torchvision.models.", "torchvision.ops.", "timm.", "transformers.", "sweep.models."
_QUANTISED = "torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized"
# These hand a tensor's values to Python, or make a shape out of them.
_READ_VALUES = frozenset(
    "__array__ __bool__ __contains__ __dlpack__ __float__ __index__ __int__ allclose argwhere data_ptr equal "  # noqa: SIM905
    "is_nonzero item masked_select nonzero numpy tolist unique unique_consecutive".split()
)


@dataclass(frozen=True)
class Hazards:
    """The ways in which a network is more than a fixed graph of operations on each image."""

    branches: bool = False  # Python reads a value that depends on the image; a trace keeps only what followed once
    own_backward: bool = False  # a custom autograd function or a backward hook, which a trace drops
    uses_batch_mates: bool = False  # an image's logits depend on the other images of its batch
    hides_gradient: bool = False  # the logits change with the image, but autograd cannot follow them
    # Some path has detach() or no_grad(), as a straight-through estimator does. A trace would follow it all the same.
    cuts_gradient: bool = field(default=False, compare=False)


def find_hazards(network: nn.Module, example: torch.Tensor, *, try_batches: bool = True) -> Hazards:
    """Runs the network on a few images. `example` is one of them, [C, H, W] in [0, 1]."""
    # A dim image stands beside one of the greatest contrast, which moves any statistic of the batch.
    pair = torch.stack([example / 4, (example > example.mean() / 2).to(example.dtype)])
    try:
        watcher, logits = _watch(network, pair[:1].clone().requires_grad_())
    except RuntimeError:  # Some operations refuse a tensor that needs a gradient, such as a detour through NumPy.
        watcher, logits = _watch(network, pair[:1].clone())
    has_hooks = watcher.saw_hook or any(module._backward_hooks for module in network.modules())
    # Autograd passes through some quantised layers, and finds a gradient of zero.
    hides_gradient = any(type(module).__module__.startswith(_QUANTISED) for module in network.modules())
    uses_batch_mates = False
    if try_batches or not logits.requires_grad:
        with torch.no_grad():
            alone = torch.cat([network(image[None].clone()) for image in pair])
            uses_batch_mates = not same_logits(network(pair), alone)
        hides_gradient |= not logits.requires_grad and not same_logits(alone[:1], alone[1:])
    own_backward = has_hooks or _has_custom_node(logits)
    return Hazards(watcher.saw_value_read, own_backward, uses_batch_mates, hides_gradient, watcher.saw_cut)


def _watch(network: nn.Module, image: torch.Tensor) -> tuple["_Watcher", torch.Tensor]:
    with torch.enable_grad(), _Watcher(image) as watcher:
        return watcher, network(image.clone())


def is_library_code(network: nn.Module) -> bool:
    """Says whether the network is made only of well-known float layers, with no hook and no replaced `forward`."""
    return all(
        type(module).__module__.startswith(_LIBRARIES)
        and not has_forward_hooks(module)
        and getattr(module, "track_running_stats", True)
        for module in network.modules()
    )


def has_forward_hooks(module: nn.Module) -> bool:
    """Says whether calling the module runs more than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _has_custom_node(logits: torch.Tensor) -> bool:
    waiting, seen = [logits.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, BackwardCFunction) for node in seen)


class _Watcher(TorchFunctionMode):
    """Follows the values that depend on an image through a forward pass.

    The tracer's own warning will not do: it also comes for every check of a shape, which most Transformers make.
    """

    def __init__(self, image: torch.Tensor) -> None:
        super().__init__()
        self.saw_value_read = self.saw_hook = self.saw_cut = False
        self._from_image = WeakIdKeyDictionary({image: True})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = [each for each in tensors_in([args, [*(kwargs or {}).values()]]) if self._is_from_image(each)]
        if given:
            is_mask = name == "__getitem__" and any(each.dtype is torch.bool for each in tensors_in(args[1:]))
            self.saw_value_read |= name in _READ_VALUES or is_mask or (name == "where" and isinstance(result, tuple))
            self.saw_hook |= name == "register_hook"
            is_cut = name in ("detach", "detach_") or getattr(func, "__self__", None) is torch.Tensor.data
            self.saw_cut |= is_cut or not torch.is_grad_enabled()
            for each in tensors_in(args[0] if name == "__setitem__" else result):
                self._from_image[each if each._base is None else each._base] = True
        return result

    def _is_from_image(self, tensor: torch.Tensor) -> bool:
        # What a compiled submodule returns was made out of sight, but autograd has followed it.
        base = tensor if tensor._base is None else tensor._base
        return base in self._from_image or tensor.grad_fn is not None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors in an operation's arguments or result, through any lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)
