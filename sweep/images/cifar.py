"""CIFAR-10 and CIFAR-100 as published: the Python or binary version, packed or unpacked, or a folder that holds one."""

import io
import pickle
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sweep.errors import InputError, describe, located
from sweep.images.arrays import Arrays

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_FOLDERS = ("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary")
_MARKS = ("batches.meta", "batches.meta.txt", "fine_label_names.txt")
_BATCHES = {"test": r"(test_batch|test)(\.bin)?", "train": r"(data_batch_\d|train)(\.bin)?"}
_VALUES = 3 * 32 * 32
_LARGEST_BATCH = 2**30


def find_cifar(folder: Path) -> Path | None:
    """Finds the data in a folder itself, or in what torchvision left there."""
    if any((folder / name).is_file() for name in _MARKS) or all((folder / name).is_file() for name in ("meta", "test")):
        return folder
    found = [folder / name for name in _FOLDERS if (folder / name).is_dir()] or sorted(folder.glob("cifar-10*.tar.gz"))
    if len(found) > 1:
        raise InputError(f"{folder} holds both {found[0].name} and {found[1].name}; give the path of one")
    return found[0] if found else None


def read_cifar(path: Path, split: str) -> Arrays:
    with located(path):
        if split not in _BATCHES:
            raise InputError(f'CIFAR has the splits "test" and "train", not {split!r}')
        try:
            batches = [_parse(name, content) for name, content in sorted(_files(path, _BATCHES[split]).items())]
        except (OSError, EOFError, ValueError, KeyError, zlib.error, tarfile.TarError, pickle.UnpicklingError) as error:
            raise InputError(f"not a readable CIFAR set, or cut short ({describe(error)})") from None
        if not batches:
            raise InputError(f"it has no CIFAR {split} batch; an archive of other images must be unpacked first")
        images, labels = map(np.concatenate, zip(*batches, strict=True))
        return Arrays(images, labels)


def _files(path: Path, pattern: str) -> dict[str, bytes]:
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir() if re.fullmatch(pattern, file.name)}
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.isfile() and re.fullmatch(pattern, name) and (file := archive.extractfile(member)):
                if member.size > _LARGEST_BATCH:
                    raise InputError(f"{name} has {member.size:,} bytes, and the limit is {_LARGEST_BATCH:,}")
                files[name] = file.read()
    return files


def _parse(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        # CIFAR-100's records have a coarse label before the fine one.
        label_bytes = 1 if "batch" in name else 2
        records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _VALUES)
        pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
    else:
        batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        pixels, labels = batch["data"], batch["fine_labels" if "fine_labels" in batch else "labels"]
    return np.reshape(pixels, (-1, 3, 32, 32)), np.asarray(labels)


class _ArraysOnly(pickle.Unpickler):
    """Unpickles only arrays, since CIFAR's Python version is pickled and a pickle can name any code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = ("numpy._core.multiarray._reconstruct", "numpy.ndarray", "numpy.dtype", "_codecs.encode")
        if f"{module}.{name}" not in allowed:
            raise InputError(f"it names the code {module}.{name}, which is never run")
        return super().find_class(module, name)
