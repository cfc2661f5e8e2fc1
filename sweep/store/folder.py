"""A local folder or an S3 prefix, in which a file appears whole and durable or not at all."""

import errno
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from sweep.errors import InputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# The pause between two attempts doubles, so these outlast an outage of about 25 seconds.
_S3_ATTEMPTS = 10
_CACHED_BYTES = 2**24


class Folder:
    """Paths are relative to it, with forward slashes. On S3, one client makes every request."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        self.root: Path | str
        if remote := re.fullmatch(r"s3://([a-z0-9.-]+)(/.*)?", text := os.fspath(place)):
            self._base = "/".join([remote[1], *filter(None, (remote[2] or "").split("/"))])
            self.root, self._files = f"s3://{self._base}", _s3_client(remote[1])
        elif "://" in text or text.casefold().startswith("s3:"):
            raise InputError(f"{text}: give a folder, or text of the form s3://bucket/prefix")
        else:
            self.root = Path(text).expanduser().absolute()
            self._base, self._files = str(self.root), fs.LocalFileSystem()

    @property
    def is_remote(self) -> bool:
        return isinstance(self.root, str)

    def url(self, path: str) -> str:
        return f"{self.root}/{path}"

    def listing(self, folder: str = "") -> dict[str, fs.FileInfo]:
        selector = fs.FileSelector(f"{self._base}/{folder}".removesuffix("/"), allow_not_found=True)
        return {each.base_name: each for each in self._files.get_file_info(selector)}

    def info(self, path: str) -> fs.FileInfo:
        return self._files.get_file_info(f"{self._base}/{path}")

    def has(self, path: str) -> bool:
        return self.info(path).is_file

    def is_taken(self, path: str) -> bool:
        """Tells whether anything has this name: a file, a folder, or a link that leads nowhere."""
        return self.has(path) if self.is_remote else os.path.lexists(self.url(path))

    def open(self, path: str) -> pa.NativeFile:
        return self._files.open_input_file(f"{self._base}/{path}")

    def read(self, path: str) -> bytes | None:
        """Reads a file in one request, so that one which is being replaced is seen in one version."""
        while (before := self.info(path)).is_file:
            try:
                with self.open(path) as file:
                    content = file.read()
            except OSError:
                if self.info(path).size == before.size:
                    raise
            else:
                # S3 gives the size first, and the content in a request of its own.
                if len(content) == self.info(path).size:
                    return content
        return None

    def make(self, folder: str = "") -> None:
        if isinstance(self.root, Path):
            (self.root / folder).mkdir(parents=True, exist_ok=True)

    def write(self, path: str, content: bytes, *, durable: bool = True) -> None:
        """Writes a file into a folder that exists."""
        if self.is_remote:
            self._put(path, content, durable)
        else:
            self.write_through(f".{uuid.uuid4().hex}.unfinished", path, content, durable=durable)

    def write_through(
        self, draft: str, path: str, content: bytes, check: Callable[[], None] = lambda: None, *, durable: bool = True
    ) -> None:
        """Writes `draft`, and moves it to `path` unless `check` then raises."""
        try:
            self._put(draft, content, durable)
            check()
            self.move(draft, path, durable=durable)
        except BaseException:
            self.delete(draft)
            raise

    def move(self, path: str, to: str, *, durable: bool = True) -> None:
        """Moves a file. It makes no folder but the innermost, so a root that was taken away stays away."""
        if not isinstance(self.root, Path):
            return self._files.move(f"{self._base}/{path}", f"{self._base}/{to}")
        if (folder := (self.root / to).parent) != self.root:
            folder.mkdir(exist_ok=True)
        (self.root / path).replace(self.root / to)
        if durable:
            _sync(folder)

    def delete(self, path: str) -> None:
        try:
            self._files.delete_file(f"{self._base}/{path}")
        except OSError:
            if self.has(path):
                raise

    def _put(self, path: str, content: bytes, durable: bool) -> None:
        if isinstance(self.root, Path):
            with (self.root / path).open("xb") as file:
                file.write(content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                # Images are seldom read back soon, and a cache that only grows makes each write slower.
                if len(content) > _CACHED_BYTES and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            with self._files.open_output_stream(f"{self._base}/{path}", compression=None) as stream:
                stream.write(content)


def _s3_client(bucket: str) -> fs.S3FileSystem:
    """Finds the endpoint and the region as `FileSystem.from_uri` does, which takes no retry strategy."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=None if endpoint else fs.resolve_s3_region(bucket),
        allow_delayed_open=True,
        retry_strategy=fs.AwsDefaultS3RetryStrategy(_S3_ATTEMPTS),
    )


def _sync(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Other errors come from file systems that cannot sync a folder, such as some network mounts.
        if error.errno in (errno.EIO, *NO_ROOM):
            raise
