"""`sweep merge`: adding to a store all that other stores have and it lacks.

Everything is found by its id, and an attack's rows are committed with its image and trace. So a merge that is killed
leaves a sound store, and the same command finishes it. The sources are only read.
"""

import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from sweep.errors import InputError
from sweep.images.packing import pack_image
from sweep.store import checksums
from sweep.store.clashes import refuse_clashing_models, refuse_clashing_weights
from sweep.store.job_lists import JobList, encode, every_list
from sweep.store.layout import Layout
from sweep.store.mending import open_for_writing
from sweep.store.parts import scan
from sweep.store.reduced import IMAGE
from sweep.store.robustness import BREAKS
from sweep.store.shown import as_shown
from sweep.store.stored_images import image_ids, read_images
from sweep.store.tables import JOB_CELLS, TABLES
from sweep.store.writer import Writer

Place = str | os.PathLike[str]
_AT_ONCE = 5000  # attacks, or parts of probes
_IS_REDUCED = pl.col("precision").fill_null("float32") != "float32"


@dataclass(frozen=True)
class Merged:
    """What one source gave."""

    source: str
    rows: int  # of `results`
    shared: int  # that the store already had
    left_out: int  # that judge another image of an attack than the one in the store
    jobs: dict[str, str]  # each job's name in the source, and its name now
    other_runs: dict[str, int]  # the jobs that were made for successes which the store's own runs lack, with how many

    def __str__(self) -> str:
        lines = [f"{self.source}: {self.rows:,} rows added, and {self.shared:,} were there already"]
        if self.left_out:
            lines.append(
                f"  {self.left_out:,} rows were left out: both stores ran their attacks, and found different images. "
                "The store keeps its own, and running the job again judges it wherever a row is missing"
            )
        lines += [
            f"  {count:,} attacks succeeded only in the source. They are kept as the job {name!r}, and count against "
            "every job's robust accuracy"
            for name, count in self.other_runs.items()
        ]
        renamed = (
            f"  the job {old!r} is now {new!r}, as another has its name" for old, new in self.jobs.items() if old != new
        )
        return "\n".join([*lines, *renamed])


def merge(sources: Sequence[Place], into: Place) -> list[Merged]:
    """Makes `into` if it does not exist. Where two stores have one cell, the earlier one's result stays."""
    layouts, target = [Layout(each) for each in sources], Layout(into)
    for layout in layouts:
        if not layout.exists():
            raise InputError(f"{layout.root} is not a store")
        if _resolved(layout) == _resolved(target):
            raise InputError(f"{layout.root} is both a source and --into; leave it out of the sources, to add to it")
    refuse_clashing_models(stores := [*[target] * target.exists(), *layouts])
    refuse_clashing_weights(stores)
    with open_for_writing(into)[0] as writer:
        return [_Source(layout, writer).merge() for layout in layouts]


def _resolved(layout: Layout) -> Path | str:
    return layout.root.resolve() if isinstance(layout.root, Path) else layout.root


class _Source:
    """One store that is being added to the writer's."""

    def __init__(self, layout: Layout, writer: Writer) -> None:
        self._layout, self._writer, self._target = layout, writer, writer.layout
        # Lists and rows are read before what they point to, in case a driver is still adding to this store.
        self._lists = {each.notes["name"]: each for each in every_list(layout)}
        self._results = scan(layout, "results").collect()
        self._names = {name: self._name_for(name, own.lazy_cells) for name, own in self._lists.items()}

    def merge(self) -> Merged:
        # Runs go first. With one whose list is missing, pruning refuses to take the new rows for unwanted.
        for table, keys in (("runs", ["run_id"]), ("errors", ["run_id"]), ("predictions", ["prediction_id"])):
            self._add_rows(table, keys)
        for table in ("former_cells", "models"):
            self._add_rows(table, list(TABLES[table]))
        self._add_rows("learning_curves", ["training_id"])
        for file in self._layout.files("weights").keys() - self._target.files("weights").keys():
            self._writer.add_file(file, _with_checksum(self._layout.read_intact(file)))
        self._add_images("clean_images", image_ids(self._layout, "clean_images"))

        new = self._results.join(scan(self._target, "results").select("task_id").collect(), "task_id", "anti")
        differing = self._differing_attacks().implode()
        kept = new.remove(pl.col("attack_id").is_in(differing))
        self._add_attacks(kept)
        other_runs = self._add_other_successes(differing)
        same = self._results.remove(pl.col("attack_id").is_in(differing))
        self._add_images("defended_images", same.select("task_id"))
        self._add_probes(differing)
        self._add_lists()
        counts = len(kept), len(same) - len(kept), len(self._results) - len(same)
        return Merged(str(self._layout.root), *counts, self._names, other_runs)

    def _add_rows(self, table: str, keys: list[str]) -> None:
        rows = scan(self._layout, table)
        if "job" in TABLES[table]:
            rows = rows.with_columns(pl.col("job").replace(self._names))
        new = rows.join(scan(self._target, table), keys, "anti", nulls_equal=True, maintain_order="left").collect()
        self._writer.add({table: new.to_dicts()})
        self._writer.flush()

    def _add_images(self, table: str, ids: pl.DataFrame) -> None:
        key = ids.columns[0]
        for own, image in read_images(self._layout, table, ids.join(image_ids(self._target, table), key, "anti")[key]):
            self._writer.add({table: [{key: own, **pack_image(image.transpose(2, 0, 1))}]})
        self._writer.flush()

    def _differing_attacks(self) -> pl.Series:
        """Two machines can end one attack at different images, whose verdicts must not be mixed."""
        shared = image_ids(self._layout, "adversarial_images").join(
            image_ids(self._target, "adversarial_images"), "attack_id"
        )
        mine, theirs = (
            {key: _digest(image) for key, image in read_images(layout, "adversarial_images", shared["attack_id"])}
            for layout in (self._layout, self._target)
        )
        # A run in reduced precision would take the place of the store's own run in float32.
        stored = scan(self._target, "results").filter(status="ok").select(IMAGE).collect().to_series().implode()
        twins = self._results.filter(_IS_REDUCED, IMAGE.str.reverse().is_in(stored), ~IMAGE.is_in(stored))["attack_id"]
        return pl.concat([pl.Series([key for key in mine if theirs[key] != mine[key]], dtype=pl.String), twins])

    def _add_other_successes(self, differing: pl.Series) -> dict[str, int]:
        """Keeps each success that the store's own failure on that cell would hide, in a job of its own."""
        # A cell's twin is the same cell in the other precision, whose ids are its own reversed; see `reduced.py`.
        ids = self._results["task_id"].implode()
        failures = as_shown(scan(self._target, "results")).filter(~BREAKS, status="ok").collect()
        twins = failures.filter(_IS_REDUCED, ~pl.col("task_id").is_in(ids))["task_id"].str.reverse().implode()
        failed = pl.concat([failures["task_id"], failures.remove(_IS_REDUCED)["task_id"].str.reverse()]).implode()
        is_hidden = (pl.col("attack_id").is_in(differing) & pl.col("task_id").is_in(failed)) | (
            pl.col("task_id").is_in(twins) & (pl.col("precision_asked") == "auto")
        )
        won, jobs = as_shown(self._results.lazy()).filter(BREAKS).select("task_id").collect(), {}
        for old, own in self._lists.items():
            cells = pl.concat([pl.DataFrame(schema=JOB_CELLS), own.cells()], how="diagonal")
            if not len(hidden := cells.join(won, "task_id", "semi").filter(is_hidden)["attack_id"].unique()):
                continue
            rows = self._results.filter(pl.col("attack_id").is_in(hidden.implode()))
            images = {key: _digest(image) for key, image in read_images(self._layout, "adversarial_images", hidden)}
            # Their ids are taken, so they get new ones from their images.
            new = {
                key: hashlib.sha256(key.encode() + images[attack_id]).hexdigest()[:32]
                for task_id, attack_id in rows.select("task_id", "attack_id").iter_rows()
                for key in (task_id, attack_id)
            }
            self._add_attacks(rows, new)
            cells = _renamed(cells.filter(pl.col("task_id").is_in(list(new))), new)
            cells = cells.with_columns(precision_asked=pl.lit(None, pl.String))
            name = self._name_for(f"{self._names[old]}-other-runs", cells.lazy())
            notes = {"name": name, "origin": {"named": True}, "count": None, "images": cells["image"].n_unique()}
            self._writer.add_file(self._target.job(name), encode(cells, own.notes | notes))
            jobs[name] = len(hidden)
        return jobs

    def _add_attacks(self, rows: pl.DataFrame, new_ids: Mapping[str, str] = {}) -> None:
        """Adds those of the rows that the store lacks, with their images and traces, and under any `new_ids`."""
        old_ids, traces = {new: old for old, new in new_ids.items()}, scan(self._layout, "traces")
        if new_ids:
            stored_ids = scan(self._target, "results").select("task_id").collect()
            rows = _renamed(rows, new_ids).join(stored_ids, "task_id", "anti", maintain_order="left")
            traces = traces.with_columns(pl.col("attack_id").replace(dict(new_ids)))
        is_stored = pl.col("attack_id").is_in(image_ids(self._target, "adversarial_images")["attack_id"].implode())
        needs_image = (pl.col("status") == "ok").any().over("attack_id") & ~is_stored
        for some in rows.remove(needs_image).iter_slices(_AT_ONCE):
            self._writer.add({"results": some.to_dicts()})
        rows = rows.filter(needs_image)
        for ids in rows.select("attack_id").unique(maintain_order=True).iter_slices(_AT_ONCE):
            results, points = (
                each.join(ids.lazy(), "attack_id", "semi", maintain_order="left")
                .collect()
                .rows_by_key("attack_id", named=True, include_key=True)
                for each in (rows.lazy(), traces)
            )
            for old, image in read_images(self._layout, "adversarial_images", ids["attack_id"].replace(old_ids)):
                key = new_ids.get(old, old)
                stored = [{"attack_id": key, **pack_image(image.transpose(2, 0, 1))}]
                self._writer.add(
                    {"results": results.pop(key), "traces": points.get(key, []), "adversarial_images": stored}
                )
            if results:
                raise InputError(f"{self._layout.root} has rows without their images; `sweep run` mends the store")
        self._writer.flush()

    def _add_probes(self, differing: pl.Series) -> None:
        keys = ["probe_id", "part"]
        parts = scan(self._layout, "probe_parts").join(scan(self._target, "probe_parts"), keys, "anti").collect()
        if len(differing[0]):
            # Only a job's list says which attack a measurement is of.
            listed = [JobList(self._layout, file).cells() for file in self._layout.job_files(".probes")]
            is_tainted = pl.any_horizontal(pl.col("attack_id", "second_attack_id").is_in(differing)).fill_null(False)
            sound = [ids for each in listed for ids in (each.remove(is_tainted)["probe_id"], each["baseline_id"])]
            parts = parts.filter(pl.col("probe_id").is_in(pl.concat(sound).implode())) if sound else parts.clear()
        for some in parts.iter_slices(_AT_ONCE):
            views = scan(self._layout, "measurements").join(some.lazy(), keys, "semi", maintain_order="left").collect()
            self._writer.add({"measurements": [views.to_dict()], "probe_parts": some.to_dicts()})
            self._writer.flush()

    def _name_for(self, name: str, asked: pl.LazyFrame) -> str:
        """A job keeps its name, unless the store has one of that name which asks for other cells."""
        cells = set(asked.select("task_id").collect().to_series())
        for candidate in (name if number == 1 else f"{name}-{number}" for number in itertools.count(1)):
            if self._target.has(file := self._target.job(candidate)):
                if set(JobList(self._target, file).lazy_cells.select("task_id").collect().to_series()) == cells:
                    break
            elif candidate == name or candidate not in self._lists:
                break
        return candidate

    def _add_lists(self) -> None:
        for old, own in self._lists.items():
            name, target = self._names[old], self._target
            if self._layout.has(probes := self._layout.job_probes(old)):
                files = [
                    (self._layout, probes),
                    *[(target, target.job_probes(name))] * target.has(target.job_probes(name)),
                ]
                cells = pl.concat([JobList(*each).cells() for each in files], how="diagonal").unique(
                    maintain_order=True
                )
                self._writer.add_file(target.job_probes(name), encode(cells, {"name": name}))
            if not target.has(target.job(name)):
                # The job's file is on someone else's machine, so whoever runs a job of this name here continues it.
                notes = own.notes | {"name": name, "origin": {"named": True}}
                self._writer.add_file(target.job(name), encode(own.lazy_cells.collect(), notes))


def _renamed(cells: pl.DataFrame, new_ids: Mapping[str, str]) -> pl.DataFrame:
    """Gives cells their new ids. They lose their `craft_id`, so that no later run takes their image for its own."""
    return cells.with_columns(pl.col("task_id", "attack_id").replace(dict(new_ids)), craft_id=pl.lit(None, pl.String))


def _digest(image: np.ndarray) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()


def _with_checksum(weights: bytes) -> bytes:
    """Format 1 kept the checksum outside the file."""
    return weights if checksums.is_intact(weights) else checksums.with_header(weights, {})
