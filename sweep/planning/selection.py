"""Which images a job attacks. Only as many are decoded and classified as it takes to decide."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from sweep.errors import InputError
from sweep.planning.predictions import FAILED, UNKNOWN, Predictions
from sweep.planning.study import Study
from sweep.store.clean import LEAST_IMAGES_TO_CHECK


@dataclass(frozen=True)
class Selection:
    images: list[int]
    merged: int  # files left out because an earlier one has the same pixels and label
    trained_on: int  # images left out because a model is trained on them
    faults: dict[int, tuple[str, str]]  # images left out because of an error: its stage and message
    settled: bool  # false if predictions that decide it are still missing
    asked: int | None  # `images.count`

    @property
    def shortfall(self) -> str | None:
        """A sentence for the user, if there are fewer images than were asked for."""
        if self.asked and len(self.images) < self.asked:
            at_most = "" if self.settled else "at most "
            return f"{self.asked:,} images were asked for, and only {at_most}{len(self.images):,} qualify"
        return None


def select_images(study: Study, predictions: Predictions) -> Selection:
    """Takes each class's first eligible image, then each class's second, and so on, so a larger count only adds.

    It assumes that unseen images are eligible, examines those that it would then take, and repeats.
    """
    labels = study.subjects[0].labels
    by_class: dict[int, list[int]] = defaultdict(list)
    for index, label in enumerate([0] * len(study.source.entries) if labels is None else labels.tolist()):
        if label >= 0:
            by_class[label].append(index)
    eligibility = _Eligibility(study, predictions)
    count = study.images.count and min(study.images.count, len(study.source.entries))

    def ranked(label: int) -> Iterator[tuple[int, int, int]]:
        hopeful = (index for index in by_class[label] if eligibility.verdicts.get(index, True))
        return ((rank, label, index) for rank, index in enumerate(hopeful))

    while True:
        chosen = [index for _, _, index in islice(heapq.merge(*map(ranked, by_class)), count)]
        if not (unseen := [index for index in chosen if index not in eligibility.verdicts]):
            break
        eligibility.examine(sorted(unseen))
    study.source.save_digests()
    if not chosen and eligibility.trained_on:
        raise InputError(
            f"{study.job.origin}: images: none is left once those that are also in train_images are dropped"
        )
    if not chosen:
        raise InputError(f"{study.job.origin}: images.select: no image is readable and correct on every chosen model")
    left_out = eligibility.merged, eligibility.trained_on, eligibility.faults
    return Selection(chosen, *left_out, eligibility.settled, study.images.count)


class _Eligibility:
    def __init__(self, study: Study, predictions: Predictions) -> None:
        self._study, self._predictions = study, predictions
        self._judges = [subject for subject in study.subjects if subject.name in study.job.select_models]
        self._uses_targets = any(choice.target == "manifest" for choice in study.job.attacks)
        self._seen: set[tuple[object, ...]] = set()
        self._distinct: list[int] = []
        self.faults: dict[int, tuple[str, str]] = {}
        self.verdicts: dict[int, bool] = {}
        self.merged = self.trained_on = 0
        self.settled = True

    def examine(self, images: list[int]) -> None:
        study = self._study
        self.verdicts |= dict.fromkeys(images, False)
        study.read_ahead(images)
        fresh = [index for index in images if self._is_new(index)]
        passes = np.ones(len(fresh), dtype=bool)
        if study.images.select == "correct-on-all" and fresh:
            predicted, confidence = self._predictions.top_classes(self._judges, fresh)
            labels = np.array([subject.labels[fresh] for subject in self._judges if subject.labels is not None])
            correct = (predicted == labels) & (confidence >= (study.images.min_confidence or 0))
            passes = (correct | (predicted == UNKNOWN)).all(axis=0)
            self.settled &= not (predicted == UNKNOWN).any()
            for judge, column in np.argwhere(predicted == FAILED):
                self.faults[fresh[column]] = "predict", self._predictions.failure(self._judges[judge], fresh[column])
            # Checked early, since a broken model would cost a scan of the whole set and pass on what it selects.
            if len(self._distinct) < LEAST_IMAGES_TO_CHECK:
                self._distinct += fresh
                self._predictions.check_accuracy(self._judges, self._distinct)
        self.verdicts |= dict(zip(fresh, passes.tolist(), strict=True))

    def _is_new(self, index: int) -> bool:
        study = self._study
        if (content := study.read(index)) is None:
            self.faults[index] = "read", study.unreadable[index]
            return False
        if content.image_id in study.trained_on:
            self.trained_on += 1
            return False
        labels, target = study.subjects[0].labels, study.source.entries[index].target
        key = content.image_id, None if labels is None else labels[index], self._uses_targets and target
        is_new = key not in self._seen
        self._seen.add(key)
        self.merged += not is_new
        return is_new
