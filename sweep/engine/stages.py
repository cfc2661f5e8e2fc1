"""A cell's way through the stages of its attack. An attack that is no ensemble is a single stage."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from sweep.attacks.base import AttackKind, Stop
from sweep.attacks.ensemble import Ensemble, Stage, StageResult
from sweep.engine.ledger import UNLIMITED
from sweep.engine.messages import AttackRun, AttackTask
from sweep.kernels.backends import FLOAT32
from sweep.kernels.draws import Draws

Arrays = dict[str, np.ndarray]
# A snapshot from before the last fallback may come from a back end that was given up.
_AFTER_FALLBACK = "after_fallback"
_RAN_IN = "ran in "
MERIT = "merit"  # among a stage's findings: what ranks its image, where its highest score cannot


class StagedCell:
    """The stage that a cell is in, and the results of those before it."""

    def __init__(self, kind: type[AttackKind], task: AttackTask, precision: str, fallen_back: int) -> None:
        self.task, self.kind, self.stage_task = task, kind.for_settings(task.settings), task
        self._fallen_back, self._asked = fallen_back, precision
        self.precision = FLOAT32  # until it is told something in another
        self._finished: list[tuple[AttackRun, Arrays]] = []
        self.is_ensemble = isinstance(task.settings, Ensemble)
        if isinstance(task.settings, Ensemble):
            self._stages = task.settings.stages(task.goal)
            self._enter(next(self._stages))
        self.saved = self._load(task.snapshot) if task.snapshot else {}  # of the stage that it is in
        while self.saved.get(f"{len(self._finished)}/counts") is not None:
            self.finish_stage(*_unpacked(self.saved, f"{len(self._finished)}/"))

    @property
    def query_limit(self) -> int:
        """The most queries that its stage may make."""
        left = (self.task.settings.query_limit or UNLIMITED) - sum(run.queries for run, _ in self._finished)
        return min(left, self.stage_task.settings.query_limit or UNLIMITED)

    def finish_stage(self, run: AttackRun, findings: Arrays) -> AttackRun | None:
        """Moves on to the next stage or, if there is none, gives the whole run."""
        self._finished.append((run, findings))
        _, score, met, *_ = run.trace[-1] if len(run.trace) else (0, -np.inf, False)
        if met:
            return self._joined(Stop.GOAL)
        if sum(each.queries for each, _ in self._finished) >= (self.task.settings.query_limit or UNLIMITED):
            return self._joined(Stop.MAX_QUERIES)
        try:
            self._enter(self._stages.send(StageResult(run.adversarial, float(score), findings)))
        except StopIteration:
            return self._joined(Stop.STEPS)
        return None

    def snapshot(self, of_stage: Arrays) -> bytes:
        arrays = dict(of_stage) | ({_AFTER_FALLBACK: np.full(1, self._fallen_back)} if self._fallen_back else {})
        arrays[_RAN_IN + self.precision] = np.ones(1)
        for number, (run, findings) in enumerate(self._finished):
            counts = np.array([run.queries, run.steps, run.seconds, run.zero_gradients or 0])
            own = {"image": run.adversarial, "trace": run.trace, "counts": counts, **findings}
            arrays |= {f"{number}/{name}": np.array(array, order="C") for name, array in own.items()}
        return safetensors.numpy.save(arrays)

    def _load(self, snapshot: bytes) -> Arrays:
        """Draws depend only on the cell, so a damaged snapshot costs time and changes no result."""
        with contextlib.suppress(safetensors.SafetensorError):
            arrays = safetensors.numpy.load(snapshot)
            mark = next((name for name in arrays if name.startswith(_RAN_IN)), _RAN_IN + FLOAT32)
            is_precise = mark == _RAN_IN + FLOAT32 or self._asked != FLOAT32
            if is_precise and arrays.get(_AFTER_FALLBACK, [0])[0] >= self._fallen_back:
                self.precision = mark.removeprefix(_RAN_IN)
                return {name: array for name, array in arrays.items() if name != mark}
        return {}

    def _enter(self, stage: Stage) -> None:
        own, limit = stage.settings.threat, self.task.settings.threat
        if own.norm != limit.norm or own.radius > limit.radius:
            raise ValueError(
                f"each stage must keep to the ensemble's norm and eps, and {stage.attack.__name__} does not"
            )
        seed = Draws(np.array([self.task.seed], np.uint64), np.array([len(self._finished)])).bits("stage")[0]
        self.kind, self._stage_name = (
            stage.attack.for_settings(stage.settings),
            stage.name or getattr(stage.attack, "name", None),
        )
        self.stage_task = replace(self.task, settings=stage.settings, seed=int(seed), start=stage.start)

    def _joined(self, stop: Stop) -> AttackRun:
        """The result is the success or else the image of the highest score, and the trace runs through all stages."""
        runs, points = [run for run, _ in self._finished], []
        for number, run in enumerate(runs):
            points.append(run.trace + np.eye(5)[0] * sum(each.queries for each in runs[:number]))
        trace = np.concatenate(points)
        trace[:, 1], trace[:, 2] = np.maximum.accumulate(trace[:, 1]), 0
        trace[-1, 2] = stop is Stop.GOAL
        # As many points as one long run would have.
        trace = trace[np.diff(np.floor(4 * np.log2(trace[:, 0] + 1)), append=np.inf) > 0]
        merits = [found.get(MERIT, run.trace[:, 1]).max(initial=-np.inf) for run, found in self._finished]
        best = runs[-1 if stop is Stop.GOAL else np.argmax(merits)]
        totals: dict[str, Any] = {
            name: sum(getattr(run, name) or 0 for run in runs)
            for name in ("queries", "steps", "seconds", "zero_gradients")
        }
        totals["stage"] = self._stage_name if stop is Stop.GOAL else None
        return replace(
            runs[-1], adversarial=best.adversarial, stop_reason=stop.name.lower(), trace=trace, logits=None, **totals
        )


def _unpacked(saved: Arrays, prefix: str) -> tuple[AttackRun, Arrays]:
    own = {name.removeprefix(prefix): saved.pop(name) for name in list(saved) if name.startswith(prefix)}
    queries, steps, seconds, zero_gradients = own.pop("counts").tolist()
    return AttackRun(
        own.pop("image"), "", int(queries), int(steps), seconds, own.pop("trace"), "", int(zero_gradients)
    ), own
