"""Section 5.3: where texture changes, and where the noise matters. Figures 6 and A5."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, for_each_attack
from sweep.analyses.paper1.evidence import COMBINATION, EXAMPLE_RULE, Evidence, add_probe, examples, named
from sweep.analyses.pictures import Picture, pictures

_LABEL, _TARGET = pl.col("logit_label"), pl.col("logit_target")
TEXTURE_MAPS = {
    "Label's texture falls": pl.col("clean_logit_label") - _LABEL,
    "Target's texture rises": _TARGET - pl.col("clean_logit_target"),
    "Label leads": _LABEL - _TARGET,
    "Target leads": _TARGET - _LABEL,
}
IMPACT = "Target's probability rises"
_MORE_EXAMPLES = 3


def top_tenth(values: pl.Expr) -> pl.Expr:
    return values > values.quantile(0.9, "linear").over("probe_id")


def findings(evidence: Evidence) -> Findings:
    place = "probe_id", "attack_id", "target", "y", "x"
    impact = evidence.probe("heatmap", *place, *COMBINATION, "image", "series", "l2", "p_target", "clean_p_target")
    impact = impact.drop_nulls("target")
    impact = impact.with_columns(top_tenth(pl.col("p_target") - pl.col("clean_p_target")).alias(IMPACT))
    texture = evidence.probe("texture", *place, "^.*logit_.*$").drop_nulls("target")
    texture = texture.select(
        "attack_id", "y", "x", **{name: top_tenth(values) for name, values in TEXTURE_MAPS.items()}
    )

    shared = impact.filter(IMPACT).join(texture, ["attack_id", "y", "x"], maintain_order="left")
    by_image = shared.group_by("series", "attack_id", maintain_order=True).agg(pl.mean(*TEXTURE_MAPS))
    overlap = by_image.unpivot(list(TEXTURE_MAPS), index="series", variable_name="map").group_by(
        "series", "map", maintain_order=True
    )
    table = overlap.agg(images=pl.len(), overlap_rate=pl.mean("value"), overlap_sd=pl.std("value"))
    yield from for_each_attack(
        "The noise matters most where the label's texture falls (an overlap of 20% or more; chance is 10%)",
        "by eye",
        table.filter(map=next(iter(TEXTURE_MAPS))),
        pl.col("overlap_rate") >= 0.2,
        "{overlap_rate:.0%}",
    )
    if texture.is_empty():
        advice = add_probe("heatmap", ', and the model "bagnet17", with `helper = true` unless it is to be attacked')
        yield Missing("Figures 6 and A5: BagNet's four maps" + ("" if len(impact) else ", and the fifth"), advice)
    if impact.is_empty():
        return

    first, *others = examples(impact, 1 + _MORE_EXAMPLES)
    key = (
        "Black is a map's top tenth. Maps of texture are BagNet-17's logits for the patch around each pixel. The last "
        "map pastes a window of the adversarial image into the clean one, and asks the attacked model."
    )
    yield Exhibit(
        "figure_6",
        "Figure 6. Heatmaps",
        f"{key} {named(first)} {EXAMPLE_RULE}",
        figure=_maps(evidence, [first], texture),
    )
    if others:
        caption = f"Those next to the example in L2. {' '.join(map(named, others))}"
        yield Exhibit("figure_a5", "Figure A5. More heatmaps", caption, figure=_maps(evidence, others, texture))
    else:
        yield Missing("Figure A5: more heatmaps", "It needs a second image: raise the heatmap probe's `count`.")
    if len(table):
        caption = "The share of the last map's top tenth that lies in each texture map's top tenth. Chance is 10%."
        yield Exhibit("figure_6_mean", "Figure 6, over all images", caption, table)


def _maps(evidence: Evidence, chosen: list[pl.DataFrame], texture: pl.DataFrame) -> Figure:
    runs = [run for example in chosen for run in example.partition_by("probe_id")]
    stored = dict(evidence.store.adversarial_images(run["attack_id"][0] for run in runs))
    rows: list[list[Picture]] = []
    for run in runs:
        image, own = stored[run["attack_id"][0]], texture.filter(attack_id=run["attack_id"][0])
        masks = {name: _mask(own, name) for name in TEXTURE_MAPS if len(own)} | {IMPACT: _mask(run, IMPACT)}
        options = {"cmap": "gray_r", "vmin": 0, "vmax": 1, "extent": (0, image.shape[1], image.shape[0], 0)}
        maps = [Picture(mask, "" if rows else name, options=options) for name, mask in masks.items()]
        rows.append([Picture(image, "" if rows else "Adversarial image"), *maps])
    return pictures(rows, [run["series"][0] for run in runs])


def _mask(views: pl.DataFrame, name: str) -> np.ndarray:
    return views.sort("y", "x")[name].to_numpy().reshape(views["y"].n_unique(), -1).astype(np.float32)
