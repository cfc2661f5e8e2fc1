"""The simple black-box attack (Guo et al., 2019): a greedy search along orthonormal directions.

An iteration takes the next direction, tries a step against it, and tries a step along it only if that did not help.
DCT directions come in block order: the lowest frequencies in random order, then ever wider bands. When the directions
run out they are used again. The defaults are paper 2's, which ran ART.

Departures: the score is the log-odds, which orders images as the probability does but never saturates; and an image is
clipped to [0, 1], which paper 2's were not.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from sweep.attacks.base import Answers, Ask, Cells, Feedback, FloatAttack
from sweep.attacks.settings import BlackBoxSettings, with_rounding
from sweep.kernels.draws import as_uniform
from sweep.kernels.tensors import Rows, per_image, put, take
from sweep.settings import check_pixel_distance, setting


@dataclass(frozen=True)
class SimbaSettings(BlackBoxSettings):
    default_iterations = 6000

    step: float = setting(0.5, "L2 length of a step on [0, 1] pixels, which the papers call epsilon")
    basis: Literal["dct", "pixel"] = setting("dct", "the directions")
    frequencies: int = setting(4, "side of the first block of DCT frequencies", low=1, high=4096)
    stride: int = setting(1, "width of each later band of frequencies", low=1, high=4096)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pixel_distance("step", self.step, whole_level=True)

    def queries_in(self, iterations: int) -> int:
        return with_rounding(1 + 2 * iterations)


@dataclass
class SimbaState(Rows):
    """Each cell's current image, and its order of directions."""

    images: torch.Tensor  # [0, 1] floats
    score: np.ndarray
    met: np.ndarray
    step: np.ndarray
    is_dct: np.ndarray
    order: np.ndarray  # [cells, C·H·W]
    is_second_try: np.ndarray


class Simba(FloatAttack[SimbaSettings, SimbaState]):
    """SimBA: on scores alone, steps along DCT or pixel directions until the goal is met."""

    name = "simba"
    revision = 1
    settings = SimbaSettings
    feedback = Feedback.SCORES

    def start(self, cells: Cells, settings: Sequence[SimbaSettings]) -> SimbaState:
        order = np.zeros((len(cells), cells.shape.numel()), dtype=np.int32)
        for row, each in enumerate(settings):
            reachable, band = _directions(cells.shape, each)
            shuffle = as_uniform(cells.span(row, row + 1).draws().bits_at("order", reachable))[0]
            order[row, : len(reachable)] = reachable[np.argsort(band + shuffle)]
        return SimbaState(
            images=cells.clean / 255,
            score=np.full(len(cells), -np.inf, dtype=np.float32),
            met=np.zeros(len(cells), dtype=bool),
            step=np.array([each.step for each in settings]),
            is_dct=np.array([each.basis == "dct" for each in settings]),
            order=order,
            is_second_try=np.zeros(len(cells), dtype=bool),
        )

    def ask(self, cells: Cells, state: SimbaState) -> Ask:
        everyone, images = np.arange(len(cells)), state.images
        direction = state.order[everyone, cells.steps % state.order.shape[1]]
        channel, row, column = np.unravel_index(direction, cells.shape)
        # The first round scores the clean image.
        step = np.where(state.is_second_try, state.step, -state.step) * (cells.rounds > 0)
        down, across = (
            take(_bases(side, images.device), state.is_dct * side + frequency)
            for side, frequency in zip(cells.shape[1:], (row, column), strict=True)
        )
        planes = down.mul_(per_image(images, step)[:, 0, 0])[:, :, None] * across[:, None, :]
        planes.add_(take(images.flatten(0, 1), everyone * cells.shape[0] + channel)).clamp_(0, 1)

        def candidates(rows: np.ndarray) -> torch.Tensor:
            return _with_planes(take(images, rows), np.arange(len(rows)), channel[rows], take(planes, rows))

        return Ask(everyone, candidates, (channel, planes), least_score=state.score)

    def tell(self, cells: Cells, state: SimbaState, ask: Ask, answers: Answers) -> np.ndarray:
        assert answers.score is not None
        channel, planes = ask.memo
        helped = answers.score > state.score
        if len(cell := np.flatnonzero(helped)):
            _with_planes(state.images, cell, channel[cell], take(planes, cell))
            state.score[cell], state.met[cell] = answers.score[cell], answers.met[cell]
        completed = (helped | state.is_second_try) & (cells.rounds > 0)
        state.is_second_try = ~helped & ~state.is_second_try
        return completed

    def iterate(self, state: SimbaState, rows: np.ndarray) -> torch.Tensor:
        return take(state.images, rows).mul_(255)

    def distance(self, state: SimbaState) -> np.ndarray:
        return np.where(state.met, 0.0, np.inf)


@functools.lru_cache(16)
def _directions(shape: torch.Size, settings: SimbaSettings) -> tuple[np.ndarray, np.ndarray]:
    """Gives the directions of the bands that the budget can reach, and the band of each."""
    _, row, column = np.indices(shape).reshape(3, -1)
    band = np.maximum((np.maximum(row, column) - settings.frequencies) // settings.stride + 1, 0)
    band *= settings.basis == "dct"
    most = min(settings.iterations or settings.query_bound, len(band) - 1)
    reachable = np.flatnonzero(band <= np.partition(band, most)[most])
    return reachable, band[reachable]


def _with_planes(images: torch.Tensor, rows: np.ndarray, channel: np.ndarray, planes: torch.Tensor) -> torch.Tensor:
    put(images.view(-1, *planes.shape[1:]), rows * images.shape[1] + channel, planes)
    return images


@functools.cache
def _bases(side: int, device: torch.device) -> torch.Tensor:
    """The pixel basis of one axis, and below it the DCT's. A direction is the outer product of two rows."""
    from scipy.fft import idct  # It is slow to import, and every worker imports this file.

    pixels = np.eye(side)
    return torch.tensor(np.vstack([pixels, idct(pixels, norm="ortho")]), dtype=torch.float32, device=device)
