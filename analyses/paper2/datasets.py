"""Experiment 3: the same attacks on several datasets. Figures 5 and 6."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.paper2.diversity import grouped
from sweep.analyses.paper2.drawing import chart, noise_of_each_attack, points
from sweep.analyses.paper2.evidence import (
    ADD_DEPTHS,
    ADD_MINIMISER,
    MINIMISES,
    SPREAD,
    Evidence,
    metrics,
    one_job_a_dataset,
    origin,
    with_depths,
)

_UNITS = "Noise is on [0, 1] pixels for every dataset, where the paper measured CIFAR after normalising it."


def findings(evidence: Evidence) -> Findings:
    minimising = evidence.runs.filter(MINIMISES)
    yield from _claims(one_job_a_dataset(minimising))
    order = one_job_a_dataset(minimising)["dataset"].unique(maintain_order=True).to_list()
    by_depth, by_group = {"panel": "family", "x": "depth"}, {"panel": pl.lit(""), "x": "group"}
    for number, x_label, rows, keys, place, needs in (
        (5, "Layers", with_depths(minimising), ("family", "depth", "model"), by_depth, ADD_DEPTHS),
        (6, "Weight class", grouped(evidence), ("group",), by_group, "a `group` on the models"),
    ):
        if (runs := one_job_a_dataset(rows))["dataset"].n_unique() < 2:
            advice = f"Run a job on a second dataset into this store. They need {needs}, and {ADD_MINIMISER}."
            yield Missing(f"Figure {number}: datasets, by {x_label.lower()}", advice)
            continue
        table = metrics(runs, "dataset", *keys, "series")
        figure = chart([points(table, "noise", noise_of_each_attack(), line="dataset", **place)], x_label, order)
        title, caption = f"Figure {number}. Datasets, by {x_label.lower()}", f"{SPREAD} {_UNITS} {origin(runs)}"
        yield Exhibit(f"figure_{number}", title, caption, table, figure)


def _claims(runs: pl.DataFrame) -> Findings:
    traits = runs.group_by("dataset").agg(pl.max("pixels", "class_count"))
    table = (
        metrics(runs, "dataset", "series", "method").drop_nulls("noise").join(traits, "dataset", maintain_order="left")
    )
    for text, methods, trait, holds in (
        ("HopSkipJump and the boundary attack need less noise on the smallest images than on the largest",
         ["hopskipjump", "boundary"], "pixels", pl.col("small") < pl.col("large")),
        ("SimBA needs more noise with the fewest classes than with the most",
         ["simba"], "class_count", pl.col("small") > pl.col("large")),
    ):  # fmt: skip
        own = table.filter(pl.col("method").is_in(methods), pl.col(trait).n_unique().over("series") > 1)
        ends = (
            own.sort(trait, "class_count")
            .group_by("series", maintain_order=True)
            .agg(
                pl.min("images"),
                small=pl.first("noise"),
                large=pl.last("noise"),
                few=pl.first("dataset"),
                many=pl.last("dataset"),
            )
        )
        yield from for_each_attack(text, "in Figure 5", ends, holds, "{small:.3g} on {few}, {large:.3g} on {many}")
