"""Expands an attack's, defense's or probe's block into one checked settings object for each point of its grid."""

import dataclasses
import itertools
import json
import math
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from sweep.attacks.outside import Outside, OutsideSettings
from sweep.errors import InputError, located, unknown
from sweep.job.messages import explain
from sweep.job.schema import MethodBlock
from sweep.settings import Settings, fraction

LARGEST_GRID = 100_000
S = TypeVar("S", bound=Settings)


def expand(block: MethodBlock, settings: type[S]) -> list[S]:
    return grid(block.model_extra or {}, settings, type(block).model_fields)


def expand_outside(block: MethodBlock, attack: type[Outside]) -> list[OutsideSettings]:
    """The keys are the function's own. Only `eps` and `norm` mean something to the engine too."""
    table = dict(block.model_extra or {})
    defaults = attack.check_keys(table, targeted=bool(vars(block)["target"]), others=type(block).model_fields)
    if "norm" not in table and defaults.get("norm") not in (None, "linf", "l2"):
        raise InputError(
            f'{attack.__name__} has the default norm={defaults["norm"]!r}, but will be given "linf" or "l2"'
        )
    threat = {key: table.pop(key, defaults.get(key)) for key in ("eps", "norm")}
    axes = {}
    for key, given in table.items():
        with located(key):
            axes[key] = [_as_json(value) for value in _axis(given, Any)]
    threats = grid({key: value for key, value in threat.items() if value is not None}, OutsideSettings, ())
    return [
        dataclasses.replace(each, options=tuple(zip(axes, values, strict=True)))
        for each, *values in limited_product([threats, *axes.values()])
    ]


def _as_json(value: Any) -> str:
    is_fraction = isinstance(value, str) and re.fullmatch(r"[\d.]+/[\d.]+", value)
    try:
        return json.dumps(fraction(value) if is_fraction else value, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError("must be a finite number, a text, true or false, or a list or table of those") from None


def single(table: Mapping[str, Any], settings: type[S]) -> S:
    if lists := [key for key, value in table.items() if isinstance(value, list)]:
        raise InputError(f"{lists[0]}: must be one value; describe a model for each")
    return grid(table, settings, ())[0]


def grid(table: Mapping[str, Any], settings: type[S], other_keys: Iterable[str]) -> list[S]:
    types = typing.get_type_hints(settings)
    keys = [field.name for field in dataclasses.fields(settings)]
    axes = {}
    for key, given in table.items():
        if key not in keys:
            raise unknown("key", key, [*keys, *other_keys])
        with located(key):
            axes[key] = [_checked(value, types[key]) for value in _axis(given, types[key])]
    return [settings(**dict(zip(axes, values, strict=True))) for values in limited_product(list(axes.values()))]


def limited_product(axes: list[list[Any]]) -> Iterable[tuple[Any, ...]]:
    if math.prod(map(len, axes)) > LARGEST_GRID:
        raise InputError(f"its lists make more than {LARGEST_GRID:,} settings")
    return itertools.product(*axes)


def _axis(given: Any, expected: Any) -> list[Any]:
    """Gives a key's values. A list is an axis of the grid; if the setting is itself a list, only a nested one is."""
    values = given if isinstance(given, list) else [given]
    if typing.get_origin(expected) is tuple:
        nested = values and all(isinstance(value, list) for value in values)
        return [tuple(value) for value in (values if nested else [values])]
    if not values:
        raise InputError("must not be empty")
    return values


def _checked(value: Any, expected: Any) -> Any:
    accepted = (expected, *typing.get_args(expected))
    if float in accepted and isinstance(value, str):
        value = fraction(value)
    if int in accepted and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        return TypeAdapter(expected).validate_python(value, strict=True)
    except ValidationError as error:
        raise explain(error, None) from None
