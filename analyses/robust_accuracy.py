"""The store's `robustness` table as people read it, at the end of a run and at the top of the report."""

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.labels import bound_label, defense_labels
from sweep.analyses.rates import wilson
from sweep.store.reader import Store
from sweep.store.robustness import robustness

_CAPTION = (
    "Shares of all the selected images. An image is robust if the defended model gets it right, and no stored image "
    "within the bound breaks it. A figure is given only if each of those was searched in vain by an untargeted attack "
    "that had this bound or a larger one, and knew of the defense. It is “at most” where a stronger attack could lower "
    "it. What oblivious attacks leave flatters a defense, and is no robust accuracy."
)


def exhibit(store: Store, linf: float | None = None) -> Exhibit:
    """`linf` is a bound to show beside the jobs' own."""
    rows = robustness(store, [linf] if linf else []).collect()
    return Exhibit("robustness", "Robust accuracy", _CAPTION, rows, shown=for_reading(rows))


def for_reading(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives shares of all the images for counts, and leaves out the columns that would be empty."""

    def percent(share: pl.Expr, digits: int = 1) -> pl.Expr:
        return share.map_elements(f"{{:.{digits}%}}".format, pl.String)

    images, is_known = pl.col("images"), pl.col("robust").is_not_null()
    low, high = wilson(pl.col("robust") / images, images.cast(pl.Float64))
    at_most = pl.when("at_most").then(pl.lit("at most ")).otherwise(pl.lit(""))
    table = rows.select(
        "job",
        "model",
        defense=defense_labels(rows),
        bound="L∞ " + pl.col("eps").map_elements(bound_label, pl.String),
        images=images,
        clean=percent(pl.col("clean") / images),
        robust=at_most + percent(pl.col("robust") / images),
        **{"95% interval": percent(low, 0) + " to " + percent(high, 0)},
        left_by_oblivious_attacks=percent(pl.col("left_by_oblivious") / images),
        attacks=pl.when(is_known, pl.col("attacks").list.len() > 0).then(pl.col("attacks").list.join(", ")),
        note=pl.coalesce("reason", pl.when("unfinished").then(pl.lit("unfinished cells may lower it"))),
    )
    return table.drop(name for name in table.columns[7:] if table[name].is_null().all())
