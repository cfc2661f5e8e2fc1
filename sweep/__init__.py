"""Sweeps of adversarial attacks and defenses over image classifiers.

Imports are deferred: queries must not wait for torch, and a GPU worker may lack Ray, Polars and pydantic.
"""

from __future__ import annotations

from sweep.search_path import LibrariesFirst

with LibrariesFirst():
    from collections.abc import Mapping, Sequence
    from os import PathLike
    from pathlib import Path
    from typing import TYPE_CHECKING, Any

    from sweep.driver.options import PATIENCE_SECONDS, WorkerOptions
    from sweep.errors import InputError
    from sweep.evaluation import evaluate

if TYPE_CHECKING:
    from sweep.driver.run import Summary
    from sweep.store.merging import Merged
    from sweep.store.reader import Store

__all__ = ["InputError", "evaluate", "merge", "open", "report", "run"]

# A wheel has kernels/, analyses/ and jobs/ inside this package. In a checkout they lie beside it.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parents[1]))


def run(
    job: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    address: str | None = None,
    workers: int | None = None,
    device: str | None = None,
    patience: float = PATIENCE_SECONDS,
) -> Summary:
    """Run or resume a job: a TOML file, a bundled job's name, or a dict of the same shape.

    Raises InputError for bad input. Cells that fail are counted in the summary, and listed in the store's `errors`.
    """
    with LibrariesFirst():
        from sweep.driver.run import run_study
        from sweep.job.load import load_job
        from sweep.planning.study import Study

        return run_study(Study(load_job(job, overrides)), out, WorkerOptions(address, workers, device, patience))


def open(path: str | PathLike[str], job: str | None = None) -> Store:
    """A store's tables as Polars LazyFrames and its images as arrays, for all of its jobs or for one."""
    with LibrariesFirst():
        from sweep.analyses.notebook import ShownStore

        return ShownStore(path, job)


def report(
    store: Store | Summary | str | PathLike[str],
    to: str | PathLike[str] | None = None,
    *,
    job: str | None = None,
    paper: int | Sequence[int] = (),
    l2: float | None = None,
    linf: float | None = None,
) -> Path | str:
    """Writes the report of a store, a run's summary or a store's folder, as `sweep report` does. Gives the page."""
    with LibrariesFirst():
        from sweep.analyses.report import write_report

        shown: Any = open(store, job) if isinstance(store, str | PathLike) else getattr(store, "store", store)
        shown = shown if job is None else open(shown.layout.root, job)
        if job is None and len(shown.jobs) < len(shown.layout.job_files()):
            (job,) = shown.jobs
        if job is not None and to is None:
            to = shown.layout.url(shown.layout.job_report(job))
        return write_report(shown, l2, linf, to, papers=[paper] if isinstance(paper, int) else paper)


def merge(*sources: str | PathLike[str], into: str | PathLike[str]) -> list[Merged]:
    """Adds to the store `into` all that the sources have and it lacks. The sources are never changed."""
    with LibrariesFirst():
        from sweep.store.merging import merge

        return merge(sources, into)
