"""Accuracy under the worst of all attacks on each image."""

from collections.abc import Iterator

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.rates import ATTACKED, EPS_LEVELS, wilson
from sweep.settings import whole_levels

_USUAL_LEVELS = 8


def worst_case(results: pl.DataFrame, linf: float | None = None) -> pl.DataFrame:
    """At each eps of the `labelled` results, unless a bound is given."""
    given = [linf] if linf else results["eps"].drop_nulls().unique().to_list()
    bounds = sorted({whole_levels(each) for each in given}) or [_USUAL_LEVELS]
    rows = results.with_columns(defense="defense_label")
    return pl.concat(_at_bound(rows, bound) for bound in bounds).sort("job", "model", maintain_order=True)


def exhibits(results: pl.DataFrame, linf: float | None) -> Iterator[Exhibit]:
    if len(table := worst_case(results, linf)):
        yield Exhibit(
            "worst_case",
            "Accuracy in the worst case",
            "An image holds if it is right when clean, was attacked, and is still right on every adversarial image "
            "within the L∞ bound, which is in 8-bit levels. Oblivious attacks do not know of the defense, and adaptive "
            "ones run through it; the worst case takes both, image by image. A stronger attack could only lower it.",
            table,
        )


def _at_bound(rows: pl.DataFrame, bound: int) -> pl.DataFrame:
    within = (pl.col("linf") * 255).round() <= bound
    # An unbounded attack that ended further away has tried, and failed.
    tried = ATTACKED & (pl.col("eps").is_null() | (bound >= EPS_LEVELS))
    broken = ATTACKED & within & (pl.col("predicted") != pl.col("label"))
    right = (pl.col("clean_predicted") == pl.col("label")).first()
    kinds = {"oblivious": ~pl.col("adaptive"), "adaptive": pl.col("adaptive"), "worst_case": pl.lit(True)}
    images = rows.group_by("job", "model", "defense", "clean_id", "label", maintain_order=True).agg(
        right=right,
        **{f"{name}_tried": (tried & kind).any() for name, kind in kinds.items()},
        **{name: right & (tried & kind).any() & ~(broken & kind).any() for name, kind in kinds.items()},
    )
    rates = {f"{name}_rate": pl.when(pl.col(f"{name}_tried").any()).then(pl.mean(name)) for name in kinds}
    low, high = wilson(pl.mean("worst_case"), pl.len().cast(pl.Float64))
    table = images.group_by("job", "model", "defense", maintain_order=True).agg(
        linf_levels=pl.lit(bound),
        images=pl.len(),
        right_but_not_attacked=(pl.col("right") & ~pl.col("worst_case_tried")).sum(),
        clean_rate=pl.mean("right"),
        **rates,
        worst_case_low=low,
        worst_case_high=high,
    )
    return table.drop_nulls("worst_case_rate")
