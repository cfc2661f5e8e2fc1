"""What each defended model makes of a job's clean images, whether or not the attacks have finished."""

from typing import TYPE_CHECKING

import polars as pl

from sweep.store.parts import scan

if TYPE_CHECKING:
    from sweep.store.reader import Store

# A model behind one defense, as one job uses it. Jobs select different images, so each has its own figures.
DEFENDED = ("job", "model", "defense", "defense_params")
LEAST_IMAGES_TO_CHECK = 20
_LEAST_ERRORS, _COLLAPSED_SHARE = 3, 0.9
_UNDEFENDED = {"defense": pl.lit("none"), "defense_params": pl.lit("{}")}
_PREDICTOR = "model_id", *_UNDEFENDED
_ASKED = "label", "target", "norm", "eps", "tau", "defense", "defense_params", "adaptive", "derived_model_id"
_FOUND = (
    "status",
    "stop_reason",
    "success",
    "predicted",
    "confidence",
    "p_label",
    "clean_predicted",
    "queries",
    "linf",
    "l2",
)


def is_near_chance(right: pl.Expr, images: pl.Expr, classes: pl.Expr) -> pl.Expr:
    """Says whether accuracy is within 10 points of guessing, or not significantly above it."""
    chance = 1 / classes
    reach = (1.65 * (chance * (1 - chance) / images).sqrt()).clip(0.1)
    return (images >= LEAST_IMAGES_TO_CHECK) & (right / images <= chance + reach)


def cells_with_results(store: "Store") -> pl.DataFrame:
    """Gives every cell that a job asks for, with its result if it has one, and `status` null if not.

    `judge_id` is the model that gives the verdict. `question` names that model, the defense and the clean image by
    their content, so it is the same in every job.
    """
    asked = store.cells.select(
        "job", "model", "model_id", "task_id", "attack", "image", "clean_id", "label_source", "prediction_id", *_ASKED
    )
    found = store.all_results.select("task_id", *_FOUND, pl.col(_ASKED).name.prefix("stored_"))
    cells = asked.join(found, "task_id", "left", maintain_order="left").select(
        pl.exclude("task_id", "^stored_.*$", *_ASKED), *(pl.coalesce(name, f"stored_{name}") for name in _ASKED)
    )
    rows = cells.with_columns(judge_id=pl.coalesce("derived_model_id", "model_id")).collect()
    if rows["prediction_id"].has_nulls():
        rows = _complete_short_lists(rows, scan(store.layout, "predictions").collect())
    return rows.rename({"prediction_id": "question"})


def clean_answers(store: "Store", cells: pl.DataFrame | None = None) -> pl.DataFrame:
    """Gives a row for each defended model and selected image. `right` is null where the answer is not known."""
    cells = cells_with_results(store) if cells is None else cells
    images = cells.lazy().group_by(*DEFENDED, "question", "label", maintain_order=True)
    known = images.agg(pl.first("model_id", "judge_id", "clean_id"), pl.max("clean_predicted"))
    stored = scan(store.layout, "predictions").select("predicted", "confidence", "repeatable", question="prediction_id")
    answers = known.join(stored.unique("question"), "question", "left", maintain_order="left")
    answers = answers.with_columns(predicted=pl.coalesce("clean_predicted", "predicted")).drop("clean_predicted")
    return answers.with_columns(right=pl.col("predicted") == pl.col("label")).collect()


def clean_counts(store: "Store", answers: pl.DataFrame | None = None) -> pl.DataFrame:
    """Gives each defended model's `images`, how many it gets right as `clean`, and whether it has `collapsed`.

    It `varies` if it was seen to answer one image in two ways.
    """
    answers = clean_answers(store) if answers is None else answers
    favourite = pl.col("predicted").drop_nulls().mode().min()
    of_other_classes = (pl.col("predicted") == favourite).filter(pl.col("label") != favourite)
    one_class = (of_other_classes.sum() >= _LEAST_ERRORS) & (of_other_classes.mean() >= _COLLAPSED_SHARE)
    # Without labels every answer counts as right, but a model that ignores its input still shows.
    one_output = (pl.struct("predicted", "confidence").n_unique() == 1) & (pl.first("confidence") < 1)
    counts = answers.group_by(DEFENDED, maintain_order=True).agg(
        pl.first("model_id", "judge_id"),
        images=pl.len().cast(pl.Int64),
        known=pl.count("right"),
        clean=pl.sum("right").cast(pl.Int64),
        varies=~pl.col("repeatable").all(),
        constant=one_class | (one_output & (pl.len() >= LEAST_IMAGES_TO_CHECK)),
    )
    classes = store.models.select("model_id", "class_count").unique("model_id")
    # Selecting the images that a model gets right hides its chance accuracy, which the whole set still shows.
    whole = store.accuracy.select("job", "top1", judge_id="model_id", whole="images").unique(["job", "judge_id"])
    rows = counts.lazy().join(classes, "model_id", "left", maintain_order="left")
    rows = rows.join(whole, ["job", "judge_id"], "left", maintain_order="left")
    # The few images that were classified twice may no longer be among the selected ones.
    checks = scan(store.layout, "predictions").drop_nulls("repeatable").group_by(_PREDICTOR).agg(pl.last("repeatable"))
    predictor = [each.meta.undo_aliases() for each in _predictor()]
    rows = rows.join(checks, left_on=predictor, right_on=_PREDICTOR, how="left", maintain_order="left")
    at_chance = (
        is_near_chance(pl.col(right), pl.col(images), pl.col("class_count"))
        for right, images in (("clean", "known"), ("top1", "whole"))
    )
    return rows.select(
        *DEFENDED,
        "model_id",
        "images",
        clean=pl.when(pl.col("known") == pl.col("images")).then("clean"),
        collapsed=pl.any_horizontal("constant", *at_chance).fill_null(False),
        varies=pl.col("varies") | ~pl.col("repeatable").fill_null(True),
    ).collect()


def _predictor() -> list[pl.Expr]:
    """Names a defended model as `predictions` does, where a derived model is one of its own, with no defense."""
    is_derived = pl.col("judge_id") != pl.col("model_id")
    defense = (pl.when(is_derived).then(none).otherwise(name).alias(name) for name, none in _UNDEFENDED.items())
    return [pl.col("judge_id").alias("model_id"), *defense]


def _complete_short_lists(cells: pl.DataFrame, predictions: pl.DataFrame) -> pl.DataFrame:
    """Recovers what it can of the cells in a list that release 0.1.0 wrote, which says little of unfinished ones.

    Such a cell could belong to any of its model's defenses, so it stands as unfinished under each.
    """
    is_short, model = pl.col("prediction_id").is_null(), ["job", "model"]
    short = cells.filter(is_short)
    plain = predictions.filter(defense="none").select("model_id", "clean_id", own="predicted")
    short = short.join(plain.unique(["model_id", "clean_id"]), ["model_id", "clean_id"], "left", maintain_order="left")
    label = pl.coalesce("label", pl.max("label").over(*model, "image"), pl.when(label_source="predicted").then("own"))
    short = short.with_columns(label=label).drop("own")

    done, about = short.drop_nulls("defense"), ["defense", "defense_params", "judge_id"]
    undefended = short.select(*model, **_UNDEFENDED, judge_id="model_id")
    defenses = pl.concat([undefended, done.select(*model, *about)]).unique(maintain_order=True)
    waiting = short.filter(pl.col("defense").is_null()).unique([*model, "image"], maintain_order=True).drop(about)
    rows = pl.concat([done, waiting.join(defenses, model, maintain_order="left_right")], how="diagonal")

    wanted = rows.select("clean_id", *_predictor())
    # Two revisions of a user's defense have one name, and nothing says which of them the job used.
    certain = predictions.unique("prediction_id").unique(wanted.columns, keep="none")
    looked_up = wanted.join(certain, wanted.columns, "left", maintain_order="left")
    private = pl.concat_str(*DEFENDED, "clean_id", separator="\0")
    rows = rows.with_columns(prediction_id=pl.lit(looked_up["prediction_id"]).fill_null(private))
    return pl.concat([cells.remove(is_short), rows], how="diagonal")
