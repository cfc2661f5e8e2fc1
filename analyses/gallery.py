"""Examples: the clean image, the adversarial image, and the noise between them."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from sweep.analyses.labels import GROUP, short_names
from sweep.analyses.pictures import drawable
from sweep.analyses.rates import ATTACKED, UNDEFENDED
from sweep.analyses.style import WIDTH, wrapped
from sweep.images.pixels import to_picture
from sweep.store.reader import Store

MOST_EXAMPLES, _LARGEST_SIDE = 12, 448
RULE = (
    "For each model, attack and goal, the success with the median L2 (or, with no success, such a failure), "
    f"up to {MOST_EXAMPLES} in all. The noise is stretched so that its largest value fills the range; grey is zero."
)


def choose_examples(results: pl.DataFrame) -> pl.DataFrame:
    runs = results.filter(UNDEFENDED, ATTACKED).filter(pl.col("success") == pl.col("success").max().over(GROUP))
    middle = runs.group_by(GROUP, maintain_order=True).agg(pl.all().sort_by("l2", "attack_id").get((pl.len() - 1) // 2))
    spread = np.linspace(0, len(middle) - 1, min(len(middle), MOST_EXAMPLES)).round().astype(int)
    return middle[spread]


def gallery(
    examples: pl.DataFrame,
    clean: Mapping[str, np.ndarray],
    adversarial: Mapping[str, np.ndarray],
    class_names: Mapping[str, Sequence[str]],
) -> Figure:
    columns = min(2, len(examples))
    rows = math.ceil(len(examples) / columns)
    figure = Figure(figsize=(WIDTH * columns / 2, 2.3 * rows), layout="constrained")
    places = figure.subfigures(rows, columns, squeeze=False, wspace=0.04, hspace=0.08).ravel()
    short = short_names(examples["model"])
    for place, row in zip(places, examples.iter_rows(named=True), strict=False):
        before, after = clean[row["clean_id"]], adversarial[row["attack_id"]]
        noise, largest = stretched_noise(before, after)
        pictures = before, after, noise
        place.suptitle(
            f"{wrapped(short[row['model']], 60)}\n{wrapped(row['attack'] + ', ' + row['goal'], 60)}", fontsize=9
        )
        captions = _captions(row, class_names[row["model_id"]], largest)
        for axes, picture, caption in zip(place.subplots(1, 3), pictures, captions, strict=True):
            axes.imshow(drawable(picture), cmap="gray", vmin=0, vmax=255, interpolation="none")
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_xlabel(caption, fontsize=8)
    return figure


def lead_example(store: Store, results: pl.DataFrame) -> dict[str, Any] | None:
    """Gives the pictures for the top of the page: the most confident of the gallery's successes."""
    if not results.filter(UNDEFENDED)["success"].any():
        return None
    row = choose_examples(results.filter("success")).sort("confidence", "l2").row(-1, named=True)
    before, after = store.clean_image(row["clean_id"]), store.adversarial_image(row["attack_id"])
    noise, largest = stretched_noise(before, after)
    names = store.models.filter(model_id=row["model_id"]).collect()["classes"][0]
    pictures = []
    for pixels, caption in zip((before, after, noise), _captions(row, list(names), largest), strict=True):
        picture = to_picture(drawable(pixels).transpose(2, 0, 1))
        picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        picture.save(file := io.BytesIO(), "PNG")
        pictures.append((base64.b64encode(file.getvalue()).decode(), caption))
    model = short_names(results["model"].unique())[row["model"]]
    return {"pictures": pictures, "caption": f"A success of {row['attack']} against {model}."}


def stretched_noise(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, int]:
    """As a uint8 picture around grey, with the levels that its extremes stand for."""
    noise = after.astype(np.float32) - before
    largest = max(1, int(np.abs(noise).max()))
    return np.rint(127.5 + 127.5 * noise / largest).astype(np.uint8), largest


def _captions(row: Mapping[str, Any], names: Sequence[str], largest: int) -> list[str]:
    def name(index: int) -> str:
        return (names[index] if names else f"class {index}")[:24]

    verdict = "Adversarial" if row["success"] else "Failed"
    return [
        f"Clean\n{name(row['clean_predicted'])}",
        f"{verdict}\n{name(row['predicted'])}, {row['confidence']:.0%}",
        f"Noise, ±{largest}/255\nL2 = {row['l2']:.3g}",
    ]
