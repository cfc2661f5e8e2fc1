"""Reading images out of their tables. Only the ids, and the row groups that are wanted, are fetched and checked."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from sweep.images.packing import unpack_image
from sweep.store import journal, parquet_files
from sweep.store.layout import Layout, for_each
from sweep.store.parts import ids_checksum, images_checksum


def image_ids(layout: Layout, table: str) -> pl.DataFrame:
    """Gives the first column of a table of images."""
    by_part, unsealed = _index(layout, table)
    return pl.concat([*by_part.values(), unsealed.to_series()]).to_frame()


def read_images(layout: Layout, table: str, ids: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Gives those of the images that exist, as uint8 [H, W, C], in stored order and a few at a time."""
    wanted = pl.Series(list(ids), dtype=pl.String).implode()
    by_part, unsealed = _index(layout, table)
    for part, own in by_part.items():
        if own.is_in(wanted).any():
            yield from _from_part(layout, part, own, wanted)
    yield from _unpacked(unsealed.filter(pl.first().is_in(wanted)))


def ids_in_part(layout: Layout, part: str) -> pl.Series:
    with parquet_files.opened(layout, part) as (file, pieces):
        return _ids(file, pieces)


def _index(layout: Layout, table: str) -> tuple[dict[str, pl.Series], pl.DataFrame]:
    parts, unsealed = journal.parts_and_unsealed(layout, table)
    ids = for_each(lambda part: layout.remembered(part, parts[part], ids_in_part), list(parts))
    return {part: own.alias(unsealed.columns[0]) for part, own in zip(parts, ids, strict=True)}, unsealed


def _ids(file: pq.ParquetFile, pieces: dict[str, int] | None) -> pl.Series:
    ids = pl.Series(file.read(file.schema_arrow.names[:1])[0].to_pylist(), dtype=pl.String)
    parquet_files.require(pieces is None or pieces["ids"] == ids_checksum(ids))
    return ids


def _from_part(layout: Layout, part: str, ids: pl.Series, wanted: pl.Series) -> Iterator[tuple[str, np.ndarray]]:
    with parquet_files.opened(layout, part) as (file, pieces):
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        if sum(sizes) != len(ids):  # It has been pruned since.
            parquet_files.require(sum(sizes) == len(ids := _ids(file, pieces)))
        chosen, found = ids.is_in(wanted).arg_true(), 0
        for group in np.unique(np.searchsorted(np.cumsum(sizes), chosen, side="right")).tolist():
            (table := file.read_row_group(group)).validate(full=True)
            rows = pl.DataFrame(table)
            parquet_files.require(pieces is None or pieces[str(group)] == images_checksum(rows))
            found += len(rows := rows.filter(pl.first().is_in(wanted)))
            yield from _unpacked(rows)
        parquet_files.require(found == len(chosen))


def _unpacked(rows: pl.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    key = rows.columns[0]
    return ((row[key], unpack_image(row)) for row in rows.iter_rows(named=True))
