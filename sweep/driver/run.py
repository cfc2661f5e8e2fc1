"""One run of a job, stage by stage: train, select images, classify them clean, attack and judge, probe."""

import os
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import polars as pl

from sweep.analyses.notebook import ShownStore
from sweep.driver.examples import keep_defended_examples
from sweep.driver.executor import Executor
from sweep.driver.job_names import RAY_COPY, claim_name, left_out
from sweep.driver.options import WorkerOptions
from sweep.driver.probe_work import ProbeWork
from sweep.driver.progress import Progress
from sweep.driver.provenance import model_row, run_row, training_rows
from sweep.driver.recorder import Recorder
from sweep.driver.stages import Stages
from sweep.driver.training import TrainingStage, restore_curves
from sweep.errors import InputError
from sweep.kernels.precision import full_precision
from sweep.planning.accuracy import accuracy_rows, whole_set
from sweep.planning.grid import Grid
from sweep.planning.plan import grid_from_store
from sweep.planning.probing import plan_probes
from sweep.planning.study import Study
from sweep.planning.training import Training
from sweep.store.layout import Damaged
from sweep.store.mending import open_for_writing
from sweep.store.parts import scan
from sweep.store.reduced import reduced_id
from sweep.store.tables import JOB_NOTES
from sweep.store.writer import Writer
from sweep.terminal import printable


@dataclass(frozen=True, repr=False)
class Summary:
    """What a run did. The counts are of cells, unless they say otherwise."""

    job: str
    out: Path | str
    cells: int
    already_done: int
    computed: int
    failed: int  # cells, trainings and parts of probes that failed, and images that could not be read
    probe_cells: int
    probe_cells_computed: int
    models_trained: int
    left_out: int  # finished cells that the job asked for last time, and not now

    @property
    def store(self) -> ShownStore:
        return ShownStore(self.out, self.job)

    @property
    def headline(self) -> str:
        done, failed = self.already_done + self.computed, f"; {self.failed:,} errors" * bool(self.failed)
        return f"{printable(self.job)}: {done:,} of {self.cells:,} cells done, {self.computed:,} in this run{failed}"

    def __repr__(self) -> str:
        return f"{self.headline}\n\n{self.store!r}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.headline)}</p>{self.store._repr_html_()}"


def default_store(study: Study) -> Path:
    return Path("runs") / re.sub(r"[^\w.-]|^\.", "_", study.job.name)


@full_precision()
def run_study(study: Study, out: str | os.PathLike[str] | None, options: WorkerOptions) -> Summary:
    out = out or default_store(study)
    if RAY_COPY in Path(out).absolute().as_posix() and "://" not in str(out):
        raise InputError(
            f"{out} lies in Ray's temporary copy of the job's folder, which is deleted when the job ends; "
            "give --out an absolute path or s3://..."
        )
    try:
        return _run(study, options, *open_for_writing(out))
    except (pl.exceptions.ComputeError, Damaged):
        # A file may have been damaged during the run.
        writer, lost = open_for_writing(out)
        if not lost:
            writer.close()
            raise
        return _run(study, options, writer, lost)


def _run(study: Study, options: WorkerOptions, writer: Writer, lost: list[str]) -> Summary:
    with writer:
        claim_name(study, writer)
        with (
            Progress(study.job.name, writer.lease.progress) as progress,
            Executor(study, writer, progress, options) as executor,
        ):
            for file in lost:
                progress.note(f"{file} was damaged or missing. Each job computes what it lacks when it is next run")
            return _run_stages(study, writer, executor, progress)


def _run_stages(study: Study, writer: Writer, executor: Executor, progress: Progress) -> Summary:
    layout, recorder = writer.layout, Recorder(writer, progress)
    trained = _train(study, writer, executor, recorder, progress)

    progress.counting(0, "cells", "queries")
    stages = Stages(study.axes, writer, executor, recorder)
    grid, missing = stages.plan(1 + len(study.probes))
    if grid.selection.shortfall:
        progress.note(grid.selection.shortfall)
    stages.classify_for(grid.cells)
    stages.check_models(grid)
    everything = whole_set(study)
    stages.classify(recorder.predictions.top_classes(study.dataset, study.axes.evaluated, everything).lacking)
    if len(hidden := left_out(layout, study.job.name, grid.cells)):
        writer.add({"former_cells": hidden.with_columns(job=pl.lit(study.job.name)).to_dicts()})
        progress.note(
            f"{len(hidden):,} finished cells that this job asked for last time are not asked for now, and leave its "
            "tables and report. They stay in all_results, and come back if they are asked for again"
        )
    is_new = scan(layout, "runs").filter(job=study.job.name).collect().is_empty()
    has_work = is_new or trained > 0 or len(missing) > 0
    _record_plan(study, grid, everything, writer, recorder, has_work=has_work)

    cells = grid.cells["task_id"].n_unique()
    progress.counting(cells, "cells", "queries", done=cells - len(missing))
    if (missing.drop_nulls("craft_id").group_by("image_id").agg(pl.n_unique("clean_id"))["clean_id"] > 1).any():
        progress.note(
            "the models see the images at different sizes or crops, so a transfer attack is crafted for each of those; "
            'with fit = "crop" under [images], models of one size share one'
        )
    stages.attack(missing)
    grid = grid.as_stored(layout)
    # An attack that ended in reduced precision can have left a snapshot under its float32 id.
    for key in grid.cells.filter(pl.col("attack_id").is_in(list(map(reduced_id, writer.interrupted))))["attack_id"]:
        writer.add({}, finished=reduced_id(key))
    counts = cells, cells - len(missing), progress.done - cells + len(missing)
    stages.restore_clean_images(grid)
    keep_defended_examples(study, grid, writer)

    probes = plan_probes(study.probes, grid, layout, assume_success=False)
    writer.remember_probes(study.job.name, probes.cells)
    unfinished_probes = probes.unfinished
    if unfinished_probes:
        writer.add({"runs": [] if has_work else [run_row(study, recorder.run_id)]})
        progress.counting(len(probes.missing), "parts", "passes")
        executor.expect(len(probes.missing))
        executor.run("probing", ProbeWork(study, layout, recorder, executor.clean_images).queues(probes.missing))
        writer.flush()
        unfinished_probes = plan_probes(study.probes, grid, layout, assume_success=False).unfinished
    probed = len(probes.cells), probes.unfinished - unfinished_probes
    return Summary(study.job.name, layout.root, *counts, recorder.errors, *probed, trained, len(hidden))


def _train(study: Study, writer: Writer, executor: Executor, recorder: Recorder, progress: Progress) -> int:
    """Trains the models that the store lacks, base models before derived ones, and gives their number."""

    def pending(*, derived: bool) -> list[Training]:
        return [each for each in study.trainings.values() if each.model.pending and derived == bool(each.defense)]

    study.match_store(writer.layout)
    # Before any prediction is stored, since these rows tell a later run whether a model has changed.
    _record_models(study, writer, with_pending=False)
    restore_curves(study, writer)
    if not (wanted := [*pending(derived=False), *pending(derived=True)]):
        return 0
    # Bad input shows before hours of training, and a miswired model before others are derived from it.
    grid_from_store(study, writer.layout)
    stage = TrainingStage(study, writer, executor, recorder, progress)
    stage.run(pending(derived=False))
    if pending(derived=True):
        progress.counting(0, "cells", "queries")
        stages = Stages(study.axes, writer, executor, recorder)
        stages.check_models(stages.plan(1 + len(study.probes))[0])
        stage.run(pending(derived=True))
    return sum(not each.model.pending for each in wanted)


def _record_models(study: Study, writer: Writer, *, with_pending: bool) -> list[dict[str, Any]]:
    """Stores those of the models' rows that are new, and gives them all."""
    stored = scan(writer.layout, "models").unique(["model_id", "model"], keep="last").collect().to_dicts()
    models = zip(study.job.models, study.models.values(), strict=True)
    described = [model_row(block, model) for block, model in models if with_pending or not model.pending]
    if new := [row for row in described if row not in stored]:
        writer.add({"models": new})
        writer.flush()
    return described


def _record_plan(
    study: Study, grid: Grid, everything: list[int], writer: Writer, recorder: Recorder, *, has_work: bool
) -> None:
    """Stores the job's list of cells with its notes, and an error for each image that had to be left out."""
    dataset, images = study.dataset, study.job.file.images
    described = _record_models(study, writer, with_pending=True)
    writer.add({"runs": [run_row(study, recorder.run_id)] if has_work else []})
    unreadable = {index: ("read", message) for index, message in dataset.unreadable.items() if images.accuracy}
    for index, (stage, message) in (unreadable | grid.selection.faults).items():
        recorder.error(stage, message, image=dataset.source.entries[index].name)
    writer.flush()
    selection = grid.selection
    notes: dict[str, Any] = {"run_id": recorder.run_id, "count": images.count, "images": len(selection.images)}
    notes |= {"origin": writer.contents.jobs[study.job.name]}
    notes |= {"merged": selection.merged, "trained_on": selection.trained_on}
    tables = {
        "model_traits": [{key: row[key] for key in JOB_NOTES["model_traits"]} for row in described],
        "trained_models": training_rows(study),
        "accuracy": accuracy_rows(study, everything, scan(writer.layout, "predictions")),
    }
    writer.remember_job(study.job.name, grid.cells, notes | tables)
