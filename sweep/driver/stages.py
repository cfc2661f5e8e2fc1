"""The stages that take a grid from its images to its rows: select, classify clean, attack and judge."""

import polars as pl

from sweep.driver.executor import Executor
from sweep.driver.recorder import Recorder
from sweep.driver.work import SCHEDULING_COLUMNS, Work
from sweep.errors import InputError
from sweep.planning.axes import Axes
from sweep.planning.grid import Grid, lacking_for_cells, only, plan_grid
from sweep.planning.plan import crafted, unfinished
from sweep.planning.predictions import PredictionRequest, check_accuracy
from sweep.planning.selection import Selector
from sweep.store.parts import scan
from sweep.store.reduced import as_stored
from sweep.store.stored_images import image_ids
from sweep.store.writer import Writer


class Stages:
    """Runs one grid. Planning says what is lacking, and each stage here has the workers make it."""

    def __init__(self, axes: Axes, writer: Writer, executor: Executor, recorder: Recorder) -> None:
        self._axes, self._writer, self._executor = axes, writer, executor
        writer.flush()
        self._predictions = recorder.predictions.load(writer.layout, axes.evaluated)
        self._work = Work(axes, writer, recorder, executor.clean_images)

    def plan(self, tasks_per_attack: int = 1) -> tuple[Grid, pl.DataFrame]:
        """Classifies clean images until the grid is final. Gives it, and its cells that have no row."""
        axes, predictions, selector = self._axes, self._predictions, Selector(self._axes)
        for model in axes.correct_on:
            if model.pending:
                raise InputError(f"{axes.dataset.origin}: images.select needs {model.name}, and {model.pending}")
        # Planned first on what is known, which finds bad input and sizes the pool before any worker starts.
        grid = plan_grid(axes, selector.select(predictions), predictions).as_stored(self._writer.layout)
        missing = self._missing(grid)
        self._executor.expect(missing["attack_id"].n_unique() * tasks_per_attack)
        if not grid.lacking:
            return grid, missing
        while grid.lacking:
            self.classify(grid.lacking)
            while (selection := selector.select(predictions)).lacking:
                self.classify(selection.lacking)
            grid = plan_grid(axes, selection, predictions).as_stored(self._writer.layout)
        return grid, self._missing(grid)

    def _missing(self, grid: Grid) -> pl.DataFrame:
        self._work.grid = grid.cells
        return unfinished(grid, self._writer.layout, SCHEDULING_COLUMNS)

    def classify(self, requests: list[PredictionRequest]) -> None:
        """Has clean images classified. Afterwards each prediction is either known or failed."""
        self._executor.run("classifying clean images", self._work.prediction_queues(requests), prepares=True)

    def classify_for(self, cells: pl.DataFrame) -> None:
        """Makes the clean predictions that the cells lack. Finished cells may have lost theirs to a damaged file."""
        self.classify(lacking_for_cells(self._axes, cells, self._predictions))

    def check_models(self, grid: Grid) -> None:
        """Refuses a model whose accuracy on the selected images is near chance."""
        axes, images = self._axes, grid.selection.images
        self.classify(self._predictions.top_classes(axes.dataset, axes.models, images).lacking)
        check_accuracy(axes, self._predictions, axes.models, images)

    def attack(self, missing: pl.DataFrame, stage: str = "attacking") -> None:
        # An adversarially trained model is in no lane of the base model's, so it judges an image once that is stored.
        waits = pl.col("derived_model_id").is_not_null(), ~pl.col("adaptive")
        left = self._work.record_unattackable(only(missing, ~pl.all_horizontal(waits)))
        while len(left):
            # A transfer attack is crafted with the first model that needs it, and the others then take its image.
            known = crafted(self._writer.layout)
            cells = left.with_columns(
                crafted_by=pl.col("craft_id").replace_strict(*known, default=None, return_dtype=pl.String)
            )
            is_new = pl.col("craft_id").is_not_null() & pl.col("crafted_by").is_null()
            follows = is_new & (pl.col("attack_id") != pl.first("attack_id").over("craft_id"))
            self._executor.run(stage, self._work.cell_queues(only(cells, ~follows)))
            self._writer.flush()
            left, stage = as_stored(cells.filter(follows).drop("crafted_by"), self._writer.layout), "judging"
        self._writer.flush()
        if len(waiting := missing.filter(waits)):
            self._executor.run("judging", self._work.judge_queues(as_stored(waiting, self._writer.layout)))
            self._writer.flush()

    def restore_clean_images(self, grid: Grid) -> None:
        """Stores the clean images that a damaged file took with it, or that format 1 did not keep."""
        layout = self._writer.layout
        finished = scan(layout, "results").select("clean_id").unique().collect(engine="streaming")
        lost = finished.join(image_ids(layout, "clean_images"), "clean_id", "anti")["clean_id"].implode()
        cells = grid.cells.with_row_index("row").filter(pl.col("clean_id").is_in(lost)).unique("clean_id")
        for cell in self._work.cells(cells):
            self._work.keep_clean_image(cell)
