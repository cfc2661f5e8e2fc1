"""Every cell of a job, as one frame. A cell is one attack on one image and model, judged under one defense."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from sweep.attacks.base import Feedback
from sweep.defenses.base import Defense, NoDefense
from sweep.errors import located
from sweep.job.job import AttackChoice, DefenseChoice
from sweep.models.model import Model
from sweep.planning import ids
from sweep.planning.axes import Axes
from sweep.planning.predictions import PredictionRequest, Predictions, prediction_ids
from sweep.planning.selection import Selection
from sweep.planning.starts import Starts
from sweep.planning.targets import NONE
from sweep.store.layout import Layout
from sweep.store.reduced import IMAGE, as_stored
from sweep.store.tables import JOB_CELLS

UNTRACED = "untraced"  # see `engine_revisions`


@dataclass(frozen=True)
class Grid:
    """The cells of some axes. `cells` has the store's columns for a cell, and these for the driver.

    image_index, start_index   the image, and the one that a targeted label-only attack starts from
    attack_index               the attack, in `Axes.attacks`
    defense_index              the defense that the cell is judged under, in `Axes.defenses`
    through_index              the defense that the attack runs through, which is the first unless it is adaptive
    surrogates                 a text that tells sets of surrogate models apart
    draw_seed                  the seed of the attack's random draws
    prediction_id              the clean image's prediction under the cell's defense
    baseline_id                its prediction by what the attack queries
    precision_asked            the job's `precision`; see `sweep.store.reduced` for what "auto" does to ids
    """

    cells: pl.DataFrame
    selection: Selection
    lacking: list[PredictionRequest]  # The cells are provisional until these are made and the grid is planned again.

    def as_stored(self, layout: Layout) -> "Grid":
        """Gives the grid with the ids under which a store has its attacks."""
        return replace(self, cells=as_stored(self.cells, layout))


def plan_grid(axes: Axes, selection: Selection, predictions: Predictions) -> Grid:
    """Lists the cells for the selected images. It runs no model, and writes to no store."""
    dataset, pipelines, images, lacking = axes.dataset, axes.pipelines(), selection.images, selection.lacking
    if dataset.labelled:
        labels = [dataset.labels[model.name][images] for model in axes.models]
    else:
        predicted, _, lacking, _ = predictions.top_classes(dataset, axes.models, images)
        labels = list(np.maximum(predicted, NONE))
    frames: list[pl.DataFrame] = []
    for_starts: list[PredictionRequest] = []
    for model, own in zip(axes.models, labels, strict=True):
        # Defenses are grouped by the model and preprocessor that their attacks query. Only adaptive ones see a defense.
        by_queried: dict[tuple[Model, Defense], dict[int, DefenseChoice]] = defaultdict(dict)
        for index, each in enumerate(axes.defenses):
            if model.name in each.models:
                by_queried[pipelines[model.name, index if each.adaptive else 0]][index] = each
        for queried, defenses in by_queried.items():
            starts = Starts(dataset, predictions, *queried, dict(zip(images, own.tolist(), strict=True)))
            frames += _cells_of_model(axes, model, defenses, images, own, starts)
            for_starts += starts.lacking
    dataset.source.save_digests()
    cells = pl.concat(frames)
    if cells["precision_asked"].n_unique() > 1:
        # A cell that is asked for both in "auto" and in "float32" runs once, in the latter.
        cells = cells.with_columns(pl.col("precision_asked").max().over(IMAGE))
    cells = only(cells, pl.struct("task_id", "goal").is_first_distinct())
    label_source = "given" if dataset.labelled else "predicted"
    cells = cells.with_columns(**_constants(dataset=dataset.name, seed=axes.seed, label_source=label_source))
    return Grid(cells, selection, lacking or for_starts)


def only(cells: pl.DataFrame, wanted: pl.Expr | pl.Series) -> pl.DataFrame:
    """Filters cells. Usually all are wanted, and then a million of them are not copied."""
    mask = cells.select(wanted).to_series()
    return cells if mask.all() else cells.filter(mask)


def lacking_for_cells(axes: Axes, cells: pl.DataFrame, predictions: Predictions) -> list[PredictionRequest]:
    """Requests the clean predictions that cells need for their rows, with one request for each model and image."""
    settled = pl.Series([*predictions.known, *predictions.failures], dtype=pl.String).implode()
    # Usually a cell's baseline is another cell's prediction, but that cell may be done and its prediction lost.
    own = cells.lazy().select(
        "model", "defense_index", "image_index", "clean_id", "prediction_id", "baseline_id", "adaptive"
    )
    baselines = own.remove("adaptive").with_columns(prediction_id="baseline_id", defense_index=0)
    rows = pl.concat([own, baselines]).remove(pl.col("prediction_id").is_in(settled))
    rows = rows.unique("prediction_id", keep="first", maintain_order=True)
    columns, pipelines = ("model", "defense_index", "image_index", "clean_id", "prediction_id"), axes.pipelines()
    requests: dict[tuple[Model, str], PredictionRequest] = {}
    for name, index, image, clean_id, key in rows.select(columns).collect().iter_rows():
        model, defense = pipelines[name, index]
        requests.setdefault((model, clean_id), PredictionRequest(model, image, clean_id, {})).defenses[key] = defense
    return list(requests.values())


def engine_revisions(choice: AttackChoice, attacked: Model, surrogates: Sequence[Model]) -> list[str]:
    """Names the changes to the engine that altered this attack's results on this model, and so enter its ids."""
    is_white_box = choice.attack.feedback is Feedback.GRADIENTS
    differentiated = [each.card.hazards for each in (*surrogates, *[attacked] * is_white_box)]
    changes = {
        # A trace keeps one side of a branch, and drops a custom backward pass.
        UNTRACED: attacked.card.hazards.branches or any(h.branches or h.own_backward for h in differentiated),
        "climbs a rival": bool(differentiated) and choice.target is None and choice.tau is not None,
    }
    return [name for name, applies in changes.items() if applies and not choice.transfers]


class _Runs(NamedTuple):
    """One attack's runs on one model: an array with a row for each run, and the columns that they share."""

    row: np.ndarray  # the image, among the selected ones
    repeat: np.ndarray
    target: np.ndarray
    start: np.ndarray
    draws: np.ndarray
    attack_ids: np.ndarray
    craft_ids: np.ndarray  # of use only for a transfer attack
    shared: dict[str, object]


def _cells_of_model(
    axes: Axes, model: Model, defenses: dict[int, DefenseChoice], images: list[int], labels: np.ndarray, starts: Starts
) -> list[pl.DataFrame]:
    """Gives the cells whose attacks query the model and defense of `starts`, by attack and then by defense."""
    dataset, pipelines, through = axes.dataset, axes.pipelines(), starts.defense
    image_ids = ids.parse([dataset.contents[image].image_id for image in images])
    clean_ids = dataset.clean_ids(model, images)
    chosen = {
        index: choice
        for index, choice in enumerate(axes.attacks)
        if model.name in choice.models and any(choice.attack.name in each.attacks for each in defenses.values())
    }
    if not chosen:
        return []
    # One frame serves all the attacks, since making a frame costs far more than a small attack's ids do.
    each_attack = [_runs(axes, model, index, images, image_ids, clean_ids, labels, starts) for index in chosen]
    row, repeat, target, start, draws, attack_ids, craft_ids = map(
        np.concatenate, list(zip(*each_attack, strict=True))[:-1]
    )
    attack = np.arange(len(chosen)).repeat([len(each.row) for each in each_attack])
    per_attack = pl.DataFrame([each.shared for each in each_attack], infer_schema_length=None)
    per_image = pl.DataFrame(
        {
            "image_index": images,
            "image": [dataset.source.entries[image].name for image in images],
            "image_id": ids.text(image_ids),
            "clean_id": ids.text(clean_ids),
            "baseline_id": ids.text(prediction_ids(starts.model, clean_ids, through)),
            "label": labels,
        }
    )
    is_transfer = np.array([choice.transfers for choice in chosen.values()])
    runs = per_image[row].hstack(
        per_attack.cast({name: JOB_CELLS[name] for name in per_attack.columns if name in JOB_CELLS})[attack]
    )
    runs = runs.with_columns(
        attack_id=ids.text(attack_ids),
        craft_id=pl.when(pl.Series(is_transfer[attack])).then(ids.text(craft_ids) if is_transfer.any() else pl.lit("")),
        draw_seed=pl.Series(draws[:, 0]),
        repeat=pl.Series(repeat),
        target=pl.Series(target).replace(NONE, None),
        start_index=pl.Series(start).replace(NONE, None),
        through_index=0 if through == NoDefense() else min(defenses),
        **_constants(model=model.name, model_id=model.id),
    )
    frames = []
    for index, each in defenses.items():
        derived_id = None if (defended := pipelines[model.name, index][0]) is model else defended.id
        defense = [ids.of(*each.defense.identity()), *ids.parse([derived_id] if derived_id else [])]
        cells = runs.with_columns(
            task_id=ids.text(ids.combine(attack_ids, *defense)),
            prediction_id=ids.text(prediction_ids(defended, clean_ids, each.preprocessor)).gather(row),
            defense_index=index,
            **_constants(defense=each.defense.name, defense_params=each.defense.canonical()),
            **_constants(adaptive=each.adaptive, derived_model_id=derived_id, defense_label=each.label),
        )
        is_repeated = pl.col("repeat") < each.repeats if each.repeats else True
        frames.append(cells.filter(pl.col("attack").is_in(list(each.attacks)), is_repeated))
    return [pl.concat(frames).sort("attack_index", maintain_order=True)]


def _runs(
    axes: Axes,
    model: Model,
    attack_index: int,
    images: list[int],
    image_ids: np.ndarray,
    clean_ids: np.ndarray,
    labels: np.ndarray,
    starts: Starts,
) -> _Runs:
    dataset, choice, attacked, through = axes.dataset, axes.attacks[attack_index], starts.model, starts.defense
    repeat, row = np.divmod(np.arange(choice.repeats * len(images)), len(images))
    # Shared by every model and attack, so that random targets keep comparisons paired.
    trial = ids.combine(ids.of(axes.seed), image_ids[row], ids.of_numbers(repeat))
    resolver = axes.targets[model.name, attack_index]
    with located(f"{dataset.origin}: {choice.key}.target, for {model.name}"):
        targets = resolver.resolve(np.array(images)[row], labels[row], trial)
    # The draws leave the settings out, so a larger budget continues the run that a smaller one made.
    drawn_for = ids.of("any model") if choice.transfers else ids.parse([attacked.id])
    draws = ids.combine(trial, drawn_for, ids.of(choice.attack.name), ids.of_numbers(targets))
    surrogates = axes.surrogates[model.name, attack_index]
    # An id has the surrogates by their content, and a row has them by their names.
    keys = tuple(each.key() for each in surrogates)
    params = choice.settings.with_helpers(tuple(sorted(each.name for each in surrogates))).canonical()
    method = ids.of(choice.attack.revision, choice.settings.with_helpers(keys).canonical(), choice.tau)
    attack_ids = ids.combine(draws, clean_ids[row], ids.of_numbers(labels[row]), method)
    if revised := engine_revisions(choice, attacked, surrogates):
        attack_ids = ids.combine(attack_ids, ids.of(*revised))
    if through != NoDefense():
        attack_ids = ids.combine(attack_ids, ids.of(*through.identity()))
    if choice.precision not in ("auto", "float32"):
        attack_ids = ids.combine(attack_ids, ids.of(choice.precision))
        # Tables tell settings apart by this text.
        params = json.dumps(json.loads(params) | {"precision": choice.precision}, sort_keys=True, separators=(",", ":"))
    craft_ids = attack_ids
    if choice.transfers:
        attack_ids = ids.combine(craft_ids, ids.parse([attacked.id]))
    start = np.full(len(row), NONE)
    if choice.needs_start:
        start = starts.of(targets, choice.tau)
        started = start != NONE
        attack_ids[started] = ids.combine(attack_ids[started], dataset.clean_ids(model, start[started].tolist()))
    shared = {
        "attack_index": attack_index,
        "surrogates": " ".join(keys),
        "goal": resolver.goal,
        "attack": choice.attack.name,
        "feedback": choice.attack.feedback.value,
        "attack_params": params,
        **choice.settings.threat.columns(),
        "tau": choice.tau,
        "attack_label": choice.label,
        "precision_asked": choice.precision,
        "max_queries": choice.settings.query_limit,
    }
    return _Runs(row, repeat, targets, start, draws, attack_ids, craft_ids, shared)


def _constants(**values: object) -> dict[str, pl.Expr]:
    return {name: pl.lit(value, JOB_CELLS[name]) for name, value in values.items()}
