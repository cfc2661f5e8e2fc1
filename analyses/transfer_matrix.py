"""How often an image that was crafted on one set of models fools another: sources against targets, for each bound."""

import json
from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.labels import labelled, short_names, threat_label
from sweep.analyses.rates import ATTACKED, RIGHT_WHEN_CLEAN, UNDEFENDED, success_columns
from sweep.analyses.robust_accuracy import percent
from sweep.analyses.style import PAGE_WIDTH, wrapped

_MOST_WRITTEN = 9  # targets, above which the numbers no longer fit their squares
_CAPTION = (
    "The share of images that fool the target, of those that it gets right when clean. They are crafted on the source "
    "alone. In a framed square the target, with any defense, is among the sources, so that is a white-box figure. A "
    "failed transfer shows no robustness. The CSV file has 95% intervals."
)


def exhibits(stored: pl.DataFrame) -> Iterator[Exhibit]:
    """Gives a matrix for each transfer attack's settings, bound and goal. `stored` are a store's results by job."""
    rows = stored.filter(ATTACKED, RIGHT_WHEN_CLEAN, feedback="transfer")
    if rows.is_empty():
        return
    settings = {text: json.loads(text) for text in rows["attack_params"].unique()}
    sources = {text: own.pop("surrogates") for text, own in settings.items()}
    knows_the_defense = pl.col("adaptive") & pl.col("derived_model_id").is_null()
    short = short_names([*rows["model"].unique(), *(name for own in sources.values() for name in own)])
    rows = labelled(
        rows.with_columns(
            sources=pl.col("attack_params").replace_strict(sources, return_dtype=pl.List(pl.String)),
            attack_params=pl.col("attack_params").replace({text: json.dumps(own) for text, own in settings.items()}),
        )
    ).with_columns(
        source=pl.col("sources").list.eval(pl.element().replace(short)).list.join(" + "),
        victim=pl.col("model").replace(short)
        + pl.when(UNDEFENDED).then(pl.lit("")).otherwise(" with " + pl.col("defense")),
        white_box=pl.col("sources").list.contains(pl.col("model")) & (UNDEFENDED | knows_the_defense),
    )
    matrices = rows.sort("norm", "eps", maintain_order=True).group_by("job", "attack", "goal", maintain_order=True)
    for number, ((job, attack, goal), own) in enumerate(matrices, start=1):
        pairs = own.group_by("job", "source", "victim", "white_box", maintain_order=True)
        table = pairs.agg(**success_columns()).rename({"victim": "target_model"})
        title = f"Transfer at {threat_label(own['norm'][0], own['eps'][0])}"
        about = f"{job}: " * (rows["job"].n_unique() > 1) + f"{attack}, {goal}. "
        note = f"{title}: {about}Rows are sources, and columns targets. * marks a white-box figure."
        yield Exhibit(
            f"transfer_matrix_{number}", title, about + _CAPTION, table, _drawn(table),
            shown=_as_matrix(table), is_open=number <= 2, note=note,
        )  # fmt: skip


def _as_matrix(table: pl.DataFrame) -> pl.DataFrame:
    figure = percent(pl.col("success_rate")) + pl.when("white_box").then(pl.lit("*")).otherwise(pl.lit(""))
    pairs = table.select(pl.col("source").alias("crafted on"), "target_model", figure.alias("figure"))
    return pairs.pivot("target_model", index="crafted on", aggregate_function="first")


def _drawn(table: pl.DataFrame) -> Figure:
    targets = table["target_model"].unique(maintain_order=True).to_list()
    # In the targets' order, so that the white-box squares form a diagonal.
    sources = sorted(table["source"].unique(), key=lambda name: ([*targets, name].index(name), name))
    rates = np.full((len(sources), len(targets)), np.nan)
    size = min(PAGE_WIDTH, 2.1 + 0.6 * len(targets)), 1.7 + min(0.55, 12 / len(sources)) * len(sources)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    for row in table.iter_rows(named=True):
        y, x, rate = sources.index(row["source"]), targets.index(row["target_model"]), row["success_rate"]
        rates[y, x] = rate
        if len(targets) <= _MOST_WRITTEN:
            text = f"{rate:.0%}\n{row['successes']}/{row['attacked']}"
            axes.text(x, y, text, ha="center", va="center", fontsize=8, color="white" if rate > 0.6 else "black")
        if row["white_box"]:
            axes.add_patch(Rectangle((x - 0.47, y - 0.45), 0.94, 0.9, fill=False, edgecolor="#E69F00", linewidth=1.5))
    image = axes.imshow(rates * 100, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    figure.colorbar(image, label="Success, %")
    axes.set_xticks(
        range(len(targets)), [wrapped(name, 30) for name in targets], rotation=30, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(len(sources)), [wrapped(name, 40) for name in sources])
    axes.set(xlabel="Target", ylabel="Source")
    axes.grid(False)
    return figure
