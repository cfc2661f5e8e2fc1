"""Intervals and tests whose unit is the image: its repeats are averaged first, as they are not independent."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import stats

from sweep.analyses.rates import ATTACKED, success_columns

_RESAMPLES = 1000
_PERMUTATIONS = 5040  # all of them, up to 7 models


def estimates(results: pl.DataFrame, by: Sequence[str], *shares: pl.Expr, **measures: pl.Expr) -> pl.DataFrame:
    """Success, and each measure's mean over images as `x`, with Student's 95% interval as `x_low` and `x_high`.

    `shares` are named conditions, whose rates are over the same runs as that of success.
    """
    attacked = results.filter(ATTACKED)
    table = attacked.group_by(by, maintain_order=True).agg(
        images=pl.col("image_id").n_unique(),
        **success_columns(),
        **{each.meta.output_name(): each.mean() for each in shares},
    )
    per_image = attacked.group_by(*by, "image_id").agg(**{name: each.mean() for name, each in measures.items()})
    for name in measures:
        value = pl.col(name)
        own = per_image.group_by(by).agg(value.mean(), n=value.count(), error=value.std() / value.count().sqrt())
        reach = pl.Series(stats.t.ppf(0.975, own["n"].to_numpy() - 1.0)).fill_nan(None) * own["error"]
        limits = {f"{name}_low": value - reach, f"{name}_high": value + reach}
        own = own.select(*by, name, **{key: each.clip(0) for key, each in limits.items()})
        table = table.join(own, by, "left", maintain_order="left", nulls_equal=True)
    return table


def by_image_and_model(results: pl.DataFrame, measure: pl.Expr, models: Sequence[str]) -> np.ndarray:
    """[images, models], with NaN where a model has no attack on an image."""
    means = results.filter(ATTACKED).group_by("image_id", "model").agg(value=measure.mean())
    places = means.select(
        pl.col("image_id").rank("dense") - 1, pl.col("model").replace_strict(models, range(len(models)))
    )
    matrix = np.full((means["image_id"].n_unique(), len(models)), np.nan)
    matrix[tuple(places.to_numpy().T.astype(np.int64))] = means["value"].to_numpy()
    return matrix


@dataclass(frozen=True)
class Paired:
    first: int
    second: int
    images: int
    difference: float  # second less first
    low: float
    high: float
    p: float


def paired_differences(matrix: np.ndarray) -> Iterator[Paired]:
    """Student's paired test of every two columns, on the rows that both have."""
    for first, second in itertools.combinations(range(matrix.shape[1]), 2):
        gaps = matrix[:, second] - matrix[:, first]
        if len(gaps := gaps[np.isfinite(gaps)]) > 1:
            mean, error, freedom = gaps.mean(), gaps.std(ddof=1) / np.sqrt(len(gaps)), len(gaps) - 1
            reach = stats.t.ppf(0.975, freedom) * error
            p = 2 * stats.t.sf(abs(mean) / error, freedom) if error else float(mean == 0)
            yield Paired(first, second, len(gaps), mean, mean - reach, mean + reach, p)


def holm(p: np.ndarray) -> np.ndarray:
    """Adjusted so that the chance of any false finding among them stays within the level."""
    order, adjusted = np.argsort(p), np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


@dataclass(frozen=True)
class Correlation:
    images: int
    rho: float
    low: float  # from resampling the images, so it says nothing of other models
    high: float
    p: float  # from permuting the models


def rank_correlation(matrix: np.ndarray, trait: np.ndarray) -> Correlation | None:
    """Spearman's, of the columns' means with a trait of each, on the rows that all have."""
    matrix = matrix[np.isfinite(matrix).all(axis=1)]
    if len(matrix) < 2 or len(trait) < 3 or not np.ptp(trait) or not np.ptp(matrix.mean(axis=0)):
        return None
    rng, ranks = np.random.default_rng(0), stats.rankdata(trait)
    method = stats.PermutationMethod(_PERMUTATIONS, rng=rng)
    found = stats.pearsonr(stats.rankdata(matrix.mean(axis=0)), ranks, method=method)
    weights = rng.multinomial(len(matrix), np.full(len(matrix), 1 / len(matrix)), _RESAMPLES)
    resampled = stats.rankdata(weights @ matrix, axis=1)
    varied = np.ptp(resampled, axis=1) > 0
    rhos = np.zeros(_RESAMPLES)
    rhos[varied] = stats.pearsonr(resampled[varied], ranks, axis=1).statistic
    low, high = np.quantile(rhos, [0.025, 0.975])
    return Correlation(len(matrix), found.statistic, low, high, found.pvalue)
