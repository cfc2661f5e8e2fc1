"""Queues of probe tasks, one for each observer."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from sweep.attacks.goals import Goal
from sweep.driver.clean_images import CleanImages
from sweep.driver.queues import Queue
from sweep.driver.recorder import ProbePart, Recorder
from sweep.driver.work import MISSING_IMAGE, adversarial_images
from sweep.engine.messages import Failure, Lane, ProbeTask, Task
from sweep.errors import describe
from sweep.planning.study import Study
from sweep.store.layout import Layout


class ProbeWork:
    """Makes the queues for the parts of probes that are missing."""

    def __init__(self, study: Study, layout: Layout, recorder: Recorder, images: CleanImages) -> None:
        self._setups, self._layout, self._recorder = study.probes, layout, recorder
        self._clean_image = functools.partial(images.get, study.dataset)
        self._second_image = functools.lru_cache(8)(lambda key: dict(adversarial_images(layout, [key]))[key])

    def queues(self, missing: pl.DataFrame) -> list[Queue]:
        observers = pl.DataFrame([{"key": each.observer_key, "observer": each.observer.name} for each in self._setups])
        return [
            Queue(Lane(own["key"][0]), self._tasks(own), len(own), self._recorder.record, int(own["passes"].sum()))
            for own in missing.hstack(observers[missing["setup"]]).partition_by("key")
        ]

    def _tasks(self, frame: pl.DataFrame) -> Iterator[Task | Failure]:
        by_attack: dict[str, list[ProbePart]] = defaultdict(list)
        for part in map(ProbePart._make, frame.select(ProbePart._fields).iter_rows()):
            if part.attack_id is None:
                yield self._task(part, None)
            else:
                by_attack[part.attack_id].append(part)
        for attack_id, image in adversarial_images(self._layout, list(by_attack)):
            yield from (self._task(part, image) for part in by_attack[attack_id])

    def _task(self, part: ProbePart, adversarial: np.ndarray | None) -> Task | Failure:
        key, setup = f"{part.probe_id} {part.part}", self._setups[part.setup]
        self._recorder.awaited[key] = part
        try:
            clean = self._clean_image(setup.model, part.image_index)
        except Exception as error:  # It was readable when the job was planned.
            return Failure(key, describe(error))
        second = self._second_image(part.second_attack_id) if part.attack_id and part.second_attack_id else None
        if part.attack_id and (adversarial is None or (part.second_attack_id and second is None)):
            return Failure(key, MISSING_IMAGE)
        goal = Goal(part.label, part.target)
        return ProbeTask(key, clean, adversarial, goal, setup.probe, part.part, setup.seed, second)
