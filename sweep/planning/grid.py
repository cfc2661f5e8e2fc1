"""Every cell of a job, as one frame."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from sweep.attacks.base import Feedback
from sweep.defenses.base import Defense, NoDefense
from sweep.errors import InputError, located
from sweep.job.job import DefenseChoice
from sweep.planning import ids
from sweep.planning.predictions import Predictions
from sweep.planning.revisions import engine_revisions
from sweep.planning.selection import Selection, select_images
from sweep.planning.starts import Starts
from sweep.planning.study import Study, defense_id, prediction_ids
from sweep.planning.subjects import Subject
from sweep.planning.targets import NONE
from sweep.store.tables import CELL

LARGEST_JOB = 20_000_000
Front = tuple[Subject, Defense]  # what an attack faces: a model, behind a preprocessor if the attack is adaptive


@dataclass(frozen=True)
class Grid:
    """`cells` has the store's cell columns, and these for the driver.

    subject, choice, defense_choice and entry are positions in the study's judges, attacks, defenses and images.
    start is a label-only attack's start image, and through the defense that an attack runs through, likewise.
    helpers tells sets of surrogates apart.
    draw_seed is the cell's source of randomness. prediction_id and baseline_id name its clean image's prediction, under
    its defense and under what the attack faces.
    """

    cells: pl.DataFrame
    selection: Selection
    settled: bool  # false if cells depend on predictions that are still missing


def plan_grid(study: Study, predictions: Predictions) -> Grid:
    _refuse_if_too_large(study)
    selection = select_images(study, predictions)
    images, job = selection.images, study.job
    if study.labelled:
        labels = [subject.labels[images] for subject in study.subjects if subject.labels is not None]
    else:
        labels = list(np.maximum(predictions.top_classes(study.subjects, images)[0], NONE))
    frames: list[pl.DataFrame] = []
    settled = selection.settled and all((own != NONE).all() for own in labels)
    for subject, own in zip(study.subjects, labels, strict=True):
        for front in dict.fromkeys(
            _front(study, subject, each) for each in job.defenses if subject.name in each.models
        ):
            starts = Starts(study, predictions, *front, dict(zip(images, own.tolist(), strict=True)))
            frames += _cells_of_model(study, subject, front, images, own, starts)
            settled &= starts.settled
    study.source.save_digests()
    cells = pl.concat(frames).unique(["task_id", "goal"], keep="first", maintain_order=True)
    cells = cells.with_columns(
        dataset=pl.lit(study.dataset),
        seed=pl.lit(job.file.seed, pl.Int64),
        label_source=pl.lit("given" if study.labelled else "predicted"),
    )
    return Grid(cells, selection, settled)


def _refuse_if_too_large(study: Study) -> None:
    """Before any image is decoded."""
    labels = study.subjects[0].labels
    images = len(study.source.entries) if labels is None else int((labels != NONE).sum())
    if (bound := study.job.cells_for(min(images, study.images.count or images))) > LARGEST_JOB:
        raise InputError(
            f"{study.job.origin}: up to {bound:,} cells, and the limit is {LARGEST_JOB:,}; "
            "split the job, or set images.count"
        )


def _front(study: Study, subject: Subject, choice: DefenseChoice) -> Front:
    return (study.judge_of(subject, choice), choice.preprocessor) if choice.adaptive else (subject, NoDefense())


def _cells_of_model(
    study: Study, subject: Subject, front: Front, images: list[int], labels: np.ndarray, starts: Starts
) -> Iterator[pl.DataFrame]:
    attacked, through = front
    job, model_id = study.job, ids.parse([attacked.model_id])
    image_ids = ids.parse(study.contents[index].image_id for index in images)
    clean_ids = study.clean_ids(subject, images)
    judges = {
        place: study.judge_of(subject, each)
        for place, each in enumerate(job.defenses)
        if subject.name in each.models and _front(study, subject, each) == front
    }
    predictions = {
        place: ids.text(prediction_ids(judge, clean_ids, job.defenses[place].preprocessor))
        for place, judge in judges.items()
    }
    per_image = pl.DataFrame(
        {
            "entry": images,
            "image": [study.source.entries[index].name for index in images],
            "image_id": ids.text(image_ids),
            "clean_id": ids.text(clean_ids),
            "baseline_id": ids.text(prediction_ids(attacked, clean_ids, through)),
            "label": labels,
        }
    ).with_columns(model=pl.lit(subject.name), model_id=pl.lit(subject.model_id))

    for position, choice in enumerate(job.attacks):
        if subject.name not in choice.models or all(
            choice.attack.name not in job.defenses[at].attacks for at in judges
        ):
            continue
        repeat, row = np.divmod(np.arange(choice.repeats * len(images)), len(images))
        # Shared by every model and attack, so that random targets keep comparisons paired.
        occasion = ids.combine(ids.of(job.file.seed), image_ids[row], ids.of_numbers(repeat))
        resolver = study.targets[subject.name, position]
        with located(f"{job.origin}: {choice.key}.target, for {subject.name}"):
            targets = resolver.resolve(np.array(images)[row], labels[row], occasion)
        # The draws leave the settings out, so a larger budget continues the run that a smaller one made.
        draws = ids.combine(occasion, model_id, ids.of(choice.attack.name), ids.of_numbers(targets))
        surrogates = study.surrogates[subject.name, position]
        helpers = tuple(each.resident_name() for each in surrogates)
        params = choice.settings.with_helpers(tuple(sorted(each.name for each in surrogates))).canonical()
        method = ids.of(choice.attack.revision, choice.settings.with_helpers(helpers).canonical(), choice.tau)
        attack_ids = ids.combine(draws, clean_ids[row], ids.of_numbers(labels[row]), method)
        if revised := engine_revisions(choice, attacked, surrogates):
            attack_ids = ids.combine(attack_ids, ids.of(*revised))
        if through != NoDefense():
            attack_ids = ids.combine(attack_ids, defense_id(through))
        start = np.full(len(row), NONE)
        if choice.attack.feedback is Feedback.LABELS and choice.target is not None:
            start = starts.of(targets, choice.tau)
            started = start != NONE
            attack_ids[started] = ids.combine(attack_ids[started], study.clean_ids(subject, start[started].tolist()))
        runs = per_image[row].with_columns(
            attack_id=ids.text(attack_ids),
            draw_seed=pl.Series(draws[:, 0]),
            repeat=pl.Series(repeat),
            target=pl.Series(targets).replace(NONE, None),
            start=pl.Series(start).replace(NONE, None),
            choice=position,
            through=0 if through == NoDefense() else min(judges),
            helpers=pl.lit(" ".join(helpers)),
            **_constants(
                goal=resolver.goal,
                attack=choice.attack.name,
                feedback=choice.attack.feedback.value,
                attack_params=params,
                **choice.settings.threat.columns(),
                tau=choice.tau,
                max_queries=choice.settings.query_limit,
            ),
        )
        for place, judge in judges.items():
            if choice.attack.name in (each := job.defenses[place]).attacks:
                derived_id = None if judge is subject else judge.model_id
                defense = [defense_id(each.defense), *ids.parse([derived_id] if derived_id else [])]
                yield runs.with_columns(
                    task_id=ids.text(ids.combine(attack_ids, *defense)),
                    prediction_id=predictions[place].gather(row),
                    subject=study.judges.index(judge),
                    defense_choice=place,
                    **_constants(defense=each.defense.name, defense_params=each.defense.canonical()),
                    **_constants(adaptive=each.adaptive, derived_model_id=derived_id),
                ).filter(pl.col("repeat") < (each.repeats or choice.repeats))


def _constants(**values: object) -> dict[str, pl.Expr]:
    return {name: pl.lit(value, CELL[name]) for name, value in values.items()}
