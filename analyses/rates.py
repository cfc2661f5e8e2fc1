"""Success, cost and noise by job, model, attack and goal. Inputs are `labelled` results."""

from statistics import NormalDist

import polars as pl

from sweep.analyses.labels import GROUP, defense_labels
from sweep.store.clean import DEFENDED
from sweep.store.robustness import ENSEMBLES

_Z = NormalDist().inv_cdf(0.975)
ATTACKED = pl.col("status") == "ok"
UNDEFENDED = pl.col("defense") == "none"
# An ensemble that has been through all its stages would do no more with a larger budget.
CUT_OFF = (pl.col("stop_reason") == "max_queries") | (
    (pl.col("stop_reason") == "steps") & ~pl.col("method").is_in(ENSEMBLES)
)
RIGHT_WHEN_CLEAN = pl.col("clean_predicted") == pl.col("label")


def wilson(rate: pl.Expr, count: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    """The 95% score interval."""
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * (rate * (1 - rate) / count + _Z**2 / (4 * count**2)).sqrt()
    scale = 1 + _Z**2 / count
    return ((centre - spread) / scale).clip(0, rate), ((centre + spread) / scale).clip(rate, 1)


def success_columns() -> dict[str, pl.Expr]:
    """An image's repeats are not independent, so the interval counts images rather than runs."""
    rate = pl.col("success").mean()
    low, high = wilson(rate, pl.col("image_id").filter(ATTACKED).n_unique().cast(pl.Float64))
    return {
        "attacked": ATTACKED.sum(),
        "successes": pl.col("success").sum(),
        "success_rate": rate,
        "success_low": low,
        "success_high": high,
    }


def of_successes(column: str) -> pl.Expr:
    return pl.col(column).filter(pl.col("success")).median()


def success(results: pl.DataFrame) -> pl.DataFrame:
    status = pl.col("status")
    return (
        results.filter(UNDEFENDED)
        .group_by(GROUP, maintain_order=True)
        .agg(
            cells=pl.len(),
            met_when_clean=(status == "misclassified").sum(),
            not_applicable=status.is_in(["is_target", "no_start"]).sum(),
            **success_columns(),
            median_queries=of_successes("queries"),
            median_l2=of_successes("l2"),
            median_seconds=of_successes("seconds"),
        )
    )


def successes_by_stage(results: pl.DataFrame) -> pl.DataFrame:
    """Counts the successes of each stage of an ensemble, where it attacked the very model that judged it."""
    runs = results.filter(UNDEFENDED | pl.col("adaptive"), ATTACKED, pl.col("method").is_in(ENSEMBLES))
    runs = runs.with_columns(
        attacked=pl.len().over(*GROUP, "defense"), first=pl.row_index().min().over(*GROUP, "defense")
    )
    won = runs.filter("success").sort("first", "queries")
    table = won.group_by(*GROUP, "defense", "stage", "attacked", maintain_order=True).len("successes")
    return table.with_columns(success_rate=pl.col("successes") / pl.col("attacked"))


def overview(results: pl.DataFrame) -> pl.DataFrame:
    return success(results).drop("job", "cells", "met_when_clean", "not_applicable", "median_seconds")


def noise(results: pl.DataFrame) -> pl.DataFrame:
    return (
        results.filter(UNDEFENDED)
        .group_by(GROUP, maintain_order=True)
        .agg(
            **success_columns(),
            median_l2=of_successes("l2"),
            largest_linf_levels=(pl.col("linf").max() * 255).round().cast(pl.Int64),
            median_noise_rate=of_successes("noise_rate"),
            median_noise_rate_paper=of_successes("noise_rate_paper"),
            median_confidence=of_successes("confidence"),
        )
        .drop("success_low", "success_high")
    )


def without_collapsed(results: pl.DataFrame, counts: pl.DataFrame) -> pl.DataFrame:
    """Drops the rows of defended models that are no better than chance. `counts` are the store's `clean_counts`."""
    collapsed = counts.filter("collapsed").select(DEFENDED).rename({"defense": "defense_name"})
    return results.join(collapsed, collapsed.columns, "anti", maintain_order="left")


def on_shared_images(results: pl.DataFrame) -> pl.DataFrame:
    """Gives every defense of a model, attack and goal the same attacked cells, so that their rates compare.

    Those are the cells that were attacked under each defense, on an image that each gets right when it is clean. The
    other rows stay, as not attacked.
    """
    counts = ATTACKED & RIGHT_WHEN_CLEAN
    shared = counts.sum().over(*GROUP, "clean_id", "label", "target", "repeat") == pl.n_unique("defense").over(GROUP)
    rows = results.with_columns(status=pl.when(shared).then("status").otherwise(pl.lit("left_out")))
    return rows.with_columns(pl.when(ATTACKED).then("success"))


def defense_effect(results: pl.DataFrame) -> pl.DataFrame:
    groups = on_shared_images(results).group_by(*GROUP, "defense", maintain_order=True)
    return groups.agg(
        **success_columns(),
        label_restored=(ATTACKED & (pl.col("predicted") == pl.col("label"))).sum(),
        median_noise_rate=pl.col("defended_noise_rate").filter(ATTACKED).median(),
    )


def clean_accuracy(answers: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    """From the store's `clean_answers` and `given_labels`.

    `lost` and `gained` compare each with the image's undefended prediction.
    """
    image, right, before = ["job", "model", "clean_id", "label"], pl.col("right"), pl.col("before")
    answers = answers.filter(right.is_not_null().all().over(DEFENDED))
    paired = answers.join(answers.filter(UNDEFENDED).select(*image, before=right), image, maintain_order="left")
    low, high = wilson(right.mean(), pl.len().cast(pl.Float64))
    table = paired.group_by(DEFENDED, maintain_order=True).agg(
        images=pl.len(),
        correct=right.sum(),
        accuracy_rate=right.mean(),
        accuracy_low=low,
        accuracy_high=high,
        lost=(before & ~right).sum(),
        gained=(right & ~before).sum(),
    )
    table = table.join(labels, DEFENDED, "left", maintain_order="left")
    return table.with_columns(defense=defense_labels(table)).drop("defense_params", "defense_label")
