"""From a TOML file, a bundled job's name or a dict to a checked job."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sweep
from sweep.errors import InputError, located
from sweep.job.job import Job
from sweep.job.overrides import apply_override
from sweep.job.spelling import lower_case, with_plain_backslashes
from sweep.text_files import read_text

BUNDLED = Path(sweep.__path__[-1]) / "jobs"


def bundled_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}


def load_job(job: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    if isinstance(job, Mapping):
        given, path = _as_toml_values(job), None
    else:
        path = _find(Path(job))
        try:
            given = tomllib.loads(with_plain_backslashes(read_text(path)))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path}: not valid TOML: {error}") from None
    with located(path or "the job"):
        given = lower_case(given)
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
    """A deep copy in which paths, tuples and NumPy values are what TOML would give, and None is an absent key."""
    if isinstance(value, Mapping):
        objects = ("module", "array", "labels") if "array" in value else ("module",)
        given = ((str(key), each) for key, each in value.items() if each is not None)
        return {key: each if key in objects else _as_toml_values(each) for key, each in given}
    if isinstance(value, list | tuple | range):
        return [_as_toml_values(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" else value
