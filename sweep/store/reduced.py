"""The ids of cells that were left to `precision = "auto"`, and ran in reduced precision.

Such a cell is planned under its float32 ids, since only its worker knows what it will run in. If that is not float32,
its rows get those ids with the digits in reverse. So a job that asks for float32 does not find them, and one that asks
for "auto" looks under both, on any machine.
"""

from typing import TypeVar

import polars as pl

from sweep.store.layout import Layout
from sweep.store.parts import scan

IDS = "task_id", "attack_id", "craft_id"
# All the cells that share one adversarial image share its precision.
IMAGE = pl.coalesce("craft_id", "attack_id")

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)


def reduced_id(float32_id: str) -> str:
    return float32_id[::-1]


def as_stored(cells: Frame, layout: Layout) -> Frame:
    """Gives cells the ids under which the store has their attacks, or else leaves them the float32 ones."""
    if "precision_asked" not in cells.collect_schema():
        return cells
    results = scan(layout, "results")
    stored = results.filter(pl.col("precision") != "float32").select(IMAGE.str.reverse()).collect()
    if stored.is_empty():
        return cells
    is_reduced = (pl.col("precision_asked") == "auto") & IMAGE.is_in(stored.to_series().unique().implode())
    # A model that was wrong already got its row before another model had the transfer image crafted.
    unattacked = results.filter(pl.col("craft_id").is_not_null(), pl.col("status") != "ok").select("task_id").collect()
    is_reduced &= ~pl.col("task_id").is_in(unattacked.to_series().implode())
    return cells.with_columns(pl.when(is_reduced).then(pl.col(name).str.reverse()).otherwise(name) for name in IDS)
