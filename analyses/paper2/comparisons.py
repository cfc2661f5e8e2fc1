"""Statistics that the paper lacks: paired comparisons of models, and rank correlations with depth and parameters."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing
from sweep.analyses.inference import by_image_and_model, holm, paired_differences, rank_correlation
from sweep.analyses.paper2.evidence import MINIMISES, USES_GRADIENTS, Evidence

_MEASURES = (
    "Robustness is the noise rate for an attack that minimises it, the queries for a bounded black-box attack, and the "
    "share of failures for a gradient attack."
)


def findings(evidence: Evidence) -> Findings:
    pairs, correlations = [], []
    for (job, series), runs in evidence.runs.group_by("job", "series", maintain_order=True):
        models = runs.select("model", "family", "depth", "parameters").unique(maintain_order=True)
        name, measure = _robustness(runs)
        matrix, about = (
            by_image_and_model(runs, measure, models["model"].to_list()),
            {"job": job, "series": series, "measure": name},
        )
        successes = by_image_and_model(runs, pl.col("success"), models["model"].to_list())
        pairs += [about | row for row in _pairs(matrix, successes, models)]
        correlations += [about | row for row in _correlations(matrix, models)]
    if pairs:
        caption = (
            f"The second model's robustness less the first's, on the images that both were attacked on. {_MEASURES} "
            "The test is Student's paired one; Holm's adjustment covers the pairs of one attack."
        )
        yield Exhibit("paired_comparisons", "Models, pair by pair", caption, pl.DataFrame(pairs))
    else:
        yield Missing("Paired comparisons", "Attack two models on the same images.")
    if correlations:
        caption = (
            f"Spearman's, over the models' means on the images that all were attacked on. {_MEASURES} The interval "
            "comes from resampling the images, so it holds for these models only; p comes from permuting the models."
        )
        yield Exhibit(
            "rank_correlations", "Robustness against depth and parameters", caption, pl.DataFrame(correlations)
        )
    else:
        yield Missing("Rank correlations", "Attack three models that differ in `depth` or parameters.")


def _robustness(runs: pl.DataFrame) -> tuple[str, pl.Expr]:
    if runs.select(MINIMISES.all()).item():
        return "noise rate", pl.col("noise_rate")
    return (
        ("failures", ~pl.col("success")) if runs.select(USES_GRADIENTS.all()).item() else ("queries", pl.col("queries"))
    )


def _pairs(matrix: np.ndarray, successes: np.ndarray, models: pl.DataFrame) -> Iterator[dict[str, Any]]:
    found = list(paired_differences(matrix))
    for pair, adjusted in zip(found, holm(np.array([each.p for each in found])).tolist(), strict=True):
        shared = np.isfinite(matrix[:, [pair.first, pair.second]]).all(axis=1)
        yield {
            "first": models["model"][pair.first],
            "second": models["model"][pair.second],
            "first_success_rate": float(successes[shared, pair.first].mean()),
            "second_success_rate": float(successes[shared, pair.second].mean()),
            "images": pair.images,
            "difference": float(pair.difference),
            "difference_low": float(pair.low),
            "difference_high": float(pair.high),
            "p": float(pair.p),
            "adjusted_p": adjusted,
        }


def _correlations(matrix: np.ndarray, models: pl.DataFrame) -> Iterator[dict[str, Any]]:
    models, families = models.with_row_index(), models["family"].drop_nulls().unique(maintain_order=True)
    scopes = {"all": models} | {name: own for name in families if len(own := models.filter(family=name)) < len(models)}
    for scope, members in scopes.items():
        for trait in ("depth", "parameters"):
            known = members.drop_nulls(trait)
            if found := rank_correlation(matrix[:, known["index"].to_numpy()], known[trait].to_numpy()):
                numbers = dict(
                    zip(
                        ("rho", "rho_low", "rho_high", "p"),
                        map(float, (found.rho, found.low, found.high, found.p)),
                        strict=True,
                    )
                )
                yield {"family": scope, "against": trait, "models": len(known), "images": found.images, **numbers}
