"""Experiment 2: robustness across designs, in the weight classes that the job gives as `group`. Figure 4, Table IV."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, beside_paper, for_each_attack
from sweep.analyses.paper2 import published
from sweep.analyses.paper2.drawing import chart, noise_of_each_attack, points
from sweep.analyses.paper2.evidence import (
    ADD_MINIMISER,
    MINIMISES,
    SPREAD,
    Evidence,
    main_dataset,
    metrics,
    one_job_a_dataset,
    origin,
)


def grouped(evidence: Evidence) -> pl.DataFrame:
    """In the order in which the jobs first name the groups."""
    runs = evidence.runs.filter(MINIMISES).drop_nulls("group")
    return runs.select("group").unique(maintain_order=True).join(runs, "group", maintain_order="left_right")


def findings(evidence: Evidence) -> Findings:
    yield from _claims(evidence)
    if (runs := main_dataset(grouped(evidence))).is_empty():
        advice = f'Give the models a `group`, such as "light-weight", and add {ADD_MINIMISER}.'
        yield Missing("Figure 4 and Table IV: noise by weight class", advice)
        return
    keys = "group", "model", "source", "series", "method"
    table = metrics(runs, *keys)
    figure = chart([points(table, "noise", noise_of_each_attack(), panel=pl.lit(""), x="model", line="group")], "Model")
    by_group = metrics(runs, "group", "series")
    caption = f"{SPREAD} The table pools each class's models. {origin(runs)}"
    yield Exhibit("figure_4", "Figure 4. Noise by weight class", caption, by_group, figure)

    spread = runs.group_by(keys).agg(noise_sd=pl.std("noise_rate_paper"))
    table = beside_paper(table.join(spread, keys, maintain_order="left"), published.NOISE, "source", "method")
    shown = table.select(
        *("group", "model", "series", "images", "success_rate"),
        pl.col("^noise_in_paper_units.*$").name.map(lambda name: name.replace("_in_paper_units", "")),
        *("noise_sd", "^paper_.*$", "misclassification_confidence", "seconds", "queries"),
    )
    caption = (
        "The noise rate is in the paper's units, as a mean over attacked images with the standard deviation of the "
        f"runs. The confidence is over successes. {origin(runs)}"
    )
    yield Exhibit("table_iv", "Table IV. Noise by model", caption, shown)


def _claims(evidence: Evidence) -> Findings:
    def by_attack(table: pl.DataFrame, name: str, **more: pl.Expr) -> pl.DataFrame:
        groups = table.drop_nulls("noise").group_by("dataset", "series", maintain_order=True)
        found = groups.agg(pl.min("images"), pl.len(), most=pl.col(name).get(pl.col("noise").arg_max()), **more)
        return found.filter(pl.col("len") > 2).with_columns(series=pl.format("{} on {}", "series", "dataset"))

    runs = evidence.runs.filter(MINIMISES, pl.col("family").n_unique().over("job") > 1)
    models = metrics(one_job_a_dataset(runs), "dataset", "series", "model", "parameters")
    yield from for_each_attack(
        "Across families, the model with the most parameters is not the one that needs the most noise",
        "VGG-19 is not",
        by_attack(models, "model", largest=pl.col("model").get(pl.col("parameters").arg_max())),
        pl.col("most") != pl.col("largest"),
        "{largest} has the most parameters, and {most} needs the most noise",
    )
    is_middle = pl.col("group").str.contains("(?i)middle")
    groups = metrics(one_job_a_dataset(grouped(evidence)), "dataset", "series", "group")
    yield from for_each_attack(
        "Of three weight classes, the middle one needs the most noise",
        "on ImageNet, and for SimBA on CIFAR",
        by_attack(groups.filter(is_middle.any().over("dataset")), "group"),
        pl.col("most").str.contains("(?i)middle"),
        "{most} does",
    )
