"""The report's sections on what queries buy."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from sweep.analyses import figures
from sweep.analyses.budgets import NORMS, Progress, customary_l2
from sweep.analyses.exhibit import Exhibit
from sweep.analyses.labels import bound_label
from sweep.settings import meant_level
from sweep.store.robustness import NORM_NAMES, USUAL_LINF


@dataclass(frozen=True)
class Distances:
    """What counts as near, on [0, 1] pixels. By default it is the largest eps in that norm, if there is one."""

    l2: float | None = None
    linf: float | None = None


def budget_exhibits(
    results: pl.DataFrame, traces: pl.LazyFrame, models: pl.DataFrame, near: Distances, *, is_wide: bool
) -> Iterator[Exhibit]:
    """A wide grid has too many lines to draw, and gets only the table at equal budgets."""
    progress = Progress(results, traces)
    # An attack that always runs all of its steps would give a single step.
    if not is_wide and ((results["stop_reason"] == "goal").any() or results["eps"].has_nulls()):
        yield _by_queries(progress.successes())
    # Where every attack is bounded, the distances are the bounds.
    if near == Distances() and results["eps"].null_count() == 0:
        return

    sizes = models.select("model_id", pl.col("channels") * pl.col("height") * pl.col("width")).iter_rows()
    largest = dict(results.group_by("norm").agg(pl.max("eps")).iter_rows())
    l2 = {model_id: near.l2 or largest.get("l2") or customary_l2(values) for model_id, values in sizes}
    linf = meant_level(near.linf) if near.linf else largest.get("linf") or USUAL_LINF
    nearest = {"l2": pl.col("model_id").replace_strict(l2, return_dtype=pl.Float64), "linf": pl.lit(linf)}
    within = {norm: pl.col(norm) <= limit + 1e-12 for norm, limit in nearest.items()}
    l2_of = {name: l2[model_id] for name, model_id in models.select("model", "model_id").iter_rows()}
    limits = {"l2": _l2_limits(l2_of), "linf": f"L∞ ≤ {bound_label(linf)}"}

    distances = pl.DataFrame() if is_wide else progress.distances()
    for norm in () if is_wide else NORMS:
        name, steps = NORM_NAMES[norm], progress.successes(within[norm])
        own = distances.drop(column for column in distances.columns if ({*NORMS} - {norm}) & {*column.split("_")})
        yield Exhibit(
            f"{norm}_by_queries",
            f"{name} against queries",
            f"The median {name} of the nearest success so far, on [0, 1] pixels, with the quartiles as a band. A cell "
            "with no success yet counts as infinitely far, so a line starts once over half have succeeded. At the "
            "right: successes over attacked cells.",
            own,
            figures.distance_against_queries(own, norm, name),
        )
        yield Exhibit(
            f"success_within_{norm}",
            f"Success within a given {name}",
            f"The share of attacked cells that had a success with {limits[norm]} within a number of queries.",
            steps,
            figures.success_against_queries(steps),
        )
    if len(table := progress.at_equal_budgets({f"within_{norm}": test for norm, test in within.items()})):
        yield Exhibit(
            "equal_budgets",
            "At equal budgets",
            f"The last two columns count successes with {limits['l2']}, and with {limits['linf']}. Medians are over "
            "attacked cells, a failure counting as infinitely far. An attack has no row past its own budget.",
            table,
        )


def _l2_limits(by_model: dict[str, float]) -> str:
    if len(limits := set(by_model.values())) == 1:
        return f"L2 ≤ {limits.pop():g}"
    return "L2 ≤ " + "; ".join(
        f"{limit:g} for {', '.join(name for name, own in by_model.items() if own == limit)}" for limit in sorted(limits)
    )


def _by_queries(steps: pl.DataFrame) -> Exhibit:
    return Exhibit(
        "success_by_queries",
        "Success against queries",
        "The share of attacked cells that had succeeded within a number of queries, at any distance. A line ends at "
        "the most queries that any of its runs made. A gradient counts as one query. At the right: successes over "
        "attacked cells.",
        steps,
        figures.success_against_queries(steps),
    )
