"""`sweep prune`: dropping rows that newer ones have replaced or, if told to, all that no job asks for."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from sweep.errors import InputError, unknown
from sweep.store.contents import Contents
from sweep.store.job_lists import JobList, every_list
from sweep.store.layout import Damaged, Layout
from sweep.store.mending import IS_FIRST_ROW, among, drop_incomplete, keep, open_for_writing
from sweep.store.parts import scan
from sweep.store.tables import NAMES
from sweep.store.writer import RESERVE

# What a cell is called, as opposed to its content. Of two rows that agree in these, one is a new version of the other:
# from other weights, pixels, labels, size or fit, or from another revision of a method.
_SLOT = (
    *("model", "dataset", "image", "goal", "seed", "repeat", "attack", "attack_params", "tau"),
    *("defense", "defense_params", "adaptive", "target"),
)


@dataclass(frozen=True)
class Unasked:
    """What no job asks for, and what pruning does with it."""

    rows: pl.DataFrame  # with `job`, which asked for the row last, `replaced` and `dropped`
    probe_parts: pl.DataFrame  # with `dropped`
    clean_ids: pl.DataFrame  # that stay

    @property
    def counts(self) -> pl.DataFrame:
        keys = "job", "model", "attack", "replaced", "dropped"
        return self.rows.group_by(keys).agg(rows=pl.len()).sort(keys, nulls_last=True)


def find_unasked(place: str | os.PathLike[str], *, everything: bool = False, forget: Sequence[str] = ()) -> Unasked:
    """Finds what `prune` would drop. It raises unless it knows what each job asks for."""
    layout = _store_at(place)
    lists = _lists(layout, forget)
    columns = "task_id", "clean_id", *NAMES
    asked = pl.concat(
        [pl.DataFrame(schema=dict.fromkeys([*columns, "job"], pl.String))]
        + [each.cells(*columns).with_columns(job=pl.lit(name)) for name, each in lists.items()]
    )
    stored = scan(layout, "results").with_row_index("position").with_columns(is_first=IS_FIRST_ROW)
    stored = stored.select("position", "is_first", "task_id", "attack_id", "clean_id", *_SLOT)
    # A random target follows from the pixels, so it is no part of what the cell is called.
    results = stored.with_columns(target=pl.when(pl.col("goal") != "random").then("target")).collect()

    former = scan(layout, "former_cells").collect()
    for name in forget:
        with contextlib.suppress(Damaged):
            own = JobList(layout, layout.job(name)).cells("task_id")
            former = former.vstack(own.select(job=pl.lit(name), task_id="task_id"))
    old = results.join(asked, "task_id", "anti").join(former.unique(), "task_id", "left")
    if len(lists) == 1 and not forget:
        # Format 1 kept no record of whose rows they were.
        old = old.with_columns(pl.col("job").fill_null(next(iter(lists))))
    current = asked.join(results.drop(*NAMES, strict=False), "task_id")
    newest = current.group_by("job", *_SLOT).agg(newest=pl.max("position"))
    # Only its own job can replace a row: another may well give the same name to another model.
    old = old.join(newest, ["job", *_SLOT], "left", nulls_equal=True)
    old = old.with_columns(replaced=(pl.col("newest") > pl.col("position")).fill_null(False).all().over("task_id"))
    old = old.sort("job").unique("task_id", keep="first").with_columns(dropped=pl.col("replaced") | everything)
    # The rows that judge an attack's image cannot stay without the attack's own.
    staying = results.join(old.filter("dropped"), "task_id", "anti")
    old = old.with_columns(dropped=pl.col("dropped") & ~(pl.col("is_first") & among(staying.select("attack_id"))))
    staying = results.join(old.filter("dropped"), "task_id", "anti")

    probes = scan(layout, "probe_parts").select("probe_id").collect()
    for file in filter(layout.expects, map(layout.job_probes, lists)):
        cells = JobList(layout, file).cells("probe_id", "baseline_id")
        probes = probes.remove(among(cells.unpivot().select(probe_id="value")))
    clean_ids = pl.concat([staying.select("clean_id"), asked.select("clean_id")]).unique()
    return Unasked(old, probes.with_columns(dropped=everything), clean_ids)


def prune(place: str | os.PathLike[str], *, everything: bool = False, forget: Sequence[str] = ()) -> Unasked:
    """Drops the rows that `find_unasked` marks, with their images and traces, and gives what it found."""
    layout = _store_at(place)
    # Whatever refuses it does so before the store is changed.
    find_unasked(place, everything=everything, forget=forget)
    layout.delete(RESERVE)
    writer, lost = open_for_writing(place)
    with contextlib.closing(writer):
        if lost := [file for file in lost if not file.startswith("jobs/")]:
            raise Damaged(layout.url(lost[0]), "was damaged or missing", "run the jobs again before pruning")
        found = find_unasked(place, everything=everything, forget=forget)
        lists = [file for name in forget for file in (layout.job(name), layout.job_probes(name))]
        jobs = {name: origin for name, origin in writer.contents.jobs.items() if name not in forget}
        writer.record(remove=lists, jobs=jobs, untidy=True)
        for file in lists:
            layout.delete(file)
        keep(writer, "runs", ~pl.col("job").is_in(list(forget)))
        keep(writer, "results", ~among(found.rows.filter("dropped").select("task_id")))
        keep(writer, "probe_parts", ~among(found.probe_parts.filter("dropped").select("probe_id")))
        drop_incomplete(writer)
        keep(writer, "clean_images", among(found.clean_ids))
        keep(writer, "former_cells", ~among(found.rows.filter("dropped").select("task_id")))
        with contextlib.suppress(OSError):
            writer.keep_reserve()
    return found


def _store_at(place: str | os.PathLike[str]) -> Layout:
    if not (layout := Layout(place)).exists():
        raise InputError(f"{place} is not a store")
    return layout


def _lists(layout: Layout, forget: Sequence[str]) -> dict[str, JobList]:
    """Gives the list of every job that has run here, other than those to forget."""
    names = {*(layout.contents() or Contents()).jobs, *scan(layout, "runs").select("job").collect().to_series()}
    lists = {each.notes["name"]: each for each in every_list(layout, but=list(map(layout.job, forget)))}
    for name in forget:
        if name not in names and not layout.has(layout.job(name)):
            raise unknown("job", name, {*names, *lists})
    for name in sorted(names - {*lists, *forget}):
        raise InputError(
            f"the job {name!r} has no list of its cells in {layout.url('jobs')}, so nothing is dropped; "
            "run it again, or give it up with --forget"
        )
    if not lists and not forget:
        raise InputError(f"no job has a list of its cells in {layout.url('jobs')}, so nothing is dropped")
    return lists
