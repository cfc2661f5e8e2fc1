"""One job's data as paper 1's analyses use it, and the kinds of thing that they make of it."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from sweep.analyses.findings import Claim
from sweep.analyses.labels import labelled
from sweep.analyses.paper1.published import TEXTURE_TRIO
from sweep.analyses.rates import UNDEFENDED
from sweep.analyses.style import series_name
from sweep.store.reader import Store

CLEAN = "clean"
COMBINATION = "model", "clean_id", "repeat"
EXAMPLE_RULE = "The example is the model and image of median mean L2, among those measured for the most attacks."
SPREAD = "Lines are means over images, and bands are the quartiles."


class Evidence:
    def __init__(self, store: Store) -> None:
        """`store` is limited to one job."""
        self.store, self.models = store, store.models.collect()
        sources = self.models.select("model", "source", "height", "width")
        runs = labelled(store.results_by_job.collect()).filter(UNDEFENDED).unique("attack_id", maintain_order=True)
        self.runs = runs.join(sources, "model", maintain_order="left").with_columns(series=series_name())
        self.series: list[str] = self.runs["series"].unique(maintain_order=True).to_list()
        self._class_names = dict(self.models.select("model", "classes").iter_rows())

    @property
    def convenient(self) -> pl.DataFrame:
        """The runs on models and images where every attack succeeded."""
        return self.runs.filter(pl.col("success").fill_null(False).all().over(COMBINATION))

    def class_name(self, model: str, index: int) -> str:
        names = self._class_names[model]
        return f"{names[index]} ({index})" if names else str(index)

    def probe(self, name: str, *columns: str) -> pl.DataFrame:
        """With each run's `series` and `method`. A probe that ran with several settings gives a series for each.

        Naming `columns` saves memory where there is a row for every pixel.
        """
        cells = self.store.probe_cells.filter("done", probe=name).select(
            "probe_id", "attack_id", "observer", "probe_params"
        )
        facts = "attack_id", *COMBINATION, "image", "series", "method", "source", "l2", "height"
        observers = self.models.select(observer="model", observer_source="source")
        known = (
            cells.collect()
            .join(self.runs.select(facts), "attack_id", maintain_order="left")
            .join(observers, "observer")
        )
        if known.select("attack_id", "observer").is_duplicated().any():
            known = known.with_columns(series=pl.format("{}, {}", "series", "probe_params"))
        views = self.store.probe(name).drop("attack_id", "observer", "probe_params", "model", "attack", "image")
        joined = known.lazy().drop("probe_params").join(views, "probe_id", maintain_order="right")
        return joined.select(columns or pl.all()).collect()

    def image_pairs(self, runs: pl.DataFrame) -> Iterator[tuple[dict, np.ndarray, np.ndarray]]:
        """Each run with its clean and adversarial image, a few hundred in memory at a time."""
        for some in runs.unique("attack_id", maintain_order=True).sort("clean_id").iter_slices(512):
            clean, rows = (
                dict(self.store.clean_images(some["clean_id"])),
                some.rows_by_key("attack_id", named=True, include_key=True, unique=True),
            )
            for attack_id, adversarial in self.store.adversarial_images(rows):
                yield rows[attack_id], clean[rows[attack_id]["clean_id"]], adversarial


def examples(rows: pl.DataFrame, count: int = 1) -> list[pl.DataFrame]:
    """The rows of the example, and then of those next to it in L2."""
    combinations = rows.group_by(COMBINATION).agg(pl.col("series").n_unique(), pl.col("l2").unique().sort().mean())
    fullest = combinations.filter(pl.col("series") == pl.col("series").max()).sort("l2", *COMBINATION)
    nearest_first = np.argsort(np.abs(np.arange(len(fullest)) - (len(fullest) - 1) // 2), kind="stable")
    return [rows.join(fullest[int(at)], COMBINATION, "semi", maintain_order="left") for at in nearest_first[:count]]


def named(example: pl.DataFrame) -> str:
    return f"Image {example['image'][0]}, against {example['model'][0]}."


def without_texture_models(rows: pl.DataFrame) -> pl.DataFrame:
    """The paper pools its ten CNNs, and keeps BagNet and ResNet-50-SIN apart."""
    apart = [TEXTURE_TRIO[0], TEXTURE_TRIO[2]]
    main = rows.filter(~pl.col("source").is_in(apart), ~pl.col("observer_source").is_in(apart))
    return main if len(main) else rows


def images() -> pl.Expr:
    return pl.col("attack_id").n_unique().alias("images")


def bim_above_ea(text: str, paper: str, table: pl.DataFrame, column: str, form: str) -> Claim:
    """Compares each attack's first series."""
    bim, ea = (table.filter(pl.col(column).is_not_null(), method=name).head(1) for name in ("bim", "ea"))
    if bim.is_empty() or ea.is_empty():
        return Claim(text, paper)
    high, low = bim[column].item(), ea[column].item()
    return Claim(
        text, paper, min(bim["images"].item(), ea["images"].item()), high > low, f"BIM {high:{form}}, EA {low:{form}}"
    )


def add_probe(name: str, more: str = "") -> str:
    return f'Add [[probes]] name = "{name}"{more}. It needs at least one adversarial image that its `on` admits.'
