"""A set of images, whatever its layout on disk."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from sweep.cache import FileFacts, stamp
from sweep.images.pixels import Picture, decode, digest, size_of


@dataclass(frozen=True)
class Entry:
    """One image of a set. Its classes are as the user wrote them: a name, or an index."""

    name: str
    label: str | int | None = None
    target: str | int | None = None


@dataclass(frozen=True)
class Content:
    """What planning needs to know of an image's pixels."""

    image_id: str  # their digest
    size: tuple[int, int]  # height and width


class Source(ABC):
    entries: list[Entry]  # in sorted order; all have a label, or none has
    folders: tuple[str, ...] = ()  # class folders, in sorted order
    class_names: tuple[str, ...] = ()  # what whole-number labels stand for, where the set says
    channels: int = 3

    @abstractmethod
    def load(self, index: int) -> Picture:
        """Decodes an image."""

    def content(self, index: int) -> Content:
        picture = self.load(index)
        return Content(digest(picture), size_of(picture))

    def save_digests(self) -> None:  # noqa: B027
        """Writes the digests computed so far to the cache, if this kind of source has one."""


class Stored(Source):
    """Encoded images, whose digests are remembered for as long as their files stay untouched."""

    def __init__(self, place: Path) -> None:
        self._digests = FileFacts("images", str(place), Image.__version__)

    @abstractmethod
    def file_of(self, index: int) -> Path: ...

    def key_of(self, index: int) -> str:
        return self.entries[index].name

    def content(self, index: int) -> Content:
        if known := self._digests.get(self.key_of(index)):
            return Content(known[0], (known[1], known[2]))
        stamps = stamp([self.file_of(index)])
        content = super().content(index)
        self._digests.put(self.key_of(index), stamps, [content.image_id, *content.size])
        return content

    def save_digests(self) -> None:
        self._digests.save()


class Files(Stored):
    def __init__(self, root: Path, entries: list[Entry], folders: tuple[str, ...] = ()) -> None:
        super().__init__(root)
        self.root, self.folders = root, folders
        entries = sorted(entries, key=lambda entry: entry.name)
        self._files = [entry.name for entry in entries]
        self.entries = [replace(entry, name=_storable(entry.name)) for entry in entries]

    def file_of(self, index: int) -> Path:
        return self.root / self._files[index]

    def load(self, index: int) -> Image.Image:
        return decode(self.file_of(index))


def _storable(name: str) -> str:
    """Escapes a file name that is not valid UTF-8, which can be opened but not stored."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
