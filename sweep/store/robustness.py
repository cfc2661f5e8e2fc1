"""Robust accuracy: the one place where it is defined."""

from typing import TYPE_CHECKING

import polars as pl

if TYPE_CHECKING:
    from sweep.store.reader import Store


def robustness(store: "Store") -> pl.LazyFrame:
    return pl.LazyFrame()
