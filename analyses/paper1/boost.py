"""Section 6.1: louder noise. Figures 7 and A6."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.paper1.drawing import P_LABEL, P_TARGET, curves, summarised, tile_panel
from sweep.analyses.paper1.evidence import (
    EXAMPLE_RULE,
    SPREAD,
    Evidence,
    add_probe,
    examples,
    images,
    named,
    without_texture_models,
)

_OTHERS_IN_EXAMPLE = 2


def findings(evidence: Evidence) -> Findings:
    views = without_texture_models(evidence.probe("boost")).with_columns(is_other=pl.col("observer") != pl.col("model"))
    loudest = views.filter(pl.col("factor") == pl.col("factor").max().over("probe_id"), "is_other", tile=0)
    drop = pl.col("clean_p_label") - pl.col("p_label")
    drops = loudest.group_by("series", "method", maintain_order=True).agg(
        images(), noise=drop.filter(~pl.col("control")).mean(), gaussian=drop.filter("control").mean()
    )
    numbers, excess = (
        "the label falls by {noise:.3f}, and by {gaussian:.3f} with Gaussian noise",
        pl.col("noise") - pl.col("gaussian"),
    )
    yield from for_each_attack(
        "At its loudest, BIM's noise moves other models (by 0.1 more than Gaussian noise does)",
        "in its example",
        drops.filter(method="bim"),
        excess > 0.1,
        numbers,
    )
    yield from for_each_attack(
        "At its loudest, the EA's noise does not", "in its example", drops.filter(method="ea"), excess <= 0.1, numbers
    )
    if views.is_empty():
        yield Missing("Figures 7 and A6: boosted noise", add_probe("boost"))
        return

    silent = views.unique(["probe_id", "tile", "control"], keep="first", maintain_order=True)
    silent = silent.with_columns(factor=0.0, p_label="clean_p_label", p_target="clean_p_target")
    views = pl.concat([silent, views]).sort("is_other", "tile", maintain_order=True)
    (example,) = examples(views)
    observers = example["observer"].unique(maintain_order=True)[: 1 + _OTHERS_IN_EXAMPLE]
    example = example.filter(pl.col("observer").is_in(observers.implode()))
    kinds = pl.when("is_other").then(pl.lit("other models")).otherwise(pl.lit("the attacked model"))
    for number, control, title, about in (
        ("7", False, "Boosted noise", "The clean image plus a multiple of the noise, clipped to the pixel range."),
        ("A6", True, "Gaussian noise", "As Figure 7, with Gaussian noise of the same power in place of the attack's."),
    ):
        for suffix, heading, caption, rows, who in (
            ("", f". {title}", f"{about} {named(example)} {EXAMPLE_RULE}", example, pl.col("observer")),
            ("_mean", ", over all images", SPREAD, views, kinds),
        ):
            points = [
                own.select(
                    tile_panel(),
                    "series",
                    x=100 * pl.col("factor"),
                    quantity=pl.lit(f"{quantity}, on {name}"),
                    value=column,
                )
                for (name,), own in rows.filter(control=control).group_by(who, maintain_order=True)
                for column, quantity in (("p_label", P_LABEL), ("p_target", P_TARGET))
            ]
            table = summarised(pl.concat(points))
            figure = curves(table, evidence.series, "Noise (%)")
            yield Exhibit(f"figure_{number.lower()}{suffix}", f"Figure {number}{heading}", caption, table, figure)
