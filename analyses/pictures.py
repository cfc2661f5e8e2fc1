"""Grids of images and of fields of values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sweep.analyses.style import WIDTH, wrapped


@dataclass(frozen=True)
class Picture:
    """With a `unit`, it is a field of values, and gets a colour bar and labelled axes."""

    values: np.ndarray
    title: str = ""
    unit: str = ""
    axis: str = ""
    options: Mapping[str, Any] | None = None


def drawable(image: np.ndarray) -> np.ndarray:
    """Keeps the first three bands, or the first of two. Matplotlib takes a fourth for opacity, and refuses more."""
    return image if image.ndim == 2 else image[..., : 3 if image.shape[2] >= 3 else 1]


def pictures(rows: Sequence[Sequence[Picture | None]], row_names: Sequence[str] = ()) -> Figure:
    columns = max(map(len, rows))
    is_field = any(each and each.unit for row in rows for each in row)
    titled = sum(any(each and each.title for each in row) for row in rows)
    side = min(2.4 if is_field else 1.8, WIDTH / columns)
    size = max(columns * side * (1.25 if is_field else 1) + 0.5 * bool(row_names), 4), len(rows) * side + 0.35 * titled
    figure = Figure(
        figsize=(min(WIDTH, size[0]), size[1] * (0.93 if row_names and columns > 4 else 1)), layout="constrained"
    )
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        if column >= len(rows[row]) or (picture := rows[row][column]) is None:
            axes.remove()
            continue
        options = {"cmap": "gray", "vmin": 0, "vmax": 255} if picture.options is None else picture.options
        drawn = axes.imshow(drawable(picture.values), interpolation="none", **options)
        axes.grid(False)
        axes.set_title(wrapped(picture.title, int(side * 15)), fontsize=8)
        name = wrapped(row_names[row], int(side * 13)) if row_names and column == 0 else ""
        if picture.unit:
            figure.colorbar(drawn, ax=axes, shrink=0.8).set_label(picture.unit, fontsize=8)
            axes.set_xlabel(picture.axis, fontsize=8)
            axes.set_ylabel(f"{name}\n{picture.axis}".strip(), fontsize=8)
            axes.tick_params(labelsize=7)
        else:
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color="#bbbbbb")
            axes.set_ylabel(name, fontsize=8)
    return figure


def mosaic(images: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Many small pictures as one, which draws far faster than an axes each."""
    height, width = (max(image.shape[axis] for image in images) * 26 // 25 + 1 for axis in (0, 1))
    columns = min(columns, len(images))
    sheet = np.full((-(-len(images) // columns) * height, columns * width, 3), 255, dtype=np.uint8)
    for place, image in enumerate(images):
        top, left = place // columns * height, place % columns * width
        sheet[top : top + image.shape[0], left : left + image.shape[1]] = drawable(image)
    return sheet
