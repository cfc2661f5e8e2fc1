"""Lets a job's keys, methods' names and keywords be written in any letter case."""

from typing import Any

from sweep.errors import InputError
from sweep.job.schema import AttackBlock, DefenseBlock, ProbeBlock

_USERS_OWN_KEYS = ("args", "target", "array", "labels")
_METHODS = ("attacks", "defenses", "probes", "of")
_KEYWORDS = ("select", "fit", "backend", "on", "variant", "basis", "norm", "precision", "form", "attack", "attacks")
_COMMON_KEYS = {*AttackBlock.model_fields, *DefenseBlock.model_fields, *ProbeBlock.model_fields}


def lower_case(value: Any, key: str = "", parent: str = "") -> Any:
    """Gives a copy with those in lower case. The user's own words, such as a factory's arguments, stay as they are."""
    if key in _USERS_OWN_KEYS:
        return value
    if isinstance(value, list):
        return [lower_case(each, key, parent) for each in value]
    if isinstance(value, dict):
        is_own_method = key in _METHODS and "factory" in map(str.lower, value)
        own = {name: each for name, each in value.items() if is_own_method and name.lower() not in _COMMON_KEYS}
        value = {name: each for name, each in value.items() if name not in own}
        names = [name.lower() for name in value]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the key {repeated[0]!r} is given twice, in different letter cases")
        return {name: lower_case(each, name, key) for name, each in zip(names, value.values(), strict=True)} | own
    is_keyword = key in _KEYWORDS or (key == "name" and parent in _METHODS)
    return value.lower() if is_keyword and isinstance(value, str) else value
