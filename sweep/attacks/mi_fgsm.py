"""MI-FGSM (Dong et al., 2018), with input diversity (Xie et al., 2019) and a smoothed gradient (Dong et al., 2019).

It climbs its surrogates alone, and never queries the model that judges the image. So one image serves every model that
sees the same clean pixels.

Departures: several surrogates are combined by the sum of their log-odds, not by their mean logits; and the result is
rounded to 8 bits.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from sweep.attacks.base import Answers, Ask, Attack, Cells, Feedback
from sweep.attacks.bim import BimSettings
from sweep.attacks.settings import SurrogateSettings, eps_setting
from sweep.errors import InputError
from sweep.kernels.tensors import Rows, per_image, take, to_device
from sweep.settings import LARGEST_COUNT, setting

_LARGEST_SCALE = 1.1


@dataclass(frozen=True)
class MiFgsmSettings(SurrogateSettings, BimSettings):
    eps: float = eps_setting(16 / 255)
    alpha: float = setting(None, "step size; by default eps/steps")
    steps: int = setting(10, "gradient steps on the surrogates", low=1, high=LARGEST_COUNT)
    surrogates: tuple[str, ...] = setting((), "the models that it is crafted on: names, tags, or zoo or timm names")
    decay: float = setting(1.0, "the share of the momentum that each step keeps", low=0, high=10)
    diversity: float = setting(
        0.0, "the chance that a step sees the image resized and padded; 0.5 is usual", low=0, high=1
    )
    smoothing: int = setting(
        1, "the side of a Gaussian that blurs each gradient; 15 is usual at 224 px", low=1, high=101
    )

    def __post_init__(self) -> None:
        if self.alpha is None and self.steps > 0:
            self.check_eps()
            self.fill("alpha", self.bound / 255 / self.steps)
        super().__post_init__()
        if self.smoothing % 2 == 0:
            raise InputError("smoothing: must be odd")

    @property
    def query_bound(self) -> int:
        return 0


@dataclass
class MiFgsmState(Rows):
    """Each cell's iterate in levels, its momentum, and its settings."""

    levels: torch.Tensor
    momentum: torch.Tensor
    step: np.ndarray
    decay: np.ndarray
    diversity: np.ndarray
    smoothing: np.ndarray


class MiFgsm(Attack[MiFgsmSettings, MiFgsmState]):
    """MI-FGSM: signed steps with momentum on surrogate models, for an image that transfers to others."""

    name = "mi_fgsm"
    revision = 1
    settings = MiFgsmSettings
    feedback = Feedback.TRANSFER
    stops_at_goal = asks_8_bit_images = False

    def start(self, cells: Cells, settings: Sequence[MiFgsmSettings]) -> MiFgsmState:
        levels = cells.clean.float()
        columns = np.array([(each.alpha * 255, each.decay, each.diversity, each.smoothing) for each in settings])
        return MiFgsmState(levels, torch.zeros_like(levels), *columns.T.copy())

    def ask(self, cells: Cells, state: MiFgsmState) -> Ask:
        draws = cells.draws()
        is_varied, places = draws.uniform("vary") < state.diversity, draws.uniform("place", 3)

        def resizing(row: int) -> list[torch.Tensor]:
            scale, *offsets = places[row].tolist()
            return [_resizing(side, scale, offset) for side, offset in zip(cells.shape[1:], offsets, strict=True)]

        matrices = {row: resizing(row) for row in np.flatnonzero(is_varied).tolist()}

        def images(rows: np.ndarray) -> torch.Tensor:
            varied = {at: matrices[row] for at, row in enumerate(rows.tolist()) if row in matrices}
            return _filtered(take(state.levels, rows).div_(255), varied).clamp_(0, 1)

        return Ask(np.arange(len(cells)), images, matrices, of_surrogates=True)

    def tell(self, cells: Cells, state: MiFgsmState, ask: Ask, answers: Answers) -> bool:
        assert answers.gradient is not None
        # The resizing is linear, so its transpose carries the gradient back to the iterate.
        gradient = _filtered(answers.gradient, {row: [each.T for each in own] for row, own in ask.memo.items()})
        blurs = {
            row: [_blurring(side, int(state.smoothing[row])) for side in cells.shape[1:]]
            for row in np.flatnonzero(state.smoothing > 1).tolist()
        }
        size = _filtered(gradient, blurs).abs().mean(dim=(1, 2, 3), keepdim=True).clamp_(min=1e-30)
        state.momentum.mul_(per_image(gradient, state.decay)).addcdiv_(gradient, size)
        state.levels = cells.threat.step(state.levels, state.momentum, cells.clean, state.step)
        return True

    def iterate(self, state: MiFgsmState, rows: np.ndarray) -> torch.Tensor:
        return take(state.levels, rows)


def _filtered(images: torch.Tensor, matrices: dict[int, list[torch.Tensor]]) -> torch.Tensor:
    """Multiplies some of the images, in place, by a matrix for their columns and one for their rows."""
    if matrices:
        rows = to_device(images, np.array(list(matrices)))
        down, across = (torch.stack(each)[:, None].to(images.device) for each in zip(*matrices.values(), strict=True))
        images[rows] = down @ images[rows] @ across.mT
    return images


def _resizing(side: int, scale: float, offset: float) -> torch.Tensor:
    """Gives the matrix that enlarges a line, pads it to a tenth more than its side, and shrinks it back.

    `scale` and `offset` are in [0, 1).
    """
    padded = int(side * _LARGEST_SCALE)
    size = side + int(scale * (padded - side))
    start = int(offset * (padded - size))
    return _interpolating(padded, side)[:, start : start + size] @ _interpolating(side, size)


@functools.lru_cache(256)
def _interpolating(before: int, after: int) -> torch.Tensor:
    return functional.interpolate(torch.eye(before)[None], after, mode="linear")[0].T


@functools.cache
def _blurring(side: int, width: int) -> torch.Tensor:
    """Gives the matrix that blurs a line by a Gaussian, which is sampled over three deviations each way."""
    kernel = torch.linspace(-3, 3, width).square().div(-2).softmax(dim=0)
    return functional.conv1d(torch.eye(side)[:, None], kernel.view(1, 1, -1), padding="same")[:, 0]
