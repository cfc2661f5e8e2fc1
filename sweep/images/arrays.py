"""`.npz` files with `images`, and optionally `labels` and the `classes` that those index."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sweep.errors import InputError, located
from sweep.images.pixels import Picture, to_picture
from sweep.images.source import Entry, Source

MOST_BANDS = 32


class Arrays(Source):
    def __init__(self, images: np.ndarray, labels: np.ndarray | None, class_names: Sequence[str] = ()) -> None:
        self._images = _as_levels(_channels_first(images))
        classes = [None] * len(images) if labels is None else as_classes(labels, len(images))
        self.entries = [Entry(str(row), label) for row, label in enumerate(classes)]
        self.class_names = tuple(class_names)
        self.channels = self._images.shape[1]

    def load(self, index: int) -> Picture:
        image = self._images[index]
        return to_picture(image).convert("RGB") if self.channels in (1, 3) else image


def read_npz(path: Path) -> Arrays:
    with located(path):
        try:
            with path.open("rb") as opened, np.lib.npyio.NpzFile(opened, allow_pickle=False) as file:
                if "images" not in file or ("labels" not in file and set(file) - {"images", "classes"}):
                    raise InputError(f"its arrays are {', '.join(file)}; they must be named images and labels")
                return Arrays(file["images"], file.get("labels"), [str(name) for name in file.get("classes", ())])
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"not a readable .npz of plain arrays: {error}") from None


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.size and images.ndim == 3:
        return images[:, None]
    if images.size and images.ndim == 4 and images.shape[3] in (1, 3):
        return images.transpose(0, 3, 1, 2)
    if images.size and images.ndim == 4 and images.shape[1] in (1, 3):
        return images
    if images.size and images.ndim == 4 and min(images.shape[1], images.shape[3]) <= MOST_BANDS:
        return images if images.shape[1] < images.shape[3] else images.transpose(0, 3, 1, 2)
    raise InputError(f"images has shape {images.shape}; expected N×H×W×C, N×C×H×W or N×H×W, with C up to {MOST_BANDS}")


def _as_levels(images: np.ndarray) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise InputError(f"images has type {images.dtype}; expected numbers")
    low, high = images.min(), images.max()
    if images.dtype.kind in "bf" and 0 <= low <= high <= 1:
        return np.rint(images * np.float32(255)).astype(np.uint8)
    if 0 <= low <= high <= 255 and (images % 1 == 0).all():
        return images.astype(np.uint8)
    if images.dtype == np.uint16:
        return np.rint(images / np.float32(257)).astype(np.uint8)
    raise InputError(
        f"images runs from {low:g} to {high:g}; give pixels as whole numbers in 0..255 or floats in [0, 1], "
        "without normalisation, which belongs to the model"
    )


def as_classes(labels: np.ndarray, count: int) -> Sequence[str | int]:
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"labels has shape {labels.shape}; expected one class for each of the {count} images")
    if labels.dtype.kind in "US":
        return labels.ravel().astype(str).tolist()
    if labels.dtype.kind not in "biuf" or not (labels % 1 == 0).all():
        raise InputError("labels must be class names or whole numbers")
    return labels.ravel().astype(np.int64).tolist()
