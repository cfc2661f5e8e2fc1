"""A journal entry is one commit: new rows for any number of tables, in one file, so all appear together.

It is a Parquet file of one row, with a column for each table that holds that table's rows as an Arrow stream.
"""

import io
import zlib
from collections.abc import Iterable, Mapping

import polars as pl
import pyarrow as pa
from pyarrow import fs

from sweep.store import parquet_files
from sweep.store.contents import Contents
from sweep.store.layout import Damaged, Layout, for_each, last_number, number_of
from sweep.store.tables import frame


def encode(rows: Mapping[str, pl.DataFrame]) -> bytes:
    streams = {table: own.write_ipc_stream(None).getvalue() for table, own in rows.items()}
    columns = pa.table({table: pa.array([stream], pa.large_binary()) for table, stream in streams.items()})
    pieces = {table: zlib.crc32(stream) for table, stream in streams.items()}
    return parquet_files.encode(columns, pieces.copy, compression="none", write_statistics=False, use_dictionary=False)


def read(layout: Layout, entry: str, tables: Iterable[str]) -> dict[str, pl.DataFrame]:
    """Gives an entry's rows for those of the tables that it has any for."""
    rows = {}
    with parquet_files.opened(layout, entry) as (file, pieces):
        parquet_files.require(pieces is None or list(pieces) == file.schema_arrow.names)
        for table in set(tables) & set(file.schema_arrow.names):
            stream = file.read([table], use_threads=False)[table][0].as_py()
            parquet_files.require(pieces is None or pieces[table] == zlib.crc32(stream))
            try:
                if pieces is None:  # Format 1 has no checksum, so the stream itself is checked.
                    pa.ipc.open_stream(stream).read_all().validate(full=True)
                own = pl.read_ipc_stream(io.BytesIO(stream))
                rows[table] = pl.concat([frame(table), own], how="diagonal").select(frame(table).columns)
            except (pa.ArrowException, UnicodeError, *parquet_files.DECODING_ERRORS):
                raise layout.damaged(entry) from None
    return rows


def parts_and_unsealed(layout: Layout, table: str) -> tuple[dict[str, fs.FileInfo], pl.DataFrame]:
    """Gives every committed row of a table exactly once, also while a driver is sealing."""
    while True:
        # Entries are listed first: one that is gone by then is already in a part.
        expected, entries, parts = _expected(layout), layout.entries(), layout.files(table)
        sealed = last_number(list(parts))
        if lost := sorted(file for file in expected - {*entries, *parts} if file.startswith((f"{table}/", "journal/"))):
            if lost[0] in _expected(layout):
                raise layout.damaged(lost[0], "is missing")
            continue
        unsealed = [entry for entry in entries if number_of(entry) > sealed]
        try:
            found = for_each(lambda entry: read(layout, entry, [table]), unsealed)
        except (OSError, Damaged):
            if set(unsealed) <= set(layout.entries()):
                raise
        else:
            return parts, pl.concat([frame(table), *(each[table] for each in found if each)], how="diagonal")


def _expected(layout: Layout) -> frozenset[str]:
    return (layout.contents() or Contents()).files
