"""Sections 5.1, 5.2 and 6.2: transfer between models. The matrix, and Tables 3 and 4."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Claim, Findings, Missing, beside_paper, for_each_attack
from sweep.analyses.paper1 import published
from sweep.analyses.paper1.evidence import Evidence, add_probe, bim_above_ea, images, without_texture_models
from sweep.analyses.rates import RIGHT_WHEN_CLEAN
from sweep.analyses.style import WIDTH, wrapped

_CHANGES = {f"{side}_change": pl.col(f"p_{side}") - pl.col(f"clean_p_{side}") for side in ("label", "target")}


def findings(evidence: Evidence) -> Findings:
    views = evidence.probe("transfer").with_columns(**_CHANGES)
    main = without_texture_models(views)
    yield from _rates(main.filter(tile=0), views.filter(tile=0))
    yield from _trio(views.filter(tile=0))
    yield from _shuffled(main)


def _outcomes(views: pl.DataFrame, *by: str) -> pl.DataFrame:
    """A trial counts only if the observer gets the clean image right, except in the paper's own rates."""
    is_target = (pl.col("predicted") == pl.col("target")).fill_null(False)
    is_other = ~is_target & (pl.col("predicted") != pl.col("label"))
    return views.group_by(by, maintain_order=True).agg(
        images=pl.col("attack_id").filter(RIGHT_WHEN_CLEAN).n_unique(),
        trials=RIGHT_WHEN_CLEAN.sum(),
        wrong_when_clean=(~RIGHT_WHEN_CLEAN).sum(),
        target_rate=is_target.filter(RIGHT_WHEN_CLEAN).mean(),
        other_rate=is_other.filter(RIGHT_WHEN_CLEAN).mean(),
        label_drop=-pl.mean("label_change"),
        all_trials_target_rate=is_target.mean(),
        all_trials_other_rate=is_other.mean(),
    )


def _rates(main: pl.DataFrame, everything: pl.DataFrame) -> Findings:
    pooled = _outcomes(main, "series", "method")
    yield from for_each_attack(
        "Targeted transfer is rare (under 10%)",
        "EA 0%, BIM 5.4%",
        pooled,
        pl.col("target_rate") < 0.1,
        "{target_rate:.1%} of {trials} trials",
    )
    text = "BIM's images lower the label's probability on other models more than the EA's"
    yield bim_above_ea(text, "in Table 3", pooled, "label_drop", ".3f")
    if main.is_empty():
        yield Missing("Section 5.1 and Table 4: transfer", add_probe("transfer", ", and a second model"))
        return
    caption = (
        "How often another model gives the target, or a class that is neither the label nor the target. A trial needs "
        "an observer that gets the clean image right. The rates over all trials are the paper's measure, and count "
        "the others too. The label drop is the mean fall in its probability, over all of them."
    )
    table = beside_paper(pooled, published.TRANSFER, "method").drop("method")
    yield Exhibit("transfer_rates", "Section 5.1. Transfer", caption, table)
    matrix = _outcomes(everything, "series", "model", "observer").drop("^all_trials_.*$")
    caption = "Shares of each row's adversarial images whose clean original the observer gets right."
    yield Exhibit("transfer_matrix", "Section 5.1, as a matrix", caption, matrix, _matrix(matrix))


def _matrix(table: pl.DataFrame) -> Figure:
    series, models = table["series"].unique(maintain_order=True), table["model"].unique(maintain_order=True).to_list()
    observers = list(dict.fromkeys([*models, *table["observer"]]))
    figure = Figure(figsize=(WIDTH, 1.3 + len(series) * (0.6 + 0.32 * max(4, len(models)))), layout="constrained")
    grid = figure.subplots(len(series), 2, squeeze=False, sharex=True, sharey="row")
    for row, name in zip(grid, series, strict=True):
        own = table.filter(series=name)
        for axes, column, title in zip(
            row, ("target_rate", "other_rate"), ("to the target", "to another class"), strict=True
        ):
            values = np.full((len(models), len(observers)), np.nan)
            for model, observer, trials, rate in own.select("model", "observer", "trials", column).drop_nulls().rows():
                place = models.index(model), observers.index(observer)
                values[place] = rate
                axes.text(
                    *place[::-1],
                    f"{rate:.0%}\nof {trials}",
                    ha="center",
                    va="center",
                    fontsize=7 if len(observers) <= 6 else 5.5,
                    color="white" if rate > 0.5 else "black",
                )
            drawn = axes.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            axes.set_title(wrapped(f"{name}: {title}", 45), fontsize=9)
            axes.set_yticks(range(len(models)), [wrapped(each, 26) for each in models], fontsize=8)
            axes.set_xticks(
                range(len(observers)), [wrapped(each, 26) for each in observers], rotation=40, ha="right", fontsize=8
            )
            axes.grid(False)
        row[0].set_ylabel("Attacked model")
    for axes in grid[-1]:
        axes.set_xlabel("Observing model")
    figure.colorbar(drawn, ax=grid, shrink=0.6, format=PercentFormatter(1), label="Share of images")
    return figure


def _trio(views: pl.DataFrame) -> Findings:
    trio = list(published.TEXTURE_TRIO)
    within = views.filter(pl.col("source").is_in(trio), pl.col("observer_source").is_in(trio))
    keys = "model", "observer", "series", "source", "observer_source", "method"
    table = within.group_by(keys, maintain_order=True).agg(images(), pl.mean(*_CHANGES))
    table = table.sort(pl.col("source", "observer_source").replace_strict(trio, range(3)), maintain_order=True)

    text, paper = "The label falls more when images go to a more texture-biased model than the other way", "Table 3"
    steps = [(trio[1], trio[0]), (trio[0], trio[1]), (trio[2], trio[1]), (trio[1], trio[2])]
    found = [within.filter(source=source, observer_source=observer) for source, observer in steps]
    if all(map(len, found)):
        change = [float(each["label_change"].to_numpy().mean()) for each in found]
        numbers = "; ".join(
            f"{source} to {observer} {value:+.3f}" for (source, observer), value in zip(steps, change, strict=True)
        )
        yield Claim(text, paper, min(map(len, found)), change[0] < change[1] and change[2] < change[3], numbers)
    else:
        yield Claim(text, paper)
    if table.is_empty():
        yield Missing("Table 3: the texture trio", add_probe("transfer", f", and attack the models {', '.join(trio)}"))
        return
    table = beside_paper(table, published.TRIO, *keys[3:]).drop(keys[3:])
    caption = (
        "The mean change in probability from the clean image. BagNet-17 leans most on texture, and ResNet-50-SIN least."
    )
    yield Exhibit("table_3", "Table 3. Transfer and texture bias", caption, table)


def _shuffled(views: pl.DataFrame) -> Findings:
    plain = views.filter(tile=0).select("probe_id", pl.col(_CHANGES).name.prefix("plain_"))
    paired = (
        views.filter(pl.col("tile") > 0)
        .join(plain, "probe_id", maintain_order="left")
        .sort("tile", maintain_order=True)
    )
    table = paired.group_by("tile", "series", "method", maintain_order=True).agg(
        images(),
        trials=pl.len(),
        label_rate=(pl.col("label_change").abs() >= pl.col("plain_label_change").abs()).mean(),
        target_rate=(pl.col("target_change") >= pl.col("plain_target_change")).mean(),
    )
    quarter = paired.filter(pl.col("tile") == pl.col("height") // 4)["tile"].unique()
    yield from for_each_attack(
        "Shuffled in 4×4 tiles, the noise moves other models more than unshuffled in over half of the trials",
        "label 66.9% (EA), 64.3% (BIM); target 65.1%, 58.4%",
        table.filter(pl.col("tile").is_in(quarter.implode())),
        (pl.col("label_rate") > 0.5) & (pl.col("target_rate") > 0.5),
        "label {label_rate:.1%}, target {target_rate:.1%}",
    )
    if len(table):
        paper = published.STRONGER_SHUFFLED if (views["height"] == 224).all() else published.STRONGER_SHUFFLED.clear()
        caption = (
            "The share of trials in which the noise moves another model's probability at least as much shuffled as "
            "unshuffled: the label's in either direction, and the target's upward."
        )
        yield Exhibit(
            "table_4",
            "Table 4. Transfer when shuffled",
            caption,
            beside_paper(table, paper, "method", "tile").drop("method"),
        )
