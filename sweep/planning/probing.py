"""A job's probe cells. Each is one probe, of one attack run, on one observer, and points to its clean baseline."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from sweep.images.pixels import Shape
from sweep.job.job import ProbeChoice
from sweep.planning import ids
from sweep.planning.grid import Grid
from sweep.planning.revisions import UNTRACED
from sweep.planning.study import Study
from sweep.planning.targets import NONE
from sweep.planning.viewings import Viewing
from sweep.store.layout import Layout
from sweep.store.parts import scan
from sweep.store.tables import JOB_PROBES

_DRIVER_COLUMNS = {"viewing": pl.Int64(), "entry": pl.Int64(), "label": pl.Int64(), "image": pl.String()}


@dataclass(frozen=True)
class ProbePlan:
    """`viewing` is a position in the study's viewings."""

    cells: pl.DataFrame
    missing: pl.DataFrame  # the tasks without a result: `probe_id`, `part`, `passes`, and no `attack_id` if a baseline
    settled: bool  # false if attacks that are still to run were assumed to succeed

    @property
    def unfinished(self) -> int:
        open_ids = self.missing["probe_id"].implode()
        return len(self.cells.filter(pl.col("probe_id").is_in(open_ids) | pl.col("baseline_id").is_in(open_ids)))


def plan_probes(study: Study, grid: Grid, layout: Layout, *, hopeful: bool) -> ProbePlan:
    """`hopeful` takes an attack that has no row yet to be a success."""
    frames = [pl.DataFrame(schema=JOB_PROBES | _DRIVER_COLUMNS)]
    settled = True
    if study.viewings:
        stored = scan(layout, "results").filter(defense="none").select("attack_id", "status", "success", "predicted")
        runs = grid.cells.filter(defense="none").join(stored.collect(), "attack_id", "left", maintain_order="left")
        settled = not runs["status"].has_nulls()
        runs = runs.with_columns(
            ran=(pl.col("status") == "ok").fill_null(hopeful),
            won=pl.col("success").fill_null(pl.col("status").is_null() & hopeful),
        )
        for number, viewing in enumerate(study.viewings):
            own = runs.filter(model=viewing.subject.name)
            frames.append(_cells(study, viewing, _chosen(own, viewing.choice)).with_columns(viewing=number))
    cells = pl.concat([frame.select(frames[0].columns) for frame in frames], how="vertical_relaxed")
    cells = cells.unique("probe_id", keep="first", maintain_order=True)
    done = scan(layout, "probe_parts").select("probe_id", "part").collect()
    missing = pl.concat(_tasks(study, cells), how="vertical_relaxed").join(done, ["probe_id", "part"], "anti")
    return ProbePlan(cells, missing, settled)


def _chosen(runs: pl.DataFrame, choice: ProbeChoice) -> pl.DataFrame:
    runs = runs.filter(pl.col("attack").is_in(choice.attacks), pl.col("repeat") < (choice.repeats or 2**62))
    two = runs["choice"].unique().sort()[:2].to_list()
    tests = {
        "all": pl.col("ran"),
        "success": pl.col("won"),
        "common-success": pl.col("won").all().over("entry", "repeat"),
    }
    runs = runs.filter(tests[choice.on]).with_columns(second_attack_id=pl.lit(None, pl.String))
    if choice.probe.needs_two_attacks:
        second = runs.filter(pl.col("choice").is_in(two[1:])).select("entry", "repeat", second_attack_id="attack_id")
        runs = (
            runs.filter(pl.col("choice").is_in(two[:1]))
            .drop("second_attack_id")
            .join(second, ["entry", "repeat"], maintain_order="left")
        )
    first = runs["entry"].unique(maintain_order=True)[: choice.count]
    return runs.filter(pl.col("entry").is_in(first.implode()))


def _cells(study: Study, viewing: Viewing, runs: pl.DataFrame) -> pl.DataFrame:
    # What an untargeted attack turned the image into stands in for its target.
    reached = pl.when(pl.col("predicted") != pl.col("label")).then("predicted")
    runs = runs.with_columns(target=pl.coalesce("target", reached))
    probe, shape = viewing.probe, viewing.subject.model.card.shape
    revised = [UNTRACED] if viewing.observer.model.card.hazards.branches else []
    method = ids.of(probe.name, probe.revision, probe.canonical(), viewing.resident, study.job.file.seed, *revised)
    classes = [ids.of_numbers(runs[name].fill_null(NONE).to_numpy()) for name in ("label", "target")]
    second = [ids.parse(runs["second_attack_id"])] if probe.needs_two_attacks else []
    return runs.with_columns(
        probe_id=ids.text(ids.combine(ids.parse(runs["attack_id"]), method, *classes, *second)),
        baseline_id=ids.text(ids.combine(ids.parse(runs["clean_id"]), method, *classes)),
        parts=probe.parts(shape, False),
        baseline_parts=probe.parts(shape, True),
        probe=pl.lit(probe.name),
        probe_params=pl.lit(probe.canonical()),
        observer=pl.lit(viewing.observer.name),
        observer_id=pl.lit(viewing.observer.model_id),
    )


def _tasks(study: Study, cells: pl.DataFrame) -> Iterator[pl.DataFrame]:
    columns = "probe_id", "probe", "attack_id", "second_attack_id", "target", *_DRIVER_COLUMNS
    yield cells.clear().select(columns).with_columns(part=pl.lit(0, pl.Int64), passes=pl.lit(0, pl.Int64))
    baselines = cells.unique("baseline_id", keep="first", maintain_order=True)
    baselines = baselines.with_columns(probe_id="baseline_id", attack_id=pl.lit(None, pl.String))
    for is_baseline, frame in ((True, baselines), (False, cells)):
        for (number,), own in frame.group_by("viewing", maintain_order=True):
            viewing = study.viewings[number]
            yield own.select(columns).join(_parts(viewing, viewing.subject.model.card.shape, is_baseline), how="cross")


def _parts(viewing: Viewing, shape: Shape, is_baseline: bool) -> pl.DataFrame:
    passes = np.bincount(np.arange(viewing.probe.passes(shape, is_baseline)) // viewing.probe.part_size)
    return pl.DataFrame({"part": np.arange(len(passes)), "passes": passes})
