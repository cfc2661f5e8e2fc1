"""Detecting an attack by shuffling: a clean image tends to keep its class, and an adversarial one to lose it."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.paper1.evidence import Evidence
from sweep.analyses.rates import RIGHT_WHEN_CLEAN, wilson
from sweep.analyses.style import WIDTH, legend_below, look


def roc(adversarial: np.ndarray, clean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False-alarm and detection rates, as the threshold falls through every score."""
    thresholds = np.unique(np.concatenate([adversarial, clean, [np.inf]]))[::-1]
    false_alarms, detections = (
        1 - np.searchsorted(np.sort(each), thresholds) / len(each) for each in (clean, adversarial)
    )
    return false_alarms, detections


def scores(evidence: Evidence) -> pl.DataFrame:
    """A row for each success on a rightly classified image and tile size, with its clean original's values beside."""
    eligible = evidence.runs.filter("success", RIGHT_WHEN_CLEAN).select("attack_id")
    views = evidence.probe("shuffle").join(eligible, "attack_id", "semi", maintain_order="left")
    return views.group_by("model", "series", "tile", "attack_id", "clean_id", maintain_order=True).agg(
        score=-pl.mean("p_target"),
        flagged=(pl.col("predicted") != pl.col("target")).mean() > 0.5,
        clean_score=-pl.mean("clean_p_label"),
        clean_flagged=(pl.col("clean_predicted") != pl.col("label")).mean() > 0.5,
    )


def exhibits(evidence: Evidence) -> Iterator[Exhibit]:
    if (rows := scores(evidence)).is_empty():
        return
    yield Exhibit(
        "shuffle_detector",
        "The shuffle detector",
        "An image is flagged if shuffling its tiles changes its top class in most of the orders. Detections are among "
        "successful attacks, and false alarms among their clean originals. The ROC curve ranks images by "
        "how little probability their own top class keeps. The attacks did not know of the detector.",
        _rates(rows, "model"),
    )
    tiles = rows["tile"].unique().sort().to_list()
    figure, handles, points = Figure(figsize=(WIDTH if len(tiles) > 2 else 6.5, 3.0), layout="constrained"), {}, []
    grid = figure.subplots(1, len(tiles), squeeze=False, sharey=True)[0]
    names = rows["series"].unique(maintain_order=True).to_list()
    for axes, tile in zip(grid, tiles, strict=True):
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8)
        for (name,), own in rows.filter(tile=tile).group_by("series", maintain_order=True):
            false_alarms, detections = _curve(own)
            (handles[name],) = axes.plot(false_alarms, detections, **look(names.index(name)) | {"marker": ""})
            points.append(
                pl.DataFrame({"series": name, "tile": tile, "false_alarms": false_alarms, "detections": detections})
            )
        axes.set(title=f"{tile} px tiles", xlabel="False alarms", aspect=1, xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    grid[0].set_ylabel("Detections")
    legend_below(figure, handles)
    yield Exhibit("shuffle_detector_roc", "The detector's ROC curves", "Over all models.", pl.concat(points), figure)
    if rows["model"].n_unique() > 1:
        yield Exhibit("shuffle_detector_pooled", "The detector, over all models", "", _rates(rows))


def _curve(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return roc(rows["score"].to_numpy(), rows.unique(["model", "clean_id"])["clean_score"].to_numpy())


def _rates(rows: pl.DataFrame, *by: str) -> pl.DataFrame:
    keys, is_first = [*by, "series", "tile"], pl.struct("model", "clean_id").is_first_distinct()
    rates = {"detection": pl.mean("flagged"), "false_alarm": pl.col("clean_flagged").filter(is_first).mean()}
    columns: dict[str, pl.Expr] = {}
    for name, rate in rates.items():
        low, high = wilson(rate, pl.col("clean_id").n_unique().cast(pl.Float64))
        columns |= {f"{name}_rate": rate, f"{name}_low": low, f"{name}_high": high}
    table = rows.group_by(keys, maintain_order=True).agg(attacks=pl.len(), clean_images=is_first.sum(), **columns)
    areas = [np.trapezoid(*_curve(own)[::-1]) for own in rows.partition_by(keys)]
    return table.with_columns(area_under_curve=pl.Series(areas))
