"""The store's `robustness` table as people read it, at the end of a run and at the top of the report."""

from collections.abc import Iterator

import polars as pl

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.labels import defense_labels, threat_label
from sweep.analyses.rates import wilson
from sweep.store.clean import DEFENDED
from sweep.store.reader import Store
from sweep.store.robustness import robustness

_CAPTION = (
    "Shares of all the selected images. An image is robust if the defended model gets it right, and no stored image "
    "within the bound breaks it. A figure is given only if each of those was searched in vain by an untargeted attack "
    "that had this bound or a larger one in this norm, and knew of the defense. It is “at most” unless autoattack or "
    "cascade searched them all to its end. What oblivious attacks leave flatters a defense, and is no robust accuracy."
)
_CURVE_CAPTION = (
    "Robust accuracy, with 95% intervals. At 0 stands clean accuracy. A hollow point is “at most”, and a "
    "bound without a figure leaves a gap. Lines only join the points: nothing was measured between them."
)
_MAP_CAPTION = "Clean accuracy, and robust accuracy at each bound. Grey is where there is no figure."


def exhibits(store: Store, linf: float | None = None, l2: float | None = None) -> Iterator[Exhibit]:
    """Gives the table and, where there are figures at several bounds, the curves. `linf` and `l2` add bounds."""
    from sweep.analyses.figures import accuracy_against_eps  # The end of a run needs only the table.

    rows = robustness(store, [(norm, eps) for norm, eps in (("linf", linf), ("l2", l2)) if eps]).collect()
    yield Exhibit("robustness", "Robust accuracy, with intervals", _CAPTION, rows, shown=for_reading(rows))
    if len(curves := _curves(rows)):
        figure, shown = accuracy_against_eps(curves), for_reading(rows.drop_nulls("robust"))
        caption = _MAP_CAPTION if figure.axes[0].images else _CURVE_CAPTION
        yield Exhibit("accuracy_by_eps", "Accuracy against eps", caption, curves, figure, shown=shown, is_open=True)


def _curves(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives each defended model's accuracy from eps 0 up, in the norms in which some model has several figures."""
    line, figures = [*DEFENDED, "norm"], pl.col("robust").count().over(*DEFENDED, "norm")
    rows = rows.with_columns(label=defense_labels(rows), figures=figures).with_row_index("place")
    rows = rows.filter(pl.col("figures") > 0, pl.col("figures").max().over("norm") > 1)
    clean = rows.unique(line, keep="first").with_columns(eps=0.0, robust="clean", at_most=False)
    accuracy = pl.col("robust") / pl.col("images")
    low, high = wilson(accuracy, pl.col("images").cast(pl.Float64))
    return (
        pl.concat([clean, rows])
        .sort("place", "eps")
        .select("job", "model", pl.col("label").alias("defense"), "norm", "eps", "images", "at_most", "robust")
        .with_columns(accuracy_rate=accuracy, accuracy_low=low, accuracy_high=high)
    )


def percent(share: pl.Expr, digits: int = 1) -> pl.Expr:
    return share.map_elements(f"{{:.{digits}%}}".format, pl.String)


def for_reading(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives shares of all the images for counts, and leaves out the columns that would be empty."""

    images, is_known = pl.col("images"), pl.col("robust").is_not_null()
    low, high = wilson(pl.col("robust") / images, images.cast(pl.Float64))
    at_most = pl.when("at_most", pl.col("robust") > 0).then(pl.lit("at most ")).otherwise(pl.lit(""))
    table = rows.select(
        "job",
        "model",
        defense=defense_labels(rows),
        bound=pl.Series([threat_label(*each) for each in rows.select("norm", "eps").iter_rows()], dtype=pl.String),
        images=images,
        clean=percent(pl.col("clean") / images),
        robust=at_most + percent(pl.col("robust") / images),
        **{"95% interval": percent(low, 0) + " to " + percent(high, 0)},
        left_by_oblivious_attacks=percent(pl.col("left_by_oblivious") / images),
        attacks=pl.when(is_known, pl.col("attacks").list.len() > 0).then(pl.col("attacks").list.join(", ")),
        note=pl.coalesce("reason", pl.when("unfinished").then(pl.lit("unfinished cells may lower it"))),
    )
    return table.drop(name for name in table.columns[7:] if table[name].is_null().all())
