"""What `sweep run` and `sweep plan` print."""

import shlex
import sys
from collections.abc import Sequence
from itertools import islice

import polars as pl
import typer

from sweep.analyses.answer import TITLE, Answer
from sweep.analyses.cautions import cautions
from sweep.analyses.formats import to_display
from sweep.analyses.rates import overview
from sweep.cli import INTERRUPTED
from sweep.cli.status import error_lines
from sweep.driver.job_names import refuse_another_file
from sweep.driver.options import WorkerOptions
from sweep.driver.run import default_store, run_study
from sweep.errors import InputError
from sweep.job.job import Job
from sweep.job.load import load_job
from sweep.kernels.memory import keep_freed_memory, return_freed_memory
from sweep.planning.datasets import DatasetNotGiven
from sweep.planning.estimate import Estimate, estimate
from sweep.planning.plan import Plan, bounds_without_images, plan_job
from sweep.planning.probing import ProbePlan
from sweep.planning.study import Study
from sweep.store.contents import Contents
from sweep.store.layout import Layout
from sweep.store.reader import Store
from sweep.terminal import duration, printable, table

_MOST_ROWS, _ROWS_OF_MANY = 24, 12  # so that a wide grid's summary fits a screen
_MOST_MATRICES, _MOST_COLUMNS = 2, 10
_MANY_CELLS = 50_000  # whose summary needs enough memory to be worth a collection first


def run_jobs(names: Sequence[str], out: str | None, overrides: Sequence[str], options: WorkerOptions) -> bool:
    """Runs jobs in turn, prints their summaries, and says whether every cell is done."""
    complete = True
    keep_freed_memory()
    # All are checked first, so that a mistake in the last job shows before the first has run for days.
    for study in [Study(job) for job in _load(names, overrides)]:
        try:
            summary = run_study(study, out, options)
        except KeyboardInterrupt:
            print("Interrupted. Progress is saved; the same command resumes.", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None
        if summary.cells > _MANY_CELLS:
            return_freed_memory()
        store = summary.store
        print(summary.headline)
        if summary.models_trained:
            print(f"  and {summary.models_trained:,} models trained in this run")
        if summary.probe_cells:
            print(f"  and {summary.probe_cells:,} probe cells, {summary.probe_cells_computed:,} in this run")
        print_figures(store)
        for caution in cautions(store):
            print(printable(f"warning: {caution}"))
        print(*error_lines(store), f"Next: sweep report {shlex.quote(str(out or default_store(study)))}", sep="\n")
        complete &= not summary.failed
    return complete


def plan_jobs(names: Sequence[str], out: str | None, overrides: Sequence[str], *, with_estimate: bool) -> None:
    for job in _load(names, overrides):
        try:
            study = Study(job, download=False)
        except DatasetNotGiven as absent:
            if with_estimate:
                raise
            _print_bounds(job, absent)
        else:
            plan = plan_job(study, store := out or default_store(study))
            refuse_another_file(job, layout := Layout(store), layout.contents() or Contents())
            _print_plan(study, plan)
            if with_estimate:
                _print_estimate(estimate(study, plan, WorkerOptions().torch_device()))


def print_figures(store: Store) -> None:
    """Prints the main table and, where that leaves out an attack's goal or cost, the success rates.

    A transfer attack also gets its first matrices, if they are narrow enough.
    """
    answer = Answer(store)
    tables = {} if answer.shows_every_attack else {"Success": overview(answer.results)}
    if (answer.results["feedback"] == "transfer").any():
        from sweep.analyses import transfer_matrix  # It imports Matplotlib.

        stored = store.results_by_job.filter(feedback="transfer").collect()
        matrices = islice(transfer_matrix.exhibits(stored), _MOST_MATRICES)
        tables |= {
            each.note.rstrip("."): each.shown
            for each in matrices
            if each.shown is not None and each.shown.width <= _MOST_COLUMNS
        }
    for title, rows in (tables | {TITLE: answer.table.drop("job")}).items():
        if len(shown := to_display(rows if len(rows) <= _MOST_ROWS else rows.head(_ROWS_OF_MANY))):
            print(f"\n{title}:", table(shown.columns, shown.iter_rows()), sep="\n")
        if hidden := len(rows) - len(shown):
            print(f"and {hidden:,} more rows, which the report and `sweep query` have")
    print()


def _print_bounds(job: Job, absent: DatasetNotGiven) -> None:
    if job.file.images.count is None:
        raise absent
    cells, queries = bounds_without_images(job, job.file.images.count)
    print(f"{printable(job.name)}: at most {cells:,} cells\n  images: at most {job.file.images.count:,}")
    if trainings := len(job.training) + len(job.derived_models()):
        print(f"  models to train: at most {trainings:,}")
    print(f"  queries: at most {queries:,}\n  These come from the job file alone.")
    print(f"  {str(absent).removeprefix(f'{job.origin}: ')}")


def _print_plan(study: Study, plan: Plan) -> None:
    selection, at_most = plan.grid.selection, "at most " if plan.grid.lacking else ""
    print(f"{printable(study.job.name)}: {at_most}{plan.done + len(plan.missing):,} cells")
    print(f"  images: {at_most}{len(selection.images):,} of {len(study.dataset.source.entries):,}")
    if selection.shortfall:
        print(f"  {selection.shortfall}")
    if selection.merged:
        print(f"  merged: {selection.merged:,} with the same pixels and label as an earlier one")
    if selection.trained_on:
        print(f"  left out: {selection.trained_on:,} that are also training images")
    for index, (_, message) in selection.faults.items():
        print(printable(f"  unreadable: {study.dataset.source.entries[index].name} ({message})"))
    if absent := [name for name, each in study.models.items() if each.pending and each not in study.trainings]:
        print(printable(f"  weights to download, without which no cell counts as done: {', '.join(absent)}"))
    for each in plan.trainings:
        name = each.model.name + (f" with adversarial_training ({each.defense.form})" if each.defense else "")
        print(printable(f"  to train: {name}, {each.settings.epochs:,} epochs of {each.image_count:,} images"))
    print(f"  done: {plan.done:,}\n  to do: {at_most}{len(plan.missing):,}")
    for reason, count in plan.reasons.items():
        print(f"    {count:,} {reason}")
    print(f"  attacks to run: at most {len(plan.attacks):,}\n  queries: at most {plan.query_bound:,}")
    if len(plan.probes.cells):
        _print_probes(plan.probes)
    if at_most:
        print("  The cells depend on clean predictions, which the run makes first.")


def _print_estimate(found: Estimate) -> None:
    print(f"  timed on {found.device}, in images a second:")
    for name, speed in sorted(found.speeds.items()):
        gradients = f", {1 / speed.gradients:,.0f} with gradients" if speed.gradients else ""
        print(f"    {printable(name)}: {1 / speed.scores:,.0f} scored{gradients}")
    stages = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in found.seconds.items()) or "nothing to do"
    print(
        f"  time there, if every attack uses its whole budget: {sum(found.seconds.values()) / 3600:,.3f} h ({stages})"
    )
    print(f"  disk: up to about {found.disk_bytes / 1e6:,.1f} MB more")


def _print_probes(plan: ProbePlan) -> None:
    at_most = "" if plan.settled else "at most "
    print(f"  probe cells: {at_most}{len(plan.cells):,}, of which {at_most}{plan.unfinished:,} to do")
    for name, passes in plan.missing.group_by("probe").agg(pl.col("passes").sum()).sort("probe").iter_rows():
        print(f"    {name}: {at_most}{passes:,} forward passes")


def _load(names: Sequence[str], overrides: Sequence[str]) -> list[Job]:
    jobs = [load_job(name, overrides) for name in names]
    for position, job in enumerate(jobs):
        if job.name in [earlier.name for earlier in jobs[:position]]:
            raise InputError(f"{job.origin}: name: another of these jobs is also named {job.name!r}")
    return jobs
