"""Robust accuracy: the one place where it is defined.

Any stored image within the bound can break a clean image. An image that none breaks counts as robust only if it was
searched in vain: by an attack that finished, queried the model, aimed at any wrong class with no `tau`, had this bound
or a larger one in the same norm, and knew of the defense. If one image is neither, the figure is null.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

import polars as pl

from sweep.settings import meant_level
from sweep.store.clean import DEFENDED, cells_with_results, clean_answers, clean_counts
from sweep.store.shown import BEATS_THE_LABEL, used_bound, with_bound

if TYPE_CHECKING:
    from sweep.store.reader import Store

# Attacks that are strong enough to give the figure itself. Any other gives an upper bound on it.
ENSEMBLES: tuple[str, ...] = ("autoattack", "cascade")
# An ensemble that `max_queries` cut short has left out some of its attacks.
WHOLE_ENSEMBLE = pl.col("attack").is_in(ENSEMBLES) & pl.col("stop_reason").ne_missing("max_queries")
NORM_NAMES = {"linf": "L∞", "l2": "L2"}
USUAL_LINF = 8 / 255
_ROUNDING = 1e-7
_IMAGE = "question", "label"
_ROW = *DEFENDED, "norm", "eps"

_FACED = (pl.col("defense") == "none") | pl.col("adaptive")
_ANY_WRONG_CLASS = pl.col("target").is_null() & pl.col("tau").is_null()
# An attack can miss its target or its `tau`, and still leave the image misclassified.
BREAKS = pl.col("success") | (~_ANY_WRONG_CLASS & (pl.col("predicted") != pl.col("label")) & BEATS_THE_LABEL)
# A run that stopped at a success which the judge then denied did not finish its search.
_MISLED = _FACED & pl.col("stop_reason").eq_missing("goal")
_IN_VAIN = (pl.col("status") == "ok") & (pl.col("queries") > 0) & _ANY_WRONG_CLASS & ~BREAKS & ~_MISLED
_UNFINISHED = pl.col("status").is_null()
# Each image gets the largest bound among its cells of each of these kinds.
_KINDS = {
    "searched": _IN_VAIN & _FACED,
    "searched_by_ensemble": _IN_VAIN & _FACED & WHOLE_ENSEMBLE,
    # Where the undefended model is wrong already, an oblivious attacker stops at the clean image.
    "searched_obliviously": ~_FACED & (_IN_VAIN | (_ANY_WRONG_CLASS & (pl.col("status") == "misclassified"))),
    "awaited": _UNFINISHED & _FACED.fill_null(True) & _ANY_WRONG_CLASS,
    "asked": pl.lit(True),
    "faced": _FACED,
    "queried": _FACED & (pl.col("queries").ne_missing(0) | pl.col("status").ne_missing("ok")),
    "aimed": _FACED & _ANY_WRONG_CLASS,
}


def robustness(store: "Store", more: Collection[tuple[str, float]] = ()) -> pl.LazyFrame:
    """Gives a row for each job, model, defense, norm and bound. `more` has norms and bounds beside the job's own."""
    # What another job found on the same model and image is evidence too, even if only one job is shown.
    whole = type(store)(store.layout.root)
    cells = cells_with_results(whole)
    answers = clean_answers(whole, cells.filter(pl.col("job").is_in(list(store.jobs))))
    counts = clean_counts(whole, answers)
    unfinished = cells.group_by(DEFENDED).agg(unfinished=_UNFINISHED.any())
    rows = counts.join(unfinished, DEFENDED, maintain_order="left").with_row_index("place")
    right = answers.filter("right").join(rows, DEFENDED).select("place", *_IMAGE)

    cells = with_bound(cells)
    rows = rows.join(_bounds(cells, more), "job")
    norms = [norm for norm in NORM_NAMES if norm in rows["norm"]] or ["linf"]
    table = pl.concat(_in_norm(norm, rows.filter(norm=norm), right, cells) for norm in norms)
    return (
        table.sort(
            pl.col("place").min().over("job"), pl.col("place").min().over("job", "model"), "place", maintain_order=True
        )
        .drop("place")
        .lazy()
        .join(given_labels(store), DEFENDED, "left", maintain_order="left")
    )


def given_labels(store: "Store") -> pl.LazyFrame:
    """Gives the `defense_label` of each defended model whose job has one."""
    return store.cells.drop_nulls("defense_label").group_by(DEFENDED).agg(pl.min("defense_label"))


def _bounds(cells: pl.DataFrame, more: Collection[tuple[str, float]]) -> pl.DataFrame:
    """Lists each job's norms and bounds. A job with none gets the usual one in L∞."""
    added = {(norm, used_bound(norm, meant_level(eps)) if norm == "linf" else eps) for norm, eps in more}
    jobs = cells.select("job", "norm", "bound").unique().partition_by("job", as_dict=True, include_key=False)
    rows = [
        (job, *each)
        for (job,), own in jobs.items()
        for each in {*own.drop_nulls().rows(), *added} or {("linf", USUAL_LINF)}
    ]
    return pl.DataFrame(rows, {"job": pl.String, "norm": pl.String, "eps": pl.Float64}, orient="row")


def _in_norm(norm: str, rows: pl.DataFrame, right: pl.DataFrame, cells: pl.DataFrame) -> pl.DataFrame:
    """Completes the `rows` of one norm. Any cell can break an image, but only one bounded in that norm can clear it.

    `right` lists the images that the defended model at each `place` gets right.
    """
    # Only a cell in a short list can lack its defense's side, and then its bound is unknown too.
    unknown = pl.col("adaptive").is_null() & pl.lit(norm == "linf")
    bound = pl.when(unknown).then(float("inf")).when(norm=norm).then("bound")
    facts = cells.lazy().select(
        *_IMAGE,
        "attack",
        nearest=pl.when(BREAKS).then(norm),
        nearest_oblivious=pl.when(BREAKS & ~_FACED).then(norm),
        **{name: pl.when(kind).then(bound) for name, kind in _KINDS.items()},
    )
    own = right.lazy().with_row_index("image").join(facts, _IMAGE).drop(_IMAGE).collect().lazy()
    extremes, bounds = (pl.min("nearest", "nearest_oblivious"), pl.max(*_KINDS)), rows.lazy().select("place", "eps")

    def reaches(kind: str) -> pl.Expr:
        return (pl.col(kind) >= pl.col("eps")).fill_null(False)

    def is_broken(column: str = "nearest") -> pl.Expr:
        return (pl.col(column) <= pl.col("eps") + _ROUNDING).fill_null(False)

    in_doubt, left = ~is_broken() & ~reaches("searched"), ~is_broken("nearest_oblivious")
    images = own.group_by("place", "image").agg(*extremes).join(bounds, "place")
    sums = images.group_by("place", "eps").agg(
        broken=is_broken().sum(),
        in_doubt=in_doubt.sum(),
        awaited=(in_doubt & reaches("awaited")).sum(),
        **{f"not_{kind}": (in_doubt & ~reaches(kind)).sum() for kind in ("asked", "faced", "queried", "aimed")},
        without_ensemble=(~is_broken() & ~reaches("searched_by_ensemble")).sum(),
        left=left.sum(),
        left_in_doubt=(left & ~reaches("searched_obliviously")).sum(),
    )
    attacks = own.group_by("place", "attack").agg(*extremes).join(bounds, "place")
    behind = (
        attacks.filter(is_broken() | reaches("searched"))
        .group_by("place", "eps")
        .agg(attacks=pl.col("attack").sort(), has_ensemble=pl.col("attack").is_in(ENSEMBLES).any())
    )
    table = rows.lazy().join(sums, ["place", "eps"], "left").join(behind, ["place", "eps"], "left")
    table = table.with_columns(pl.col(sums.collect_schema().names()[2:]).fill_null(0).cast(pl.Int64))

    is_usable = pl.col("clean").is_not_null() & ~pl.col("collapsed") & ~pl.col("varies")
    is_known = is_usable & (pl.col("in_doubt") == 0)
    is_defended = pl.col("defense") != "none"
    return (
        table.sort("eps")
        .select(
            "place",
            *_ROW,
            "images",
            "clean",
            robust=pl.when(is_known).then(pl.col("clean") - pl.col("broken")),
            at_most=pl.when(is_known).then(~pl.col("has_ensemble").fill_null(False) | (pl.col("without_ensemble") > 0)),
            reason=pl.when(~is_known).then(_reason()),
            attacks=pl.col("attacks").fill_null([]),
            left_by_oblivious=pl.when(is_usable, is_defended, pl.col("left_in_doubt") == 0).then("left"),
            broken="broken",
            collapsed="collapsed",
            unfinished="unfinished",
            model_id="model_id",
        )
        .collect()
    )


def _reason() -> pl.Expr:
    """The first that applies, of the reasons for which a figure can be missing."""
    reasons = {
        "collapsed: no better than chance": pl.col("collapsed"),
        "its answers vary from one try to the next": pl.col("varies"),
        "unfinished cells": pl.col("clean").is_null() | (pl.col("awaited") > 0),
        "no attack within this bound": pl.col("not_asked") > 0,
        "no attack within this bound knew of the defense": pl.col("not_faced") > 0,
        "no attack within this bound queried the model": pl.col("not_queried") > 0,
        "only targeted attacks, or ones with tau": pl.col("not_aimed") > 0,
        "some images were not searched within this bound": pl.lit(True),
    }
    return pl.coalesce(pl.when(applies).then(pl.lit(text)) for text, applies in reasons.items())
