"""The report's charts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from sweep.analyses.grids import heatmap
from sweep.analyses.labels import short_names, threat_label
from sweep.analyses.rates import ATTACKED, UNDEFENDED
from sweep.analyses.style import (
    COLUMN_WIDTH,
    MOST_LINES,
    PAGE_WIDTH,
    legend_below,
    look,
    panels,
    short_series_name,
    wrapped,
)
from sweep.store.robustness import NORM_NAMES

DrawLine = Callable[[Axes, pl.DataFrame, dict[str, Any]], tuple[Line2D, float]]  # gives the line, and its last value


def accuracy_against_eps(curves: pl.DataFrame) -> Figure:
    """Draws a panel for each norm, with a line for each defended model."""
    job = pl.format("{}: ", "job") if curves["job"].n_unique() > 1 else pl.lit("")
    defense = pl.when(UNDEFENDED).then(pl.lit("")).otherwise(pl.format(" with {}", "defense"))
    curves = curves.with_columns(series=job + pl.col("model").replace(short_names(curves["model"])) + defense)
    names = curves["series"].unique(maintain_order=True).to_list()
    if len(names) > MOST_LINES:
        bounds = [threat_label(norm, eps) if eps else "clean" for norm, eps in curves.select("norm", "eps").rows()]
        ordered = curves.with_columns(bound=pl.Series(bounds)).sort(
            pl.col("eps") > 0, "norm", "eps", maintain_order=True
        )
        return heatmap(ordered, "series", "bound", "accuracy_rate", "Accuracy")
    norms = [own for norm in NORM_NAMES if len(own := curves.filter(norm=norm))]
    figure, handles = Figure(figsize=(COLUMN_WIDTH if len(norms) == 1 else PAGE_WIDTH, 2.2), layout="constrained"), {}
    for axes, own in zip(figure.subplots(1, len(norms), squeeze=False, sharey=True)[0], norms, strict=True):
        is_linf = own["norm"][0] == "linf"
        own = own.with_columns(x=(pl.col("eps") * 255).round() if is_linf else "eps")
        for (name,), line in own.group_by("series", maintain_order=True):
            style = look(names.index(name))
            x, y, low, high = line.select("x", "accuracy_rate", "accuracy_low", "accuracy_high").to_numpy().T
            handles[name], hollow = axes.plot(x, y, **style)[0], line["at_most"].fill_null(False).to_numpy()
            axes.plot(x[hollow], y[hollow], **style | {"linestyle": "none", "markerfacecolor": "white"})
            axes.vlines(x, low, high, color=style["color"], linewidth=1, zorder=1)
        axes.set(ylim=(-0.03, 1.03), xlabel="L∞ bound, in levels of 1/255" if is_linf else "L2 bound, on [0, 1] pixels")
        axes.xaxis.set_major_locator(MaxNLocator(integer=is_linf, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.axes[0].set_ylabel("Accuracy")
    legend_below(figure, handles)
    return figure


def success_against_queries(steps: pl.DataFrame) -> Figure:
    def draw(axes: Axes, line: pl.DataFrame, style: dict[str, Any]) -> tuple[Line2D, float]:
        axes.set_ylim(-0.03, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        rate = [0, *line["success_rate"]]
        return axes.step([1, *line["queries"]], rate, where="post", markevery=[-1], **style)[0], rate[-1]

    return _against_queries(steps, "Attacked images broken", draw, share_y=True)


def distance_against_queries(distances: pl.DataFrame, norm: str, name: str) -> Figure:
    def draw(axes: Axes, line: pl.DataFrame, style: dict[str, Any]) -> tuple[Line2D, float]:
        low, median, high = (
            line[column].to_numpy() for column in (f"{norm}_lower_quartile", f"median_{norm}", f"{norm}_upper_quartile")
        )
        if np.isfinite(median).any():
            axes.set_yscale("log")
            axes.yaxis.set(
                major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter()
            )
            axes.fill_between(line["queries"], low, high, color=style["color"], alpha=0.12, linewidth=0)
        return axes.plot(line["queries"], median, markevery=[-1], **style)[0], median[-1]

    return _against_queries(distances, f"Median {name}", draw, share_y=False)


def _against_queries(table: pl.DataFrame, quantity: str, draw: DrawLine, *, share_y: bool) -> Figure:
    """Each line's successes over attacked cells stand in a column to the right, in the order that the lines end."""
    figure, handles = Figure(layout="constrained"), {}
    table = table.with_columns(series=short_series_name())
    names = table["series"].unique(maintain_order=True).to_list()
    for axes, own in panels(figure, table, 2.3, for_print=True, sharex=True, sharey=share_y):
        endings = []
        for (name,), line in own.group_by("series", maintain_order=True):
            handles[name], last = draw(axes, line, look(names.index(name)))
            endings.append((-np.nan_to_num(last, nan=np.inf), f"{line['successes'][-1]}/{line['attacked'][-1]}", name))
        for place, (_, text, name) in enumerate(sorted(endings)):
            style: dict[str, Any] = look(names.index(name)) | {"linestyle": "none", "markersize": 5}
            height = 0.96 - place * min(0.08, 0.92 / len(endings))
            axes.plot(1.03, height, transform=axes.transAxes, clip_on=False, scalex=False, scaley=False, **style)
            axes.text(1.055, height, text, transform=axes.transAxes, va="center", fontsize=8)
        axes.set(xscale="log", xlim=(0.8, 1.5 * max(10, *table["queries"])), xlabel="Queries per image")
        axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:,.0f}"), minor_formatter=NullFormatter())
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(quantity)
    legend_below(figure, handles)
    return figure


def noise_of_successes(results: pl.DataFrame) -> Figure:
    figure = Figure(layout="constrained")
    runs = results.filter(UNDEFENDED, ATTACKED).with_columns(series=short_series_name())
    names = runs["series"].unique(maintain_order=True).to_list()
    for axes, own in panels(figure, runs, 1.0 + 0.45 * len(names), for_print=True, sharex=True, sharey=True):
        for (name,), group in own.group_by("series", maintain_order=True):
            won, row = group.filter("success")["l2"], names.index(name)
            box = {"facecolor": look(row)["color"], "alpha": 0.6}
            if len(won):
                axes.boxplot(
                    won, positions=[row], widths=0.5, whis=(0, 100), orientation="horizontal", patch_artist=True,
                    boxprops=box, medianprops={"color": "black"}, manage_ticks=False,
                )  # fmt: skip
            _count_at_edge(axes, row, f"{len(won)}/{len(group)}")
        _name_rows(axes, names)
        axes.set_xlabel("L2 of the noise")
    figure.axes[0].set_xlim(left=0)
    return figure


def defenses(effect: pl.DataFrame) -> Figure:
    figure, handles = Figure(layout="constrained"), {}
    effect = effect.filter(pl.col("attacked") > 0).with_columns(series=short_series_name())
    names, kinds = (effect[column].unique(maintain_order=True).to_list() for column in ("series", "defense"))
    offsets = np.linspace(-0.5, 0.5, len(kinds) + 4)[2:-2]
    for axes, own in panels(
        figure, effect, 1.0 + 0.16 * len(names) * (len(kinds) + 1), for_print=True, sharex=True, sharey=True
    ):
        for row in own.iter_rows(named=True):
            kind, rate = kinds.index(row["defense"]), row["success_rate"]
            place = names.index(row["series"]) + offsets[kind]
            error = [[rate - row["success_low"]], [row["success_high"] - rate]]
            style: dict[str, Any] = look(kind) | {"linestyle": "none", "markersize": 5, "elinewidth": 1}
            handles[row["defense"]] = axes.errorbar(rate, place, xerr=error, **style)
            _count_at_edge(axes, place, f"{row['successes']}/{row['attacked']}")
        _name_rows(axes, names)
        axes.set(xlim=(-0.03, 1.03), xlabel="Success after the defense")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, handles)
    return figure


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [wrapped(name, 18) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False, axis="y")


def _count_at_edge(axes: Axes, row: float, text: str) -> None:
    axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=7)
