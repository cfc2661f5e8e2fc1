"""A torch `Dataset` as a set of images. Its items are images, or pairs of an image and a label."""

import threading
from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image

from sweep.errors import InputError, located
from sweep.images.arrays import Arrays, as_classes
from sweep.images.pixels import Picture
from sweep.images.source import Entry, Source

_REREADS = 20  # A random flip gives the same image half of the time.


class Items(Source):
    """Reads each image when it is needed, so the set need not fit in memory."""

    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "__len__") or not len(dataset):
            raise InputError("the Dataset is empty, or cannot be indexed")
        # Decoding runs in several threads, which a user's `__getitem__` need not expect.
        self._dataset, self._lock = dataset, threading.Lock()
        with located("item 0"):
            first = self._arrays(0)
            if not all(np.array_equal(np.asarray(first.load(0)), np.asarray(self.load(0))) for _ in range(_REREADS)):
                raise InputError("it differs each time that it is read; take the random transforms out of the Dataset")
        has_labels = isinstance(item := dataset[0], tuple | list) and len(item) > 1
        labels = _labels(dataset) if has_labels else [None] * len(dataset)
        self.entries, self.channels = [Entry(str(row), label) for row, label in enumerate(labels)], first.channels
        while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
            dataset = dataset.dataset
        names = getattr(dataset, "classes", ()) if getattr(dataset, "target_transform", None) is None else ()
        self.class_names = (
            tuple(names) if isinstance(names, Collection) and all(isinstance(name, str) for name in names) else ()
        )

    def load(self, index: int) -> Picture:
        return self._arrays(index).load(0)

    def _arrays(self, index: int) -> Arrays:
        with self._lock:
            image = item[0] if isinstance(item := self._dataset[index], tuple | list) else item
        if isinstance(image, Image.Image):
            image = image if image.mode in ("L", "I;16") else image.convert("RGB")
        elif not hasattr(image, "shape"):
            raise InputError(f"it is a {type(image).__name__}; each item must be an image, or (image, label)")
        pixels = image.numpy(force=True) if hasattr(image, "detach") else np.asarray(image)
        return Arrays(pixels[None], None)


def _labels(dataset: Any) -> Any:
    """Takes torchvision's `targets` where a sample of items bears them out, which spares decoding every image."""
    targets, sample = getattr(dataset, "targets", ()), range(0, len(dataset), max(1, len(dataset) // 20))
    is_usual = type(dataset).__module__.startswith("torchvision.") and getattr(dataset, "target_transform", 1) is None
    if not (is_usual and len(targets) == len(dataset) and all(dataset[at][1] == targets[at] for at in sample)):
        targets = [dataset[at][1] for at in range(len(dataset))]
    return as_classes(np.array([each.tolist() if hasattr(each, "tolist") else each for each in targets]), len(dataset))
