"""Signs that an evaluation is wrong, each with what to do. The first ones follow Athalye, Carlini and Wagner (2018)."""

import json
import math
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from scipy.special import bdtr

from sweep.analyses.labels import defense_labels, labelled, threat_label
from sweep.analyses.rates import ATTACKED, CUT_OFF, UNDEFENDED, on_shared_images, without_collapsed
from sweep.store.clean import clean_counts
from sweep.store.parts import scan
from sweep.store.reader import Store
from sweep.store.robustness import ENSEMBLES
from sweep.store.shown import with_bound

_LEVEL = 0.05
_VISIBLE_GAP = 0.1
_NOTABLE_SHARE = 0.05
_MOST_COMPARED = 40
_FRONT = "model", "defense_label", "goal"
_COLUMNS = (
    *("job", "model", "model_id", "goal", "tau", "attack", "attack_id", "attack_params", "feedback", "eps"),
    *("defense", "defense_params", "adaptive", "image_id", "status", "success", "stop_reason", "queries"),
    *("zero_gradients", "clean_id", "label", "target", "repeat", "clean_predicted", "norm", "stage"),
    *("attack_label", "defense_label"),
)
_WHITE_BOX = pl.col("feedback") == "gradients"
_TRANSFERRED = pl.col("feedback") == "transfer"
# These ensembles ask for gradients, but have a random search on scores among their stages.
_HAS_RANDOM_SEARCH = pl.col("method").is_in(ENSEMBLES)
_BY_RANDOM_SEARCH = pl.col("stage").str.starts_with("square").fill_null(False)
_FACED = UNDEFENDED | pl.col("adaptive")  # the row judges the very thing that was attacked


def cautions(store: Store) -> Iterator[str]:
    """One for each kind and job: its plainest case, and how many more there are."""
    counts = clean_counts(store)
    yield from _collapsed(counts)
    stored = with_bound(store.results_by_job.select(_COLUMNS).collect())
    # The other signs would only mislead about a model that has collapsed.
    results = without_collapsed(labelled(stored), counts).filter(ATTACKED)
    checks: list[Callable[[pl.DataFrame], list[str]]] = [
        _black_box_wins,
        _random_search_wins,
        _success_falls_with_eps,
        _vanishing_gradients,
        _still_rising,
        _only_oblivious,
        _too_few_images,
        lambda rows: _changing_answers(rows, store),
    ]
    for (job,), rows in results.group_by("job", maintain_order=True):
        for check in checks:
            if cases := check(rows):
                yield f"{job}: {cases[0]}" + (f" ({len(cases) - 1} more like it.)" if len(cases) > 1 else "")


def _collapsed(counts: pl.DataFrame) -> Iterator[str]:
    """Names every one, since each would otherwise look robust."""
    for row in counts.with_columns(defense_label=defense_labels(counts)).filter("collapsed").iter_rows(named=True):
        remedy = {
            "none": "Check its weights, its normalisation and the labels.",
            "adversarial_training": "Train with a smaller `eps` or `rate`, or on more images.",
        }.get(row["defense"], "Check the model without the defense, and then weaken the defense.")
        yield (
            f"{row['job']}: {_against(row)} has collapsed: it is at chance, or gives one class for nearly every image. "
            f"Attacks that fail against it show no robustness, so it has no robust accuracy. {remedy}"
        )


def _is_more_than_chance(wins: int, losses: int) -> bool:
    """The one-sided sign test."""
    return wins > losses and bdtr(losses, wins + losses, 0.5) < _LEVEL


def _against(row: dict) -> str:
    return row["model"] + ("" if row["defense_label"] == "none" else f" with {row['defense_label']}")


def _bound(row: dict, column: str = "bound") -> str:
    return threat_label(row["norm"], row[column])


def _black_box_wins(rows: pl.DataFrame) -> list[str]:
    success = pl.col("success")
    is_own_surrogate = pl.col("attack_params").str.contains(pl.format('"{}"', "model"), literal=True)
    broken = {
        "white": (success & ~_BY_RANDOM_SEARCH).filter(_WHITE_BOX).max(),
        "black": success.filter(~_WHITE_BOX, ~(_TRANSFERRED & is_own_surrogate)).max(),
    }
    images = rows.filter(_FACED).group_by(*_FRONT, "norm", "bound", "image_id").agg(**broken).drop_nulls()
    counts = images.group_by(*_FRONT, "norm", "bound").agg(
        wins=(pl.col("black") & ~pl.col("white")).sum(), losses=(pl.col("white") & ~pl.col("black")).sum()
    )
    return [
        f"against {_against(row)} at {_bound(row)}, black-box attacks break {row['wins']} images that no "
        f"white-box attack does, and miss only {row['losses']}. The gradients mislead, or the steps are too few: raise "
        "`steps`, and trust the worst case over the white-box figure."
        for row in counts.sort("wins", *_FRONT, "norm", "bound", descending=True).to_dicts()
        if _is_more_than_chance(row["wins"], row["losses"])
    ]


def _random_search_wins(rows: pl.DataFrame) -> list[str]:
    """An ensemble's random search meets only the images that its gradients left, so its wins need no paired test."""
    runs = rows.filter(_FACED, _HAS_RANDOM_SEARCH).group_by(*_FRONT, "attack")
    counts = runs.agg(wins=(pl.col("success") & _BY_RANDOM_SEARCH).sum(), runs=pl.len())
    return [
        f"{row['attack']} broke {_against(row)} by random search in {row['wins']} runs of {row['runs']}, after its "
        "gradients had failed. So the gradients mislead, and an attack made for this model may break more: add square "
        "with a larger `max_queries`, or move what hides them into a defense with adaptive = true."
        for row in counts.sort("wins", *_FRONT, "attack", descending=True).to_dicts()
        if row["wins"] >= max(2, _NOTABLE_SHARE * row["runs"])
    ]


def _success_falls_with_eps(rows: pl.DataFrame) -> list[str]:
    bounded = rows.filter(_FACED).drop_nulls("eps")
    others = {
        text: json.dumps({key: value for key, value in json.loads(text).items() if key not in ("eps", "alpha")})
        for text in bounded["attack_params"].unique()
    }
    keys = [*_FRONT, "method", "others", "norm"]
    images = (
        bounded.with_columns(others=pl.col("attack_params").replace(others))
        .group_by(*keys, "image_id", "bound")
        .agg(pl.col("success").mean())
        .sort("bound")
        .with_columns(pl.col("success", "bound").shift().over(*keys, "image_id").name.suffix("_before"))
    )
    change = pl.col("success") - pl.col("success_before")
    counts = (
        images.drop_nulls()
        .group_by(*keys, "bound", "bound_before")
        .agg(lost=(change < 0).sum(), won=(change > 0).sum())
    )
    return [
        f"{row['method']} against {_against(row)} does worse at {_bound(row)} than at "
        f"{_bound(row, 'bound_before')}, on {row['lost']} images. A wider bound includes the narrower one, so the "
        "attack is failing: try a smaller `alpha`, more steps, or another attack."
        for row in counts.sort("lost", *keys, descending=True).to_dicts()
        if _is_more_than_chance(row["lost"], row["won"])
    ]


def _vanishing_gradients(rows: pl.DataFrame) -> list[str]:
    stuck = ((pl.col("zero_gradients") > 0) & ~pl.col("success")).sum()
    only_gradients = rows.filter(_FACED, _WHITE_BOX, ~_HAS_RANDOM_SEARCH | CUT_OFF)
    counts = only_gradients.group_by("model", "defense_label").agg(stuck=stuck, runs=pl.len())
    return [
        f"the gradient of {_against(row)} was zero in {row['stuck']} failed runs of {row['runs']}, so those show no "
        "robustness. Add a black-box attack such as square, or move the step that has no gradient into a defense with "
        "adaptive = true."
        for row in counts.sort("stuck", "model", "defense_label", descending=True).to_dicts()
        if row["stuck"] >= _NOTABLE_SHARE * row["runs"]
    ]


def _still_rising(rows: pl.DataFrame) -> list[str]:
    cut_off = ~pl.col("success") & CUT_OFF
    late = (pl.col("stop_reason") == "goal") & (pl.col("queries") > pl.col("queries").filter(cut_off).median() / 2)
    counts = rows.filter(_FACED).group_by(*_FRONT, "attack").agg(late=late.sum(), left=cut_off.sum(), runs=pl.len())
    return [
        f"{row['attack']} against {_against(row)} was still gaining when its budget ended: {row['late']} of "
        f"{row['runs']} runs succeeded in its second half, and {row['left']} were cut off. Raise `max_queries`, or "
        "state the budget with the rate."
        for row in counts.sort("late", *_FRONT, "attack", descending=True).to_dicts()
        if row["left"] and row["late"] >= max(2, _NOTABLE_SHARE * row["runs"])
    ]


def _only_oblivious(rows: pl.DataFrame) -> list[str]:
    tested = rows.filter(~UNDEFENDED).group_by("model", "defense_label", maintain_order=True)
    if not (
        names := tested.agg(adaptive=(pl.col("adaptive") & ~_TRANSFERRED).any())
        .remove("adaptive")["defense_label"]
        .unique(maintain_order=True)
        .to_list()
    ):
        return []
    return [
        f"no attack knew of {', '.join(names)}, which flatters a defense. Add adaptive = [false, true] before calling "
        "it robust."
    ]


def _too_few_images(rows: pl.DataFrame) -> list[str]:
    """Between models under one attack, and between defenses of one model."""
    cases = []
    for axis, fixed in (("model", rows.filter(UNDEFENDED)), ("defense", on_shared_images(rows).filter(ATTACKED))):
        same = ["attack", "goal", *({"model"} - {axis})]
        for key, own in fixed.filter(pl.n_unique(axis).over(same) > 1).group_by(same, maintain_order=True):
            rates = own.group_by("image_id", axis, maintain_order=True).agg(pl.col("success").mean())
            names = rates[axis].unique(maintain_order=True).to_list()
            places = rates.with_columns(pl.col(axis).replace_strict(names, range(len(names))))
            matrix = places.pivot(axis, index="image_id").drop("image_id").to_numpy()
            first, second = np.triu_indices(min(len(names), _MOST_COMPARED), 1)
            gaps = matrix[:, first] - matrix[:, second]
            shared, (fewer, more) = (
                np.isfinite(gaps).sum(axis=0),
                np.sort([(gaps > 0).sum(axis=0), (gaps < 0).sum(axis=0)], axis=0),
            )
            gap = np.abs(np.nansum(gaps, axis=0)) / shared.clip(1)
            for pair in np.flatnonzero((gap >= _VISIBLE_GAP) & (2 * bdtr(fewer, fewer + more, 0.5) >= _LEVEL)):
                # For 80% power in a paired test at the 5% level.
                needed = math.ceil(7.85 * (fewer + more)[pair] / shared[pair] / gap[pair] ** 2)
                text = (
                    f"the gap of {gap[pair] * 100:.0f} points between {names[first[pair]]} and {names[second[pair]]} "
                    f"in the success of {key[0]} rests on the {shared[pair]} images that were attacked on both, "
                    f"and could be chance. Showing it takes about {needed:,}: raise images.count."
                )
                cases.append((-gap[pair], text))
    return [text for _, text in sorted(cases)]


def _changing_answers(rows: pl.DataFrame, store: Store) -> list[str]:
    lost = rows.filter(_FACED, ~_WHITE_BOX, ~pl.col("success")).lazy()
    overturned = lost.join(scan(store.layout, "traces").filter("met").select("attack_id"), "attack_id", "semi")
    unsteady = store.predictions.filter(~pl.col("repeatable")).select("model_id", "defense_params", kind="defense")
    named = rows.lazy().with_columns(kind=pl.col("defense_name"))
    fronts = [
        each.select("model", "defense_label")
        for each in (overturned, named.join(unsteady, unsteady.collect_schema().names()))
    ]
    return [
        f"{_against(row)} answers the same image differently, so each verdict is one draw and attacks are misled. "
        "Make it a RandomDefense that draws only from its keys, which attacks average over and verdicts vote on."
        for row in pl.concat(fronts).unique().sort(pl.all()).collect().to_dicts()
    ]
