"""A classifier turned to give something other than its logits, as one flat row an image."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import nn

from sweep.errors import InputError, unknown
from sweep.images.pixels import Shape
from sweep.models.classifier import Classifier

_STAGES = 8


def find_head(classifier: Classifier, shape: Shape, classes: int, named: str | None) -> str | None:
    """The name of the last linear layer, or 1×1 convolution, that runs and has one output a class."""
    layers = {
        name: module
        for name, module in classifier.network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and module.weight.shape[2:].numel() == 1
    }
    if named is not None and named not in layers:
        raise unknown("head", named, layers)
    ran: list[str] = []
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: ran.append(name))
        for name, module in layers.items()
        if len(module.weight) == classes and named in (None, name)
    ]
    with torch.no_grad():
        classifier(torch.zeros(1, *shape))
    for hook in hooks:
        hook.remove()
    if named is not None and not ran:
        raise InputError(f"head: {named} must run, and have one output for each of the {classes} classes")
    return ran[-1] if ran else None


class Penultimate(nn.Module):
    """The head's input, averaged over positions where the head runs at many."""

    def __init__(self, classifier: Classifier, head: str) -> None:
        super().__init__()
        self.classifier, self.head = classifier, classifier.network.get_submodule(head)
        self.allows_fast_backend, self.quantised = classifier.allows_fast_backend, classifier.quantised

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        seen: list[torch.Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.classifier(images)
        units = seen[-1].movedim(1, -1) if isinstance(self.head, nn.Conv2d) else seen[-1]
        return units if units.ndim == 2 else units.flatten(1, -2).mean(dim=1)


def patch_logits(bagnet: Classifier) -> Classifier:
    """Makes BagNet give its logits at every position, as [classes × rows × columns], in place of their mean."""
    assert isinstance(bagnet.network, nn.Sequential)
    *body, _, _, head = bagnet.network
    assert isinstance(head, nn.Linear)
    everywhere = nn.Conv2d(head.in_features, head.out_features, 1)
    everywhere.load_state_dict({"weight": head.weight[..., None, None], "bias": head.bias})
    bagnet.network, bagnet.resize_to = nn.Sequential(*body, everywhere, nn.Flatten()), None
    return bagnet


def find_layers(classifier: Classifier, shape: Shape) -> tuple[list[str], list[str]]:
    """Names the modules that give a feature map or tokens, in the order that they finish; and a few evenly spread."""
    ran: dict[str, None] = {}

    def note(name: str, _: nn.Module, __: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.ndim in (3, 4) and len(output) == 1:
            ran.pop(name, None)
            ran[name] = None

    modules = dict(classifier.network.named_modules())
    with ExitStack() as hooks, torch.no_grad():
        for name, module in modules.items():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        classifier(torch.zeros(1, *shape))

    def is_list(name: str) -> bool:
        return isinstance(modules[name], nn.Sequential | nn.ModuleList)

    blocks = [name for name in ran if name.count(".") == 1 and is_list(name.partition(".")[0])]
    blocks = blocks or [name for name in ran if "." not in name]
    spread = np.unique(np.linspace(0, len(blocks) - 1, min(len(blocks), _STAGES)).round().astype(int))
    return list(ran), [blocks[at] for at in spread]


class LayerMeans(nn.Module):
    """A network that gives some layers' outputs side by side, each averaged over its positions or tokens."""

    def __init__(self, classifier: Classifier, layers: Sequence[str], shape: Shape) -> None:
        super().__init__()
        self.classifier, self.layers = classifier, layers
        self.allows_fast_backend, self.quantised = classifier.allows_fast_backend, classifier.quantised
        self.widths = [means.shape[1] for means in self._means(torch.zeros(1, *shape))]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat(self._means(images), dim=1)

    def _means(self, images: torch.Tensor) -> list[torch.Tensor]:
        means: dict[str, torch.Tensor] = {}

        def keep(name: str, _: nn.Module, __: object, output: torch.Tensor) -> None:
            means[name] = output.mean(dim=(2, 3) if output.ndim == 4 else 1)

        with ExitStack() as hooks:
            for name in self.layers:
                hooks.enter_context(
                    self.classifier.network.get_submodule(name).register_forward_hook(partial(keep, name))
                )
            self.classifier(images)
        return [means[name] for name in self.layers]
