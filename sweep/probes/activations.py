"""Paper 1, section 7: which penultimate units does the noise move?"""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from sweep.errors import InputError, unknown
from sweep.images.pixels import Shape
from sweep.models.model import ModelCard
from sweep.models.readouts import LayerMeans
from sweep.probes.base import Columns, Observers, Pair, Probe, product
from sweep.settings import setting


@dataclass(frozen=True)
class Activations(Probe):
    """Records the input of every model's last linear layer, with its weights to the label and the target."""

    name = "activations"
    revision = 1
    observers = Observers.ALL

    layers: tuple[str, ...] = setting((), 'also these modules of the attacked model; "auto" picks up to 8')

    @property
    def reads(self) -> str:
        return "penultimate"

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        return product(tile=0)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        return pair.adversarial[None]

    def measure(self, outputs: torch.Tensor, pair: Pair, plan: Columns, network: nn.Module) -> Columns:
        columns = {"units": outputs.numpy()}
        if pair.is_baseline:
            weights = network.get_submodule("head").get_parameter("weight").flatten(1)
            classes = {"label_weights": pair.label, "target_weights": pair.target}
            columns |= {name: weights[[index]].cpu().numpy() for name, index in classes.items() if index is not None}
        return columns


@dataclass(frozen=True)
class Layers(Probe):
    """The attacked model's intermediate layers, each channel averaged over positions."""

    name = "layers"
    revision = 1

    layers: tuple[str, ...] = ()

    @property
    def reads(self) -> str:
        return f"layers {json.dumps(self.layers)}"

    def for_model(self, card: ModelCard) -> Self:
        if strangers := [name for name in self.layers if name not in (*card.layers, "auto")]:
            raise unknown("layer", strangers[0], card.layers)
        wanted = {*self.layers, *(card.stages if "auto" in self.layers else ())}
        if not (layers := tuple(name for name in card.layers if name in wanted)):
            raise InputError("layers: none was found; name some")
        return replace(self, layers=layers)

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        return product(tile=0)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        return pair.adversarial[None]

    def measure(self, outputs: torch.Tensor, pair: Pair, plan: Columns, network: nn.Module) -> Columns:
        assert isinstance(network, LayerMeans)
        units: Any = [each.tolist() for each in outputs[0].split(network.widths)]
        return {"layer": np.array(self.layers), "position": np.arange(len(units)), "units": units}
