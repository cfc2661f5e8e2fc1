"""Short names for attacks and defenses, which still tell every pair of them apart."""

import json
from collections import Counter, defaultdict
from typing import Any

import polars as pl

from sweep.settings import whole_levels

GROUP = ("job", "model", "attack", "goal")


def labelled(results: pl.DataFrame) -> pl.DataFrame:
    """`attack` and `defense` gain the settings that matter, and `goal` its tau.

    `method` and `defense_name` keep the bare names, and `defense_label` does not say whether it is adaptive.
    """
    with_tau = pl.format("{}, τ={}", "goal", "tau")
    return results.with_columns(
        method="attack",
        defense_name="defense",
        defense_label=(defense := defense_labels(results)),
        attack=_labels(results, "attack", always=("eps", "norm")),
        defense=defense + pl.when("adaptive").then(pl.lit(", adaptive")).otherwise(pl.lit("")),
        goal=with_tau.fill_null(pl.col("goal")),
    )


def defense_labels(rows: pl.DataFrame) -> pl.Expr:
    return pl.lit(_labels(rows, "defense", always=("bits", "size", "quality", "form", "eps", "attack", "of")))


def bound_label(eps: float) -> str:
    """The bound that was used, such as 12/255 for 0.05."""
    return f"{whole_levels(eps)}/255"


def _labels(results: pl.DataFrame, kind: str, always: tuple[str, ...]) -> pl.Series:
    """Shows the settings in `always`, and those that vary."""
    keys = kind, f"{kind}_params", "model"
    # A user's method can have an `eps` of its own, which is no bound.
    has_bound = pl.col("eps").is_not_null() if kind == "attack" else pl.col(kind) == "adversarial_training"
    distinct = results.group_by(keys).agg(has_bound=has_bound.any())
    variants = [(name, json.loads(params), model) for name, params, model in distinct.select(keys).iter_rows()]

    def among(name: str, own: dict[str, Any], model: str, key: str) -> tuple[Any, ...]:
        # Surrogates differ between models just because each is dropped from its own.
        return name, own.get("form"), key, model if key == "surrogates" else None

    values, settings = defaultdict(set), {key for _, own, _ in variants for key in own}
    for name, own, model in variants:
        for key in settings:
            values[among(name, own, model, key)].add(repr(own.get(key)))

    def label(name: str, own: dict[str, Any], model: str, is_bound: bool) -> str:
        shown = dict.fromkeys([*always, *(key for key in own if len(values[among(name, own, model, key)]) > 1)])
        texts = {key: bound_label if key == "eps" and is_bound else readable for key in shown}
        return " ".join([name, *(f"{key}={text(own[key])}" for key, text in texts.items() if own.get(key) is not None)])

    # 0.05 and 12/255 are one bound, but their runs are distinct cells.
    asked = [
        (label(*each, bound), each[1].get("eps")) for each, bound in zip(variants, distinct["has_bound"], strict=True)
    ]
    spellings = Counter(text for text, _ in {(text, repr(eps)) for text, eps in asked})
    labels = [text if spellings[text] == 1 else f"{text} (asked for as {readable(eps)})" for text, eps in asked]
    known = distinct.with_columns(label=pl.Series(labels, dtype=pl.String))
    return results.select(keys).join(known, keys, "left", maintain_order="left")["label"]


def readable(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(readable, value)) or "none"
    if isinstance(value, dict):
        settings = " ".join(f"{key}={readable(each)}" for key, each in value.items() if key != "name")
        return f"{value.get('name', '')}({settings})"
    if isinstance(value, float) and 0 < value < 1 and len(repr(value)) > 10:
        levels = round(value * 255, 9)
        if len(repr(levels)) < 8:
            return f"{levels:g}/255"
    return str(value)
