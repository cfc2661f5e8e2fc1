"""Makes a checked job from a TOML file, a bundled job's name or a dict."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sweep
from sweep.errors import InputError, located
from sweep.job.job import Job
from sweep.job.letter_case import lower_case
from sweep.job.overrides import apply_override
from sweep.job.toml import parse_toml
from sweep.text_files import read_text

BUNDLED = Path(sweep.__path__[-1]) / "jobs"


def bundled_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}


def load_job(job: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    path = None if isinstance(job, Mapping) else _find(Path(job))
    text = read_text(path) if path else ""
    with located(path or "the job"):
        given = lower_case(parse_toml(text) if path else _as_toml_values(job))
    for override in overrides:
        apply_override(given, override)
    return Job(given, path)


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    bundled = bundled_jobs()
    if (name := str(path).removesuffix(".toml")) in bundled:
        return bundled[name]
    raise InputError(f"{path} is neither a job file nor a bundled job ({', '.join(bundled)})")


def _as_toml_values(value: Any) -> Any:
    """Makes a deep copy in which paths, tuples and NumPy values are what TOML would give, and None is an absent key."""
    if isinstance(value, Mapping):
        objects = ("module", "array", "labels") if "array" in value else ("module",)
        given = ((str(key), each) for key, each in value.items() if each is not None)
        return {key: each if key in objects else _as_toml_values(each) for key, each in given}
    if isinstance(value, list | tuple | range):
        return [_as_toml_values(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" else value
