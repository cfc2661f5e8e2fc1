"""A job's probe cells. Each is one probe, of one attack run, on one observer, and points to its clean baseline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from sweep.errors import InputError, located
from sweep.job.job import Job, ProbeChoice
from sweep.models.model import Model
from sweep.planning import ids
from sweep.planning.grid import UNTRACED, Grid
from sweep.planning.targets import NONE
from sweep.probes.base import Observers, Probe
from sweep.store.layout import Layout
from sweep.store.parts import scan
from sweep.store.tables import JOB_PROBES

_DRIVER_COLUMNS = {"setup": pl.Int64(), "image_index": pl.Int64(), "label": pl.Int64(), "image": pl.String()}


@dataclass(frozen=True)
class ProbeSetup:
    """A probe that shows the adversarial images of `model` to `observer`, which may be that model itself."""

    choice: ProbeChoice
    probe: Probe  # with the defaults that follow from the two models filled in
    model: Model
    observer: Model
    seed: int

    @property
    def observer_key(self) -> str:
        return self.observer.key(self.model, self.probe.reads)


@dataclass(frozen=True)
class ProbePlan:
    """The probe cells of a job, and the parts of them that are still to run. `setup` is an index in `Study.probes`."""

    cells: pl.DataFrame
    missing: pl.DataFrame  # the tasks without a result: `probe_id`, `part`, `passes`, and no `attack_id` if a baseline
    settled: bool  # false if attacks that are still to run were assumed to succeed

    @property
    def unfinished(self) -> int:
        open_ids = self.missing["probe_id"].implode()
        return len(self.cells.filter(pl.col("probe_id").is_in(open_ids) | pl.col("baseline_id").is_in(open_ids)))


def probe_setups(job: Job, attacked: Sequence[Model], models: Mapping[str, Model]) -> Iterator[ProbeSetup]:
    for choice in job.probes:
        for model in (model for model in attacked if model.name in choice.models):
            with located(f"{choice.key}, for {model.name}"):
                setups = [_setup(job, choice, model, each) for each in _observers(job, choice, model, models)]
            yield from setups


def _observers(job: Job, choice: ProbeChoice, model: Model, models: Mapping[str, Model]) -> list[Model]:
    described = [models[block.name] for block in job.file.models]
    if choice.probe.observers is Observers.BAGNET:
        return [each for each in described if each.spec.arch == "bagnet17"][:1]
    named = [models[name] for name in choice.observers] if choice.observers else described
    others = [each for each in named if each.id != model.id]
    if choice.probe.observers is Observers.OTHERS:
        return others
    return [model, *others] if choice.probe.observers is Observers.ALL else [model]


def _setup(job: Job, choice: ProbeChoice, model: Model, observer: Model) -> ProbeSetup:
    observer.check_compatible(model)
    card = observer.card
    if choice.probe.reads == "penultimate" and card.head is None:
        raise InputError(f"{observer.name} has no linear layer with one output a class; leave it out of the probe")
    probe = choice.probe.fitted(model.card.shape, card.mean).for_model(card)
    return ProbeSetup(choice, probe, model, observer, job.file.seed)


def plan_probes(setups: Sequence[ProbeSetup], grid: Grid, layout: Layout, *, assume_success: bool) -> ProbePlan:
    """Lists the probe cells. With `assume_success`, an attack that has no row yet counts as a success."""
    frames = [pl.DataFrame(schema=JOB_PROBES | _DRIVER_COLUMNS)]
    settled = True
    if setups:
        stored = scan(layout, "results").filter(defense="none").select("attack_id", "status", "success", "predicted")
        runs = grid.cells.filter(defense="none").join(stored.collect(), "attack_id", "left", maintain_order="left")
        settled = not runs["status"].has_nulls()
        runs = runs.with_columns(
            ran=(pl.col("status") == "ok").fill_null(assume_success),
            won=pl.col("success").fill_null(pl.col("status").is_null() & assume_success),
        )
        for number, setup in enumerate(setups):
            own = runs.filter(model=setup.model.name)
            frames.append(_cells(setup, _chosen(own, setup.choice)).with_columns(setup=number))
    cells = pl.concat([frame.select(frames[0].columns) for frame in frames], how="vertical_relaxed")
    cells = cells.unique("probe_id", keep="first", maintain_order=True)
    done = scan(layout, "probe_parts").select("probe_id", "part").collect()
    missing = pl.concat(_tasks(setups, cells), how="vertical_relaxed").join(done, ["probe_id", "part"], "anti")
    return ProbePlan(cells, missing, settled)


def _chosen(runs: pl.DataFrame, choice: ProbeChoice) -> pl.DataFrame:
    """Keeps the attack runs that a probe's block asks for, each with a second attack's if it needs two."""
    runs = runs.filter(pl.col("attack").is_in(choice.attacks), pl.col("repeat") < (choice.repeats or 2**62))
    two = runs["attack_index"].unique().sort()[:2].to_list()
    tests = {
        "all": pl.col("ran"),
        "success": pl.col("won"),
        "common-success": pl.col("won").all().over("image_index", "repeat"),
    }
    runs = runs.filter(tests[choice.on]).with_columns(second_attack_id=pl.lit(None, pl.String))
    if choice.probe.needs_two_attacks:
        second = runs.filter(pl.col("attack_index").is_in(two[1:])).select(
            "image_index", "repeat", second_attack_id="attack_id"
        )
        runs = (
            runs.filter(pl.col("attack_index").is_in(two[:1]))
            .drop("second_attack_id")
            .join(second, ["image_index", "repeat"], maintain_order="left")
        )
    first = runs["image_index"].unique(maintain_order=True)[: choice.count]
    return runs.filter(pl.col("image_index").is_in(first.implode()))


def _cells(setup: ProbeSetup, runs: pl.DataFrame) -> pl.DataFrame:
    # What an untargeted attack turned the image into stands in for its target.
    reached = pl.when(pl.col("predicted") != pl.col("label")).then("predicted")
    runs = runs.with_columns(target=pl.coalesce("target", reached))
    probe, shape = setup.probe, setup.model.card.shape
    revised = [UNTRACED] if setup.observer.card.hazards.branches else []
    method = ids.of(probe.name, probe.revision, probe.canonical(), setup.observer_key, setup.seed, *revised)
    classes = [ids.of_numbers(runs[name].fill_null(NONE).to_numpy()) for name in ("label", "target")]
    second = [ids.parse(runs["second_attack_id"])] if probe.needs_two_attacks else []
    return runs.with_columns(
        probe_id=ids.text(ids.combine(ids.parse(runs["attack_id"]), method, *classes, *second)),
        baseline_id=ids.text(ids.combine(ids.parse(runs["clean_id"]), method, *classes)),
        parts=probe.parts(shape, False),
        baseline_parts=probe.parts(shape, True),
        probe=pl.lit(probe.name),
        probe_params=pl.lit(probe.canonical()),
        observer=pl.lit(setup.observer.name),
        observer_id=pl.lit(setup.observer.id),
    )


def _tasks(setups: Sequence[ProbeSetup], cells: pl.DataFrame) -> Iterator[pl.DataFrame]:
    columns = "probe_id", "probe", "attack_id", "second_attack_id", "target", *_DRIVER_COLUMNS
    yield cells.clear().select(columns).with_columns(part=pl.lit(0, pl.Int64), passes=pl.lit(0, pl.Int64))
    baselines = cells.unique("baseline_id", keep="first", maintain_order=True)
    baselines = baselines.with_columns(probe_id="baseline_id", attack_id=pl.lit(None, pl.String))
    for is_baseline, frame in ((True, baselines), (False, cells)):
        for (number,), own in frame.group_by("setup", maintain_order=True):
            probe, shape = setups[number].probe, setups[number].model.card.shape
            passes = np.bincount(np.arange(probe.passes(shape, is_baseline)) // probe.part_size)
            parts = pl.DataFrame({"part": np.arange(len(passes)), "passes": passes})
            yield own.select(columns).join(parts, how="cross")
