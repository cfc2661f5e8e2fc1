"""A job's answer: the table that a paper prints, and a few sentences on it."""

from collections.abc import Iterator

import polars as pl

from sweep.analyses.labels import defense_labels, labelled, short_names, threat_label
from sweep.analyses.rates import ATTACKED, RIGHT_WHEN_CLEAN, UNDEFENDED
from sweep.analyses.robust_accuracy import percent
from sweep.store.clean import DEFENDED
from sweep.store.reader import Store
from sweep.store.robustness import BREAKS

TITLE = "Accuracy, clean and under attack"
CAPTION = (
    "Each figure is a share of all the images. The worst case is the robust accuracy: it counts an image only if no "
    "attack within that bound broke it. It is “at most” unless cascade or autoattack searched every image."
)
_MOST_ATTACKS, _MOST_BOUNDS, _MOST_DESCRIBED = 6, 8, 2
_ROW = *DEFENDED, "adaptive"
_COLUMNS = (
    *(*_ROW, "attack", "attack_params", "attack_label", "defense_label", "goal", "target", "tau", "norm", "eps"),
    *("clean_id", "image_id", "label", "status", "success", "predicted", "clean_predicted", "confidence", "p_label"),
    *("queries", "l2", "seconds", "feedback"),
)
_WORST = "worst case, "


class Answer:
    """What a store's jobs found. `table` has a row for each model and defense, with its figures as text."""

    def __init__(self, store: Store, *, is_whole: bool = False) -> None:
        """`results` has only the columns that a summary needs, unless it `is_whole`."""
        columns = pl.all() if is_whole else pl.col(_COLUMNS)
        rows = store.robustness.collect()
        self.results = labelled(store.results_by_job.select(columns).collect())
        self.robustness = rows.with_columns(named=defense_labels(rows), bound=_bounds(rows))
        self._short = short_names(rows["model"])
        self.table = self._table() if len(rows) else pl.DataFrame(schema={"job": pl.String, "model": pl.String})

    @property
    def shows_every_attack(self) -> bool:
        """Whether the table says all that the success rates would."""
        rows = self.results
        return not (rows["eps"].has_nulls() or rows["target"].count() or rows["tau"].count())

    def sentences(self) -> Iterator[str]:
        plain = self.robustness.filter(UNDEFENDED, pl.col("clean").is_not_null())
        for (job,), rows in plain.group_by("job", maintain_order=True):
            own = rows.with_columns(pl.col("model").replace(self._short))
            if own["model"].n_unique() <= _MOST_DESCRIBED:
                texts = [_about_a_model(each) for each in own.partition_by("model", maintain_order=True)]
            else:
                texts = [_about_many(own)]
            texts += self._about_success(self.results.filter(UNDEFENDED, ATTACKED, job=job))
            texts += _about_defenses(self.robustness.filter(job=job).with_columns(pl.col("model").replace(self._short)))
            yield f"{job}: " * (plain["job"].n_unique() > 1) + " ".join(texts)

    def _about_success(self, runs: pl.DataFrame) -> list[str]:
        if self.shows_every_attack or runs.is_empty():
            return []
        rates = runs.group_by("attack", "goal", maintain_order=True).agg(won=pl.sum("success"), runs=pl.len())
        rows = rates.sort(pl.col("won") / pl.col("runs"), descending=True, maintain_order=True).rows()
        first, *last = (
            f"{name} ({goal}) in {won:,} of {runs:,}" for name, goal, won, runs in rows[:: len(rows) - 1 or 1]
        )
        return [f"Counting runs on all models, the goal was reached by {', and by '.join([first, *last])}."]

    def _table(self) -> pl.DataFrame:
        known = self.robustness.unique(DEFENDED, keep="first", maintain_order=True)
        runs = self.results.with_columns(defense="defense_name", column=_column_names())
        sides = runs.select(_ROW).unique().sort("adaptive")
        rows = known.join(sides, DEFENDED, "left", maintain_order="left_right").with_columns(
            pl.col("adaptive").fill_null(False), has_adaptive=pl.col("adaptive").any().over(DEFENDED)
        )
        is_oblivious = ~UNDEFENDED & ~pl.col("adaptive")
        columns = {"clean": percent(pl.col("clean") / pl.col("images"))}
        bounds = self.robustness.sort("norm", "eps", descending=[True, False])["bound"].unique(maintain_order=True)
        attacks = runs["column"].unique(maintain_order=True).to_list()
        # With one attack at each bound and no defense, its columns would only repeat the worst case's.
        is_repeated = len(attacks) == len(bounds) and self.shows_every_attack and runs.select(UNDEFENDED.all()).item()
        is_repeated = is_repeated and not self.robustness["robust"].has_nulls()
        for number, name in enumerate(attacks if len(attacks) <= _MOST_ATTACKS and not is_repeated else ()):
            rows = rows.join(
                _left_by(runs.filter(column=name), f"left {number}"), [*_ROW, "images"], "left", maintain_order="left"
            )
            columns[name] = percent(pl.when(~pl.any_horizontal("unfinished", "collapsed")).then(f"left {number}"))
        reasons = []
        # Of many bounds it shows evenly spaced ones, down from the largest of each norm.
        step, norm = -(-len(bounds) // _MOST_BOUNDS), pl.first().str.head(2)
        for bound in (
            bounds.to_frame().filter((pl.first().cum_count(reverse=True).over(norm) - 1) % step == 0).to_series()
        ):
            figure = pl.when("at_most", pl.col("robust") > 0).then(pl.lit("at most ")).otherwise(pl.lit("")) + percent(
                pl.col("robust") / pl.col("images")
            )
            own = self.robustness.filter(bound=bound).select(
                *DEFENDED,
                figure.alias(bound),
                pl.col("reason").str.replace("this bound", bound, literal=True).alias(f"why {bound}"),
            )
            rows = rows.join(own, DEFENDED, "left", maintain_order="left")
            is_shown = ~(is_oblivious & pl.col("has_adaptive"))
            columns[_WORST + bound] = pl.when(is_shown).then(bound)
            reasons.append(pl.when(is_shown).then(f"why {bound}"))
        side = (
            pl.when(UNDEFENDED)
            .then(pl.lit(""))
            .when("adaptive")
            .then(pl.lit(", adaptive"))
            .otherwise(pl.lit(", oblivious"))
        )
        table = rows.select(
            "job", "model", (pl.col("named") + side).alias("defense"), "images",
            *(each.alias(name) for name, each in columns.items()), note=pl.coalesce(reasons),
        )  # fmt: skip
        idle = {"defense": (table["defense"] == "none").all(), "note": table["note"].is_null().all()}
        return table.drop(name for name, is_idle in idle.items() if is_idle)


def _bounds(rows: pl.DataFrame) -> pl.Series:
    return pl.Series([threat_label(*each) for each in rows.select("norm", "eps").iter_rows()], dtype=pl.String)


def _column_names() -> pl.Expr:
    """An attack's name, with its goal unless that is any wrong class. It must not be that of another column."""
    name = pl.when(goal="untargeted").then("attack").otherwise(pl.format("{}, {}", "attack", "goal"))
    return pl.when(name.is_in(["job", "model", "defense", "images", "clean", "note"])).then(name + " ").otherwise(name)


def _left_by(runs: pl.DataFrame, name: str) -> pl.DataFrame:
    """Gives the share of images that are right when clean, and still right after each run of one attack."""
    images = runs.group_by(*_ROW, "clean_id", "label").agg(left=(RIGHT_WHEN_CLEAN & ~BREAKS.fill_null(False)).all())
    return images.group_by(_ROW).agg(pl.mean("left").alias(name), images=pl.len().cast(pl.Int64))


def _robust(row: dict) -> str:
    return f"{'at most ' * (row['at_most'] and row['robust'] > 0)}{row['robust'] / row['images']:.1%}"


def _about_a_model(rows: pl.DataFrame) -> str:
    first, known = rows.row(0, named=True), rows.drop_nulls("robust").to_dicts()
    text = f"{first['model']} gets {first['clean'] / first['images']:.1%} of {first['images']:,} images right."
    if not known:
        return text if rows["reason"][0].startswith(("no attack", "only")) else f"{text[:-1]}; {first['reason']}."
    figures = [f"{_robust(row)} within {row['bound']}" for row in known[:: len(known) - 1 or 1]]
    return f"{text} Its robust accuracy is {', and '.join(figures)}."


def _about_many(rows: pl.DataFrame) -> str:
    clean = rows["clean"] / rows["images"]
    low, high = (f"{each:.1%}" for each in clean.sort()[[0, -1]])
    span = low if low == high else f"{low} to {high}"
    text = f"The {rows['model'].n_unique()} models get {span} of {rows['images'].max():,} images right."  # type: ignore[str-bytes-safe]
    known = rows.drop_nulls("robust").sort("norm", "eps", descending=[True, False], maintain_order=True)
    if known.is_empty():
        return text
    # The largest bound that still tells the models apart, if any does.
    apart = known.filter(pl.col("robust").n_unique().over("bound") > 1)
    bound = (apart if len(apart) else known)["bound"][-1]
    least, *_, most = [*known.filter(bound=bound).sort("robust", "model").to_dicts()] * 2
    if least["robust"] == most["robust"]:
        has_all = known.filter(bound=bound)["model"].n_unique() == rows["model"].n_unique()
        most["at_most"] = known.filter(bound=bound)["at_most"].any()
        return (
            f"{text} Within {bound}, robust accuracy is {_robust(most)} for each{' that has a figure' * (not has_all)}."
        )
    return (
        f"{text} Within {bound}, robust accuracy runs from {_robust(least)} for {least['model']} to {_robust(most)} "
        f"for {most['model']}."
    )


def _about_defenses(rows: pl.DataFrame) -> list[str]:
    plain = rows.filter(UNDEFENDED).select("model", "bound", without="robust")
    paired = rows.filter(~UNDEFENDED).join(plain, ["model", "bound"]).drop_nulls(["robust", "without"])
    if paired.is_empty():
        return []
    best = paired.sort(pl.col("without") - pl.col("robust"), "model", "named", "bound").row(0, named=True)
    if best["robust"] <= best["without"]:
        some = " that has a figure" * (len(paired) < len(rows.filter(~UNDEFENDED)))
        return [f"No defense{some} raises it, once the attack knows of the defense."]
    return [
        f"The largest gain from a defense is {best['named']} on {best['model']}: from "
        f"{best['without'] / best['images']:.1%} to {_robust(best)} within {best['bound']}."
    ]
