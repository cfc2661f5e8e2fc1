"""The stages that take a study from its images to its rows: select, classify clean, attack and judge."""

import polars as pl

from sweep.driver.executor import Executor
from sweep.driver.recorder import Recorder
from sweep.driver.work import Work
from sweep.engine.messages import Failure
from sweep.errors import InputError
from sweep.planning.grid import Grid, plan_grid
from sweep.planning.outlook import unfinished
from sweep.planning.predictions import Predictions, Wanted
from sweep.planning.study import Study
from sweep.store.parts import scan
from sweep.store.stored_images import image_ids
from sweep.store.writer import Writer


class Stages:
    def __init__(self, study: Study, writer: Writer, executor: Executor, recorder: Recorder) -> None:
        self._study, self._writer, self._executor, self._recorder = study, writer, executor, recorder
        writer.flush()
        self.predictions = recorder.predictions = Predictions(study, scan(writer.layout, "predictions"))
        self._work = Work(study, writer.layout, self.predictions, recorder)

    def select(self) -> tuple[Grid, pl.DataFrame]:
        """The grid, and its cells that have no row."""
        study, layout = self._study, self._writer.layout
        for judge in study.subjects if study.images.select != "all" else ():
            if judge.model.pending and judge.name in study.job.select_models:
                raise InputError(f"{study.job.origin}: images.select needs {judge.name}, and {judge.model.pending}")
        # Planned first on what is known, which finds bad input and sizes the pool before any worker starts.
        grid = plan_grid(study, self.predictions)
        missing = unfinished(grid, layout)
        self._executor.expect(missing["attack_id"].n_unique() * (1 + len(study.viewings)))
        self.predictions.compute = self._classify
        if not grid.settled:
            grid = plan_grid(study, self.predictions)
            missing = unfinished(grid, layout)
        return grid, missing

    def check_models(self, grid: Grid) -> None:
        self.predictions.check_accuracy(self._study.subjects, grid.selection.images)

    def classify(self, cells: pl.DataFrame) -> None:
        """Makes the clean predictions that the cells lack. Finished cells may have lost theirs to a damaged file."""
        known = pl.Series(list(self.predictions.known), dtype=pl.String).implode()
        lacking = cells.remove(pl.col("prediction_id").is_in(known), pl.col("baseline_id").is_in(known))
        self.predictions.request(self._work.missing_predictions(lacking))

    def attack(self, missing: pl.DataFrame, stage: str = "attacking") -> None:
        # A derived model is a worker's resident of its own, so it judges an image once that is stored.
        waits = pl.col("subject") >= len(self._study.subjects), ~pl.col("adaptive")
        self._executor.run(stage, self._work.cell_queues(missing.remove(waits)))
        self._writer.flush()
        if len(waiting := missing.filter(waits)):
            self._executor.run("judging", self._work.judge_queues(waiting))
            self._writer.flush()

    def restore_clean_images(self, grid: Grid) -> None:
        """Stores those that a damaged file took with it, or that format 1 did not keep."""
        layout = self._writer.layout
        finished = scan(layout, "results").select("clean_id").unique().collect()
        lost = finished.join(image_ids(layout, "clean_images"), "clean_id", "anti")
        for cell in grid.cells.join(lost, "clean_id", "semi").unique("clean_id").iter_rows(named=True):
            self._recorder.clean_image_of(cell)

    def _classify(self, wanted: list[Wanted]) -> None:
        for each in wanted:
            if each.subject.model.pending:
                self._recorder.prediction(each, Failure("", each.subject.model.pending))
        ready = [each for each in wanted if not each.subject.model.pending]
        self._executor.run("classifying clean images", self._work.prediction_queues(ready), prepares=True)
