"""Stored rows as every table shows them."""

import math

import polars as pl

# The least lead in logits that the judge accepts. Two probabilities differ by the exponential of their logits' gap.
_LEAST_LEAD = 5e-4
BEATS_THE_LABEL = pl.col("confidence") > pl.col("p_label") * math.exp(_LEAST_LEAD)
# `eps` is what the job asked for. An 8-bit image can use only the whole levels within it.
EPS_LEVELS = (pl.col("eps") * 255).floor().cast(pl.Int64).alias("levels")


def as_shown(results: pl.LazyFrame) -> pl.LazyFrame:
    """Withdraws a stored success whose probabilities show a tie with the label, as release 0.1.0 could record."""
    return results.with_columns(pl.col("success") & BEATS_THE_LABEL.fill_null(True))
