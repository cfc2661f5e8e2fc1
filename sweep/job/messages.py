"""Rewords pydantic's validation errors in the terms of a job file."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from sweep.errors import InputError, unknown

_EXPECTED = {
    "model_type": "must be a table",
    "dict_type": "must be a table",
    "list_type": "must be a list (blocks take double brackets, as in [[models]])",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "string_type": "must be text, in quotes",
    "bool_type": "must be true or false",
    "too_short": "must not be empty",
}


def explain(error: ValidationError, given: Any) -> InputError:
    first = error.errors()[0]
    key = _key_path(first["loc"], given)
    if first["type"] == "missing":
        message = f"{first['loc'][-1]} is required"
    elif first["type"] == "value_error":
        message = str(first["ctx"]["error"])
    elif first["type"] == "literal_error" and isinstance(first["input"], str):
        choices = first["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        message = str(unknown("value", first["input"], choices))
    else:
        expected = _EXPECTED.get(first["type"], first["msg"].replace("Input should", "must"))
        message = f"{expected}, not {str(first['input'])[:60]!r}"
    return InputError(f"{key}: {message}" if key else message)


def _key_path(location: Sequence[int | str], given: Any) -> str:
    """Names a key as in `attacks[0].eps`, without the steps that pydantic adds for unions and for single values."""
    path = ""
    for step in location:
        if isinstance(given, list) and isinstance(step, int):
            path, given = f"{path}[{step}]", given[step]
        elif isinstance(given, dict) and step in given:
            path, given = f"{path}.{step}", given[step]
    return path.lstrip(".")
