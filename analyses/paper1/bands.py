"""Section 4.3: band-stop filtering. Figure 5."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.paper1.drawing import P_LABEL, P_TARGET, curves, summarised, tile_panel
from sweep.analyses.paper1.evidence import (
    CLEAN,
    EXAMPLE_RULE,
    SPREAD,
    Evidence,
    add_probe,
    examples,
    images,
    named,
    without_texture_models,
)


def findings(evidence: Evidence) -> Findings:
    views = without_texture_models(evidence.probe("bandstop")).sort("tile", maintain_order=True)
    is_low = pl.col("centre") < pl.col("centre").mean().over("probe_id")
    halves = views.filter(tile=0).with_columns(is_low=is_low).group_by("series", maintain_order=True)
    means = halves.agg(
        images(),
        low=pl.col("p_target").filter("is_low").mean(),
        high=pl.col("p_target").filter(~pl.col("is_low")).mean(),
    )
    yield from for_each_attack(
        "Removing low frequencies harms the attack more than removing high ones",
        "in its examples",
        means,
        pl.col("low") < pl.col("high"),
        "the target keeps {low:.3f} without a low band, {high:.3f} without a high one",
    )
    if views.is_empty():
        yield Missing("Figure 5: band-stop filtering", add_probe("bandstop"))
        return
    (example,) = examples(views)
    about = f"Each point is the image without one band of frequencies. {named(example)} {EXAMPLE_RULE}"
    for name, title, caption, rows in (
        ("figure_5", "Figure 5. Band-stop filtering", about, example),
        ("figure_5_mean", "Figure 5, over all images", SPREAD, views),
    ):
        ancestors = rows.unique(["model", "clean_id", "target", "tile", "centre"], maintain_order=True)
        points = [
            frame.select(tile_panel(), x="centre", series=series, quantity=pl.lit(quantity), value=f"{prefix}{column}")
            for column, quantity in (("p_label", P_LABEL), ("p_target", P_TARGET))
            for frame, series, prefix in ((ancestors, pl.lit(CLEAN), "clean_"), (rows, pl.col("series"), ""))
        ]
        table = summarised(pl.concat(points))
        yield Exhibit(name, title, caption, table, curves(table, evidence.series, "Band's centre (cycles per image)"))
