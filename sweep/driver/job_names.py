"""Which of a store's jobs a run continues. A run replaces its job's list of cells, so no two jobs may share a name."""

import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

import polars as pl

from sweep.errors import InputError
from sweep.job.job import Job
from sweep.job.load import BUNDLED
from sweep.planning.plan import grid_from_store
from sweep.planning.study import Study
from sweep.store.contents import Contents
from sweep.store.job_lists import JobList
from sweep.store.layout import Layout
from sweep.store.parts import scan
from sweep.store.writer import Writer

RAY_COPY = "/runtime_resources/working_dir_files/"  # in the path of the temporary copy that a submitted job runs in

Origin = dict[str, Any]


def claim_name(study: Study, writer: Writer) -> None:
    """Records where the job came from. An unnamed job gets its name here, and a second file of one name is refused."""
    job, layout = study.job, writer.layout
    known = _known_jobs(layout, writer.contents)
    if job.source:
        origin = _file_origin(job.source, layout)
        refuse_another_file(job, layout, writer.contents)
    elif job.file.name:
        origin = {"named": True} | known.get(job.name, {})
    else:
        origin = _unnamed_origin(study)
        job.name = _name_for_unnamed(study, layout, origin, known)
    writer.record(jobs=known | {job.name: origin})


def left_out(layout: Layout, job: str, cells: pl.DataFrame) -> pl.DataFrame:
    """Gives the `task_id` of each finished cell in the job's last list that is not among `cells`."""
    asked = JobList(layout, layout.job(job)).cells("task_id") if layout.has(layout.job(job)) else cells.clear()
    if (gone := asked.select("task_id").join(cells, "task_id", "anti").unique()).is_empty():
        return gone
    return gone.join(scan(layout, "results").select("task_id").collect(), "task_id", "semi")


def _file_origin(file: Path, layout: Layout) -> Origin:
    if file.parent == BUNDLED.resolve():
        return {"named": True, "bundled": file.stem}
    if RAY_COPY in file.as_posix():
        return {"named": True}
    # The path from the store still finds the file in a project that was moved or copied whole.
    relative = [os.path.relpath(file, layout.root.resolve())] if isinstance(layout.root, Path) else []
    return {"named": True, "paths": [str(file), *relative]}


def _known_jobs(layout: Layout, contents: Contents) -> dict[str, Origin]:
    """Gives the origins of a store's jobs by name. Each job's list has a copy, in case the record was lost."""
    lists = [JobList(layout, file) for file in layout.job_files()]
    return {each.notes["name"]: each.notes.get("origin", {}) for each in lists} | contents.jobs


def refuse_another_file(job: Job, layout: Layout, contents: Contents) -> None:
    """Raises if the store has a job of this name from another file that still exists."""
    recorded = _known_jobs(layout, contents).get(job.name, {})
    base = layout.root.resolve() if isinstance(layout.root, Path) else Path()
    paths = [BUNDLED / f"{recorded['bundled']}.toml"] if "bundled" in recorded else recorded.get("paths", [])
    others = [(base / path).resolve() for path in paths if os.path.isfile(base / path)]  # noqa: PTH113
    if job.source and others and not any(map(job.source.samefile, others)):
        raise InputError(
            f"{job.origin}: {layout.root} already has a job named {job.name!r}, from {others[0]}, whose "
            "results this one would hide; give this one a `name` of its own, or use another --out"
        )


def _unnamed_origin(study: Study) -> Origin:
    objects = []

    def stand_in(value: object) -> str:
        objects.append(value)
        return type(value).__name__

    given = study.job.file.model_dump(exclude_unset=True)
    definition = json.dumps([given, str(study.job.path("."))], default=stand_in, sort_keys=True)
    return {"definition": hashlib.sha256(definition.encode()).hexdigest()[:32], "has_objects": bool(objects)}


def _name_for_unnamed(study: Study, layout: Layout, origin: Origin, known: dict[str, Origin]) -> str:
    """Gives the name of the unnamed job that this one repeats or extends, or else a new one."""
    candidates = (study.job.name if number == 1 else f"{study.job.name}-{number}" for number in itertools.count(1))
    fresh = next(name for name in candidates if name not in known)
    unnamed = [name for name, each in known.items() if not each.get("named") and name.startswith(study.job.name)]
    for name in unnamed:
        # Of a module or an array the definition has only the type, so there the cells must tell.
        if known[name] == origin and not (origin["has_objects"] and layout.has(layout.job(name))):
            return name
    listed = [name for name in unnamed if layout.has(layout.job(name))]
    if listed and not (grid := grid_from_store(study, layout)).lacking:
        for name in listed:
            earlier = JobList(layout, layout.job(name)).cells("task_id")
            if earlier.join(grid.cells, "task_id", "anti").is_empty() and _keeps_probes(study, layout, name):
                return name
    return fresh


def _keeps_probes(study: Study, layout: Layout, name: str) -> bool:
    if not layout.has(file := layout.job_probes(name)):
        return True
    asked = {(each.probe.name, each.probe.canonical()) for each in study.job.probes}
    return set(JobList(layout, file).cells("probe", "probe_params").unique().rows()) <= asked
