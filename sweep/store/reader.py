"""Reading a store, at any moment: `sweep.open`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from sweep.errors import InputError, unknown
from sweep.store.job_lists import JobList, every_list
from sweep.store.layout import Layout
from sweep.store.measurements import PROBE_COLUMNS, beside_baselines, with_progress
from sweep.store.parts import scan
from sweep.store.reduced import as_stored
from sweep.store.robustness import robustness
from sweep.store.shown import as_shown, with_norm
from sweep.store.sql import run_query
from sweep.store.stored_images import read_images
from sweep.store.tables import JOB_CELLS, JOB_NOTES, JOB_PROBES, NAMES, TABLES

VIEWS = (
    *("results", "all_results", "traces", "errors", "all_errors", "models", "predictions", "runs", "cells"),
    *("robustness", "accuracy", "trained_models", "learning_curves", "probe_cells", *PROBE_COLUMNS),
)


class Store:
    """Tables hold the cells that each job last asked for; those named `all_...` hold the whole history."""

    def __init__(self, path: str | os.PathLike[str], job: str | None = None) -> None:
        self.layout = Layout(path)
        if not self.layout.exists():
            raise InputError(f"{path} is not a store; `sweep run JOB --out {path}` makes one")
        is_listed = job is not None and self.layout.expects(self.layout.job(job))
        lists = [JobList(self.layout, self.layout.job(job))] if job and is_listed else every_list(self.layout)
        self._lists = {each.notes["name"]: each for each in lists}
        self.jobs: dict[str, dict[str, Any]] = {name: self._lists[name].notes for name in sorted(self._lists)}
        if job is not None and not is_listed:
            raise unknown("job", job, self.jobs)

    @property
    def cells(self) -> pl.LazyFrame:
        """What the jobs ask for, done or not. A cell is listed once for each job and goal that asks for it."""
        listed = [self._lists[name].lazy_cells.with_columns(job=pl.lit(name)) for name in self.jobs]
        cells = pl.concat([pl.LazyFrame(schema={**JOB_CELLS, "job": pl.String}), *listed], how="diagonal")
        return with_norm(as_stored(cells, self.layout))

    @property
    def results(self) -> pl.LazyFrame:
        return self.results_by_job.unique("task_id", keep="first", maintain_order=True).select(*TABLES["results"])

    @property
    def results_by_job(self) -> pl.LazyFrame:
        """The results with their `job` and its labels. A cell is listed once for each job and goal that asks for it."""
        labels = "attack_label", "defense_label"
        asked, stored = self.cells.select("job", "task_id", *NAMES, *labels), self.all_results.drop(*NAMES)
        return asked.join(stored, on="task_id", maintain_order="left").select("job", *TABLES["results"], *labels)

    @property
    def all_results(self) -> pl.LazyFrame:
        return as_shown(scan(self.layout, "results"))

    @property
    def robustness(self) -> pl.LazyFrame:
        """Clean and robust accuracy, with a row for each model, defense, norm and bound."""
        return robustness(self)

    @property
    def traces(self) -> pl.LazyFrame:
        return scan(self.layout, "traces").join(self.cells, on="attack_id", how="semi", maintain_order="left")

    @property
    def errors(self) -> pl.LazyFrame:
        """The errors of each job's latest run, which tried every earlier failure again."""
        latest = self.all_errors.filter(pl.col("run_id").is_in([notes["run_id"] for notes in self.jobs.values()]))
        return latest.join(self.all_results, on="task_id", how="anti", maintain_order="left")

    @property
    def all_errors(self) -> pl.LazyFrame:
        return scan(self.layout, "errors")

    @property
    def models(self) -> pl.LazyFrame:
        latest = scan(self.layout, "models").unique(["model_id", "model"], keep="last", maintain_order=True)
        observers = self.probe_cells.select(model_id="observer_id", model="observer")
        used = pl.concat([self.cells.select("model_id", "model"), observers])
        keys, traits = ["model_id", "model"], self._noted("model_traits").drop("job")
        own = traits.group_by(keys).agg(pl.all().drop_nulls().first())
        return latest.join(used, keys, "semi", maintain_order="left").update(own, keys, include_nulls=True)

    @property
    def predictions(self) -> pl.LazyFrame:
        return scan(self.layout, "predictions").join(self.cells, on=["model_id", "clean_id"], how="semi")

    @property
    def runs(self) -> pl.LazyFrame:
        return scan(self.layout, "runs").filter(pl.col("job").is_in(list(self.jobs)))

    @property
    def accuracy(self) -> pl.LazyFrame:
        """Right answers among all of a job's images, selected or not. A derived model has its `defense`."""
        return self._noted("accuracy")

    @property
    def trained_models(self) -> pl.LazyFrame:
        """The models that the jobs trained. `weights` is the path of a safetensors file with the state dict."""
        rows = self._noted("trained_models").collect()
        files = list(map(self.layout.weights, rows["training_id"]))
        for file in files:
            # The caller will read it without us. On S3 the server keeps checksums of its own.
            if not self.layout.is_remote or not self.layout.has(file):
                self.layout.local_copy(file)
        paths = list(map(self.layout.url, files))
        return rows.with_columns(weights=pl.Series(paths, dtype=pl.String)).lazy()

    @property
    def learning_curves(self) -> pl.LazyFrame:
        names = self._noted("trained_models").select("training_id", "model", "defense", "defense_params")
        distinct = names.unique("training_id", keep="first", maintain_order=True)
        return distinct.join(scan(self.layout, "learning_curves"), "training_id", maintain_order="left_right")

    @property
    def probe_cells(self) -> pl.LazyFrame:
        """What the jobs' probes ask for, once their attacks have run."""
        files = {name: self.layout.job_probes(name) for name in self.jobs}
        listed = [
            JobList(self.layout, file).cells().with_columns(job=pl.lit(name))
            for name, file in files.items()
            if self.layout.expects(file)
        ]
        cells = pl.concat([pl.DataFrame(schema={**JOB_PROBES, "job": pl.String}), *listed], how="diagonal").lazy()
        current = cells.join(self.cells, ["job", "attack_id"], "semi", maintain_order="left")
        return with_progress(current, scan(self.layout, "probe_parts"))

    def probe(self, name: str) -> pl.LazyFrame:
        """A probe's finished measurements, a row a view, with the clean image's in the `clean_` columns."""
        runs = self.results.filter(defense="none").select("attack_id", "model", "attack", "image", "label")
        cells = self.probe_cells.filter("done", probe=name).unique("probe_id", keep="first", maintain_order=True)
        cells = cells.drop("done", "job", "probe", "observer_id").join(runs, "attack_id", maintain_order="left")
        return beside_baselines(name, cells, scan(self.layout, "measurements"))

    @property
    def own_probes(self) -> list[str]:
        """The names of users' own probes, which have a table each like the built-in ones."""
        return sorted(set(self.probe_cells.select("probe").unique().collect().to_series()) - set(PROBE_COLUMNS))

    def __getattr__(self, name: str) -> pl.LazyFrame:
        if name.startswith("_") or hasattr(Store, name) or (name not in PROBE_COLUMNS and name not in self.own_probes):
            raise AttributeError(f"a store has no table {name!r}")
        return self.probe(name)

    def adversarial_image(self, attack_id: str) -> np.ndarray:
        """Gives an attack's image, as uint8 [H, W, C]."""
        return self._only(self.adversarial_images([attack_id]), f"attack_id {attack_id!r}")

    def clean_image(self, clean_id: str) -> np.ndarray:
        """Gives a clean image as the model saw it, as uint8 [H, W, C]."""
        return self._only(self.clean_images([clean_id]), f"clean_id {clean_id!r}")

    def adversarial_images(self, attack_ids: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Pairs of id and image, in stored order. A cell in which no attack ran has none."""
        return read_images(self.layout, "adversarial_images", attack_ids)

    def clean_images(self, clean_ids: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        return read_images(self.layout, "clean_images", clean_ids)

    def defended_images(self, task_ids: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields images as a preprocessor left them. Only each model's and attack's first success has these."""
        return read_images(self.layout, "defended_images", task_ids)

    def query(self, sql: str) -> pl.DataFrame:
        """Runs one SELECT, in Polars' SQL."""
        return run_query(self, sql, VIEWS)

    def _noted(self, table: str) -> pl.LazyFrame:
        rows = [{"job": name, **row} for name, notes in self.jobs.items() for row in notes.get(table, ())]
        return pl.LazyFrame(rows, schema={"job": pl.String, **JOB_NOTES[table]})

    @staticmethod
    def _only(found: Iterator[tuple[str, np.ndarray]], what: str) -> np.ndarray:
        for _, image in found:
            return image
        raise KeyError(f"the store has no image with {what}")
