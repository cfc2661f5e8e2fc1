"""Batches, which have a row for each image or cell: moving them onto the device, and taking rows out."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

# Images are made this many values at a time: enough to hide the cost of a call, and few enough to stay in the cache.
BLOCK_VALUES = 2**20
Column = np.ndarray | torch.Tensor


def images_per_block(images: torch.Tensor) -> int:
    """Says how many rows like these to work on at once. A GPU takes far more, since each call costs a launch."""
    return max(1, BLOCK_VALUES * (64 if images.is_cuda else 1) // images.shape[1:].numel())


def to_device(tensor: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    """Puts `array` on `tensor`'s device, without waiting for the work that is queued there."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(tensor.device, non_blocking=True)


def take(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    return tensor.index_select(0, to_device(tensor, rows))


def view_rows(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """Takes rows that are only to be read. It copies nothing where they are consecutive, or all the same."""
    first, steps = int(rows[0]), np.diff(rows)
    if not steps.any():
        return tensor[first].expand(len(rows), *tensor.shape[1:])
    return tensor[first : first + len(rows)] if (steps == 1).all() else take(tensor, rows)


def put(tensor: torch.Tensor, rows: np.ndarray, values: torch.Tensor) -> None:
    """Overwrites rows. On the CPU, NumPy copies each row whole, where torch would go value by value."""
    if tensor.device.type == "cpu":
        tensor.numpy()[rows] = values.numpy()
    else:
        tensor.index_copy_(0, to_device(tensor, rows), values.to(tensor.dtype))


def as_input(levels: torch.Tensor) -> torch.Tensor:
    """Gives 8-bit images as floats in [0, 1]."""
    images = levels.float()
    # Given a plain number, a GPU multiplies by its reciprocal, which is not exact.
    return images.div_(255 if images.device.type == "cpu" else images.new_full((), 255))


def per_image(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """Gives one float for each image, on the device and shaped to broadcast over a batch."""
    return to_device(tensor, values.astype(np.float32).reshape(-1, 1, 1, 1))


@dataclasses.dataclass
class Rows:
    """A dataclass whose every field has one row for each running cell.

    Fields are images as tensors on the device, small values as NumPy arrays on the host, other Rows, or None.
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
            if isinstance(column, torch.Tensor):
                put(column, rows, values)  # type: ignore[arg-type]
            else:
                column[rows] = values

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
