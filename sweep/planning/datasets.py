"""The sets of images that a job names: opening one, and giving its images as each model sees them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from sweep.errors import InputError, describe, located
from sweep.images import pixels
from sweep.images.arrays import Arrays
from sweep.images.items import Items
from sweep.images.layouts import open_images
from sweep.images.source import Content, Source
from sweep.job.job import Job
from sweep.job.load import BUNDLED
from sweep.job.schema import SourceBlock
from sweep.models.model import Model, ModelCard
from sweep.planning import ids

_DECODERS = 16
_CIFAR = "{}: the Python version's archive from https://www.cs.toronto.edu/~kriz/cifar.html"
_WHERE_TO_GET = {
    "imagenet": "ImageNet: its validation set from https://image-net.org, or ImageNetV2 from "
    "https://github.com/modestyachts/ImageNetV2",
    "imagenet-train": "ImageNet's training set, or some of it, from https://image-net.org",
    "cifar10": _CIFAR.format("CIFAR-10"),
    "cifar100": _CIFAR.format("CIFAR-100"),
}


class DatasetNotGiven(InputError):
    """A bundled job still has the placeholder for its path."""


class Dataset:
    """A job's `images` or `train_images`. An image is known by its index in `source.entries`."""

    def __init__(self, job: Job, key: str, block: SourceBlock) -> None:
        images = job.file.images
        self.source, self.origin, self._fit = _open(job, key, block), job.origin, images.fit
        stem = images.name or (job.path(images.path).stem.removesuffix(".tar") if images.path else "array")
        self.name = stem if block is images else block.name or f"{stem} (training)"
        self.labelled = self.source.entries[0].label is not None
        # By model name, since each model numbers the classes its own way. Both are empty if the set has no labels.
        self.all_labels: dict[str, np.ndarray] = {}
        self.labels: dict[str, np.ndarray] = {}  # NONE for an image that the job leaves out, as by `classes`
        self.contents: dict[int, Content] = {}  # of the images that have been read
        self.unreadable: dict[int, str] = {}

    def read(self, image: int) -> Content | None:
        """Gives an image's digest and size; or None if it cannot be decoded, with the reason in `unreadable`."""
        if image not in self.contents and image not in self.unreadable:
            try:
                self.contents[image] = self.source.content(image)
            except Exception as error:  # Decoders raise many kinds.
                self.unreadable[image] = describe(error)
        return self.contents.get(image)

    def readable(self, images: Sequence[int]) -> list[int]:
        """Reads images, and gives those that could be decoded. It uses threads, as decoding releases the GIL."""
        if fresh := [image for image in images if image not in self.contents]:
            count = min(_DECODERS, os.cpu_count() or 1, len(fresh))
            with ThreadPoolExecutor(count) as threads:
                list(threads.map(lambda first: list(map(self.read, fresh[first::count])), range(count)))
        return [image for image in images if image in self.contents]

    def first_shape(self) -> pixels.Shape:
        """Gives the shape of the first readable image, which a user's model takes unless it has a `size`."""
        for image in range(len(self.source.entries)):
            if content := self.read(image):
                return self.source.channels, *content.size
        raise InputError(f"no image can be read; for {self.source.entries[0].name}: {self.unreadable[0]}")

    def fit(self, card: ModelCard, size: tuple[int, int]) -> pixels.Fit:
        """Says how an image of a size is resized for a model, in the form that goes into ids."""
        if self._fit != "published":
            return self._fit
        if size == card.shape[1:] or card.resize == pixels.FITS["crop"]:
            return "crop"
        return "squash" if card.resize == pixels.FITS["squash"] else card.resize

    def clean_ids(self, model: Model, images: Sequence[int]) -> np.ndarray:
        """Names images as the model sees them: by their pixels, its input shape, and how they are resized."""
        shape, contents = model.card.shape, [self.contents[image] for image in images]
        resizing = {}
        for size in {each.size for each in contents}:
            if size != shape[1:] and not (model.spec.arch or model.spec.size):
                raise InputError(f"{self.origin}: the images differ in size, so {model.name} needs a `size`")
            fit = self.fit(model.card, size)
            resizing[size] = ids.of(shape, fit if isinstance(fit, str) else astuple(fit))
        resized = np.array([resizing[each.size] for each in contents], dtype=np.uint64).reshape(-1, 2)
        return ids.combine(ids.parse([each.image_id for each in contents]), resized)

    def clean_image(self, model: Model, image: int) -> np.ndarray:
        """Decodes an image, and resizes it for the model."""
        picture, content = self.source.load(image), self.contents[image]
        if pixels.digest(picture) != content.image_id:
            raise ValueError("the image changed while the job was running")
        return pixels.prepare(picture, model.card.shape, self.fit(model.card, content.size))


def _open(job: Job, key: str, block: SourceBlock) -> Source:
    if block.array is not None:
        with located(f"{key}.array"):
            if isinstance(block.array, DataLoader):
                raise InputError("a DataLoader may shuffle and drop images; give its `.dataset`")
            if isinstance(block.array, torch.utils.data.Dataset):
                if block.labels is not None:
                    raise InputError("a Dataset has its labels in its items, so leave `labels` out")
                return Items(block.array)
            return Arrays(_as_array(block.array), None if block.labels is None else _as_array(block.labels))
    if not (given := block.path or job.file.images.path):
        raise InputError(f"{key}: path is required")
    path = job.path(given)
    with located(f"{key}.path"):
        if not path.exists() and (source := _WHERE_TO_GET.get(block.name or path.stem.removesuffix(".tar"))):
            advice = f"the job needs {source}. Give its place with --set {key}.path=..."
            raise DatasetNotGiven(advice) if path.parent == BUNDLED else InputError(f"{path} does not exist; {advice}")
        labels = job.path(block.labels) if block.labels else None
        return open_images(path, labels, block.split, for_training=key == "train_images")


def _as_array(values: Any) -> np.ndarray:
    try:
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"not an array of one shape and a usual type: {error}") from None
