"""Batched state: a dataclass whose every field has one row for each running cell."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from sweep.kernels.tensors import take, to_device

Column = np.ndarray | torch.Tensor


@dataclasses.dataclass
class Rows:
    """Fields are images as tensors on the device, small values as NumPy arrays on the host, other Rows, or None.

    Since the first axis of each is the cell, admitting, retiring and snapshotting are the same for every attack.
    """

    def take(self, rows: np.ndarray) -> Self:
        return self._map(lambda column: take(column, rows) if isinstance(column, torch.Tensor) else column[rows])

    def span(self, start: int, stop: int) -> Self:
        """Gives a view of consecutive rows, which copies nothing."""
        return self._map(lambda column: column[start:stop])

    def row(self, row: int) -> Self:
        """Gives one row, without the cell's axis."""
        return self._map(lambda column: column[row])

    def put(self, rows: np.ndarray, source: Self) -> None:
        for column, values in zip(self.leaves().values(), source.leaves().values(), strict=True):
            column[to_device(column, rows) if isinstance(column, torch.Tensor) else rows] = values  # type: ignore

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        joined: dict[str, Any] = {}
        for name, first in parts[0]._columns().items():
            columns = [getattr(part, name) for part in parts]
            if isinstance(first, Rows):
                joined[name] = type(first).join(columns)
            else:
                joined[name] = torch.cat(columns) if isinstance(first, torch.Tensor) else np.concatenate(columns)
        return type(parts[0])(**vars(parts[0]) | joined)

    def leaves(self, prefix: str = "") -> dict[str, Column]:
        found: dict[str, Column] = {}
        for name, column in self._columns().items():
            found |= column.leaves(f"{prefix}{name}.") if isinstance(column, Rows) else {prefix + name: column}
        return found

    def _map(self, change: Callable[[Column], Any]) -> Self:
        columns = {
            name: column._map(change) if isinstance(column, Rows) else column if column is None else change(column)
            for name, column in vars(self).items()
        }
        return type(self)(**columns)

    def _columns(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if column is not None}
