"""Making a store whole: upgrading format 1, setting damaged files aside, and dropping what depended on them."""

import json
import os
import zlib
from pathlib import Path

import polars as pl
import safetensors

from sweep.store import checksums, journal, parquet_files
from sweep.store.contents import Contents
from sweep.store.job_lists import JobList
from sweep.store.layout import CONTENTS, MARKER, NAMES_IN, Damaged, Layout, for_each, last_number, number_of, version_of
from sweep.store.parquet_files import DECODING_ERRORS
from sweep.store.parts import PARTS_AT_ONCE, encode_part, scan, scan_parts, scan_sources
from sweep.store.stored_images import ids_in_part, image_ids
from sweep.store.tables import FORMAT_VERSION, IMAGE_TABLES, JOB_PROBES, TABLES
from sweep.store.writer import Writer

# A row that holds an attack's own facts. The attack's other rows judge its image under a defense.
IS_FIRST_ROW = (pl.col("defense") == "none") | pl.col("adaptive")


def open_for_writing(place: str | os.PathLike[str]) -> tuple[Writer, list[str]]:
    """Gives a writer of the store made whole, and the files that were damaged or missing."""
    writer = Writer(place)
    try:
        lost = _mend_files(writer)
        if writer.contents.untidy:
            drop_incomplete(writer)
    except BaseException:
        writer.close()
        raise
    return writer, lost


def _mend_files(writer: Writer) -> list[str]:
    layout, lost = writer.layout, []
    try:
        recorded = layout.contents()
    except Damaged:
        recorded, lost = None, [CONTENTS]
        _set_aside(writer, CONTENTS)
    writer.contents = contents = recorded or _survey(layout)
    writer.record()
    for file, parked in contents.parked.items():
        if not layout.has(file) and Path(parked).is_file():
            writer.write(file, Path(parked).read_bytes())
        Path(parked).unlink(missing_ok=True)
    if (version := layout.format()) != FORMAT_VERSION:
        lost += [] if version else [MARKER]
        writer.write(MARKER, json.dumps({"format": FORMAT_VERSION}).encode())

    _drop_uncommitted(writer)

    # A snapshot is checked when it is used, and its loss costs only time.
    present = {file: info for folder in NAMES_IN.keys() - {"snapshots"} for file, info in layout.files(folder).items()}
    # An object on S3 cannot change without getting a new time, so it is fetched for this only once.
    versions = {file: version_of(info) for file, info in present.items() if layout.is_remote}
    unchecked = [file for file in present if file not in versions or contents.verified.get(file) != versions[file]]
    intact = for_each(lambda file: _is_intact(layout, file), unchecked, PARTS_AT_ONCE)
    damaged = {file for file, is_intact in zip(unchecked, intact, strict=True) if not is_intact}
    gone = damaged | (contents.files - present.keys())
    # A job's list stays expected, so that nobody takes its rows for unwanted until the job has written it again.
    lists = {file for file in gone if file.startswith("jobs/")}
    writer.record(
        add=present.keys() - gone | lists,
        remove=gone - lists,
        verified={file: version for file, version in versions.items() if file not in gone},
        parked={},
        untidy=contents.untidy or bool(gone - lists),
    )
    for file in damaged:
        _set_aside(writer, file)
    return lost + sorted(gone)


def _drop_uncommitted(writer: Writer) -> None:
    """Deletes images that were written straight into a part by a driver that died before it wrote their rows."""
    layout = writer.layout
    committed = max(last_number(layout.entries()), last_number(layout.parts("results")))
    for part in (part for table in IMAGE_TABLES for part in layout.parts(table)):
        # Without its record, a store is tidied anyway.
        if number_of(part) > committed and writer.contents.files and part not in writer.contents.files:
            writer.lease.check()
            layout.delete(part)


def _survey(layout: Layout) -> Contents:
    """Makes the record for a store that has none, from the files that are there."""
    files = [file for folder in NAMES_IN for file in layout.files(folder)]
    found = zip(files, for_each(lambda file: _checksum_to_adopt(layout, file), files, PARTS_AT_ONCE), strict=True)
    return Contents(checksums={file: each for file, each in found if each is not None}, untidy=bool(files))


def _checksum_to_adopt(layout: Layout, file: str) -> int | None:
    """Gives the checksum of a file from format 1, if it can be read."""
    if checksums.has_checksum(content := layout.read(file) or b""):
        return None
    folder = file.partition("/")[0]
    if folder not in ("weights", "snapshots") and not parquet_files.decodes(content):
        return None
    try:
        if folder == "weights":
            safetensors.deserialize(content)
        elif folder == "journal":
            journal.read(layout, file, TABLES)
        elif folder in TABLES:
            scan_sources(folder, [content]).collect()
        elif file.endswith(".probes"):
            pl.read_parquet(content, columns=list(JOB_PROBES))
        elif folder == "jobs":
            pl.read_parquet(content, columns=["task_id"])
            if layout.job(json.loads(pl.read_parquet_metadata(content)["job"])["name"]) != file:
                return None
    except (safetensors.SafetensorError, Damaged, *DECODING_ERRORS, KeyError, ValueError):
        return None
    return zlib.crc32(content)


def _is_intact(layout: Layout, file: str) -> bool:
    try:
        layout.read_intact(file)
    except Damaged:
        return False
    return True


def _set_aside(writer: Writer, file: str) -> None:
    if writer.layout.has(file):
        writer.lease.check()
        writer.layout.move(file, f"damaged/{file.replace('/', '-')}.{os.urandom(4).hex()}.bad")


def drop_incomplete(writer: Writer) -> None:
    """Drops rows until an attack's rows, image and trace are all there or all gone, so that a rerun doubles nothing."""
    layout = writer.layout

    def column(table: str, *names: str) -> pl.DataFrame:
        return scan(layout, table).select(names).unique().collect()

    has_image = among(image_ids(layout, "adversarial_images"))
    has_trace = among(column("traces", "attack_id")) | (pl.col("queries") == 0)
    whole = scan(layout, "results").filter(IS_FIRST_ROW, has_image, has_trace).select("attack_id").collect()
    keep(writer, "results", among(whole) | (pl.col("status") != "ok"))
    for table in ("adversarial_images", "traces"):
        keep(writer, table, among(whole))
    keep(writer, "defended_images", among(column("results", "task_id")))

    listed = [JobList(layout, file).cells("probe_id", "attack_id") for file in layout.job_files(".probes")]
    parts = column("probe_parts", "probe_id", "part")
    for cells in listed:
        parts = parts.join(cells.remove(among(whole)), "probe_id", "anti")
    parts = parts.join(column("measurements", "probe_id", "part"), parts.columns, "semi")
    for table in ("probe_parts", "measurements"):
        keep(writer, table, among(parts))
    writer.record(untidy=False)


def among(keys: pl.DataFrame) -> pl.Expr:
    """Tests whether a row's values in these columns are those of a row of `keys`."""
    key = pl.concat_str(keys.columns, separator=" ")
    return key.is_in(keys.select(key).to_series().implode())


def keep(writer: Writer, table: str, wanted: pl.Expr) -> None:
    """Drops a table's other rows. Each file is replaced under its own name, so no reader sees a row twice."""
    layout = writer.layout
    for part, info in layout.files(table).items():
        if table in IMAGE_TABLES:
            tested = layout.remembered(part, info, ids_in_part).to_frame(next(iter(TABLES[table]))).lazy()
        else:
            tested = scan_parts(layout, table, {part: info})
        if not tested.select(wanted.all()).collect().item():
            kept = scan_parts(layout, table, {part: info}).filter(wanted).collect()
            writer.replace(part, encode_part(table, kept))
    # The journal is not sealed first, since that takes room which a full disk lacks.
    for entry in layout.entries():
        if (own := journal.read(layout, entry, [table]).get(table)) is not None and not own.select(wanted.all()).item():
            writer.replace(entry, journal.encode(journal.read(layout, entry, TABLES) | {table: own.filter(wanted)}))
