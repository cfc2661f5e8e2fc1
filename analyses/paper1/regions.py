"""Section 3: single tiles and shuffled tiles. Figure 1 and Table 2."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, beside_paper, for_each_attack
from sweep.analyses.paper1 import published
from sweep.analyses.paper1.drawing import P_LABEL, P_TARGET, curves, summarised
from sweep.analyses.paper1.evidence import (
    CLEAN,
    EXAMPLE_RULE,
    SPREAD,
    Evidence,
    add_probe,
    bim_above_ea,
    examples,
    images,
    named,
    without_texture_models,
)

_HITS_TARGET = pl.col("predicted") == pl.col("target")


def findings(evidence: Evidence) -> Findings:
    yield from _patches(evidence, without_texture_models(evidence.probe("patch")))
    yield from _shuffles(without_texture_models(evidence.probe("shuffle")))


def _patches(evidence: Evidence, views: pl.DataFrame) -> Findings:
    helps = (pl.col("p_target") > pl.col("clean_p_target")) & (pl.col("p_label") < pl.col("clean_p_label"))
    facts = (
        images(),
        helps.mean().alias("helpful_tile_rate"),
        pl.col("attack_id")
        .filter(_HITS_TARGET & (pl.col("clean_predicted") != pl.col("target")))
        .n_unique()
        .alias("fooled_by_one_tile"),
    )
    overall = views.group_by("series", maintain_order=True).agg(facts)
    yield from for_each_attack(
        "No single tile makes the target the top class",
        "none does",
        overall,
        pl.col("fooled_by_one_tile") == 0,
        "one does for {fooled_by_one_tile} of {images} images",
    )
    yield from for_each_attack(
        "Almost all tiles (80% or more) both raise the target and lower the label",
        "almost all",
        overall,
        pl.col("helpful_tile_rate") >= 0.8,
        "{helpful_tile_rate:.0%} do",
    )
    if views.is_empty():
        yield Missing("Figure 1: one tile at a time", add_probe("patch"))
        return

    views = views.sort("tile", "y", "x", maintain_order=True)
    views = views.with_columns(
        panel=pl.format("{} px tiles", "tile"), x=pl.int_range(1, pl.len() + 1).over("probe_id", "tile")
    )
    (example,) = examples(views)
    names = {"p_label": P_LABEL, "p_target": P_TARGET}
    points = [
        example.select("panel", "x", series=series, quantity=pl.lit(quantity), value=f"{prefix}{column}")
        for column, quantity in names.items()
        for series, prefix in ((pl.col("series"), ""), (pl.lit(CLEAN), "clean_"))
    ]
    table, x_label = summarised(pl.concat(points)), "Tile, row by row"
    caption = f"The clean image with one tile of the adversarial image. {named(example)} {EXAMPLE_RULE}"
    yield Exhibit(
        "figure_1",
        "Figure 1. One tile at a time",
        caption,
        table,
        curves(table, evidence.series, x_label, same_scales=False),
    )

    changes = [
        views.select(
            "panel",
            "x",
            "series",
            quantity=pl.lit(f"Change in ln p of the {side}"),
            value=(pl.col(f"p_{side}").clip(1e-300) / pl.col(f"clean_p_{side}").clip(1e-300)).log(),
        )
        for side in ("label", "target")
    ]
    table = summarised(pl.concat(changes))
    yield Exhibit(
        "figure_1_mean",
        "Figure 1, over all images",
        SPREAD,
        table,
        curves(table, evidence.series, x_label, same_scales=False),
    )
    caption = "A helpful tile raises the target's probability and lowers the label's."
    yield Exhibit(
        "figure_1_counts",
        "Figure 1, in numbers",
        caption,
        views.group_by("tile", "series", maintain_order=True).agg(facts),
    )


def _shuffles(views: pl.DataFrame) -> Findings:
    ancestors = views.unique(["model", "clean_id", "target", "tile", "draw"], keep="first", maintain_order=True)
    ancestors = ancestors.with_columns(predicted="clean_predicted", series=pl.lit(CLEAN), method=pl.lit(CLEAN))
    both = pl.concat([ancestors, views]).sort("tile", maintain_order=True)
    pooled = _classes(both)
    attacks = pooled.filter(pl.col("series") != CLEAN)
    largest = attacks.group_by("series", "method", maintain_order=True).agg(
        pl.last("images", "tile", "target_rate"), most=pl.max("target_rate")
    )
    yield from for_each_attack(
        "Shuffled images reach the target less than half of the time, at every tile size",
        "at most 4.5% (EA), 41.8% (BIM)",
        largest,
        pl.col("most") < 0.5,
        "at most {most:.1%}",
    )
    text = "With the largest tiles, shuffled BIM images reach the target more often than the EA's"
    yield bim_above_ea(text, "BIM 41.8%, EA 4.5%", largest, "target_rate", ".1%")
    if views.is_empty():
        yield Missing("Table 2: shuffled images", add_probe("shuffle"))
        return

    caption = (
        "The top class after shuffling, with one tile order for all images of a size. As in the paper, each attack's "
        "rates are over its own images, and the clean rates over all of their ancestors. With several orders, the "
        "rates are pooled, and the range over the orders follows. The paper's columns are for its ten CNNs at 224 px."
    )
    paper = published.SHUFFLED if (views["height"] == 224).all() else published.SHUFFLED.clear()
    yield Exhibit(
        "table_2", "Table 2. Shuffled images", caption, beside_paper(pooled, paper, "method", "tile").drop("method")
    )
    if views["model"].n_unique() > 1:
        by_model = _classes(both.sort("model", maintain_order=True), "model").drop("method")
        yield Exhibit("table_2_by_model", "Table 2, by model", "", by_model)


def _classes(views: pl.DataFrame, *by: str) -> pl.DataFrame:
    keys, is_label, is_target = (
        [*by, "tile", "series", "method"],
        pl.col("predicted") == pl.col("label"),
        _HITS_TARGET.fill_null(False),
    )
    by_draw = views.group_by(*keys, "draw", maintain_order=True).agg(
        images(), label_rate=is_label.mean(), other_rate=(~is_label & ~is_target).mean(), target_rate=is_target.mean()
    )
    spread = {"orders": pl.len(), "least_target_rate": pl.min("target_rate"), "most_target_rate": pl.max("target_rate")}
    return by_draw.group_by(keys, maintain_order=True).agg(
        pl.max("images"),
        pl.mean("label_rate", "other_rate", "target_rate"),
        **(spread if (views["draw"] > 0).any() else {}),
    )
