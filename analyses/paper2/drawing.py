"""The form that paper 2's charts take: a grid of panels, with points and their intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sweep.analyses.style import WIDTH, legend_below, look, wrapped

_MOST_COLUMNS = 4


def points(table: pl.DataFrame, stem: str, quantity: pl.Expr | str, *, panel: Any, x: Any, line: Any) -> pl.DataFrame:
    """One measure of a table of `estimates`, placed. A `quantity` is a row of panels."""
    is_share = f"{stem}_rate" in table.columns
    return table.select(
        quantity=pl.lit(quantity) if isinstance(quantity, str) else quantity,
        panel=panel,
        x=x,
        line=line,
        mean=f"{stem}_rate" if is_share else stem,
        low=f"{stem}_low",
        high=f"{stem}_high",
        is_share=is_share,
        note=pl.when(pl.col("success_rate") < (0 if is_share else 1)).then("success_rate"),
    ).drop_nulls("mean")


def noise_of_each_attack() -> pl.Expr:
    return pl.format("Noise rate (1 − SSIM), {}", "series")


def chart(parts: Sequence[pl.DataFrame], x_label: str, order: Sequence[str] = ()) -> Figure:
    """Points are joined where `x` is a number. `order` gives a line the same look in every figure."""
    table = pl.concat(parts, how="vertical_relaxed")
    quantities, panels, lines = (
        table[name].unique(maintain_order=True).to_list() for name in ("quantity", "panel", "line")
    )
    order = [*order, *(name for name in lines if name not in order)]
    handles: dict[str, Any] = {}
    width = WIDTH if len(panels) > 1 or table["x"].n_unique() > 5 else 0.7 * WIDTH
    figure = Figure(
        figsize=(width * max(1, len(panels) / _MOST_COLUMNS), 0.9 + 1.6 * len(quantities)), layout="constrained"
    )
    grid = figure.subplots(max(1, len(quantities)), max(1, len(panels)), squeeze=False, sharex="col", sharey="row")
    for column, panel in zip(grid.T, panels, strict=False):
        own = table.filter(panel=panel)
        places = _places(own["x"])
        for axes, quantity in zip(column, quantities, strict=True):
            handles |= _draw(axes, own.filter(quantity=quantity), places, order)
        column[0].set_title(wrapped(panel, 90 // len(panels)))
        names = [
            wrapped(str(name), 20 if len(places) > 4 else max(12, int(11 * width) // (len(places) * len(panels))))
            for name in places
        ]
        slant: dict[str, Any] = (
            {"rotation": 35, "ha": "right"} if len(places) > 4 and own["x"].dtype == pl.String else {}
        )
        column[-1].set_xticks(list(places.values()), names, fontsize=8, **slant)
        column[-1].set_xlabel(x_label)
    for row, quantity in zip(grid, quantities, strict=False):
        row[0].set_ylabel(wrapped(quantity, 24), fontsize=8)
        if table.filter(quantity=quantity)["is_share"].all():
            row[0].set_ylim(-0.04, 1.04)
            row[0].yaxis.set_major_formatter(PercentFormatter(1))
        else:
            row[0].set_ylim(bottom=0)
    if handles:
        legend_below(figure, handles)
    return figure


def _places(x: pl.Series) -> dict[Any, float]:
    if x.dtype == pl.String:
        return {name: place for place, name in enumerate(x.unique(maintain_order=True))}
    return {value: value for value in x.unique().sort()}


def _draw(axes: Axes, table: pl.DataFrame, places: dict[Any, float], order: list[str]) -> dict[str, Any]:
    is_category, handles = table["x"].dtype == pl.String, {}
    first, last = min(places.values()), max(places.values())
    step = 1 if is_category else max(1, last - first) / 6
    axes.set_xlim(first - step / 2, last + step / 2)
    axes.grid(False, axis="x")
    # Lines that share a place stand side by side.
    slots = pl.int_range(pl.len()).over("x") - (pl.len().over("x") - 1) / 2
    table = table.with_columns(offset=slots * pl.min_horizontal(0.15, 0.8 / pl.len().over("x")) * step)
    for (name,), line in table.group_by("line", maintain_order=True):
        line = line if is_category else line.sort("x")
        x = np.array([places[each] for each in line["x"]]) + line["offset"].to_numpy()
        mean, low, high = (line[column].to_numpy() for column in ("mean", "low", "high"))
        style: dict[str, Any] = look(order.index(name)) | ({"linestyle": "none"} if is_category else {})
        errors = np.nan_to_num([mean - low, high - mean]).clip(0)
        handles[name] = axes.errorbar(x, mean, errors, markersize=4, linewidth=1.1, elinewidth=0.8, **style)
        for at, height, note in zip(x, mean, line["note"], strict=True):
            if note is not None:
                axes.annotate(
                    f"{note:.0%}", (at, height), (3, 3), textcoords="offset points", fontsize=6.5, color=style["color"]
                )
    return handles
