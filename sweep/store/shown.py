"""Stored rows as every table shows them."""

import math

import polars as pl

from sweep.settings import whole_levels

# The least lead in logits that the judge accepts. Two probabilities differ by the exponential of their logits' gap.
_LEAST_LEAD = 5e-4
BEATS_THE_LABEL = pl.col("confidence") > pl.col("p_label") * math.exp(_LEAST_LEAD)


def as_shown(results: pl.LazyFrame) -> pl.LazyFrame:
    """Withdraws a stored success whose probabilities show a tie with the label, as release 0.1.0 could record."""
    return with_norm(results).with_columns(pl.col("success") & BEATS_THE_LABEL.fill_null(True))


def with_norm(cells: pl.LazyFrame) -> pl.LazyFrame:
    """Fills in `norm` for cells that were stored without it.

    Their bounds are all in L∞. An attack without one minimised L2, unless it was HopSkipJump and was told otherwise.
    """
    says_linf = pl.col("attack_params").str.contains('"norm":"linf"', literal=True)
    is_linf = pl.col("eps").is_not_null() | (says_linf & (pl.col("attack") == "hopskipjump"))
    earlier = pl.when(is_linf).then(pl.lit("linf")).when(says_linf.is_not_null()).then(pl.lit("l2"))
    return cells.with_columns(pl.col("norm").fill_null(earlier))


def used_bound(norm: str, eps: float) -> float:
    """Gives the bound that an `eps` runs as: the whole 8-bit levels within it in L∞, and itself in L2."""
    return whole_levels(eps) / 255 if norm == "linf" else eps


def with_bound(cells: pl.DataFrame) -> pl.DataFrame:
    """Adds each cell's `used_bound` as the column `bound`."""
    levels = {eps: used_bound("linf", eps) for eps in cells["eps"].drop_nulls().unique()}
    in_linf = pl.col("eps").replace_strict(levels, default=None, return_dtype=pl.Float64)
    return cells.with_columns(bound=pl.when(norm="l2").then("eps").otherwise(in_linf))
