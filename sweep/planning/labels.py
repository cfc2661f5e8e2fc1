"""A set's labels as one model's class indices."""

import contextlib
from collections.abc import Sequence

import numpy as np

from sweep.errors import InputError, located
from sweep.images.source import Source
from sweep.models.classes import Classes
from sweep.planning.targets import NONE

_SAME_LIST = 0.95


def resolve_labels(
    source: Source, classes: Classes, only: Sequence[str | int], key: str = "images.classes"
) -> tuple[np.ndarray, np.ndarray]:
    """Gives every image's label, and the same with NONE outside the classes in `only`, if that names any."""
    names = source.class_names
    by_name = bool(classes.names) and not _is_the_same_list(names, classes)

    def index_of(label: str | int) -> int:
        return classes.index(names[label] if by_name and isinstance(label, int) and 0 <= label < len(names) else label)

    with located(key):
        wanted = {index_of(names.index(each)) if each in names else classes.index(each): each for each in only}
    indices: dict[object, int] = {}
    for entry in source.entries:
        if entry.label is not None and entry.label not in indices:
            with located(f"the label of image {entry.name}"):
                indices[entry.label] = index_of(entry.label)
    if absent := [given for index, given in wanted.items() if index not in indices.values()]:
        raise InputError(f"{key}: no image has the class {absent[0]!r}")
    labels = np.array([indices[entry.label] for entry in source.entries])
    return labels, np.where(np.isin(labels, list(wanted)), labels, NONE) if wanted else labels


def _is_the_same_list(names: Sequence[str], classes: Classes) -> bool:
    """Tells whether a set's classes are the model's, in order. A few may be spelt differently, as in ImageNet."""
    places = []
    for place, name in enumerate(names):
        with contextlib.suppress(InputError):
            places.append(classes.index(name) == place)
    return len(names) == classes.count and all(places) and len(places) >= _SAME_LIST * len(names)
