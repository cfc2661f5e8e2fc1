"""Turns what workers report into the store's rows. A result finds what it belongs to by its key."""

import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from sweep.attacks.goals import Goal
from sweep.defenses.base import Defense
from sweep.driver.progress import Progress
from sweep.engine.messages import Failure, Measured, Outcome
from sweep.images.packing import pack_image
from sweep.models.model import Model
from sweep.planning.predictions import PredictionRequest, Predictions
from sweep.store.reduced import IDS, reduced_id
from sweep.store.stored_images import image_ids
from sweep.store.tables import CELL
from sweep.store.writer import Writer

Row = dict[str, Any]
# The columns that come from an attack's run. The rows that judge its image under several defenses share them.
RUN_COLUMNS = "stop_reason", "stage", "queries", "steps", "seconds", "backend", "precision", "device", "zero_gradients"
_JUDGED = ("success", "predicted", "confidence", "p_label", "p_target", "defended_noise_rate")
_PREDICTED = ("predicted", "confidence", "top5", "repeatable")
_IN_ERRORS = ("task_id", "model", "image", "attack", "defense")


class GridCell(NamedTuple):
    """One row of a `Grid`, whose docstring explains the fields that are named as its columns."""

    stored: tuple[Any, ...]  # the values of the store's `CELL` columns
    model: Model  # that classifies its image, behind `defense`
    defense: Defense
    goal: Goal
    task_id: str
    attack_id: str
    clean_id: str
    prediction_id: str
    baseline_id: str
    attack_index: int
    image_index: int
    start_index: int | None
    draw_seed: int
    precision_asked: str

    def as_run_in(self, precision: str) -> "GridCell":
        """Gives the cell with the ids that its rows get."""
        if self.precision_asked != "auto" or precision == "float32":
            return self
        columns = zip(CELL, self.stored, strict=True)
        stored = tuple(reduced_id(value) if name in IDS and value else value for name, value in columns)
        return self._replace(stored=stored, task_id=reduced_id(self.task_id), attack_id=reduced_id(self.attack_id))


@dataclass(frozen=True)
class Attacked:
    """The cells that judge one adversarial image. If its attack is still to run, the first is what that queries."""

    cells: list[GridCell]
    stored_run: Row | None = None  # its `RUN_COLUMNS`, if it ran earlier
    taken: np.ndarray | None = None  # the image, if that was crafted for another model and is yet to be stored for this


class ProbePart(NamedTuple):
    """One row of `ProbePlan.missing`, with its observer's name."""

    probe_id: str
    probe: str
    part: int
    setup: int
    attack_id: str | None  # None for a baseline
    second_attack_id: str | None
    image: str
    image_index: int
    label: int
    target: int | None
    observer: str


class Recorder:
    """Writes the rows of one run. Whoever queues a task puts what it is for in `awaited`, under the task's key."""

    def __init__(self, writer: Writer, progress: Progress) -> None:
        self.run_id, self.errors, self.predictions = uuid.uuid4().hex, 0, Predictions()
        self.awaited: dict[str, PredictionRequest | Attacked | ProbePart] = {}
        self.clean_ids = set(image_ids(writer.layout, "clean_images").to_series())  # of the images that are stored
        self._writer, self._progress = writer, progress
        self._params = functools.cache(lambda defense: defense.canonical())

    def record(self, result: Any) -> None:
        """Takes a task's result, or its Failure."""
        match self.awaited.pop(result.key):
            case Attacked() as attacked:
                self._outcome(attacked, result)
            case PredictionRequest() as request:
                self._prediction(request, result)
            case ProbePart() as part:
                self._measurement(part, result)

    def clean_image(self, clean_id: str, image: np.ndarray) -> None:
        if clean_id not in self.clean_ids:
            self.clean_ids.add(clean_id)
            self._writer.add({"clean_images": [{"clean_id": clean_id, **pack_image(image)}]})

    def not_attacked(self, cells: Sequence[GridCell], status: str, search: Row | None = None) -> None:
        """Records cells that have no adversarial image. `search` has the `RUN_COLUMNS` of a vain search for a start."""
        facts = {"status": status, "queries": 0, "steps": 0, "seconds": 0.0, **(search or {})}
        finished = cells[0].attack_id if search else None
        self._writer.add({"results": [self._row(cell, facts) for cell in cells]}, finished=finished)
        self._progress.done += len(cells)

    def failed(self, cells: Sequence[GridCell], stage: str, message: str) -> None:
        for row in (dict(zip(CELL, cell.stored, strict=True)) for cell in cells):
            self.error(stage, message, **{name: row[name] for name in _IN_ERRORS})
        self._progress.failed += len(cells)

    def error(self, stage: str, message: str, **where: str) -> None:
        """Adds a row to `errors`. `where` has the columns that say what failed, such as `image`."""
        facts = {"run_id": self.run_id, "job": self._progress.job, "stage": stage, "message": message}
        self._writer.add({"errors": [{**where, **facts, "time": datetime.now(UTC)}]})
        self.errors += 1

    def _prediction(self, request: PredictionRequest, result: Outcome | Failure) -> None:
        verdicts = result.verdicts if isinstance(result, Outcome) else [result] * len(request.defenses)
        rows = []
        for (key, defense), verdict in zip(request.defenses.items(), verdicts, strict=True):
            if isinstance(verdict, Failure):
                self.predictions.failures[key] = verdict.message
                continue
            self.predictions.known[key] = verdict.predicted, verdict.confidence
            row = {"prediction_id": key, "model_id": request.model.card.model_id, "clean_id": request.clean_id}
            row |= {"defense": defense.name, "defense_params": self._params(defense)}
            rows.append(row | {name: getattr(verdict, name) for name in _PREDICTED})
        self._writer.add({"predictions": rows})

    def _outcome(self, attacked: Attacked, result: Outcome | Failure) -> None:
        cells, stored_run, taken = attacked.cells, attacked.stored_run, attacked.taken
        if (
            isinstance(result, Outcome)
            and (result.run or taken is not None)
            and isinstance(result.verdicts[0], Failure)
        ):
            result = result.verdicts[0]
        if isinstance(result, Failure):
            self.failed(cells, "judge" if stored_run else "attack", result.message)
            return
        rows: dict[str, list[Row]] = {"results": []}
        facts = {"status": "ok", "device": result.device, **result.noise, **(stored_run or {})}
        if taken is not None:
            facts["seconds"] = 0.0
            rows["adversarial_images"] = [{"attack_id": cells[0].attack_id, **pack_image(taken)}]
        if run := result.run:
            facts |= {name: getattr(run, name) for name in RUN_COLUMNS if name != "device"}
            cells = [cell.as_run_in(run.precision) for cell in cells]
            if run.stop_reason == "no_start":
                self.not_attacked(cells, "no_start", {name: facts[name] for name in RUN_COLUMNS})
                return
            rows["adversarial_images"] = [{"attack_id": cells[0].attack_id, **(result.image or {})}]
            rows["traces"] = [
                {"attack_id": cells[0].attack_id, "queries": int(queries), "score": score, "met": bool(met)}
                | ({"l2": l2, "linf": linf} if linf else {})
                for queries, score, met, l2, linf in run.trace.tolist()
            ]
        for cell, verdict in zip(cells, result.verdicts, strict=True):
            if isinstance(verdict, Failure):
                self.failed([cell], "judge", verdict.message)
            else:
                rows["results"].append(self._row(cell, facts | {name: getattr(verdict, name) for name in _JUDGED}))
        self._writer.add(rows, finished=result.key if run else None)
        self._progress.done += len(rows["results"])

    def _measurement(self, part: ProbePart, result: Measured | Failure) -> None:
        if isinstance(result, Failure):
            self.error("probe", result.message, model=part.observer, image=part.image)
            self._progress.failed += 1
            return
        names = {"probe_id": part.probe_id, "part": part.part}
        cost = {"passes": result.passes, "seconds": result.seconds, "backend": result.backend}
        views = {**names, "probe": part.probe, **result.columns}
        self._writer.add({"measurements": [views], "probe_parts": [names | cost]})
        self._progress.done += 1

    def _row(self, cell: GridCell, facts: Row) -> Row:
        clean_predicted = self.predictions.known[cell.prediction_id][0]
        return dict(zip(CELL, cell.stored, strict=True), **facts, clean_predicted=clean_predicted)
