"""Applies `--set key=value` to a job before it is checked."""

import ast
import copy
from pathlib import Path
from typing import Any

from sweep.errors import InputError, located, unknown
from sweep.job.toml import PATH_FIX, parse_toml

_TEXT_KEYS = ("name", "label", "group", "family")
_PATH_KEYS = ("path", "labels", "weights", "factory")


def apply_override(job: dict[str, Any], override: str) -> None:
    """Sets one key. A block of a list is picked by its position, its name, a tag, or `all`."""
    key, equals, text = (part.strip() for part in override.partition("="))
    with located(f"--set {override}"):
        if not key or not equals:
            raise InputError("expected key=value, as in images.count=10")
        key = key.replace("[", ".").replace("]", "")
        _assign(job, key, read_value(text, key))


def read_value(text: str, key: str = "") -> Any:
    """Reads a value as TOML, as Python, or else as bare text. A path is made absolute from the working directory."""
    try:
        value = parse_toml(f"value = {text}")["value"]
    except InputError:
        if "\\" in text and '"' in text:  # a Windows path in double quotes
            raise InputError(PATH_FIX) from None
        value = _as_python(text)
    # A factory's arguments mean what their author says, whatever they are called.
    last = "" if ".args." in key else key.rpartition(".")[2]
    if last in _TEXT_KEYS + _PATH_KEYS and not isinstance(value, str):
        value = text
    names_class_file = key.startswith("models.") and last == "classes" and isinstance(value, str) and value != "folders"
    return str(Path(value).expanduser().absolute()) if value and (last in _PATH_KEYS or names_class_file) else value


def _as_python(text: str) -> Any:
    """Reads `False`, `None`, `.5` or `(1, 2)`. As text, the first would count as true."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    if isinstance(value, tuple) and text.startswith("("):
        return list(value)
    return value if isinstance(value, bool | float | list | dict | None) else text


def _assign(node: Any, key: str, value: Any) -> None:
    first, _, rest = key.partition(".")
    if isinstance(node, dict):
        if rest:
            _assign(node.setdefault(first, {}), rest, value)
        else:
            node[first] = value
    elif isinstance(node, list) and rest:
        names = [str(block.get("name")) if isinstance(block, dict) else "" for block in node]
        tags = [_tags(block) for block in node]
        # A name can hold dots, so the longest one that fits is meant. A name goes before a tag.
        for labels in ([[name] for name in names], tags):
            fitting = [label for own in labels for label in own if key.startswith(f"{label}.")]
            if label := max(fitting, key=len, default=None):
                for block in (block for block, own in zip(node, labels, strict=True) if label in own):
                    _assign(block, key.removeprefix(f"{label}."), copy.deepcopy(value))
                return
        if first.isdecimal() and int(first) < len(node):
            _assign(node[int(first)], rest, value)
        else:
            raise unknown("block", first, dict.fromkeys([*names, *(tag for own in tags for tag in own)]))
    elif isinstance(node, list):
        raise InputError("name the block, by position or name, as in attacks.0.eps or attacks.bim.eps")
    else:
        raise InputError(f"there is no table that could hold {first!r}")


def _tags(block: Any) -> list[str]:
    tags = block.get("tags", []) if isinstance(block, dict) else []
    return [*map(str, tags if isinstance(tags, list) else [tags]), "all", "*"]
