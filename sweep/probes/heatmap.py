"""Paper 1, section 5.3: where the noise moves the attacked model, and where it changes the texture that BagNet sees."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import nn

from sweep.images.pixels import Shape
from sweep.probes.base import Columns, Observers, Pair, Probe, product
from sweep.probes.tiles import pasted, scaled
from sweep.settings import setting

BAGNET_PATCH, BAGNET_STRIDE = 17, 8


@dataclass(frozen=True)
class Heatmap(Probe):
    """Pastes a sliding window of the adversarial image into the clean one; adds BagNet's maps if the job has one."""

    name = "heatmap"
    revision = 1
    default_count = 4

    window: int = setting(None, "side of the window; by default 17 at 224 px", low=1, high=4096)
    stride: int = setting(None, "pixels between windows; by default 8 at 224 px. Paper 1 has 1", low=1, high=4096)

    def fitted(self, shape: Shape, mean: tuple[float, ...]) -> Self:
        window = self.window or int(scaled(BAGNET_PATCH, shape)) | 1
        return replace(self, window=window, stride=self.stride or max(1, round(scaled(8, shape))))

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        """Lists the windows. `y` and `x` are a window's centre."""
        if is_baseline:
            return product(tile=0, y=0, x=0)
        y, x = (range(min(self.stride, length) // 2, length, self.stride) for length in shape[1:])
        return product(tile=self.window, y=y, x=x)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        return pasted(pair, plan["y"] - tile // 2, plan["x"] - tile // 2, tile)


@dataclass(frozen=True)
class Texture(Probe):
    """BagNet-17's logits for the patch around every pixel.

    Without its pooling, BagNet scores every eighth patch in one pass, so 64 shifted passes cover them all.
    """

    name = "texture"
    revision = 1
    observers = Observers.BAGNET
    part_size = 16

    padding: tuple[float, ...] = ()  # the pixel that normalises to zero

    @property
    def reads(self) -> str:
        return "patches"

    def fitted(self, shape: Shape, mean: tuple[float, ...]) -> Self:
        return replace(self, padding=mean)

    def view_shape(self, shape: Shape) -> Shape:
        height, width = (BAGNET_PATCH + BAGNET_STRIDE * (math.ceil(side / BAGNET_STRIDE) - 1) for side in shape[1:])
        return shape[0], height, width

    def plan(self, shape: Shape, is_baseline: bool) -> Columns:
        y, x = (range(min(side, BAGNET_STRIDE)) for side in shape[1:])
        return product(tile=BAGNET_PATCH, y=y, x=x)

    def views(self, pair: Pair, tile: int, plan: Columns) -> torch.Tensor:
        image, margin = pair.adversarial, BAGNET_PATCH // 2
        channels, height, width = self.view_shape((image.shape[0], image.shape[1], image.shape[2]))
        padded = image.new_tensor(self.padding).view(-1, 1, 1)
        padded = padded.expand(channels, height + BAGNET_STRIDE, width + BAGNET_STRIDE).clone()
        padded[:, margin : margin + image.shape[1], margin : margin + image.shape[2]] = image
        return torch.stack(
            [padded[:, y : y + height, x : x + width] for y, x in zip(plan["y"], plan["x"], strict=True)]
        )

    def measure(self, outputs: torch.Tensor, pair: Pair, plan: Columns, network: nn.Module) -> Columns:
        height, width = pair.clean.shape[1:]
        down, across = (np.arange(0, side, BAGNET_STRIDE) for side in (height, width))
        logits = outputs.view(len(outputs), -1, len(down), len(across)).numpy()
        y, x = np.broadcast_arrays(plan["y"][:, None, None] + down[:, None], plan["x"][:, None, None] + across)
        inside = (y < height) & (x < width)
        classes = {"logit_label": pair.label, "logit_target": pair.target}
        maps = {name: logits[:, index][inside] for name, index in classes.items() if index is not None}
        return {"y": y[inside], "x": x[inside], **maps}
