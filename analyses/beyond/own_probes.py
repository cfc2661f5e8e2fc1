"""Users' own probes: what each value does to adversarial and to clean images."""

from collections.abc import Iterator

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.paper1.drawing import curves, summarised
from sweep.analyses.paper1.evidence import CLEAN, SPREAD, Evidence, images


def exhibits(evidence: Evidence) -> Iterator[Exhibit]:
    for number, name in enumerate(evidence.store.own_probes, start=1):
        if (views := evidence.probe(name)).is_empty():
            continue
        table = views.group_by("model", "series", "value", maintain_order=True).agg(
            images(),
            target_rate=(pl.col("predicted") == pl.col("target")).mean(),
            label_rate=(pl.col("predicted") == pl.col("label")).mean(),
            clean_target_rate=(pl.col("clean_predicted") == pl.col("target")).mean(),
            clean_label_rate=(pl.col("clean_predicted") == pl.col("label")).mean(),
        )
        caption = (
            "The top class of each view, and of the same view of its clean original. For an untargeted attack, the "
            "target is the class that it reached."
        )
        yield Exhibit(f"probe_{number}", f"The probe {name}", caption, table)
        clean = views.unique(["model", "clean_id", "value"]).with_columns(series=pl.lit(CLEAN), p_label="clean_p_label")
        points = pl.concat([views, clean]).select(
            "series", x="value", value="p_label", panel=pl.lit(name), quantity=pl.lit("Probability of the label")
        )
        figure = curves(summarised(points), evidence.series, "Value")
        yield Exhibit(f"probe_{number}_curves", f"The probe {name}, over all models", SPREAD, figure=figure)
