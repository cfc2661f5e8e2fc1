"""Queues of tasks for the workers, from the cells and predictions that are missing.

A queue's tasks are made only as workers ask for them, so that few decoded images are in memory at a time.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import polars as pl

from sweep.attacks.goals import Goal
from sweep.driver.clean_images import CleanImages
from sweep.driver.queues import Queue
from sweep.driver.recorder import RUN_COLUMNS, Attacked, GridCell, Recorder, Row
from sweep.engine.messages import AttackTask, Failure, JudgeTask, Lane, Task
from sweep.errors import describe
from sweep.models.model import Model
from sweep.planning.axes import Axes
from sweep.planning.grid import only
from sweep.planning.plan import query_bound
from sweep.planning.predictions import PredictionRequest
from sweep.store.layout import Layout
from sweep.store.parts import scan
from sweep.store.reduced import IDS
from sweep.store.stored_images import read_images
from sweep.store.tables import CELL
from sweep.store.writer import Writer

MISSING_IMAGE = "its adversarial image is missing from the store"
# Cells wait with only these columns, since the driver holds several copies of them.
SCHEDULING_COLUMNS = (
    *("row", *IDS, "precision_asked", "model", "model_id", "derived_model_id", "adaptive", "attack", "surrogates"),
    *("attack_index", "defense_index", "through_index", "repeat", "image_index", "image_id", "clean_id"),
)
_READ_AT_ONCE = 2000


class Work:
    """Makes the queues for the cells of one grid."""

    def __init__(self, axes: Axes, writer: Writer, recorder: Recorder, images: CleanImages) -> None:
        self._axes, self._writer, self._layout, self._recorder = axes, writer, writer.layout, recorder
        self._images, self.grid = images, pl.DataFrame()
        self._pipelines = axes.pipelines()

    def cells(self, frame: pl.DataFrame) -> Iterator[GridCell]:
        """Reads cells as records. Their ids are the frame's, and all else comes from their `row` of the grid."""
        for some in frame.iter_slices(_READ_AT_ONCE):
            whole = self.grid[some["row"]].with_columns(some.select(IDS))
            own = whole.select("model", "defense_index", "label", "target", "tau", *GridCell._fields[4:]).iter_rows()
            for stored, (name, index, *rest) in zip(whole.select(*CELL).iter_rows(), own, strict=True):
                yield GridCell(stored, *self._pipelines[name, index], Goal(*rest[:3]), *rest[3:])

    def prediction_queues(self, requests: list[PredictionRequest]) -> list[Queue]:
        """Queues clean images to classify. The requests of a model that has no weights fail at once."""
        by_model: dict[Model, dict[str, PredictionRequest]] = defaultdict(dict)
        # By prediction id, since two models with the same weights ask for the same predictions.
        for key, request in {next(iter(each.defenses)): each for each in requests}.items():
            self._recorder.awaited[key] = request
            if request.model.pending:
                self._recorder.record(Failure(key, request.model.pending))
            else:
                by_model[request.model][key] = request
        return [
            Queue(Lane(model.key()), self._prediction_tasks(own), len(own), self._recorder.record)
            for model, own in by_model.items()
        ]

    def cell_queues(self, frame: pl.DataFrame) -> list[Queue]:
        """Queues cells. `attacked` marks those whose image is stored, and `crafted_by` names another's to take."""
        saved = self._writer.interrupted
        stored, taking = frame.filter("attacked"), frame.filter(~pl.col("attacked"), pl.col("crafted_by").is_not_null())
        judging = [*self._judge_queues(stored), *self._judge_queues(taking.sort("defense_index"), "crafted_by")]
        lane = "model", pl.coalesce("derived_model_id", "model_id"), "attack", "surrogates", "through_index"
        lanes = (
            frame.lazy()
            .filter(~pl.col("attacked"), pl.col("crafted_by").is_null())
            .with_columns(lane=pl.struct(*lane, "precision_asked").hash())
            .select("lane", "row", *IDS, "attack_index", "repeat", "image_index", "defense_index")
            # Interrupted attacks go first. The rows of an attack are together, with the undefended one in front.
            .sort(~pl.col("attack_id").is_in(saved), "repeat", "image_index", "attack_id", "defense_index")
            .select("lane", "row", *IDS, "attack_index")
            .collect()
            .partition_by("lane")
        )
        attacks = map(self._attack_queue, lanes)
        # Cheap lanes go first, so that a long run has results to look at early.
        return sorted([*judging, *attacks], key=lambda queue: queue.query_bound / len(queue))

    def judge_queues(self, frame: pl.DataFrame) -> list[Queue]:
        """Queues cells whose attacks have had their turn. Those whose attack failed fail too."""
        stored = scan(self._layout, "results").select("attack_id").collect().to_series().implode()
        frame, is_attacked = self.record_unattackable(frame), pl.col("attack_id").is_in(stored)
        self._recorder.failed(list(self.cells(frame.remove(is_attacked))), "judge", "its attack failed")
        return self._judge_queues(frame.filter(is_attacked))

    def keep_clean_image(self, cell: GridCell) -> bool:
        """Stores a cell's clean image if that is new. If it cannot be read, the cell fails and this gives False."""
        if cell.clean_id not in self._recorder.clean_ids:
            if isinstance(image := self._load(cell.task_id, cell.model, cell.image_index), Failure):
                self._recorder.failed([cell], "read", image.message)
                return False
            self._recorder.clean_image(cell.clean_id, image)
        return True

    def record_unattackable(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Records the cells that no attack is run for, such as a misclassified image's, and gives the others."""
        known, failures = self._recorder.predictions.known, self._recorder.predictions.failures
        vain_searches = self._stored_runs(scan(self._layout, "results").filter(status="no_start"))
        needs_start, left = [choice.needs_start for choice in self._axes.attacks], np.zeros(len(frame), dtype=bool)
        for position, cell in enumerate(self.cells(frame)):
            if failure := failures.get(cell.baseline_id) or failures.get(cell.prediction_id):
                self._recorder.failed([cell], "predict", failure)
                continue
            search = None
            if cell.goal.label == cell.goal.target:
                status = "is_target"
            elif cell.goal.met_by(*known[cell.baseline_id]):
                status = "misclassified"
            elif (search := vain_searches.get(cell.attack_id)) or (
                needs_start[cell.attack_index] and cell.start_index is None
            ):
                status = "no_start"
            else:
                left[position] = True
                continue
            if self.keep_clean_image(cell):
                self._recorder.not_attacked([cell], status, search)
        return only(frame, pl.Series(left))

    def _prediction_tasks(self, requests: dict[str, PredictionRequest]) -> Iterator[Task | Failure]:
        ahead = self._images.ahead_of(requests.items(), self._axes.dataset, lambda each: (each[1].model, each[1].image))
        for key, request in ahead:
            clean = self._load(key, request.model, request.image)
            yield clean if isinstance(clean, Failure) else JudgeTask(key, clean, tuple(request.defenses.values()))

    def _attack_queue(self, frame: pl.DataFrame) -> Queue:
        axes, first = self._axes, next(self.cells(frame.head(1)))
        surrogates = tuple(each.key(first.model) for each in axes.surrogates[first.model.name, first.attack_index])
        through = axes.defenses[self.grid["through_index"][frame["row"][0]]].preprocessor
        attack = axes.attacks[first.attack_index].attack
        lane = Lane(first.model.key(), attack, surrogates, through, first.precision_asked)
        tasks, count = self._attack_tasks(frame, surrogates), frame["attack_id"].n_unique()
        return Queue(lane, tasks, count, self._recorder.record, query_bound(axes, frame))

    def _attack_tasks(self, frame: pl.DataFrame, surrogates: tuple[str, ...]) -> Iterator[Task | Failure]:
        attacks = self._axes.attacks
        settings = {index: attacks[index].settings.with_helpers(surrogates) for index in frame["attack_index"].unique()}
        ahead = self._images.ahead_of(
            self.cells(frame), self._axes.dataset, lambda cell: (cell.model, cell.image_index)
        )
        for key, group in groupby(ahead, lambda cell: cell.attack_id):
            self._recorder.awaited[key] = Attacked(cells := list(group))
            cell, defenses = cells[0], tuple(each.defense for each in cells)
            clean = self._load(key, cell.model, cell.image_index)
            start = None if cell.start_index is None else self._load(key, cell.model, cell.start_index)
            if isinstance(clean, Failure):
                yield clean
            elif isinstance(start, Failure):
                yield start
            else:
                self._recorder.clean_image(cell.clean_id, clean)
                yield AttackTask(
                    key, clean, cell.goal, settings[cell.attack_index], cell.draw_seed, defenses, start=start
                )

    def _judge_queues(self, frame: pl.DataFrame, source: str = "attack_id") -> list[Queue]:
        """Queues cells whose images are stored under the ids in a column, with a queue for each judging model."""
        queues = []
        for own in frame.partition_by("model", "derived_model_id"):
            lane, tasks = Lane(next(self.cells(own.head(1))).model.key()), self._judge_tasks(own, source)
            queues.append(Queue(lane, tasks, own[source].n_unique(), self._recorder.record))
        return queues

    def _judge_tasks(self, frame: pl.DataFrame, source: str) -> Iterator[Task | Failure]:
        runs = self._stored_runs(
            scan(self._layout, "results").filter(pl.col("attack_id").is_in(frame[source].implode()))
        )
        by_attack: dict[str, list[GridCell]] = defaultdict(list)
        for attack_id, cell in zip(frame[source], self.cells(frame), strict=True):
            by_attack[attack_id].append(cell)
        for attack_id, image in adversarial_images(self._layout, list(by_attack)):
            # The key is a cell's, since several models may judge one attack's image at the same time.
            cells = by_attack[attack_id]
            key, first, is_taken = cells[0].task_id, cells[0], cells[0].attack_id != attack_id
            self._recorder.awaited[key] = Attacked(cells, runs[attack_id], image if is_taken else None)
            if image is None:
                yield Failure(key, MISSING_IMAGE)
            elif isinstance(clean := self._load(key, first.model, first.image_index), Failure):
                yield clean
            else:
                yield JudgeTask(key, clean, tuple(cell.defense for cell in cells), image, first.goal)

    @staticmethod
    def _stored_runs(results: pl.LazyFrame) -> dict[str, Row]:
        return results.select("attack_id", *RUN_COLUMNS).collect().rows_by_key("attack_id", named=True, unique=True)

    def _load(self, key: str, model: Model, image: int) -> np.ndarray | Failure:
        try:
            return self._images.get(self._axes.dataset, model, image)
        except Exception as error:  # It was readable when the job was planned.
            return Failure(key, describe(error))


def adversarial_images(layout: Layout, attack_ids: list[str]) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yields each attack's stored image as [C, H, W], in the store's order; and then None for those that it lacks."""
    unseen = dict.fromkeys(attack_ids)
    for attack_id, image in read_images(layout, "adversarial_images", attack_ids):
        del unseen[attack_id]
        yield attack_id, image.transpose(2, 0, 1)
    yield from unseen.items()
