"""Clean predictions, each computed once per model, image and defense."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from sweep.defenses.base import Defense, NoDefense
from sweep.errors import InputError
from sweep.planning import ids
from sweep.planning.study import Study, prediction_ids
from sweep.planning.subjects import Subject
from sweep.store.clean import LEAST_IMAGES_TO_CHECK, is_near_chance

UNKNOWN, FAILED = -1, -2
_UNDEFENDED = NoDefense()


@dataclass(frozen=True)
class Wanted:
    """One clean image that a model has yet to classify under some defenses."""

    subject: Subject
    image: int
    clean_id: str
    defenses: dict[str, Defense]  # by prediction id


class Predictions:
    def __init__(self, study: Study, stored: pl.LazyFrame) -> None:
        self.study = study
        self.compute: Callable[[list[Wanted]], None] | None = None  # absent while only planning
        own = stored.filter(pl.col("model_id").is_in([subject.model_id for subject in study.judges]))
        rows = own.select("prediction_id", "predicted", "confidence").collect().iter_rows()
        self.known: dict[str, tuple[int, float]] = {key: (predicted, confidence) for key, predicted, confidence in rows}
        self.failures: dict[str, str] = {}

    def request(self, wanted: list[Wanted]) -> None:
        if wanted and self.compute:
            self.compute(wanted)

    def lacks(self, key: str) -> bool:
        return key not in self.known and key not in self.failures

    def failure(self, subject: Subject, image: int) -> str:
        key = ids.text(prediction_ids(subject, self.study.clean_ids(subject, [image]), NoDefense())).item()
        return f"{subject.name}: {self.failures[key]}"

    def top_classes(
        self, subjects: Sequence[Subject], images: list[int], defense: Defense = _UNDEFENDED
    ) -> tuple[np.ndarray, np.ndarray]:
        """Top class (or UNKNOWN, or FAILED) and confidence, as [subjects, images]."""
        keys, wanted = [], {}
        for subject in subjects:
            clean_ids = self.study.clean_ids(subject, images)
            keys.append(ids.text(prediction_ids(subject, clean_ids, defense)).to_list())
            for image, clean_id, key in zip(images, ids.text(clean_ids), keys[-1], strict=True):
                if self.lacks(key):
                    wanted[key] = Wanted(subject, image, clean_id, {key: defense})
        self.request(list(wanted.values()))
        answers = [self.known.get(key, (FAILED if key in self.failures else UNKNOWN, 0)) for row in keys for key in row]
        table = np.array(answers).reshape(len(subjects), len(images), 2)
        return table[..., 0].astype(np.int64), table[..., 1]

    def check_accuracy(self, subjects: Sequence[Subject], images: list[int]) -> None:
        """A model that is wired up wrongly looks fragile, and every figure about it would be worthless."""
        for subject, predicted in zip(subjects, self.top_classes(subjects, images)[0], strict=True):
            total = int((predicted >= 0).sum())
            if subject.labels is None or not subject.block.check_accuracy or total < LEAST_IMAGES_TO_CHECK:
                continue
            right, classes = int((predicted == subject.labels[images]).sum()), subject.model.card.class_count
            if pl.select(is_near_chance(pl.lit(right), pl.lit(total), pl.lit(classes))).item():
                raise InputError(
                    f"{self.study.job.origin}: {subject.name} gets {right} of {total} clean images right, which is "
                    f"near chance ({1 / classes:.1%}). Likely causes: normalisation (mean and std) is missing or "
                    "applied twice; the labels are not in the model's class order, or start at 1; the weights are "
                    "wrong or absent, or trained too briefly; the size is wrong. Set check_accuracy = false on the "
                    "model to run anyway"
                )
