"""Input gradients of a frozen network on the CPU, with every convolution on oneDNN.

On one thread torch runs small batches of 1×1 convolutions as matrix products, which can be half as fast. And with fixed
weights, a convolution's backward pass is another convolution, whose kernel can be prepared once.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from sweep.kernels.folding import folded
from sweep.kernels.hazards import has_forward_hooks

_LAYOUT = torch.channels_last
_LEAST_WORK = 2**19  # input values times output channels


def with_frozen_convolutions(network: nn.Module) -> nn.Module:
    # Without the wrapper, since normalising three channels is slow once they are interleaved.
    traced = folded(network).get_submodule("network")
    for name, module in list(traced.named_modules()):
        is_usual = type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str)
        if is_usual and not has_forward_hooks(module):
            traced.set_submodule(name, _Frozen(module))
    return traced


class _Frozen(nn.Module):
    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.plain: Any = plain
        reach: Any = zip(plain.kernel_size, plain.dilation, self.plain.padding, strict=True)
        self.padding_back = [(side - 1) * dilation - padding for side, dilation, padding in reach]
        self.kernel_back = None
        # oneDNN fills its vectors with channels, so it wastes most of each on the way back to an image's few.
        self.is_narrow = plain.groups == 1 and plain.in_channels <= 2 * min(plain.stride)
        if plain.stride == (1, 1) and min(self.padding_back) >= 0 and not self.is_narrow:
            swapped = plain.weight.unflatten(0, (plain.groups, -1)).transpose(1, 2).flatten(0, 1)
            self.kernel_back = swapped.flip(2, 3).contiguous(memory_format=_LAYOUT)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        # The last cells of a small model come one at a time, and then a call of oneDNN costs more than it saves.
        if features.numel() * self.plain.out_channels <= _LEAST_WORK:
            return self.plain(features)
        return _Convolution.apply(features, self)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: torch.Tensor, frozen: _Frozen) -> torch.Tensor:
        context.frozen, context.shape, plain = frozen, features.shape, frozen.plain
        geometry = plain.padding, plain.stride, plain.dilation, plain.groups
        return torch.mkldnn_convolution(features.contiguous(memory_format=_LAYOUT), plain.weight, plain.bias, *geometry)

    @staticmethod
    def backward(context: Any, *slopes: torch.Tensor) -> tuple[torch.Tensor, None]:
        frozen, plain, slope = context.frozen, context.frozen.plain, slopes[0].contiguous(memory_format=_LAYOUT)
        if frozen.kernel_back is not None:
            geometry = frozen.padding_back, plain.stride, plain.dilation, plain.groups
            return torch.mkldnn_convolution(slope, frozen.kernel_back, None, *geometry), None
        if frozen.is_narrow:
            geometry = plain.kernel_size, plain.dilation, plain.padding, plain.stride
            return functional.fold(plain.weight.flatten(1).T @ slope.flatten(2), context.shape[2:], *geometry), None
        # Only its shape and layout are read. torch's own conv2d_input gives none, and so copies twice.
        unread = torch.empty(context.shape, memory_format=_LAYOUT)
        rest = plain.stride, plain.padding, plain.dilation, False, (0, 0), plain.groups, (True, False, False)
        return torch.ops.aten.convolution_backward(slope, unread, plain.weight, None, *rest)[0], None
