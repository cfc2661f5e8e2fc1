"""Queues of tasks for the workers, from the cells and predictions that are missing."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import polars as pl

from sweep.attacks.base import Feedback
from sweep.attacks.goals import Goal
from sweep.defenses.base import Defense, NoDefense
from sweep.driver.queues import Queue
from sweep.driver.recorder import RUN_COLUMNS, Cell, Recorder
from sweep.engine.messages import AttackTask, Failure, JudgeTask, Lane, Task
from sweep.errors import describe
from sweep.planning.outlook import query_bound
from sweep.planning.predictions import Predictions, Wanted
from sweep.planning.study import Study
from sweep.planning.subjects import Subject
from sweep.store.layout import Layout
from sweep.store.parts import scan
from sweep.store.reader import read_images


class Work:
    def __init__(self, study: Study, layout: Layout, predictions: Predictions, recorder: Recorder) -> None:
        self._study, self._layout, self._predictions, self._recorder = study, layout, predictions, recorder

    def missing_predictions(self, cells: pl.DataFrame) -> list[Wanted]:
        wanted: dict[tuple[int, str], Wanted] = {}
        rows = cells.unique("prediction_id", keep="first", maintain_order=True)
        columns = "subject", "entry", "clean_id", "prediction_id", "defense_choice"
        for subject, entry, clean_id, key, defense in rows.select(columns).iter_rows():
            if self._predictions.lacks(key):
                own = wanted.setdefault((subject, clean_id), Wanted(self._study.judges[subject], entry, clean_id, {}))
                own.defenses[key] = self._study.job.defenses[defense].preprocessor
        # Usually a cell's baseline is another cell's prediction, but that cell may be done and its prediction lost.
        asked = {key for each in wanted.values() for key in each.defenses}
        baselines = rows.remove("adaptive").unique("baseline_id").select("model", "entry", "clean_id", "baseline_id")
        return [*wanted.values()] + [
            Wanted(self._study.models[name], entry, clean_id, {key: NoDefense()})
            for name, entry, clean_id, key in baselines.iter_rows()
            if key not in asked and self._predictions.lacks(key)
        ]

    def prediction_queues(self, wanted: list[Wanted]) -> list[Queue]:
        by_model: dict[str, dict[str, Wanted]] = defaultdict(dict)
        for each in wanted:
            by_model[each.subject.resident_name()][next(iter(each.defenses))] = each
        return [self._prediction_queue(own) for own in by_model.values()]

    def cell_queues(self, cells: pl.DataFrame) -> list[Queue]:
        """Records the cells that need no worker, and queues the rest."""
        cells = self._settle_without_workers(cells)
        saved = self._layout.snapshots()
        stored, fresh = cells.filter("attacked"), cells.filter(~pl.col("attacked"))
        # Interrupted attacks go first. The rows of an attack are together, with the undefended one in front.
        fresh = fresh.sort(~pl.col("attack_id").is_in(saved), "repeat", "entry", "attack_id", "defense_choice")
        attacks = map(self._attack_queue, fresh.partition_by("subject", "attack", "helpers", "through"))
        # Cheap lanes go first, so that a long run has results to look at early.
        queues = [*map(self._judge_queue, stored.partition_by("subject")), *attacks]
        return sorted(queues, key=lambda queue: queue.query_bound / len(queue))

    def judge_queues(self, cells: pl.DataFrame) -> list[Queue]:
        """For cells whose attacks have had their turn."""
        stored = scan(self._layout, "results").select("attack_id").collect().to_series().implode()
        cells = self._settle_without_workers(cells).with_columns(attacked=pl.col("attack_id").is_in(stored))
        self._recorder.failed(cells.remove("attacked").to_dicts(), "judge", "its attack failed")
        return list(map(self._judge_queue, cells.filter("attacked").partition_by("subject")))

    def _settle_without_workers(self, cells: pl.DataFrame) -> pl.DataFrame:
        known, failures = self._predictions.known, self._predictions.failures
        stored = scan(self._layout, "results").filter(pl.col("status") == "no_start").select("attack_id", *RUN_COLUMNS)
        startless = stored.collect().rows_by_key("attack_id", named=True, unique=True)
        needed = []
        for position, cell in enumerate(cells.iter_rows(named=True)):
            if failure := failures.get(cell["baseline_id"]) or failures.get(cell["prediction_id"]):
                self._recorder.failed([cell], "predict", failure)
            elif cell["label"] == cell["target"]:
                self._recorder.not_attacked([cell], "is_target")
            elif _goal(cell).met_by(*known[cell["baseline_id"]]):
                self._recorder.not_attacked([cell], "misclassified")
            elif cell["attack_id"] in startless:
                self._recorder.not_attacked([cell], "no_start", startless[cell["attack_id"]])
            elif cell["target"] is not None and cell["start"] is None and self._needs_start(cell):
                self._recorder.not_attacked([cell], "no_start")
            else:
                needed.append(position)
        return cells[needed]

    def _needs_start(self, cell: Cell) -> bool:
        return self._study.job.attacks[cell["choice"]].attack.feedback is Feedback.LABELS

    def _prediction_queue(self, wanted: dict[str, Wanted]) -> Queue:
        def tasks() -> Iterator[Task | Failure]:
            for key, each in wanted.items():
                clean = self._load(key, each.subject, each.image)
                yield clean if isinstance(clean, Failure) else JudgeTask(key, clean, tuple(each.defenses.values()))

        lane = Lane(next(iter(wanted.values())).subject.resident_name())
        return Queue(lane, tasks(), len(wanted), lambda result: self._recorder.prediction(wanted[result.key], result))

    def _attack_queue(self, cells: pl.DataFrame) -> Queue:
        subject, choices = self._study.judges[cells["subject"][0]], self._study.job.attacks
        helpers = tuple(
            each.resident_name(subject) for each in self._study.surrogates[subject.name, cells["choice"][0]]
        )
        through = self._study.job.defenses[cells["through"][0]].preprocessor
        running: dict[str, list[Cell]] = {}

        def tasks() -> Iterator[Task | Failure]:
            for key, group in groupby(cells.iter_rows(named=True), lambda cell: cell["attack_id"]):
                running[key] = own = list(group)
                cell = own[0]
                clean = self._load(key, subject, cell["entry"])
                start = None if cell["start"] is None else self._load(key, subject, cell["start"])
                if isinstance(clean, Failure):
                    yield clean
                elif isinstance(start, Failure):
                    yield start
                else:
                    self._recorder.clean_image(cell["clean_id"], clean)
                    settings, defenses = choices[cell["choice"]].settings.with_helpers(helpers), self._defenses(own)
                    yield AttackTask(key, clean, _goal(cell), settings, cell["draw_seed"], defenses, start=start)

        return Queue(
            Lane(subject.resident_name(), choices[cells["choice"][0]].attack, helpers, through),
            tasks(),
            cells["attack_id"].n_unique(),
            lambda result: self._recorder.outcome(running.pop(result.key), result),
            query_bound(self._study, cells),
        )

    def _judge_queue(self, cells: pl.DataFrame) -> Queue:
        subject = self._study.judges[cells["subject"][0]]
        by_attack = cells.rows_by_key("attack_id", named=True, include_key=True)
        stored = scan(self._layout, "results").filter(pl.col("defense") == "none").select("attack_id", *RUN_COLUMNS)
        runs = stored.join(cells.lazy(), on="attack_id", how="semi").collect()
        facts = runs.rows_by_key("attack_id", named=True, unique=True)

        def tasks() -> Iterator[Task | Failure]:
            unseen = set(by_attack)
            for key, adversarial in read_images(self._layout, "adversarial_images", by_attack):
                unseen.remove(key)
                own = by_attack[key]
                if isinstance(clean := self._load(key, subject, own[0]["entry"]), Failure):
                    yield clean
                else:
                    yield JudgeTask(key, clean, self._defenses(own), adversarial.transpose(2, 0, 1), _goal(own[0]))
            yield from (Failure(key, "its adversarial image is missing from the store") for key in unseen)

        return Queue(
            Lane(subject.resident_name()),
            tasks(),
            len(by_attack),
            lambda result: self._recorder.outcome(by_attack[result.key], result, facts[result.key]),
        )

    def _load(self, key: str, subject: Subject, entry: int) -> np.ndarray | Failure:
        try:
            return self._study.clean_image(subject, entry)
        except Exception as error:  # It was readable when the job was planned.
            return Failure(key, describe(error))

    def _defenses(self, cells: list[Cell]) -> tuple[Defense, ...]:
        return tuple(self._study.job.defenses[cell["defense_choice"]].preprocessor for cell in cells)


def _goal(cell: Cell) -> Goal:
    return Goal(cell["label"], cell["target"], cell["tau"])
