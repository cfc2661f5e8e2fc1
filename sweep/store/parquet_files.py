"""Parquet files with checksums: of the whole, of each page, and of the pieces that a reader may want alone."""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, cast

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sweep.store import checksums
from sweep.store.layout import Damaged, Layout

_GROUPS_AT_ONCE = 6
DECODING_ERRORS = pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError  # of Polars, on damaged bytes


def encode(
    rows: pa.Table | pl.DataFrame,
    pieces: Callable[[], Mapping[str, int]] = dict,
    row_group_size: int | None = None,
    **options: Any,
) -> bytes:
    """Writes Parquet. `pieces` gives the checksum of what each piece decodes to, for the footer. It runs alongside."""
    size, file = row_group_size or max(1, len(rows)), pa.BufferOutputStream()
    with (
        ThreadPoolExecutor(1) as aside,
        pq.ParquetWriter(file, _as_arrow(rows[:0]).schema, write_page_checksum=True, **options) as writer,
    ):
        summed = aside.submit(pieces)
        # A few groups at a time, so that they are converted within the cache, and Python's lock seldom changes hands.
        for start in range(0, max(1, len(rows)), step := size * _GROUPS_AT_ONCE):
            writer.write_table(_as_arrow(rows[start : start + step]), size)
        writer.add_key_value_metadata({"pieces": json.dumps(summed.result()), "checksum": checksums.BLANK})
    # A part is too large to copy. Its last 8 bytes are the footer's length and Parquet's mark.
    content = memoryview(file.getvalue()).cast("B")
    checksums.fill_in(content, 8 + int.from_bytes(content[-8:-4], "little"))
    return cast(bytes, content)


@contextmanager
def opened(layout: Layout, file: str) -> Iterator[tuple[pq.ParquetFile, dict[str, int] | None]]:
    """Opens a file to read pieces of it, and gives their checksums. Any error inside is checked for being damage.

    A file from format 1 has no such checksums, and is checked whole.
    """
    try:
        with layout.open(file) as source:
            parquet = pq.ParquetFile(source, page_checksum_verification=True)
            pieces = (parquet.metadata.metadata or {}).get(b"pieces")
            if pieces is None and layout.contents():
                layout.remembered(file, layout.info(file), check)
            yield parquet, None if pieces is None else json.loads(pieces)
    except Damaged:
        raise
    except Exception:  # Damage makes decoders raise many kinds, and a failed request raises some of the same.
        if not decodes(layout.read_intact(file)):
            raise layout.damaged(file) from None
        raise


def check(layout: Layout, file: str) -> None:
    layout.read_intact(file)


def require(is_as_written: bool) -> None:
    """Raises, inside `opened`, for a piece that does not match its checksum."""
    if not is_as_written:
        raise ValueError("a checksum differs")


def decodes(content: bytes) -> bool:
    """Tells whether a file can be read at all, which is the only test there is for one without checksums."""
    try:
        pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read().validate(full=True)
    except (pa.ArrowException, OSError, ValueError):
        return False
    return True


def _as_arrow(rows: pa.Table | pl.DataFrame) -> pa.Table:
    return rows.to_arrow() if isinstance(rows, pl.DataFrame) else rows
