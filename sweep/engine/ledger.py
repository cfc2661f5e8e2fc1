"""The engine's account of each running cell: its budgets, its time, its best image so far, and its trace."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sweep.attacks.base import Ask, Cells
from sweep.attacks.settings import AttackSettings
from sweep.kernels.distances import norms
from sweep.kernels.tensors import Rows, put, take, to_device

UNLIMITED = 2**62
_POINTS_PER_DOUBLING = 4
_TRACE_POINTS = 40 * _POINTS_PER_DOUBLING


@dataclass
class Ledger(Rows):
    query_limit: np.ndarray
    step_limit: np.ndarray
    stop: np.ndarray
    seconds: np.ndarray
    zero_gradients: np.ndarray
    best: torch.Tensor  # uint8
    best_score: np.ndarray
    best_met: np.ndarray
    best_distance: np.ndarray
    # [cells, points, 5]: queries, score, met, l2, linf. Points are geometrically spaced, and zero where unused.
    trace: torch.Tensor

    @classmethod
    def open(cls, clean: torch.Tensor, settings: Sequence[AttackSettings], limits: Sequence[int]) -> "Ledger":
        return cls(
            query_limit=np.array(limits),
            step_limit=np.array([each.step_limit or UNLIMITED for each in settings]),
            stop=np.zeros(len(clean), dtype=np.int64),
            seconds=np.zeros(len(clean)),
            zero_gradients=np.zeros(len(clean), dtype=np.int64),
            best=clean.clone(),
            best_score=np.full(len(clean), -np.inf, dtype=np.float32),
            best_met=np.zeros(len(clean), dtype=bool),
            best_distance=np.full(len(clean), np.inf),
            trace=clean.new_zeros((len(clean), _TRACE_POINTS, 5), dtype=torch.float64),
        )

    def keep_highest(self, ask: Ask, score: np.ndarray, met: np.ndarray) -> None:
        """An image that meets the goal beats one that does not; then the higher score wins."""
        owner = ask.owner
        better = np.where(met == self.best_met[owner], score > self.best_score[owner], met)
        if len(better := np.flatnonzero(better)):
            best_first = better[np.lexsort((-score[better], ~met[better]))]
            champion = np.sort(best_first[np.unique(owner[best_first], return_index=True)[1]])
            put(self.best, owner[champion], _levels(ask, champion))
            self.best_score[owner[champion]], self.best_met[owner[champion]] = score[champion], met[champion]

    def keep_nearest(self, cells: Cells, ask: Ask, met: np.ndarray) -> np.ndarray:
        """Keeps each success that is nearer, in an ask of at most one image a cell. Gives the cells that improved."""
        cell = ask.owner[met]
        if len(cell):
            levels = _levels(ask, np.flatnonzero(met))
            l2, linf = norms(levels.double() - take(cells.clean, cell)).cpu().numpy().T
            # In levels, L∞ is a whole number and L2 is far below a billion, so L2 only breaks ties.
            distance = l2 + 1e9 * linf * ~cells.threat.is_l2[cell]
            nearer = np.flatnonzero(distance < self.best_distance[cell])
            cell = cell[nearer]
            put(self.best, cell, take(levels, nearer))
            self.best_met[cell], self.best_distance[cell] = True, distance[nearer]
        return cell

    def mark_trace(self, cells: Cells, queries_before: np.ndarray, forced: np.ndarray) -> None:
        point = _trace_point(cells.queries)
        cell = np.flatnonzero((point > _trace_point(queries_before)) | forced)
        if len(cell):
            known = to_device(self.trace, np.column_stack([cells.queries, self.best_score, self.best_met])[cell])
            sizes = norms(take(self.best, cell).float().sub_(take(cells.clean, cell))).double() / 255
            self.trace[to_device(self.trace, cell), to_device(self.trace, point[cell])] = torch.cat(
                [known, sizes], dim=1
            )

    def traces_of(self, rows: np.ndarray) -> list[np.ndarray]:
        return [points[points[:, 0] > 0] for points in take(self.trace, rows).cpu().numpy()]


def places_in_cell(owner: np.ndarray) -> np.ndarray:
    """Numbers each cell's images of an ask from 0, in the order given."""
    by_cell, places = np.argsort(owner, kind="stable"), np.empty_like(owner)
    places[by_cell] = np.arange(len(owner)) - np.searchsorted(owner[by_cell], owner[by_cell])
    return places


def _levels(ask: Ask, rows: np.ndarray) -> torch.Tensor:
    return ask.levels(rows) if ask.levels else ask.images(rows).mul(255).round_().to(torch.uint8)


def _trace_point(queries: np.ndarray) -> np.ndarray:
    return np.minimum(np.log2(queries + 1) * _POINTS_PER_DOUBLING, _TRACE_POINTS - 1).astype(np.int64)
