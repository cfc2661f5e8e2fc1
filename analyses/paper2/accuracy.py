"""Tables I to III: clean accuracy, parameters and layers."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import Findings, Missing, beside_paper
from sweep.analyses.paper2 import published
from sweep.analyses.paper2.evidence import ADD_DEPTHS, TRAITS, Evidence, with_depths
from sweep.analyses.rates import UNDEFENDED, wilson


def findings(evidence: Evidence) -> Findings:
    models = evidence.models.select("job", "model", *TRAITS)
    scores = evidence.store.accuracy.filter(UNDEFENDED).collect().join(models, ["job", "model"], maintain_order="left")
    top1 = pl.col("top1") / pl.col("images")
    low, high = wilson(top1, pl.col("images").cast(pl.Float64))
    scores = scores.with_columns(
        top1_rate=top1, top1_low=low, top1_high=high, top5_rate=pl.col("top5") / pl.col("images")
    )
    caption = (
        "On every image of the set given, selected or not. The paper's figures are top-5 on ImageNet, which repeats "
        "torchvision's, and top-1 on CIFAR, from the checkpoint that was best on the test set."
    )
    by_depth = with_depths(scores, "dataset").sort("dataset", "family", maintain_order=True)
    by_group = scores.drop_nulls("group") if scores["group"].count() else scores
    for number, title, rows, column, needs in (
        ("I", "Accuracy by depth", by_depth, "family", f", and {ADD_DEPTHS}"),
        ("II", "Accuracy by design", by_group, "group", ""),
    ):
        if rows.is_empty():
            yield Missing(f"Table {number}: {title.lower()}", f"Add `accuracy = true` to labelled [images]{needs}.")
            continue
        distinct = rows.unique(["dataset", "model_id", "images"], keep="first", maintain_order=True)
        table = beside_paper(distinct, published.ACCURACY, "source")
        shown = table.select("dataset", column, "model", "images", "^top1_.*$", "top5_rate", "^paper_.*$")
        yield Exhibit(f"table_{number.lower()}", f"Table {number}. {title}", caption, shown)

    distinct = evidence.models.sort(pl.col("group").is_null(), maintain_order=True).unique(
        "model_id", keep="first", maintain_order=True
    )
    table = beside_paper(distinct.select("model", *TRAITS), published.PARAMETERS, "source").drop("source")
    caption = "The paper's count for Inception-v3 includes a side head that serves only in training."
    caption = caption if "inception_v3" in distinct["source"] else ""
    yield Exhibit("table_iii", "Table III. Parameters and layers", caption, table.rename({"depth": "layers"}))
