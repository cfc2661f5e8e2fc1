"""A job's list: the cells that it last asked for, with notes on the job in the file's footer."""

import io
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from sweep.store import checksums
from sweep.store.contents import Contents
from sweep.store.layout import Layout
from sweep.store.reduced import as_stored


@dataclass
class JobList:
    """One job's list. It is read once and whole, so its notes and cells agree even while a driver replaces it."""

    layout: Layout
    file: str

    def __post_init__(self) -> None:
        self._content = self.layout.read_intact(self.file)

    @cached_property
    def notes(self) -> dict[str, Any]:
        try:
            return json.loads(pl.read_parquet_metadata(self._content)["job"])
        except (pl.exceptions.PolarsError, KeyError, ValueError):  # In format 1, which has no checksums.
            raise self.layout.damaged(self.file) from None

    def cells(self, *columns: str) -> pl.DataFrame:
        """Gives those columns, or all. The ids are those under which the store now has each cell."""
        return as_stored(self.lazy_cells, self.layout).select(columns or pl.all()).collect()

    @cached_property
    def lazy_cells(self) -> pl.LazyFrame:
        """Only the columns that a query needs are decoded, unless decoding is the one check that there is."""
        if checksums.is_intact(self._content):
            return pl.scan_parquet(self._content)
        try:
            return pl.read_parquet(self._content).lazy()
        except pl.exceptions.PolarsError:
            raise self.layout.damaged(self.file) from None


def every_list(layout: Layout, but: Collection[str] = ()) -> list[JobList]:
    """Reads the lists of cells other than the files in `but`, and raises if one is missing."""
    expected = [file for file in (layout.contents() or Contents()).files if file.startswith("jobs/")]
    files = sorted({*expected, *layout.files("jobs")} - {*but})
    return [JobList(layout, file) for file in files if file.endswith(".parquet")]


def encode(cells: pl.DataFrame, notes: Mapping[str, Any]) -> bytes:
    cells.write_parquet(file := io.BytesIO(), metadata={"job": json.dumps(notes), "checksum": checksums.BLANK})
    return checksums.filled_in(file.getvalue())
