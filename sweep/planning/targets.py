"""An attack's `target`, resolved against one model's classes."""

import numpy as np

from sweep.errors import InputError, located
from sweep.images.source import Entry
from sweep.job.schema import Target
from sweep.models.classes import Classes

NONE = -1


class Targets:
    def __init__(self, given: Target | None, classes: Classes, entries: list[Entry], labels: np.ndarray | None) -> None:
        self._given, self._classes = given, classes
        self._by_label = np.full(classes.count, NONE)
        self._by_image = np.full(len(entries) if given == "manifest" else 0, NONE)
        self.goal = "untargeted" if given is None else "pairs" if isinstance(given, dict) else str(given)
        if given == "manifest":
            for index, entry in enumerate(entries):
                if labels is None or labels[index] != NONE:
                    with located(f"image {entry.name}"):
                        if entry.target is None:
                            raise InputError("it has no value in a manifest's target column")
                        self._by_image[index] = classes.index(entry.target)
        elif isinstance(given, dict):
            for label, target in given.items():
                self._by_label[classes.index(label)] = classes.index(target)
        elif given is not None and given != "random":
            self._by_label[:] = index = classes.index(given)
            self.goal = f"class {index}"

    def resolve(self, images: np.ndarray, labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Gives a target for each row, or NONE. `draws` has two random words a row. An unknown label is NONE."""
        count = self._classes.count
        if self._given == "random":
            # The label matters only on a clash, so models that disagree about an unlabelled image share a target.
            first, second = (draws % np.array([count, count - 1], dtype=np.uint64)).astype(np.int64).T
            return np.where(first != labels, first, (labels + 1 + second) % count)
        if self._given == "manifest":
            return self._by_image[images]
        targets = self._by_label[labels]
        if isinstance(self._given, dict) and len(unpaired := labels[(targets == NONE) & (labels != NONE)]):
            label = self._classes.names[unpaired[0]] if self._classes.names else int(unpaired[0])
            raise InputError(f"the table has no target for {label!r}; add one, or limit the job with images.classes")
        return targets
