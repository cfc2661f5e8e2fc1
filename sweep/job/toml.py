"""Parses TOML, with messages that name the line and the fix."""

import json
import tomllib
from collections.abc import Iterator
from typing import Any

from sweep.errors import InputError

PATH_FIX = r"in double quotes a backslash starts an escape, so write 'photos\new' in single quotes, or use /"
_OTHER_FIX = 'give each key once, as key = value, with text in straight quotes, as in eps = "8/255"'


def parse_toml(text: str) -> dict[str, Any]:
    r"""Also refuses a Windows path that is valid TOML by accident: "photos\new" holds a line break."""
    lines = text.split("\n")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The error ends with "(at line 3, column 8)", or with "(at end of document)".
        at = str(error).rpartition("(at line ")[2].partition(",")[0]
        number = int(at) if at.isdecimal() else len(text.rstrip().split("\n"))
        line = lines[number - 1].expandtabs().strip(" ")
        fix = PATH_FIX if "\\" in line else _OTHER_FIX
        if not line.isprintable():
            line, fix = ascii(line), "type the line again, without the invisible character"
        raise InputError(f"line {number} is not valid TOML: {line}\n{error}; {fix}") from None
    # A line break that is meant can still be written as \u000A, or as itself between triple quotes.
    for value in (value for value in _strings(table) if set(value) & set("\b\t\n\f\r")):
        for number, line in enumerate(lines, 1):
            if any(json.dumps(value, ensure_ascii=escaped) in line for escaped in (False, True)):
                raise InputError(f"line {number} holds a control character: {line.strip()}\n{PATH_FIX}")
    return table


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def is_writable(value: Any) -> bool:
    """Says whether TOML can hold a value as it is."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_writable(each) for key, each in value.items())
    return all(map(is_writable, value)) if isinstance(value, list) else isinstance(value, str | int | float)


def inline_toml(value: Any) -> str:
    """Writes a value as TOML, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inline_toml(key)} = {inline_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline_toml, value))}]"
    # The others are written alike in JSON and TOML, but for infinity and NaN.
    return repr(float(value)) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
