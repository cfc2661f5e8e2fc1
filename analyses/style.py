"""One look for every figure: legible in print, and to the colour-blind."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sweep.analyses.labels import short_names

RC: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "figure.dpi": 150,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a dollar sign in a name is only that
}
WIDTH = 9.0  # inches, for the papers' figures
COLUMN_WIDTH, PAGE_WIDTH = 3.3, 6.9  # of a page with two columns
MOST_PANELS, MOST_LINES = 12, 12  # past which a heatmap takes a chart's place
_OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "osD^vPX<>"


def look(position: int) -> dict[str, Any]:
    """Colour is never the only difference between two series."""
    return {
        "color": _OKABE_ITO[position % len(_OKABE_ITO)],
        "linestyle": _DASHES[position % len(_DASHES)],
        "marker": _MARKERS[position % len(_MARKERS)],
    }


def series_name() -> pl.Expr:
    return pl.format("{}, {}", "attack", "goal")


def short_series_name() -> pl.Expr:
    return series_name().str.strip_suffix(", untargeted")


def wrapped(text: str, width: int) -> str:
    return "\n".join(
        textwrap.fill(line, width, max_lines=3, placeholder="…", break_on_hyphens=False) for line in text.split("\n")
    )


def panels(
    figure: Figure, table: pl.DataFrame, height: float, *, for_print: bool = False, **sharing: Any
) -> Iterator[tuple[Axes, pl.DataFrame]]:
    """One panel for each model of each job."""
    groups = table.partition_by("job", "model", maintain_order=True)
    columns = min(len(groups), 2 if len(groups) <= 4 else 3)
    rows = math.ceil(len(groups) / columns)
    width, short = COLUMN_WIDTH if columns == 1 else PAGE_WIDTH, short_names(table["model"])
    figure.set_size_inches(width if for_print else WIDTH, rows * height)
    grid = figure.subplots(rows, columns, squeeze=False, **sharing).ravel()
    for axes in grid[len(groups) :]:
        axes.remove()
    for axes, group in zip(grid, groups, strict=False):
        job = f"{group['job'][0]}: " if table["job"].n_unique() > 1 else ""
        axes.set_title(wrapped(job + short[group["model"][0]], int(11 * figure.get_figwidth()) // columns))
        yield axes, group


def legend_below(figure: Figure, handles: dict[str, Any]) -> None:
    columns = max(1, min(len(handles), int(13.5 * figure.get_figwidth()) // (max(map(len, handles)) + 10)))
    names = [wrapped(name, int(13.5 * figure.get_figwidth()) - 6) for name in handles]
    lines = sum(name.count("\n") + 1 for name in names)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(lines / columns))
    figure.legend(list(handles.values()), names, loc="outside lower center", ncols=columns)
