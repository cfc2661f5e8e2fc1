"""Experiment 1: robustness against depth. Figures 1 to 3."""

import numpy as np
import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.gallery import stretched_noise
from sweep.analyses.paper2.drawing import chart, noise_of_each_attack, points
from sweep.analyses.paper2.evidence import (
    ADD_DEPTHS,
    ADD_MINIMISER,
    MINIMISES,
    SPREAD,
    USES_GRADIENTS,
    Evidence,
    ends_of_families,
    main_dataset,
    metrics,
    one_job_a_dataset,
    origin,
    with_depths,
)
from sweep.analyses.pictures import Picture, pictures

_KEYS = "dataset", "family", "depth", "model", "series"
_BY_DEPTH = {"panel": "family", "x": "depth", "line": "series"}
_MOST_MODELS_SHOWN = 5


def findings(evidence: Evidence) -> Findings:
    minimising = with_depths(evidence.runs.filter(MINIMISES), "job")
    bounded = with_depths(evidence.runs.filter(~MINIMISES, ~USES_GRADIENTS), "job")
    yield from _claims(metrics(one_job_a_dataset(minimising), *_KEYS), metrics(one_job_a_dataset(bounded), *_KEYS))

    if (runs := main_dataset(minimising)).is_empty():
        yield Missing("Figures 1 and 2: noise and time against depth", f"Add {ADD_DEPTHS}, and {ADD_MINIMISER}.")
    else:
        table = metrics(runs, *_KEYS)
        parts = [
            points(table, "noise", noise_of_each_attack(), **_BY_DEPTH),
            points(table, "seconds", "Time (s per image)", **_BY_DEPTH),
            points(table, "misclassification_confidence", "Misclassification confidence", **_BY_DEPTH),
        ]
        caption = f"{SPREAD} The confidence is over successes. {origin(runs)}"
        figure = chart(parts, "Layers", evidence.series)
        yield Exhibit("figure_1", "Figure 1. Noise and time against depth", caption, table, figure)
        yield _example(evidence, runs)

    if (runs := main_dataset(bounded)).is_empty():
        yield Missing("Figure 3: success and queries against depth", f'Add {ADD_DEPTHS}, and the attack "mga".')
    else:
        table = metrics(runs, *_KEYS)
        quantities = {"success": "Success", "queries": "Queries per image", "seconds": "Time (s per image)"}
        figure = chart([points(table, *each, **_BY_DEPTH) for each in quantities.items()], "Layers", evidence.series)
        caption = f"Of the black-box attacks that have a bound. {SPREAD} {origin(runs)}"
        yield Exhibit("figure_3", "Figure 3. Success and queries against depth", caption, table, figure)


def _claims(minimising: pl.DataFrame, bounded: pl.DataFrame) -> Findings:
    more, less, mga = (
        pl.col("least") > 0,
        pl.col("largest") < 0,
        bounded.filter(pl.col("series").str.starts_with("mga")),
    )
    for text, paper, table, column, form, holds in (
        ("needs more noise", "except on CIFAR-100", minimising, "noise", ".3g", more),
        ("takes longer to attack", "51 s and 78 s in its example", minimising, "seconds", ".3g", more),
        ("falls to MGAAttack less often", "in Figure 3", mga, "success_rate", ".0%", less),
        ("costs MGAAttack more queries", "in Figure 3", mga, "queries", ".1f", more),
    ):
        claim = f"In every family, the deepest model {text} than the shallowest"
        yield from for_each_attack(claim, paper, ends_of_families(table, column, form), holds, "{text}")


def _example(evidence: Evidence, runs: pl.DataFrame) -> Exhibit:
    series = runs.sort(pl.col("method") != "hopskipjump", maintain_order=True)["series"][0]
    own = runs.filter(series=series).sort("repeat", maintain_order=True).unique(["model", "image_id"], keep="first")
    own = own.filter(family=own.group_by("family").agg(pl.n_unique("model")).sort("model", "family")["family"][-1])
    images = own.group_by("image_id").agg(pl.len(), pl.sum("success"), pl.mean("l2"))
    best = images.filter(pl.col("len") == pl.max("len")).filter(pl.col("success") == pl.max("success"))
    shown = own.filter(image_id=best.sort("l2", "image_id")["image_id"][(len(best) - 1) // 2]).sort("depth", "model")
    shown = shown[np.linspace(0, len(shown) - 1, min(len(shown), _MOST_MODELS_SHOWN)).round().astype(int)]

    clean = dict(evidence.store.clean_images(shown["clean_id"]))
    adversarial = dict(evidence.store.adversarial_images(shown["attack_id"]))
    first = shown.row(0, named=True)
    top = [Picture(clean[first["clean_id"]], f"Clean\n{evidence.class_name(first['model_id'], first['label'])}")]
    bottom: list[Picture | None] = [None]
    for run in shown.iter_rows(named=True):
        verdict = f"{evidence.class_name(run['model_id'], run['predicted'])}, p = {run['confidence']:.2f}"
        top.append(Picture(adversarial[run["attack_id"]], f"{run['model']}\n{verdict}"))
        noise, largest = stretched_noise(clean[run["clean_id"]], adversarial[run["attack_id"]])
        cost = f"Noise rate {run['noise_rate'] or 0:.2g}\n±{largest}/255, {run['seconds']:.1f} s"
        bottom.append(Picture(noise, cost))
    caption = (
        f"{series} on image {first['image']}, which has the median mean L2 among those that fell to the most models of "
        "the largest family. The noise is stretched to fill the range; grey is zero."
    )
    return Exhibit("figure_2", "Figure 2. One image across depths", caption, figure=pictures([top, bottom]))
