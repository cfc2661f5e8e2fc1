"""Section 7: the penultimate layer. Tables 5 to 7, A2 and A3."""

import numpy as np
import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, beside_paper, for_each_attack
from sweep.analyses.paper1 import published
from sweep.analyses.paper1.evidence import Evidence, add_probe, bim_above_ea, images, without_texture_models

_NAMES = "attack_id", "model", "observer", "series", "source", "observer_source", "method"
_PAPER_KEYS = "source", "observer_source", "method", "side", "sign"
_SHARES = "rose_rate", "stayed_rate", "fell_rate"
_ABOUT = (
    "Units are split by the sign of their weight to the {side}. Each rate is the mean share of those units whose "
    "activation rose, stayed or fell from the clean image."
)


def split_units(views: pl.DataFrame) -> pl.DataFrame:
    """A row for each image, observer, class and sign of weight."""
    frames = [
        views.clear().select(*_NAMES, side=pl.lit(""), sign=pl.lit(""), **dict.fromkeys([*_SHARES, "change"], 0.0))
    ]
    for own in views.partition_by("observer"):
        for side in ("label", "target"):
            if (known := own.drop_nulls(f"{side}_weights")).is_empty():
                continue
            after, before, weights = (
                known[name].explode().to_numpy().reshape(len(known), -1)
                for name in ("units", "clean_units", f"{side}_weights")
            )
            change = after - before
            for sign, chosen in (("positive", weights > 0), ("negative", weights < 0)):
                values = dict(zip([*_SHARES, "change"], (change > 0, change == 0, change < 0, change), strict=True))
                count = np.where(chosen.any(axis=1), chosen.sum(axis=1), np.nan)
                means = {
                    name: pl.Series((each * chosen).sum(axis=1) / count).fill_nan(None) for name, each in values.items()
                }
                frames.append(known.select(*_NAMES, side=pl.lit(side), sign=pl.lit(sign), **means))
    return pl.concat(frames, how="vertical_relaxed")


def findings(evidence: Evidence) -> Findings:
    units = split_units(without_texture_models(evidence.probe("activations")))
    is_own = pl.col("model") == pl.col("observer")
    yield from _claims(units.filter(is_own))
    if units.is_empty():
        yield Missing("Tables 5 to 7, A2 and A3: penultimate activations", add_probe("activations"))
        return
    table = units.group_by(*_NAMES[1:], "side", "sign", maintain_order=True).agg(
        images(), pl.mean(*_SHARES, "change"), change_sd=pl.std("change")
    )
    table = table.sort("model", "observer", "side", "series", maintain_order=True)
    paper = published.activations()

    def shown(rows: pl.DataFrame, names: tuple[str, ...], values: tuple[str, ...]) -> pl.DataFrame:
        own = paper.select(*_PAPER_KEYS, *(f"paper_{name}" for name in values))
        return beside_paper(rows, own, *_PAPER_KEYS).select(
            *names, "series", pl.col("sign").alias("weight"), "images", *values, "^paper_.*$"
        )

    for number, side in (("5", "label"), ("6", "target")):
        rows = shown(table.filter(is_own, side=side), ("model",), _SHARES)
        yield Exhibit(f"table_{number}", f"Table {number}. Units of the {side}", _ABOUT.format(side=side), rows)
    caption = "The mean change of those units' activation, with its standard deviation over images."
    yield Exhibit(
        "table_7",
        "Table 7. Size of the change",
        caption,
        shown(table.filter(is_own), ("model", "side"), ("change", "change_sd")),
    )

    if (others := table.filter(~is_own)).is_empty():
        yield Missing("Tables A2 and A3: other models' activations", "Add a second model.")
        return
    source = others.sort(pl.col("source") != "densenet121", maintain_order=True)["model"][0]
    for number, side in (("A2", "label"), ("A3", "target")):
        caption = f"Other models, shown the adversarial images of {source}; the paper uses DenseNet-121's. "
        caption += _ABOUT.format(side=side)
        rows = shown(others.filter(model=source, side=side), ("observer",), _SHARES)
        yield Exhibit(f"table_{number.lower()}", f"Table {number}. Other models' units of the {side}", caption, rows)


def _claims(units: pl.DataFrame) -> Findings:
    for side, sign, way, paper in (
        ("target", "positive", "for", "73% rise and 27% fall"),
        ("label", "negative", "against", "66% rise and 34% fall"),
    ):
        means = (
            units.filter(side=side, sign=sign)
            .group_by("series", "method", maintain_order=True)
            .agg(images(), pl.mean(*_SHARES, "change"))
        )
        yield from for_each_attack(
            f"Of the units that speak {way} the {side}, more rise than fall",
            f"{paper} (BIM, ResNet-50)",
            means,
            pl.col("rose_rate") > pl.col("fell_rate"),
            "{rose_rate:.0%} rise and {fell_rate:.0%} fall",
        )
    yield bim_above_ea(
        "BIM raises the units that speak against the label by more than the EA",
        "0.20 and 0.17 (ResNet-50)",
        means,
        "change",
        ".3f",
    )
