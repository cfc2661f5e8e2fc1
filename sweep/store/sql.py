"""SQL on a store's tables."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import polars as pl

from sweep.errors import InputError

if TYPE_CHECKING:
    from sweep.store.reader import Store


def run_query(store: "Store", sql: str, views: Sequence[str]) -> pl.DataFrame:
    """Runs one SELECT. Only the tables that it names are opened."""
    words = set(re.findall(r"\w+", sql.lower()))
    tables = {name: getattr(store, name) for name in views if name in words or "show" in words}
    tables |= {name: store.probe(name) for name in store.own_probes if name in words or "show" in words}
    try:
        return pl.SQLContext(tables).execute(sql).collect()
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n\nResolved plan")[0].strip()
        hint = f" (tables: {', '.join(views)})" if "relation" in reason else ""
        raise InputError(f"the query failed: {reason}{hint}") from None
