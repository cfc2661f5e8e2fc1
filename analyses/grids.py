"""Heatmaps, for grids that have too many models or settings for a line each."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from sweep.analyses.labels import short_names
from sweep.analyses.style import COLUMN_WIDTH, PAGE_WIDTH

_LINE = 0.13  # inches, for a row of the smallest readable text
_MOST_ROWS = 400


def heatmap(table: pl.DataFrame, rows: str, columns: str, share: str, quantity: str) -> Figure:
    """Draws a share for each pair of names. A pair without one is grey."""
    down, across = (table[name].unique(maintain_order=True).to_list() for name in (rows, columns))
    places = table.select(
        pl.col(name).replace_strict(own, range(len(own))) for name, own in ((rows, down), (columns, across))
    )
    values = np.full((len(down), len(across)), np.nan)
    values[tuple(places.to_numpy().T)] = table[share].cast(pl.Float64).to_numpy() * 100
    down, across = ([*short_names(names).values()] for names in (down, across))
    margin = 0.06 * max(map(len, across))
    width = np.clip(0.06 * max(map(len, down)) + 2 * _LINE * len(across) + 0.5, COLUMN_WIDTH, PAGE_WIDTH)
    height = min(len(down), _MOST_ROWS) * _LINE + margin + 0.9
    figure = Figure(figsize=(max(width, _LINE * len(across) + 2), height), layout="constrained", dpi=110)
    axes = figure.subplots()
    axes.set_facecolor("#d0d0d0")
    image = axes.imshow(values, cmap="viridis", vmin=0, vmax=100, aspect="auto", interpolation="nearest")
    every = -(-len(down) // _MOST_ROWS)
    axes.set_yticks(range(0, len(down), every), down[::every], fontsize=7)
    axes.set_xticks(range(len(across)), across, rotation=90, fontsize=7)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.grid(False)
    figure.colorbar(image, location="top", label=f"{quantity}, %", fraction=0.12 / height, aspect=30, pad=0.05 / height)
    return figure
