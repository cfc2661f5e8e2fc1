"""Queues of probe tasks, one for each resident observer."""

import functools
from collections.abc import Iterator

import numpy as np
import polars as pl

from sweep.attacks.goals import Goal
from sweep.driver.queues import Queue
from sweep.driver.recorder import Cell, Recorder
from sweep.engine.messages import Failure, Lane, Measured, ProbeTask, Task
from sweep.errors import describe
from sweep.planning.study import Study
from sweep.store.layout import Layout
from sweep.store.stored_images import read_images

_MISSING = "its adversarial image is missing from the store"


class ProbeWork:
    def __init__(self, study: Study, layout: Layout, recorder: Recorder) -> None:
        self._study, self._layout, self._recorder = study, layout, recorder
        self._clean = functools.lru_cache(256)(lambda model, entry: study.clean_image(study.models[model], entry))
        self._image = functools.lru_cache(8)(self._read_image)

    def queues(self, missing: pl.DataFrame) -> list[Queue]:
        residents = pl.Series([viewing.resident for viewing in self._study.viewings], dtype=pl.String)
        missing = missing.with_columns(resident=residents.gather(missing["viewing"]))
        return [self._queue(own) for own in missing.partition_by("resident")]

    def _queue(self, parts: pl.DataFrame) -> Queue:
        running: dict[str, Cell] = {}

        def tasks() -> Iterator[Task | Failure]:
            by_attack = parts.rows_by_key("attack_id", named=True)
            baselines = by_attack.pop(None, [])
            yield from (self._task(part, None, running) for part in baselines)
            for attack_id, image in read_images(self._layout, "adversarial_images", list(by_attack)):
                yield from (self._task(part, image.transpose(2, 0, 1), running) for part in by_attack.pop(attack_id))
            for part in (part for own in by_attack.values() for part in own):
                yield Failure(self._key(part, running), _MISSING)

        def record(result: Measured | Failure) -> None:
            part = running.pop(result.key)
            self._recorder.measurement(part | {"model": self._study.viewings[part["viewing"]].observer.name}, result)

        return Queue(Lane(parts["resident"][0]), tasks(), len(parts), record, int(parts["passes"].sum()))

    def _task(self, part: Cell, adversarial: np.ndarray | None, running: dict[str, Cell]) -> Task | Failure:
        key, viewing = self._key(part, running), self._study.viewings[part["viewing"]]
        try:
            clean = self._clean(viewing.subject.name, part["entry"])
        except Exception as error:  # It was readable when the job was planned.
            return Failure(key, describe(error))
        second = None
        if (
            adversarial is not None
            and part["second_attack_id"]
            and (second := self._image(part["second_attack_id"])) is None
        ):
            return Failure(key, _MISSING)
        goal, seed = Goal(part["label"], part["target"]), self._study.job.file.seed
        return ProbeTask(key, clean, adversarial, goal, viewing.probe, part["part"], seed, second)

    def _read_image(self, attack_id: str) -> np.ndarray | None:
        found = read_images(self._layout, "adversarial_images", [attack_id])
        return next((image.transpose(2, 0, 1) for _, image in found), None)

    @staticmethod
    def _key(part: Cell, running: dict[str, Cell]) -> str:
        running[key := f"{part['probe_id']} {part['part']}"] = part
        return key
