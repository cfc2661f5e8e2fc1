"""What a run would do, and why, as `sweep plan` prints it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from sweep.job.job import Job
from sweep.planning.axes import Axes
from sweep.planning.grid import Grid, only, plan_grid
from sweep.planning.predictions import Predictions
from sweep.planning.probing import ProbePlan, plan_probes
from sweep.planning.selection import Selector
from sweep.planning.study import Study
from sweep.planning.training import Training
from sweep.store.job_lists import JobList
from sweep.store.layout import Layout
from sweep.store.parts import scan
from sweep.store.snapshots import Snapshots


@dataclass(frozen=True)
class Plan:
    """A job's work, set against what a store already holds."""

    grid: Grid
    done: int
    missing: pl.DataFrame  # the cells to do
    attacks: pl.DataFrame  # one of those for each attack to run
    query_bound: int
    reasons: dict[str, int]  # why the missing cells are missing, with a count for each
    probes: ProbePlan
    trainings: list[Training]


def unfinished(grid: Grid, layout: Layout, columns: Sequence[str] = ()) -> pl.DataFrame:
    """Gives the cells that have no result, each with its `row` of the grid. `attacked` says if its attack is stored."""
    stored = scan(layout, "results").select("task_id", "attack_id").collect()
    cells = grid.cells.with_row_index("row").select(columns or pl.all())
    missing = only(cells, pl.col("task_id").is_first_distinct() & ~pl.col("task_id").is_in(stored["task_id"].implode()))
    return missing.with_columns(attacked=pl.col("attack_id").is_in(stored["attack_id"].implode()))


def crafted(layout: Layout) -> pl.DataFrame:
    """Gives each `craft_id` that has an image, with an attack that stored it as `crafted_by`."""
    stored = scan(layout, "results").filter(pl.col("craft_id").is_not_null(), status="ok")
    return stored.select("craft_id", crafted_by="attack_id").unique("craft_id", keep="first").collect()


def query_bound(axes: Axes, cells: pl.DataFrame) -> int:
    """Gives the most queries that the cells' attacks can make."""
    counts = cells.select("attack_id", "attack_index").unique("attack_id")["attack_index"].value_counts().iter_rows()
    return sum(axes.attacks[index].settings.query_bound * count for index, count in counts)


def grid_from_store(study: Study, layout: Layout) -> Grid:
    """Plans a job's grid on the predictions that a store has now."""
    study.match_store(layout)
    predictions = Predictions().load(layout, study.axes.evaluated)
    return plan_grid(study.axes, Selector(study.axes).select(predictions), predictions).as_stored(layout)


def plan_job(study: Study, store: str | os.PathLike[str]) -> Plan:
    layout = Layout(store)
    layout.exists()  # It raises for a store that this version cannot read.
    grid = grid_from_store(study, layout)
    missing = unfinished(grid, layout)
    attacks = missing.filter(~pl.col("attacked"), (pl.col("defense") == "none") | pl.col("adaptive"))
    attacks = attacks.join(crafted(layout), "craft_id", "anti", maintain_order="left")
    attacks = attacks.filter(pl.coalesce("craft_id", "attack_id").is_first_distinct())
    reasons = missing.select(reason=_reason(layout)).group_by("reason").len().sort("len", "reason", descending=True)
    done = grid.cells["task_id"].n_unique() - len(missing)
    probes = plan_probes(study.probes, grid, layout, assume_success=True)
    trainings = [each for each in study.trainings.values() if each.model.pending]
    queries = query_bound(study.axes, attacks) + sum(each.query_bound for each in trainings)
    return Plan(grid, done, missing, attacks, queries, dict(reasons.iter_rows()), probes, trainings)


def bounds_without_images(job: Job, images: int) -> tuple[int, int]:
    """Gives the most cells and queries that a job can have, from its file alone."""
    queries = sum(
        images * count * attack.settings.query_bound
        for attack, defense, count in job.runs_per_image()
        if defense.adaptive or defense is job.defenses[0]
    )
    for (_, training), sampler in job.derived_models().items():
        queries += training.samples * sampler.settings.query_bound if sampler else 0
    return job.cells_for(images), queries


def _reason(layout: Layout) -> pl.Expr:
    """Says why a cell has no row, by the first way in which it differs from everything in the store."""
    stored = scan(layout, "results")

    def seen(*columns: str, among: pl.LazyFrame = stored) -> pl.Expr:
        key = pl.concat_str([pl.col(name).cast(pl.String).fill_null("") for name in columns], separator="\0")
        return key.is_in(among.select(key).unique().collect().to_series().implode())

    asked = [JobList(layout, file).cells("task_id").lazy() for file in layout.job_files()]
    tests = {
        "failed before": seen("task_id", among=scan(layout, "errors")),
        "new defense, on a stored attack": pl.col("attacked"),
        "interrupted, and will resume": pl.col("attack_id").is_in(list(Snapshots(layout).file_of)),
        "not reached by the last run": seen("task_id", among=pl.concat([stored.select("task_id").clear(), *asked])),
        "new defense, attacked afresh": pl.col("adaptive") & seen("model_id"),
        "changed model": ~seen("model_id") & seen("model"),
        "new model": ~seen("model_id"),
        "changed image": ~seen("image_id") & seen("dataset", "image"),
        "new image": ~seen("model_id", "image_id"),
        "new size or fit": ~seen("model_id", "clean_id"),
        "new attack": ~seen("model_id", "attack"),
        "new attack settings": ~seen("model_id", "attack", "attack_params", "tau"),
        "new seed or repeat": ~seen("model_id", "attack", "seed", "repeat"),
        "new label or target": ~seen("clean_id", "attack", "label", "target"),
    }
    first = (pl.when(test).then(pl.lit(reason)) for reason, test in tests.items())
    return pl.coalesce(*first, pl.lit("new combination, or a revised method"))
