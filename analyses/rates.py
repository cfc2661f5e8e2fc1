"""Success, cost and noise by job, model, attack and goal. Inputs are `labelled` results."""

from statistics import NormalDist

import polars as pl

from sweep.analyses.labels import GROUP

_Z = NormalDist().inv_cdf(0.975)
ATTACKED = pl.col("status") == "ok"
UNDEFENDED = pl.col("defense") == "none"
EPS_LEVELS = (pl.col("eps") * 255 + 1e-9).floor().cast(pl.Int64).alias("levels")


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


def defense_effect(results: pl.DataFrame) -> pl.DataFrame:
    restored = (pl.col("predicted") == pl.col("label")).sum()
    return results.group_by(*GROUP, "defense", maintain_order=True).agg(
        **success_columns(), label_restored=restored, median_noise_rate=pl.col("defended_noise_rate").median()
    )


def clean_accuracy(results: pl.DataFrame) -> pl.DataFrame:
    """Each image once per model and defense. `lost` and `gained` compare it with its own undefended prediction."""
    image = ["job", "model", "clean_id", "label"]
    correct = results.select(*image, "defense", right=pl.col("clean_predicted") == pl.col("label"))
    correct = correct.unique(maintain_order=True)
    paired = correct.join(correct.filter(UNDEFENDED).select(*image, before="right"), on=image, maintain_order="left")
    right, before = pl.col("right"), pl.col("before")
    low, high = wilson(right.mean(), pl.len().cast(pl.Float64))
    return paired.group_by("job", "model", "defense", maintain_order=True).agg(
        images=pl.len(),
        correct=right.sum(),
        accuracy_rate=right.mean(),
        accuracy_low=low,
        accuracy_high=high,
        lost=(before & ~right).sum(),
        gained=(right & ~before).sum(),
    )
