"""Where a targeted label-only attack starts: the first image of the target class that the model puts in that class."""

import numpy as np

from sweep.defenses.base import Defense
from sweep.models.model import Model
from sweep.planning.datasets import Dataset
from sweep.planning.predictions import UNKNOWN, PredictionRequest, Predictions
from sweep.planning.targets import NONE

_MOST_CANDIDATES = 100


class Starts:
    """Finds start images for one model behind one defense, and collects the predictions that it lacks for that."""

    def __init__(
        self, dataset: Dataset, predictions: Predictions, model: Model, defense: Defense, selected: dict[int, int]
    ) -> None:
        """`selected` has each selected image's label."""
        self._dataset, self._predictions, self.model, self.defense = dataset, predictions, model, defense
        # In a labelled set every image is a candidate, selected or not, so a larger `count` changes no cell's start.
        self._labels = dataset.all_labels.get(model.name, np.array(list(selected.values())))
        self._images = np.arange(len(self._labels)) if dataset.labelled else np.array(list(selected))
        self.lacking: list[PredictionRequest] = []

    def of(self, targets: np.ndarray, tau: float | None) -> np.ndarray:
        """Gives an image for each target, or NONE."""
        distinct, inverse = np.unique(targets, return_inverse=True)
        found = dict.fromkeys(distinct.tolist(), NONE)
        candidates = {target: self._images[self._labels == target][:_MOST_CANDIDATES] for target in found}
        # In blocks of 1, 2, 4, ..., since the first nearly always serves, and each request costs the driver a new plan.
        for size in (2**power for power in range(_MOST_CANDIDATES.bit_length())):
            wanted = [target for target, image in found.items() if image == NONE != target]
            trying = {
                image: target for target in wanted for image in candidates[target][size - 1 : 2 * size - 1].tolist()
            }
            images = self._dataset.readable(list(trying))
            answers = self._predictions.top_classes(self._dataset, [self.model], images, self.defense)
            undecided = set()
            for image, predicted, confidence in zip(images, answers.predicted[0], answers.confidence[0], strict=True):
                is_start = predicted == (target := trying[image]) and confidence >= (tau or 0)
                if found[target] == NONE and (is_start or predicted == UNKNOWN):
                    found[target] = image
                    undecided |= set() if is_start else {target}
            self.lacking += [request for request in answers.lacking if trying[request.image] in undecided]
        return np.array(list(found.values()))[inverse]
