"""Stored rows as every table shows them."""

import polars as pl


def as_shown(results: pl.LazyFrame) -> pl.LazyFrame:
    return results
