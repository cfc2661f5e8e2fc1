"""The saved states of unfinished attacks and trainings, many to a file.

A worker can hold thousands of cells, and a file for each would cost as many syncs or requests. A task's snapshot is the
one in the last file that has its key, and a file is deleted once it is the last for no unfinished task.
"""

import contextlib
import re
import zlib
from collections.abc import Callable, Iterator, Mapping

import pyarrow as pa

from sweep.store import checksums, parquet_files
from sweep.store.layout import ID, Damaged, Layout, for_each, last_number

_MOST_IN_A_FILE, _FILE_BYTES = 256, 2**24


class Snapshots:
    """Knows which file has each task's last snapshot. A damaged one counts as absent: the work starts again."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # Format 1 has a file for each snapshot, named by its key. Those are older than any batch.
        self._files = sorted(layout.files("snapshots"), key=lambda file: not _key_of(file))
        self._number = last_number([file for file in self._files if not _key_of(file)])
        found = zip(self._files, for_each(self._keys_in, self._files), strict=True)
        self.file_of = {key: file for file, keys in found for key in keys}

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(Damaged):
            if _key_of(file := self.file_of[key]):
                content = self._layout.read_intact(file)
                return content[: -len(checksums.BLANK)] if checksums.is_intact(content) else content
            with parquet_files.opened(self._layout, file) as (parquet, pieces):
                assert pieces is not None
                snapshot = parquet.read_row_group(list(pieces).index(key), use_threads=False)[0][0].as_py()
                return snapshot if zlib.crc32(key.encode() + snapshot) == pieces[key] else None
        return None

    def update(self, changes: Mapping[str, bytes | None], write: Callable[[str, bytes], None]) -> None:
        """Writes new snapshots, and forgets those that are None."""
        batches = {}
        for batch in _batches({key: snapshot for key, snapshot in changes.items() if snapshot is not None}):
            self._number += 1
            batches[f"snapshots/{self._number:012d}.batch"] = batch
        for_each(lambda file: write(file, _encoded(batches[file])), list(batches))
        self.file_of |= {key: file for file, batch in batches.items() for key in batch}
        for key in (key for key, snapshot in changes.items() if snapshot is None):
            self.file_of.pop(key, None)
        needed = set(self.file_of.values())
        for_each(self._layout.delete, [file for file in self._files if file not in needed])
        self._files = list(needed)

    def _keys_in(self, file: str) -> list[str]:
        if key := _key_of(file):
            return [key]
        with contextlib.suppress(Damaged), parquet_files.opened(self._layout, file) as (_, pieces):
            return list(pieces or ())
        return []


def _key_of(file: str) -> str | None:
    return found[1] if (found := re.fullmatch(f"snapshots/({ID})", file)) else None


def _batches(snapshots: Mapping[str, bytes]) -> Iterator[dict[str, bytes]]:
    """Files are kept small, since one task that waits long keeps its whole file."""
    batch: dict[str, bytes] = {}
    size = 0
    for key, snapshot in snapshots.items():
        if batch and (len(batch) == _MOST_IN_A_FILE or size + len(snapshot) > _FILE_BYTES):
            yield batch
            batch, size = {}, 0
        batch[key], size = snapshot, size + len(snapshot)
    if batch:
        yield batch


def _encoded(batch: Mapping[str, bytes]) -> bytes:
    column = pa.table({"snapshot": pa.array(batch.values(), pa.large_binary())})
    pieces = {key: zlib.crc32(key.encode() + snapshot) for key, snapshot in batch.items()}
    return parquet_files.encode(
        column, pieces.copy, 1, compression="none", write_statistics=False, use_dictionary=False
    )
