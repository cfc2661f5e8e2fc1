"""Models as one job uses them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sweep.errors import InputError
from sweep.images.pixels import FITS
from sweep.images.source import Content, Source
from sweep.job.job import Job
from sweep.job.schema import ModelBlock
from sweep.models.classes import read_class_file
from sweep.models.model import Card, Model, Recipe


@dataclass(frozen=True, eq=False)
class Subject:
    block: ModelBlock
    model: Model
    all_labels: np.ndarray | None = None  # of every image, as this model's indices
    labels: np.ndarray | None = None  # the same, and -1 outside `images.classes`

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def model_id(self) -> str:
        return self.model.card.model_id

    def resident_name(self, beside: "Subject | None" = None, reads: str = "logits") -> str:
        """What a worker calls it, on its own or as a helper that is shown the images of another."""
        return self.model.resident_name((beside or self).model.card.shape, reads)

    def check_can_see(self, other: "Subject") -> None:
        own, theirs = self.model, other.model
        if (own.card.class_count, own.card.shape[0]) != (theirs.card.class_count, theirs.card.shape[0]):
            raise InputError(f"{self.name} must have as many classes and channels as {other.name}")
        if own.classes.names != theirs.classes.names and sorted(own.classes.names) == sorted(theirs.classes.names):
            raise InputError(f"{self.name} must list its classes in the same order as {other.name}")


def fit_for(asked: str, card: Card, image: Content) -> Any:
    """Says how an image is resized for a model, in the form that goes into ids."""
    if asked != "published":
        return asked
    if (image.height, image.width) == card.shape[1:]:
        return "crop"
    return next((name for name, resize in FITS.items() if resize == card.resize), card.resize)


def recipe_of(block: ModelBlock, job: Job, source: Source) -> Recipe:
    """`source` is where `classes = "folders"` looks."""
    classes: Any = block.classes or ()
    if classes == "folders":
        if not (classes := source.folders):
            raise InputError('classes = "folders" needs images in class folders')
    elif isinstance(classes, str):
        classes = read_class_file(job.path(classes))
    file, _, function = (block.factory or "").rpartition(":")
    size, training = job.file.images.size or block.size, job.training.get(block.name)
    return Recipe(
        arch=None if block.is_own_code else block.arch or block.name,
        factory=(job.path(file), function) if block.factory else None,
        module=block.module,
        args=block.args,
        weights=None if block.weights is None else job.path(block.weights),
        weights_prefix=block.weights_prefix,
        output=block.output,
        classes=tuple(classes),
        size=(size[0], size[-1]) if size else None,
        channels=block.channels,
        mean=tuple(block.mean) if block.mean else None,
        std=tuple(block.std) if block.std else None,
        fast=block.backend == "auto",
        head=block.head,
        blank=training is not None and block.weights is None and not block.is_own_code,
        seed=0 if training is None else job.file.seed if training.seed is None else training.seed,
    )
