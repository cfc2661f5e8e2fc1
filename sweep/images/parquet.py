"""Parquet files of encoded images, as Hugging Face's datasets publishes them. One row group is in memory at a time."""

import bisect
import io
import json
import re
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from sweep.errors import InputError, located, unknown
from sweep.images.pixels import decode
from sweep.images.source import Entry, Stored

_LABEL_COLUMNS = ("label", "fine_label", "labels")
_SHARD = re.compile(r"(^|-)\d+(-of-\d+.*)?$")


def find_shards(folder: Path, split: str | None, usual: str | None = None) -> list[Path]:
    """Finds a split's files, named as in `test-00000-of-00002.parquet` or `test/0000.parquet`."""
    by_split: dict[str, list[Path]] = {}
    patterns = "[!.]*.parquet", "data/[!.]*.parquet", "[!.]*/[0-9][0-9][0-9][0-9].parquet"
    for file in next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), []):
        by_split.setdefault(_SHARD.sub("", file.stem) or file.parent.name, []).append(file)
    split = split or (usual if usual in by_split else None)
    if split is None and len(by_split) > 1:
        raise InputError(f"{folder} holds the splits {', '.join(by_split)}; choose one with images.split")
    if split is not None and by_split and split not in by_split:
        raise unknown("split", split, by_split)
    return by_split.get(split or next(iter(by_split), ""), [])


class Shards(Stored):
    def __init__(self, files: list[Path]) -> None:
        super().__init__(files[0])
        self._groups: list[tuple[Path, str, int]] = []
        self._first_rows: list[int] = []
        self._open: tuple[int, pa.ChunkedArray] | None = None
        self._reading = threading.Lock()
        labels: list[str | int | None] = []
        for file in files:
            with located(file):
                try:
                    labels += self._scan(file, len(labels))
                except (OSError, pa.ArrowException) as error:
                    raise InputError(f"not a readable Parquet file: {error}") from None
        # A split whose labels are withheld has -1 throughout.
        labels = [None if label == -1 else label for label in labels]
        if None in labels and set(labels) != {None}:
            raise InputError(f"{files[0]}: row {labels.index(None)} has no label, but others have")
        if not labels:
            raise InputError(f"{files[0]} has no rows")
        self.entries = [Entry(str(row), label) for row, label in enumerate(labels)]

    def file_of(self, index: int) -> Path:
        return self._groups[self._group_of(index)][0]

    def key_of(self, index: int) -> str:
        """Names an image by its place in its own shard, since the shards before it may change."""
        group = self._group_of(index)
        return f"{self._groups[group]} {index - self._first_rows[group]}"

    def load(self, index: int) -> Image.Image:
        group = self._group_of(index)
        with self._reading:
            if self._open is None or self._open[0] != group:
                file, column, number = self._groups[group]
                self._open = group, pq.ParquetFile(file).read_row_group(number, [column])[column]
            value = self._open[1][index - self._first_rows[group]].as_py()
        if not (content := value["bytes"] if isinstance(value, dict) else value):
            raise ValueError("the row holds no image bytes")
        return decode(io.BytesIO(content))

    def _group_of(self, index: int) -> int:
        return bisect.bisect_right(self._first_rows, index) - 1

    def _scan(self, file: Path, first_row: int) -> list[str | int | None]:
        parquet = pq.ParquetFile(file)
        schema = parquet.schema_arrow
        images = [field.name for field in schema if _holds_images(field.type)]
        if len(images) != 1 and "image" not in images:
            raise InputError(
                f"its columns are {', '.join(schema.names)}; one, or one named image, must hold the images"
            )
        for number in range(parquet.num_row_groups):
            self._groups.append((file, "image" if "image" in images else images[0], number))
            self._first_rows.append(first_row)
            first_row += parquet.metadata.row_group(number).num_rows

        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        class_columns = [name for name, kind in features.items() if isinstance(kind, dict) and "names" in kind]
        label = next((name for name in (*_LABEL_COLUMNS, *class_columns) if name in schema.names), None)
        if label is None:
            return [None] * parquet.metadata.num_rows
        values = parquet.read([label])[label].to_pylist()
        if not all(isinstance(value, str | int | None) for value in values):
            raise InputError(f"its column {label} must hold one class name or whole number a row")
        self.class_names = tuple(features[label]["names"]) if label in class_columns else ()
        return values


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
