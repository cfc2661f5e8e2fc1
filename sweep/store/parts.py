"""A table's sealed parts: reading them with the journal, and writing one."""

import zlib
from collections.abc import Mapping

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from sweep.store import journal, parquet_files
from sweep.store.layout import Layout, for_each
from sweep.store.tables import IMAGE_TABLES, TABLES

PARTS_AT_ONCE = 4  # Each is in memory while it is checked.
_IMAGE_GROUP_BYTES, _WORTH_COMPRESSING = 2**21, 0.75


def scan(layout: Layout, table: str) -> pl.LazyFrame:
    """Gives every row that was ever committed to a table, as of now. Raises `Damaged` if a file of it is."""
    parts, unsealed = journal.parts_and_unsealed(layout, table)
    return pl.concat([scan_parts(layout, table, parts), unsealed.lazy()]) if parts else unsealed.lazy()


def scan_parts(layout: Layout, table: str, parts: Mapping[str, fs.FileInfo]) -> pl.LazyFrame:
    def source(part: str) -> str | bytes:
        # Images are too many to stay in memory.
        return _source(layout, part) if table in IMAGE_TABLES else layout.remembered(part, parts[part], _source)

    return scan_sources(table, for_each(source, list(parts), PARTS_AT_ONCE))


def scan_sources(table: str, sources: list[str | bytes]) -> pl.LazyFrame:
    return pl.scan_parquet(
        sources,  # type: ignore[arg-type]
        glob=False,
        hive_partitioning=False,
        schema=TABLES[table],
        missing_columns="insert",
    )


def _source(layout: Layout, part: str) -> str | bytes:
    """Checks a part. Polars gets one from S3 as bytes, since its own client may find other credentials than ours."""
    content = layout.read_intact(part)
    try:
        pq.read_metadata(pa.BufferReader(content))  # In format 1 nothing else shows that it was cut short.
    except (pa.ArrowException, OSError):
        raise layout.damaged(part) from None
    return content if layout.is_remote else layout.url(part)


def encode_part(table: str, rows: pl.DataFrame) -> bytes:
    if table not in IMAGE_TABLES:
        return parquet_files.encode(rows, compression="zstd")
    size = max(1, _IMAGE_GROUP_BYTES * len(rows) // max(1, int(rows.estimated_size())))

    def pieces() -> dict[str, int]:
        groups = {str(group): images_checksum(some) for group, some in enumerate(rows.iter_slices(size))}
        return groups | {"ids": ids_checksum(rows.to_series())}

    # Photos with noise on them shrink by a tenth or so, which is not worth most of the driver's time.
    sample = b"".join(rows["pixels"].gather_every(max(1, len(rows) // 4)).drop_nulls())
    compression = "zstd" if len(pa.compress(sample, "zstd")) < _WORTH_COMPRESSING * len(sample) else "none"
    options = {"compression": compression, "use_dictionary": False, "write_statistics": rows.columns[:1]}
    return parquet_files.encode(rows, pieces, size, **options)


def ids_checksum(ids: pl.Series) -> int:
    return zlib.crc32(" ".join(map(str, ids)).encode())


def images_checksum(rows: pl.DataFrame) -> int:
    checksum = 0
    for *described, pixels in rows.iter_rows():
        checksum = zlib.crc32(pixels or b"", zlib.crc32(repr(described).encode(), checksum))
    return checksum
