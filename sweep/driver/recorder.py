"""Turns what workers report into the store's rows."""

import dataclasses
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from sweep.driver.progress import Progress
from sweep.engine.messages import Failure, Measured, Outcome
from sweep.errors import describe
from sweep.kernels.execution import PRECISION
from sweep.planning.predictions import Predictions, Wanted
from sweep.store.stored_images import image_ids
from sweep.store.tables import pack_image
from sweep.store.writer import Writer

Cell = dict[str, Any]
# What the rows that judge one adversarial image have in common.
RUN_COLUMNS = ("stop_reason", "queries", "steps", "seconds", "backend", "device", "zero_gradients")


class Recorder:
    predictions: Predictions  # of the study that is being run

    def __init__(self, writer: Writer, progress: Progress) -> None:
        self.run_id = uuid.uuid4().hex
        self.errors = 0
        self._writer, self._progress = writer, progress
        self._clean_ids = set(image_ids(writer.layout, "clean_images").to_series())

    def prediction(self, wanted: Wanted, result: Outcome | Failure) -> None:
        verdicts = result.verdicts if isinstance(result, Outcome) else [result] * len(wanted.defenses)
        rows = []
        for (key, defense), verdict in zip(wanted.defenses.items(), verdicts, strict=True):
            if isinstance(verdict, Failure):
                self.predictions.failures[key] = verdict.message
                continue
            self.predictions.known[key] = verdict.predicted, verdict.confidence
            names = {"prediction_id": key, "model_id": wanted.subject.model_id, "clean_id": wanted.clean_id}
            rows.append({**names, "defense": defense.name, "defense_params": defense.canonical(), **vars(verdict)})
        self._writer.add({"predictions": rows})

    def clean_image(self, clean_id: str, image: np.ndarray) -> None:
        if clean_id not in self._clean_ids:
            self._clean_ids.add(clean_id)
            self._writer.add({"clean_images": [{"clean_id": clean_id, **pack_image(image)}]})

    def clean_image_of(self, cell: Cell) -> bool:
        """Stores a cell's clean image if that is new. If it cannot be read, the cell fails and this gives False."""
        if cell["clean_id"] not in self._clean_ids:
            study = self.predictions.study
            try:
                image = study.clean_image(study.judges[cell["subject"]], cell["entry"])
            except Exception as error:  # It was readable when the job was planned.
                self.failed([cell], "read", describe(error))
                return False
            self.clean_image(cell["clean_id"], image)
        return True

    def not_attacked(self, cells: Sequence[Cell], status: str, spent: Cell | None = None) -> None:
        """`spent` is what the search for a start took."""
        if not (cells := list(filter(self.clean_image_of, cells))):
            return
        facts = {"status": status, "queries": 0, "steps": 0, "seconds": 0.0, **(spent or {})}
        finished = cells[0]["attack_id"] if spent else None
        self._writer.add({"results": [self._row(cell, facts) for cell in cells]}, finished=finished)
        self._progress.done += len(cells)

    def outcome(self, cells: Sequence[Cell], result: Outcome | Failure, stored_run: Cell | None = None) -> None:
        """`cells` share an attack. It ran just now, and then the first is what it faced; or it is `stored_run`."""
        if isinstance(result, Outcome) and result.run and isinstance(result.verdicts[0], Failure):
            result = result.verdicts[0]
        if isinstance(result, Failure):
            self.failed(cells, "judge" if stored_run else "attack", result.message)
            return
        rows: dict[str, list[dict[str, Any]]] = {"results": []}
        facts = {"status": "ok", "precision": PRECISION, "device": result.device, **result.noise, **(stored_run or {})}
        if run := result.run:
            facts |= {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
            if run.stop_reason == "no_start":
                self.not_attacked(cells, "no_start", {name: facts[name] for name in RUN_COLUMNS})
                return
            rows["adversarial_images"] = [{"attack_id": result.key, **pack_image(run.adversarial)}]
            rows["traces"] = [
                {"attack_id": result.key, "queries": int(queries), "score": score, "met": bool(met)}
                | ({"l2": l2, "linf": linf} if linf else {})
                for queries, score, met, l2, linf in run.trace.tolist()
            ]
        for cell, verdict in zip(cells, result.verdicts, strict=True):
            if isinstance(verdict, Failure):
                self.failed([cell], "judge", verdict.message)
            else:
                rows["results"].append(self._row(cell, facts | vars(verdict)))
        self._writer.add(rows, finished=result.key if run else None)
        self._progress.done += len(rows["results"])

    def measurement(self, part: Cell, result: Measured | Failure) -> None:
        if isinstance(result, Failure):
            self.failed([part], "probe", result.message)
            return
        block = {"probe_id": part["probe_id"], "probe": part["probe"], "part": part["part"], **result.columns}
        self._writer.add({"measurements": [block], "probe_parts": [part | vars(result)]})
        self._progress.done += 1

    def failed(self, cells: Sequence[Cell], stage: str, message: str) -> None:
        facts = {"run_id": self.run_id, "job": self._progress.job, "stage": stage, "message": message}
        self._writer.add({"errors": [{**cell, **facts, "time": datetime.now(UTC)} for cell in cells]})
        self.errors += len(cells)
        self._progress.failed += sum("task_id" in cell or "part" in cell for cell in cells)

    def _row(self, cell: Cell, facts: Cell) -> Cell:
        return {**cell, **facts, "clean_predicted": self.predictions.known[cell["prediction_id"]][0]}
