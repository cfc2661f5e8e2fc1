"""What attacks had reached after so many queries, which puts bounded and minimising attacks on one scale."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from sweep.analyses.labels import GROUP
from sweep.analyses.rates import ATTACKED, CUT_OFF, UNDEFENDED

NORMS = ("l2", "linf")
_POINTS_PER_DECADE = 12


class Progress:
    """Each attacked cell's successes in order of queries. `results` are `labelled`."""

    def __init__(self, results: pl.DataFrame, traces: pl.LazyFrame) -> None:
        groups = results.select(GROUP).unique(maintain_order=True).with_row_index("group")
        self._runs = runs = results.filter(UNDEFENDED, ATTACKED).join(groups, on=GROUP).with_row_index("run")
        won = runs.filter("success")
        # Only the traces of unbounded attacks hold successes that were verified before the end.
        earlier = traces.filter("met").join(
            won.filter(pl.col("eps").is_null()).lazy().select("run", "attack_id"), "attack_id"
        )
        columns = "run", "queries", *NORMS
        events = pl.concat([earlier.select(columns).collect(), won.select(columns)]).sort("queries")
        self._events = events.with_columns(pl.col(NORMS).cum_min().over("run"))

    def successes(self, within: pl.Expr | None = None) -> pl.DataFrame:
        """A step function for each group, up to the most queries that any of its runs made."""
        events = self._events.join(self._runs.select("run", "model_id"), on="run")
        first = events.filter(True if within is None else within).group_by("run").agg(first=pl.col("queries").min())
        runs = self._runs.join(first, on="run", how="left").with_columns(attacked=pl.len().over("group"))
        ends = runs.group_by("group", *GROUP, "attacked").agg(pl.col("queries").max(), successes=pl.lit(0, pl.UInt32))
        steps = runs.drop_nulls("first").group_by("group", *GROUP, "attacked", queries="first").len("successes")
        return (
            pl.concat([steps, ends], how="vertical_relaxed")
            .group_by("group", *GROUP, "attacked", "queries")
            .agg(pl.col("successes").sum())
            .sort("group", "queries")
            .select(*GROUP, "queries", "attacked", pl.col("successes").cum_sum().over("group"))
            .with_columns(success_rate=pl.col("successes") / pl.col("attacked"))
        )

    def distances(self) -> pl.DataFrame:
        """On a geometric grid of queries, up to the most that any run of the group made."""
        most = self._runs.group_by("group").agg(pl.col("queries").max())
        decades = math.log10(max(1, *most["queries"]))
        grid = np.unique(np.rint(10 ** np.arange(0, decades + 1e-9, 1 / _POINTS_PER_DECADE))).astype(np.int64)
        points = most.join(pl.DataFrame({"budget": grid}), how="cross").filter(pl.col("budget") < pl.col("queries"))
        return self._at(pl.concat([points.select("group", queries="budget"), most]), {})

    def at_equal_budgets(self, within: dict[str, pl.Expr]) -> pl.DataFrame:
        """A group has no row for a budget that some of its runs were stopped short of."""
        allowed = pl.when(pl.col("stop_reason") == "max_queries").then("max_queries").otherwise("queries")
        reach = self._runs.group_by("group").agg(reach=allowed.filter(CUT_OFF).min())
        decades = range(2, math.ceil(math.log10(max(1, *self._runs["queries"]))) + 1)
        budgets = sorted({10**decade for decade in decades} | set(self._runs["max_queries"].drop_nulls()))
        points = reach.join(pl.DataFrame({"queries": budgets}, {"queries": pl.Int64}), how="cross")
        table = self._at(points.filter((pl.col("queries") <= pl.col("reach")).fill_null(True)).drop("reach"), within)
        return table.drop(f"{norm}_{name}_quartile" for norm in NORMS for name in ("lower", "upper"))

    def _at(self, points: pl.DataFrame, within: dict[str, pl.Expr]) -> pl.DataFrame:
        """A cell with no success yet counts as infinitely far, so a quantile that falls among those is null."""
        asked = self._runs.select("run", "group", *GROUP, "model_id").join(points, on="group").sort("queries")
        known = asked.join_asof(self._events, on="queries", by="run", check_sortedness=False)
        names = {"{}_lower_quartile": 0.25, "median_{}": 0.5, "{}_upper_quartile": 0.75}
        quantiles = {
            name.format(norm): _finite(pl.col(norm).fill_null(math.inf).quantile(share, "linear"))
            for norm in NORMS
            for name, share in names.items()
        }
        table = known.group_by("group", *GROUP, "queries").agg(
            attacked=pl.len(),
            successes=pl.col("l2").count(),
            success_rate=pl.col("l2").count() / pl.len(),
            **quantiles,
            **{name: test.sum() for name, test in within.items()},
        )
        return table.sort("group", "queries").drop("group")


def customary_l2(values: int) -> float:
    """About 1% of the range per value, as a round number: 0.5 for CIFAR and 5 for ImageNet."""
    wanted = 0.01 * math.sqrt(values)
    round_numbers: Sequence[float] = [float(f"{digit}e{power}") for power in range(-2, 3) for digit in (1, 2, 5)]
    return min(round_numbers, key=lambda number: abs(math.log(number / wanted)))


def _finite(values: pl.Expr) -> pl.Expr:
    return pl.when(values.is_finite()).then(values)
