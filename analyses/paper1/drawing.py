"""The form that paper 1's charts take: a grid of curves."""

from collections.abc import Sequence

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from sweep.analyses.paper1.evidence import CLEAN
from sweep.analyses.style import WIDTH, legend_below, look, wrapped

P_LABEL, P_TARGET = "Probability of the label", "Probability of the target"


def summarised(points: pl.DataFrame) -> pl.DataFrame:
    """From `quantity`, `panel`, `series`, `x` and `value` to each point's mean and quartiles."""
    value = pl.col("value")
    groups = points.drop_nulls("value").group_by("quantity", "panel", "series", "x", maintain_order=True)
    return groups.agg(
        values=pl.len(),
        mean=value.mean(),
        lower_quartile=value.quantile(0.25, "linear"),
        upper_quartile=value.quantile(0.75, "linear"),
    )


def curves(table: pl.DataFrame, order: Sequence[str], x_label: str, *, same_scales: bool = True) -> Figure:
    """A row of panels for each `quantity`. `order` gives a series the same look in every figure."""
    quantities, panels, names = (
        table[name].unique(maintain_order=True).to_list() for name in ("quantity", "panel", "series")
    )
    order = [*order, *(name for name in names if name not in order)]
    figure, handles = Figure(figsize=(WIDTH, 0.7 + 1.7 * len(quantities)), layout="constrained"), {}
    grid = figure.subplots(
        len(quantities), len(panels), squeeze=False, sharex=same_scales or "col", sharey=same_scales and "row"
    )
    for (quantity, panel, name), line in table.group_by("quantity", "panel", "series", maintain_order=True):
        axes, line = grid[quantities.index(quantity), panels.index(panel)], line.sort("x")
        style = look(order.index(name)) | (
            {"color": "#777777", "linestyle": "-", "marker": "."} if name == CLEAN else {}
        )
        (handles[name],) = axes.plot(
            line["x"], line["mean"], markersize=3.5, linewidth=1.1, markevery=1 + len(line) // 13, **style
        )
        if (line["values"] > 1).any():
            axes.fill_between(
                line["x"], line["lower_quartile"], line["upper_quartile"], color=style["color"], alpha=0.15, linewidth=0
            )
    for row, quantity in zip(grid, quantities, strict=True):
        row[0].set_ylabel(wrapped(quantity, 24), fontsize=8)
        means = table.filter(quantity=quantity)["mean"].to_numpy()
        if same_scales and P_TARGET in quantity and 0 < 100 * means.min() < means.max():
            row[0].set_yscale("log")
            row[0].yaxis.set_major_formatter("{x:.0e}")
            row[0].yaxis.set_minor_locator(NullLocator())
    for axes, panel in zip(grid[0], panels, strict=True):
        axes.set_title(panel)
    for axes in grid[-1]:
        axes.set_xlabel(wrapped(x_label, 110 // len(panels)))
    legend_below(figure, handles)
    return figure


def tile_panel() -> pl.Expr:
    return (
        pl.when(tile=0).then(pl.lit("Unshuffled")).otherwise(pl.format("Shuffled, {} px tiles", "tile")).alias("panel")
    )
