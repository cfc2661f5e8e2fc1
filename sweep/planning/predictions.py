"""The predictions for clean images that are known, and requests for those that are not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from sweep.defenses.base import Defense, NoDefense
from sweep.errors import InputError
from sweep.models.model import Model
from sweep.planning import ids
from sweep.planning.axes import Axes
from sweep.planning.datasets import Dataset
from sweep.store.clean import LEAST_IMAGES_TO_CHECK, is_near_chance
from sweep.store.layout import Layout
from sweep.store.parts import scan

UNKNOWN, FAILED = -1, -2
_UNDEFENDED = NoDefense()


@dataclass(frozen=True)
class PredictionRequest:
    """One clean image that a model has yet to classify, under one or more defenses."""

    model: Model
    image: int
    clean_id: str
    defenses: dict[str, Defense]  # by prediction id


class TopClasses(NamedTuple):
    """What some models say of some images. The arrays are [models, images]."""

    predicted: np.ndarray  # a class, or UNKNOWN, or FAILED
    confidence: np.ndarray
    lacking: list[PredictionRequest]  # for the unknown ones
    failures: dict[int, str]  # by image, for the failed ones


class Predictions:
    """Clean predictions by id. Planning only reads them, and the driver adds those that the workers make."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[int, float]] = {}  # the top class and its confidence
        self.failures: dict[str, str] = {}

    def load(self, layout: Layout, models: Sequence[Model]) -> Self:
        """Adds the predictions that a store has for these models."""
        stored = scan(layout, "predictions").filter(pl.col("model_id").is_in([each.id for each in models]))
        rows = stored.select("prediction_id", "predicted", "confidence").collect().iter_rows()
        self.known |= {key: (predicted, confidence) for key, predicted, confidence in rows}
        return self

    def top_classes(
        self, dataset: Dataset, models: Sequence[Model], images: list[int], defense: Defense = _UNDEFENDED
    ) -> TopClasses:
        answers, lacking, failures = [], [], {}
        for model in models:
            clean_ids = dataset.clean_ids(model, images)
            keys = ids.text(prediction_ids(model, clean_ids, defense))
            for image, clean_id, key in zip(images, ids.text(clean_ids), keys, strict=True):
                answers.append(answer := self.known.get(key, (FAILED if key in self.failures else UNKNOWN, 0)))
                if answer[0] == FAILED:
                    failures[image] = f"{model.name}: {self.failures[key]}"
                elif answer[0] == UNKNOWN:
                    lacking.append(PredictionRequest(model, image, clean_id, {key: defense}))
        table = np.array(answers).reshape(len(models), len(images), 2)
        return TopClasses(table[..., 0].astype(np.int64), table[..., 1], lacking, failures)


def prediction_ids(model: Model, clean_ids: np.ndarray, defense: Defense) -> np.ndarray:
    return ids.combine(ids.parse([model.id]), clean_ids, ids.of(*defense.identity()))


def check_accuracy(axes: Axes, predictions: Predictions, models: Sequence[Model], images: list[int]) -> None:
    """Refuses a model whose clean accuracy is near chance. It would look fragile, and its figures be worthless."""
    dataset = axes.dataset
    for model, predicted in zip(models, predictions.top_classes(dataset, models, images).predicted, strict=True):
        total = int((predicted >= 0).sum())
        if not dataset.labelled or model.name not in axes.checked or total < LEAST_IMAGES_TO_CHECK:
            continue
        right, classes = int((predicted == dataset.labels[model.name][images]).sum()), model.card.class_count
        if pl.select(is_near_chance(pl.lit(right), pl.lit(total), pl.lit(classes))).item():
            raise InputError(
                f"{dataset.origin}: {model.name} gets {right} of {total} clean images right, which is "
                f"near chance ({1 / classes:.1%}). Likely causes: normalisation (mean and std) is missing or "
                "applied twice; the labels are not in the model's class order, or start at 1; the weights are "
                "wrong or absent, or trained too briefly; the size is wrong. Set check_accuracy = false on the "
                "model to run anyway"
            )
