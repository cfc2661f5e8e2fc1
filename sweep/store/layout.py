"""Where things lie in a store, and whether they are as they were written."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pyarrow import fs

from sweep.cache import cache_folder
from sweep.errors import InputError
from sweep.store import checksums
from sweep.store.contents import Contents
from sweep.store.folder import Folder
from sweep.store.tables import FORMAT_VERSION, TABLES

MARKER, CONTENTS, DRAFTS = "store.json", "store-contents.json", ".unfinished"
ID = "[0-9a-f]{32}"
# The names that we give to files in each folder. Any other file there is the user's, and is never read or touched.
NAMES_IN = dict.fromkeys(TABLES, r"[0-9]{12}\.parquet") | {
    "journal": r"[0-9]{12}\.entry",
    "jobs": r"[0-9a-f]{16}\.(parquet|probes)",
    "weights": rf"{ID}\.safetensors",
    "snapshots": rf"[0-9]{{12}}\.batch|{ID}",
}
_REQUESTS_AT_ONCE = 16

T = TypeVar("T")


class Damaged(InputError):
    def __init__(self, file: str, fault: str = "is damaged", remedy: str = "`sweep run` mends the store") -> None:
        super().__init__(f"{file} {fault}; {remedy}")


class Layout(Folder):
    def __init__(self, place: str | os.PathLike[str]) -> None:
        super().__init__(place)
        self._remembered: dict[tuple[str, str], tuple[list[int], Any]] = {}

    def exists(self) -> bool:
        """Tells whether this is a store, and raises for one that this version cannot read."""
        try:
            version, has_marker = self.format(), self.has(MARKER)
            # Either of the two files shows that the folder is ours, and a run restores the other.
            if version is None and checksums.is_intact(self.read(CONTENTS) or b""):
                return True
        except OSError as error:
            raise InputError(f"cannot read {self.root}: {error}") from None
        if version is None and has_marker:
            raise InputError(f'{self.url(MARKER)} is damaged or is not ours; a store\'s holds {{"format": 1}} or later')
        if version and version > FORMAT_VERSION:
            raise InputError(
                f"{self.url(MARKER)} has format {version}, and this advsweep reads up to {FORMAT_VERSION}; upgrade it"
            )
        return version is not None

    def format(self) -> int | None:
        try:
            version = json.loads(self.read(MARKER) or b"")["format"]
        except (ValueError, KeyError, TypeError):
            return None
        return version if isinstance(version, int) and version > 0 else None

    def contents(self) -> Contents | None:
        """Reads the record of what the store should hold. A store of format 1 has none."""
        if (content := self.read(CONTENTS)) is None:
            if self.format() in (None, 1):
                return None
            content = self.read(CONTENTS)  # A run may have upgraded the store in between.
        if content is None or not checksums.is_intact(content):
            raise Damaged(self.url(CONTENTS), "is damaged" if content else "is missing")
        return Contents.decode(content)

    def files(self, folder: str) -> dict[str, fs.FileInfo]:
        """Lists our files in one of our folders, in order."""
        found = sorted(self.listing(folder).items())
        return {f"{folder}/{name}": info for name, info in found if re.fullmatch(NAMES_IN[folder], name)}

    def expects(self, file: str) -> bool:
        return self.has(file) or file in (self.contents() or Contents()).files

    def parts(self, table: str) -> list[str]:
        """Lists a table's parts. Each is named by the last journal entry that it holds."""
        return list(self.files(table))

    def part(self, table: str, number: int) -> str:
        return f"{table}/{number:012d}.parquet"

    def entries(self) -> list[str]:
        return list(self.files("journal"))

    def entry(self, number: int) -> str:
        return f"journal/{number:012d}.entry"

    def job_files(self, suffix: str = ".parquet") -> list[str]:
        return [file for file in self.files("jobs") if file.endswith(suffix)]

    def job(self, name: str) -> str:
        return f"jobs/{hashlib.sha256(name.encode()).hexdigest()[:16]}.parquet"

    def job_probes(self, name: str) -> str:
        return self.job(name).replace(".parquet", ".probes")

    def job_report(self, name: str) -> str:
        # Other names could be no folder's, or fall together where letter case is ignored.
        plain = re.sub(r"[^a-z0-9_-]", "_", name.lower())[:80]
        return f"report/jobs/{name if name == plain else f'{plain}.{Path(self.job(name)).stem}'}"

    def weights(self, training_id: str) -> str:
        return f"weights/{training_id}.safetensors"

    def read_intact(self, file: str) -> bytes:
        """Reads a whole file, and raises `Damaged` unless it is as it was written."""
        if (content := self.read(file)) is None:
            raise self.damaged(file, "is missing")
        if not checksums.is_intact(content):
            contents = self.contents()
            if contents and contents.checksums.get(file) != zlib.crc32(content):
                raise self.damaged(file)
        return content

    def damaged(self, file: str, fault: str = "is damaged") -> Damaged:
        for name in (self.contents() or Contents()).jobs:
            if file in (self.job(name), self.job_probes(name)):
                remedy = f"it lists what the job {name!r} asks for, so run that job again, or see `sweep prune --help`"
                return Damaged(self.url(file), fault, remedy)
        return Damaged(self.url(file), fault)

    def remembered(self, file: str, info: fs.FileInfo, compute: Callable[["Layout", str], T]) -> T:
        """Gives `compute(self, file)`, which is called again only once the file has changed."""
        key = file, compute.__name__
        if key not in self._remembered or self._remembered[key][0] != version_of(info):
            self._remembered[key] = version_of(info), compute(self, file)
        return self._remembered[key][1]

    def local_copy(self, file: str) -> Path:
        """Gives the path of an intact file, which for one on S3 is a copy in the cache."""
        return self.remembered(file, self.info(file), _local_copy)


def _local_copy(layout: Layout, file: str) -> Path:
    if isinstance(layout.root, Path):
        layout.read_intact(file)
        return layout.root / file
    version = hashlib.sha256(f"{layout.url(file)} {version_of(layout.info(file))}".encode()).hexdigest()[:32]
    cache, name = Folder(cache_folder() / "from-s3"), version + Path(file).suffix
    if not checksums.is_intact(cache.read(name) or b""):
        cache.make()
        cache.write(name, layout.read_intact(file))
    return Path(cache.url(name))


def version_of(info: fs.FileInfo) -> list[int]:
    return [info.size, info.mtime_ns]


def number_of(file: str) -> int:
    return int(file.rpartition("/")[2].partition(".")[0])


def last_number(files: Sequence[str]) -> int:
    return number_of(files[-1]) if files else 0


def for_each(action: Callable[[str], T], files: Sequence[str], at_once: int = _REQUESTS_AT_ONCE) -> list[T]:
    """Acts on files side by side, since on S3 each is a round trip."""
    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(action, files))
