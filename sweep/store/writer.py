"""The driver's side of the store. A thread commits to the journal every few seconds, and seals it into parts."""

import contextlib
import dataclasses
import json
import os
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import polars as pl

from sweep.errors import InputError
from sweep.store import checksums, job_lists, journal
from sweep.store.contents import Contents
from sweep.store.folder import NO_ROOM, Folder
from sweep.store.layout import CONTENTS, DRAFTS, MARKER, NAMES_IN, Damaged, Layout, for_each, last_number
from sweep.store.lease import Lease
from sweep.store.parts import encode_part, scan
from sweep.store.snapshots import Snapshots
from sweep.store.tables import IMAGE_TABLES, JOB_CELLS, JOB_PROBES, TABLES, frame

# Pruning deletes this file first, so that on a full disk it has room for its claim and its record.
RESERVE, _RESERVE_BYTES = f"{DRAFTS}/advsweep-reserve", 2**17
COMMIT_SECONDS = 2.0
SEAL_SECONDS = 1800.0
SEAL_BYTES = 2**26
_PENDING_BYTES = 2**26  # start a commit; twice as many wait for it
BULK_BYTES = 2**25  # of images in one commit, which then skip the journal
_ROW_BYTES = 1000  # about, as a Python dict

Rows = Mapping[str, list[dict[str, Any]]]


class Writer:
    """The one writer of a store, which it holds until closed. `open_for_writing` makes it, and `with` starts it."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        self.layout = layout = Layout(place)
        self.contents, self._recording = Contents(), threading.Lock()
        try:
            if not layout.exists():
                if taken := sorted(layout.listing().keys() & {*NAMES_IN, CONTENTS, "damaged"}):
                    raise InputError(f"{layout.root} is not a store, and already has {taken[0]!r}; use another --out")
                layout.make()
                # It has no record of its contents yet, which is what format 1 means.
                layout.write(MARKER, json.dumps({"format": 1}).encode())
            layout.make(DRAFTS)
            self.lease = Lease(layout)
            with contextlib.suppress(Damaged):
                self.contents = layout.contents() or self.contents
        except OSError as error:
            raise InputError(f"cannot write to {layout.root}: {error.strerror or error}") from None
        self._changed = threading.Condition()
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._snapshots: dict[str, bytes | None] = {}  # yet to be written, or deleted
        self._saved: set[str] = set()
        self._pending_bytes = 0
        self._closing = False
        self._commits_begun = self._commits_done = self._commits_wanted = 0
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._keep_committing, name="store-writer", daemon=True)

    def start(self) -> None:
        """Seals what an earlier run left in the journal, which is nothing unless it was killed."""
        layout = self.layout
        self._stored = Snapshots(layout)
        self._saved = set(self._stored.file_of)
        self._number, self._unsealed = last_number(layout.entries()), defaultdict(list)
        self.was_left_open = self._number > 0
        for table in TABLES:
            parts, rows = journal.parts_and_unsealed(layout, table)
            self._number = max(self._number, last_number(list(parts)))
            # An empty first part lets any reader's glob find the schema.
            if len(rows) or not parts:
                self._unsealed[table].append(rows)
        self._seal()
        # A file that is kept for one task still has the snapshots of others, which may have finished since.
        if self._saved:
            finished = scan(layout, "results").select("attack_id").filter(pl.col("attack_id").is_in(list(self._saved)))
            trained = {Path(file).stem for file in layout.files("weights")}
            self._snapshots = dict.fromkeys(self._saved & {*finished.collect().to_series(), *trained})
            self._saved -= self._snapshots.keys()
        self.keep_reserve()
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join()
        self.lease.release()

    def __enter__(self) -> Self:
        if self._thread.ident is None:
            try:
                self.start()
            except BaseException:
                self.close()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._raise_any_error()

    def add(self, rows: Rows, *, finished: str | None = None) -> None:
        """Takes rows, which are committed together. After that, the snapshot of the `finished` attack is deleted."""
        for table, new in rows.items():
            if unknown := set().union(*new) - TABLES[table].keys():
                raise KeyError(f"the table {table} has no column {min(unknown)!r}")
        with self._changed:
            for table, new in rows.items():
                self._rows[table] += new
                self._pending_bytes += sum(len(row.get("pixels", b"")) + _ROW_BYTES for row in new)
            if finished in self._saved:
                self._saved.remove(finished)
                self._snapshots[finished] = None
            if self._pending_bytes > _PENDING_BYTES:
                self._commits_wanted = self._commits_begun + 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._error or self._pending_bytes < 2 * _PENDING_BYTES)
        self._raise_any_error()

    def flush(self) -> None:
        with self._changed:
            self._commits_wanted = self._commits_begun + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._error or self._commits_done >= self._commits_wanted)
        self._raise_any_error()

    def save_snapshot(self, key: str, snapshot: bytes) -> None:
        with self._changed:
            self._snapshots[key] = snapshot
            self._saved.add(key)
        self._raise_any_error()

    def saved_snapshot(self, key: str) -> bytes | None:
        if key not in self._saved:
            return None
        return self._snapshots.get(key) or self._stored.read(key)

    @property
    def interrupted(self) -> list[str]:
        """The keys of the tasks that have a snapshot."""
        return list(self._saved)

    def keep_weights(self, training_id: str, checkpoint: bytes, curve: list[dict[str, Any]]) -> None:
        """Stores a trained model. Its file has a copy of the learning curve, which no run could compute again."""
        timeless = [{name: value for name, value in row.items() if name != "seconds"} for row in curve]
        self.add_file(
            self.layout.weights(training_id), checksums.with_header(checkpoint, {"curve": json.dumps(timeless)})
        )
        self.add({}, finished=training_id)

    def remember_job(self, name: str, cells: pl.DataFrame, notes: Mapping[str, Any]) -> None:
        """Replaces the list of cells that the job asks for."""
        self.add_file(self.layout.job(name), job_lists.encode(cells.select(*JOB_CELLS), {"name": name, **notes}))

    def remember_probes(self, job: str, cells: pl.DataFrame) -> None:
        if len(cells) or self.layout.job_probes(job) in self.contents.files:
            self.add_file(self.layout.job_probes(job), job_lists.encode(cells.select(*JOB_PROBES), {"name": job}))

    def record(self, add: Iterable[str] = (), remove: Iterable[str] = (), **fields: Any) -> None:
        """Changes the record of the store's contents."""
        with self._recording:
            contents = dataclasses.replace(self.contents, files=self.contents.files - {*remove} | {*add}, **fields)
            self.write(CONTENTS, contents.encode())
            self.contents = contents

    def write(self, path: str, content: bytes) -> None:
        try:
            self.lease.write(path, content)
        except OSError as error:
            raise OSError(
                f"cannot write to {self.layout.root}: {error.strerror or error}. "
                "What was committed is safe, and the same command resumes"
            ) from error

    def replace(self, file: str, content: bytes) -> None:
        """Replaces a file with a smaller one. If the disk has no room for both, the new one waits elsewhere."""
        try:
            self.write(file, content)
        except OSError as error:
            if getattr(error.__cause__, "errno", None) not in NO_ROOM:
                raise
            self.record(parked={file: str(parked := _park(content))})
            self.layout.delete(file)
            self.write(file, content)
            self.record(parked={})
            parked.unlink()

    def keep_reserve(self) -> None:
        if not self.layout.is_remote and not self.layout.has(RESERVE):
            self.write(RESERVE, os.urandom(_RESERVE_BYTES))  # Zeros would take no room on a disk that compresses.

    def add_file(self, file: str, content: bytes) -> None:
        """Writes a file, and records that the store should have it."""
        self.write(file, content)
        self.record(add=[file])

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error

    def _keep_committing(self) -> None:
        try:
            closing = False
            while not closing:
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._closing or self._commits_wanted > self._commits_begun, COMMIT_SECONDS
                    )
                    rows, self._rows, self._pending_bytes = self._rows, defaultdict(list), 0
                    snapshots, closing = dict(self._snapshots), self._closing
                    self._commits_begun += 1
                    self._changed.notify_all()
                self._commit(rows, snapshots)
                if closing or self._unsealed_bytes > SEAL_BYTES or time.monotonic() > self._sealed_at + SEAL_SECONDS:
                    self._seal()
                with self._changed:
                    self._snapshots = {
                        key: latest for key, latest in self._snapshots.items() if snapshots.get(key, b"") is not latest
                    }
                    self._commits_done += 1
                    self._changed.notify_all()
        except BaseException as error:  # Raised again in the driver's thread.
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _commit(self, rows: Rows, snapshots: Mapping[str, bytes | None]) -> None:
        layout = self.layout
        if frames := {table: frame(table, new) for table, new in rows.items() if new}:
            self._number += 1
            images = [table for table in IMAGE_TABLES if table in frames]
            is_bulk = sum(frames[table].estimated_size() for table in images) > BULK_BYTES
            # Such a part counts only once the entry of its number exists; see `mending._drop_uncommitted`.
            parts = [
                self._write_part(each, [*self._unsealed.pop(each, ()), frames.pop(each)]) for each in images * is_bulk
            ]
            # An entry has at least one table, if only an empty one.
            frames = frames or {"results": frame("results")}
            self.write(layout.entry(self._number), entry := journal.encode(frames))
            self.record(add=[*parts, layout.entry(self._number)])
            self._unsealed_bytes += len(entry)
            for table, new in frames.items():
                self._unsealed[table].append(new)
        if snapshots:
            self._stored.update(snapshots, self.write)

    def _write_part(self, table: str, frames: list[pl.DataFrame]) -> str:
        self.write(part := self.layout.part(table, self._number), encode_part(table, pl.concat(frames)))
        return part

    def _seal(self) -> None:
        """Moves the journal's rows into parts. A kill is safe, as a part's name says which entries it replaces."""
        entries, parts = self.layout.entries(), []
        for table in TABLES:
            if frames := self._unsealed.pop(table, None):
                parts.append(self._write_part(table, frames))
        if parts or entries:
            self.record(add=parts, remove=entries)
        for_each(self.layout.delete, entries)
        self._unsealed_bytes, self._sealed_at = 0, time.monotonic()


def _park(content: bytes) -> Path:
    """Writes a file to a temporary folder, where it outlives this process."""
    for folder in (tempfile.gettempdir(), "/dev/shm"):
        with contextlib.suppress(OSError):
            Folder(folder).write(name := f"advsweep-{uuid.uuid4().hex}", content)
            return Path(folder, name)
    raise OSError(f"the disk is full; free {len(content) / 1e6 + 0.1:,.1f} MB, or point TMPDIR at another disk")
