"""A frozen copy of a network that runs faster in torch: batch norm folded away, and usually channels-last."""

import copy
from collections import Counter

import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from sweep.kernels.hazards import has_forward_hooks


class ChannelsLast(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images.contiguous(memory_format=torch.channels_last))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(module, name)


def folded(network: nn.Module, *, channels_last: bool = True) -> nn.Module:
    """Raises where torch.fx cannot trace the network."""
    network = copy.deepcopy(network)
    traced = fx.GraphModule(network, _Tracer().trace(network))
    modules = dict(traced.named_modules())
    calls = Counter(node.target for node in traced.graph.nodes if node.op == "call_module")

    def called_once(node: object) -> nn.Module | None:
        """A module with a hook is left as it is, since the hook would see other values or be lost."""
        if isinstance(node, fx.Node) and node.op == "call_module" and calls[node.target] == 1:
            module = modules[str(node.target)]
            return None if has_forward_hooks(module) else module
        return None

    for node in traced.graph.nodes:
        if node.op == "call_method" and node.target == "view":
            # Channels-last features cannot be flattened without a copy.
            node.target = "reshape"
        norm = called_once(node)
        if not isinstance(norm, nn.BatchNorm2d) or norm.running_mean is None:
            continue
        source = node.args[0]
        convolution = called_once(source)
        if type(convolution) is nn.Conv2d and len(source.users) == 1:
            traced.set_submodule(source.target, fuse_conv_bn_eval(convolution, norm))
            # timm's batch norm carries the activation that follows it.
            traced.set_submodule(node.target, getattr(norm, "act", nn.Identity()))
    traced.recompile()
    return (ChannelsLast(traced) if channels_last else traced).eval().requires_grad_(False)
