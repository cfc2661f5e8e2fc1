"""Decision regions in the plane through a clean image and two attacks' images."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.paper1.evidence import Evidence
from sweep.analyses.style import WIDTH, wrapped

_MOST_MAPS = 6
_REGIONS = {
    "The label": "#d9d9d9",
    "The first attack's class": "#56B4E9",
    "The second's, if it differs": "#E69F00",
    "Other classes": "#5a3d6b",
}


def exhibits(evidence: Evidence) -> Iterator[Exhibit]:
    if (views := evidence.probe("plane")).is_empty():
        return
    classes = evidence.runs.select("attack_id", reached="predicted")
    second = evidence.runs.select(second_attack_id="attack_id", second_series="series", second_reached="predicted")
    views = views.join(classes, "attack_id", maintain_order="left").join(
        second, "second_attack_id", maintain_order="left"
    )
    tests = (
        pl.when(pl.col("predicted") == pl.col(name)).then(at)
        for at, name in enumerate(("label", "reached", "second_reached"))
    )
    views = views.with_columns(region=pl.coalesce(*tests, 3))

    turn = pl.col("probe_id").is_first_distinct().cum_sum().over("model")
    maps = views.sort(turn, maintain_order=True).partition_by("probe_id")[:_MOST_MAPS]
    columns = 2 if len(maps) == 4 else min(3, len(maps))
    rows = math.ceil(len(maps) / columns)
    figure = Figure(figsize=(WIDTH * max(2, columns) / 3, 3.2 * rows + 0.4), layout="constrained")
    for place, own in enumerate(maps, start=1):
        _draw(figure.add_subplot(rows, columns, place), own)
    patches = [Patch(color=colour, label=name) for name, colour in _REGIONS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=2)
    caption = (
        "The top class of the clean image (the dot) plus mixtures of two attacks' noise (the crosses), clipped to "
        "[0, 1]. Each axis is in units of its own attack's noise. The maps are of each model's first images in turn."
    )
    table = pl.concat(maps).select("model", "image", "first", "second", "predicted", "confidence")
    yield Exhibit("planes", "Decision regions", caption, table, figure)


def _draw(axes: Axes, views: pl.DataFrame) -> None:
    views, shares = views.sort("second", "first"), np.unique(views["first"])
    regions = views["region"].to_numpy().reshape(len(shares), -1)
    axes.pcolormesh(shares, shares, regions, cmap=ListedColormap(list(_REGIONS.values())), vmin=-0.5, vmax=3.5)
    axes.plot(0, 0, "o", [1, 0], [0, 1], "X", color="black", markeredgecolor="white", markersize=8)
    axes.set(xticks=[0, 1], yticks=[0, 1])
    axes.set_xlabel(wrapped(views["series"][0], 38), fontsize=8)
    axes.set_ylabel(wrapped(views["second_series"][0], 38), fontsize=8)
    axes.set_title(wrapped(f"{views['model'][0]}\nImage {views['image'][0]}", 42), fontsize=8)
    axes.grid(False)
