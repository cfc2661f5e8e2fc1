"""Short names for attacks and defenses, which still tell every pair of them apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import polars as pl

from sweep.settings import whole_levels
from sweep.store.robustness import NORM_NAMES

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


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Maps models' names to ones without their hub and their weights' tag, wherever that keeps them apart."""
    short = {name: re.sub(r"^timm/([^.\s]+)(\.\S+)?|^hf/\S+/(\S+)", r"\1\3", name) for name in names}
    counts = Counter(short.values())
    return {name: own if counts[own] == 1 else name for name, own in short.items()}


def bound_label(eps: float, norm: str = "linf") -> str:
    """Writes the bound that was used, such as 12/255 for 0.05 in L∞."""
    return f"{whole_levels(eps)}/255" if norm == "linf" else readable(eps, 6)


def threat_label(norm: str, eps: float) -> str:
    """Writes a bound with its norm, as in L2 0.5."""
    return f"{NORM_NAMES[norm]} {bound_label(eps, norm)}"


def _labels(results: pl.DataFrame, kind: str, always: tuple[str, ...]) -> pl.Series:
    """Shows the settings in `always`, and those that vary. A job's own label stands for the name and for `always`."""
    given = pl.col(f"{kind}_label") if f"{kind}_label" in results.columns else pl.lit(None, pl.String)
    results = results.with_columns(called=pl.coalesce(given, kind), is_given=given.is_not_null())
    keys = "called", f"{kind}_params", "model"
    given_names = set(results.filter("is_given")["called"].unique())
    # A user's method can have an `eps` of its own, which is no bound.
    is_attack_in_linf = pl.col("eps").is_not_null() & (pl.col("norm") == "linf")
    in_levels = is_attack_in_linf if kind == "attack" else pl.col(kind) == "adversarial_training"
    distinct = results.group_by(keys).agg(in_levels=in_levels.any())
    variants = [(name, json.loads(params), model) for name, params, model in distinct.select(keys).iter_rows()]

    def among(name: str, own: dict[str, Any], model: str, key: str) -> tuple[Any, ...]:
        # Surrogates differ between models just because each is dropped from its own.
        return name, own.get("form"), key, model if key == "surrogates" else None

    values, settings = defaultdict(set), {key for _, own, _ in variants for key in own}
    for name, own, model in variants:
        for key in settings:
            values[among(name, own, model, key)].add(repr(own.get(key)))

    steps = defaultdict(set)
    for name, own, model in variants:
        steps[name, model, repr({key: value for key, value in own.items() if key != "alpha"})].add(own.get("alpha"))
    free_alpha = {(name, model) for (name, model, _), own in steps.items() if len(own) > 1}

    def label(name: str, own: dict[str, Any], model: str, in_levels: bool, digits: int) -> str:
        varying = [key for key in own if len(values[among(name, own, model, key)]) > 1]
        shown = dict.fromkeys([*(key for key in always if key in varying or name not in given_names), *varying])
        # A step size that only follows the bound would double the length of a name.
        shown = {key: None for key in shown if key != "alpha" or (name, model) in free_alpha}
        texts = {
            key: bound_label(own[key]) if key == "eps" and in_levels else readable(own[key], digits)
            for key in shown
            if own.get(key) is not None
        }
        return " ".join([name, *(f"{key}={text}" for key, text in texts.items())])

    def all_labels(digits: int) -> list[str]:
        return [label(*each, levels, digits) for each, levels in zip(variants, distinct["in_levels"], strict=True)]

    # Numbers get the fewest digits that keep the labels apart.
    apart = len(set(all_labels(17)))
    texts = next(texts for texts in map(all_labels, range(3, 18)) if len(set(texts)) == apart)
    # 0.05 and 12/255 are one bound, but their runs are distinct cells.
    asked = [(text, own.get("eps")) for text, (_, own, _) in zip(texts, variants, strict=True)]
    spellings = Counter(text for text, _ in {(text, repr(eps)) for text, eps in asked})
    labels = [text if spellings[text] == 1 else f"{text} (asked for as {readable(eps, 17)})" for text, eps in asked]
    known = distinct.with_columns(label=pl.Series(labels, dtype=pl.String))
    return results.select(keys).join(known, keys, "left", maintain_order="left")["label"]


def readable(value: Any, digits: int = 3) -> str:
    """Writes a setting. A long number becomes 8-bit levels if those are short, and is otherwise cut to `digits`."""
    if isinstance(value, list):
        return "+".join(readable(each, digits) for each in value) or "none"
    if isinstance(value, dict):
        settings = " ".join(f"{key}={readable(each, digits)}" for key, each in value.items() if key != "name")
        return f"{value.get('name', '')}({settings})"
    if isinstance(value, float) and len(repr(value)) > 10:
        levels = round(value * 255, 9)
        return f"{levels:g}/255" if 0 < levels < 255 and len(repr(levels)) < 8 else repr(float(f"{value:.{digits}g}"))
    return str(value)
