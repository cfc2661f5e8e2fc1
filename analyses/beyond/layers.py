"""How far the noise has moved the activations, layer by layer."""

from collections.abc import Iterator

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.paper1.evidence import SPREAD, Evidence, images
from sweep.analyses.style import legend_below, look, panels


def exhibits(evidence: Evidence) -> Iterator[Exhibit]:
    if (views := evidence.probe("layers")).is_empty():
        return

    def length(units: pl.Expr) -> pl.Expr:
        return (units * units).list.sum().sqrt()

    change = length(pl.col("units") - pl.col("clean_units")) / length(pl.col("clean_units")).clip(1e-12)
    table = (
        views.with_columns(change=change)
        .group_by("model", "series", "position", "layer", maintain_order=True)
        .agg(
            images(),
            mean_change=pl.mean("change"),
            lower_quartile=pl.col("change").quantile(0.25, "linear"),
            upper_quartile=pl.col("change").quantile(0.75, "linear"),
        )
    )
    figure, handles = Figure(layout="constrained"), {}
    names = table["series"].unique(maintain_order=True).to_list()
    for axes, own in panels(figure, table.with_columns(job=pl.lit("")), 2.8):
        for (name,), line in own.group_by("series", maintain_order=True):
            style, place = look(names.index(name)), line["position"]
            (handles[name],) = axes.plot(place, line["mean_change"], markersize=4, **style)
            axes.fill_between(
                place, line["lower_quartile"], line["upper_quartile"], color=style["color"], alpha=0.15, lw=0
            )
            axes.set_xticks(place, line["layer"], rotation=35, ha="right")
        axes.set(ylabel="Change of the activations", ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, handles)
    caption = (
        "The distance between the adversarial and the clean image's activations, as a share of the clean ones' length. "
        f"Each channel is first averaged over positions. {SPREAD}"
    )
    yield Exhibit("layers", "Activations, layer by layer", caption, table, figure)
