"""Two jobs of one store, compared image by image."""

import itertools
from collections.abc import Iterator

import polars as pl
from scipy.special import bdtr

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.labels import threat_label
from sweep.analyses.rates import RIGHT_WHEN_CLEAN, UNDEFENDED
from sweep.store.robustness import BREAKS
from sweep.store.shown import with_bound

_MOST_PAIRS = 10
_IMAGE = "job", "model", "norm", "bound", "image_id"
_CAPTION = (
    "On the images that both jobs have finished, without defenses. An image is left if the model gets it right, and "
    "none of that job's attacks with this very bound broke it. p is from the two-sided sign test on the images where "
    "the jobs differ, which the next table names."
)


def exhibits(stored: pl.DataFrame, asked: pl.LazyFrame) -> Iterator[Exhibit]:
    """Takes a store's results by job, and its cells. Models pair up by name, or by being the only one of each job."""
    waiting = asked.join(stored.lazy(), "task_id", "anti").select(*{*_IMAGE} - {"bound"}, "defense", "eps")
    rows, unfinished = (
        with_bound(each.filter(UNDEFENDED)).with_columns(pl.when(pl.col("bound").is_not_null()).then("norm"))
        for each in (stored, waiting.collect())
    )
    rows = rows.join(unfinished, _IMAGE, "anti", nulls_equal=True, maintain_order="left")
    images = rows.group_by(_IMAGE, maintain_order=True).agg(
        pl.first("image"), left=(RIGHT_WHEN_CLEAN & ~BREAKS.fill_null(False)).all()
    )
    pairs = list(itertools.combinations(images.partition_by("job", maintain_order=True), 2))
    caption = _CAPTION + f" Only the first {_MOST_PAIRS} pairs of jobs are shown." * (len(pairs) > _MOST_PAIRS)
    if not pairs or (paired := pl.concat(itertools.starmap(_paired, pairs[:_MOST_PAIRS]))).is_empty():
        return
    first, second = pl.col("left"), pl.col("left_right")
    table = paired.group_by("first", "second", "threat", maintain_order=True).agg(
        images=pl.len(),
        left_by_both=(first & second).sum(),
        only_by_the_first=(first & ~second).sum(),
        only_by_the_second=(second & ~first).sum(),
        by_neither=(~first & ~second).sum(),
    )
    only = table.select("only_by_the_first", "only_by_the_second").to_numpy().astype(int)
    table = table.with_columns(p=pl.Series(2 * bdtr(only.min(axis=1), only.sum(axis=1), 0.5)).clip(0, 1))
    yield Exhibit("between_jobs", "Jobs compared, image by image", caption, table, is_open=True)
    left_by = pl.when(first).then(pl.lit("the first")).otherwise(pl.lit("the second"))
    if len(differing := paired.filter(first != second).select("first", "second", "threat", "image", left_by=left_by)):
        yield Exhibit("between_jobs_images", "The images on which the jobs differ", "", differing)


def _paired(first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
    are_alone = first["model"].n_unique() == second["model"].n_unique() == 1
    keys = ["norm", "bound", "image_id", *["model"] * (not are_alone)]
    rows = first.join(second, keys, nulls_equal=True, coalesce=False, maintain_order="left")
    threats = [
        "no bound" if eps is None else threat_label(norm, eps) for norm, eps in rows.select("norm", "bound").rows()
    ]
    return rows.select(
        "image",
        "left",
        "left_right",
        first=pl.format("{}: {}", "job", "model"),
        second=pl.format("{}: {}", "job_right", "model_right"),
        threat=pl.Series(threats, dtype=pl.String),
    )
