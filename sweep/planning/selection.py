"""Which images a job attacks. Only as many are decoded and classified as it takes to decide."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from sweep.errors import InputError
from sweep.planning.axes import Axes
from sweep.planning.predictions import UNKNOWN, PredictionRequest, Predictions, check_accuracy
from sweep.store.clean import LEAST_IMAGES_TO_CHECK


@dataclass(frozen=True)
class Selection:
    """The selected images. While predictions are `lacking`, it takes them to be correct."""

    images: list[int]
    lacking: list[PredictionRequest]
    merged: int  # files left out because an earlier one has the same pixels and label
    trained_on: int  # images left out because a model is trained on them
    faults: dict[int, tuple[str, str]]  # images left out because of an error: its stage and message
    asked: int | None  # `images.count`

    @property
    def shortfall(self) -> str | None:
        """A sentence for the user, if there are fewer images than were asked for."""
        if self.asked and len(self.images) < self.asked:
            at_most = "at most " if self.lacking else ""
            return f"{self.asked:,} images were asked for, and only {at_most}{len(self.images):,} qualify"
        return None


class Selector:
    """Takes each class's first eligible image, then each class's second, and so on, so a larger count only adds.

    It remembers what it has decided, so that asking again with more predictions costs only the undecided images.
    """

    def __init__(self, axes: Axes) -> None:
        self._axes, self._dataset = axes, axes.dataset
        labels = axes.dataset.labels.get(axes.models[0].name)
        self._labels = [0] * len(axes.dataset.source.entries) if labels is None else labels.tolist()
        self._by_class: dict[int, list[int]] = defaultdict(list)
        for image, label in enumerate(self._labels):
            if label >= 0:
                self._by_class[label].append(image)
        self._eligible: dict[int, bool] = {}  # of the images that have been examined
        self._lacking: list[PredictionRequest] = []
        self._seen: set[tuple[object, ...]] = set()
        self._classified: list[int] = []  # the first few, on which the models' accuracy is checked
        self._faults: dict[int, tuple[str, str]] = {}
        self._merged = self._trained_on = 0

    def select(self, predictions: Predictions) -> Selection:
        """Assumes that unexamined images are eligible, examines those that it would then take, and repeats."""
        undecided, self._lacking = sorted({request.image for request in self._lacking}), []
        self._keep_correct(undecided, predictions)
        count = self._axes.count and min(self._axes.count, len(self._labels))
        while True:
            chosen = [image for _, _, image in islice(heapq.merge(*map(self._ranked, self._by_class)), count)]
            if not (unexamined := sorted(set(chosen) - self._eligible.keys())):
                break
            self._keep_correct(self._keep_distinct(unexamined), predictions)
        self._dataset.source.save_digests()
        origin = self._dataset.origin
        if not chosen and self._trained_on:
            raise InputError(f"{origin}: images: none is left once those that are also in train_images are dropped")
        if not chosen:
            raise InputError(f"{origin}: images.select: no image is readable and correct on every chosen model")
        return Selection(chosen, self._lacking, self._merged, self._trained_on, self._faults, self._axes.count)

    def _ranked(self, label: int) -> Iterator[tuple[int, int, int]]:
        candidates = (image for image in self._by_class[label] if self._eligible.get(image, True))
        return ((rank, label, image) for rank, image in enumerate(candidates))

    def _keep_distinct(self, images: list[int]) -> list[int]:
        """Rules out the images that are unreadable, are trained on, or repeat an earlier one. Gives the others."""
        dataset, uses_targets = self._dataset, any(each.target == "manifest" for each in self._axes.attacks)
        self._eligible |= dict.fromkeys(images, False)
        for image in dataset.readable(images):
            image_id = dataset.contents[image].image_id
            key = image_id, self._labels[image], uses_targets and dataset.source.entries[image].target
            if image_id in self._axes.trained_on:
                self._trained_on += 1
            elif key in self._seen:
                self._merged += 1
            else:
                self._seen.add(key)
                self._eligible[image] = True
        self._faults |= {image: ("read", dataset.unreadable[image]) for image in images if image in dataset.unreadable}
        return [image for image in images if self._eligible[image]]

    def _keep_correct(self, images: list[int], predictions: Predictions) -> None:
        """Rules out the images that a model gets wrong, and notes the predictions that it lacks to tell."""
        axes, models = self._axes, self._axes.correct_on
        if not (models and images):
            return
        predicted, confidence, lacking, failures = predictions.top_classes(self._dataset, models, images)
        labels = np.array([self._dataset.labels[model.name][images] for model in models])
        correct = (predicted == labels) & (confidence >= (axes.min_confidence or 0))
        self._eligible |= dict(zip(images, (correct | (predicted == UNKNOWN)).all(axis=0).tolist(), strict=True))
        self._lacking += lacking
        self._faults |= {image: ("predict", message) for image, message in failures.items()}
        # Checked early, since a broken model would cost a scan of the whole set and pass on what it selects.
        if len(self._classified) < LEAST_IMAGES_TO_CHECK:
            check_accuracy(axes, predictions, models, self._classified + images)
            self._classified += sorted(set(images) - {request.image for request in lacking})
