"""From a model and images to clean and robust accuracy, with no job file: `sweep.evaluate`."""

from __future__ import annotations

import dataclasses
import html
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sweep
from sweep.errors import InputError, unknown
from sweep.job.toml import inline_toml, is_writable
from sweep.search_path import LibrariesFirst
from sweep.terminal import printable, table

if TYPE_CHECKING:
    import polars as pl
    from torch import nn

    from sweep.analyses.notebook import ShownStore
    from sweep.store.folder import Folder

Place = str | os.PathLike[str]
USUAL_EPS = {"linf": "8/255", "l2": "0.5"}
_HEADER = "# Made by `sweep evaluate`, which leaves this file alone once you edit it. Checksum: {:08x}\n"


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """A model's clean and robust accuracy, with what a reader must know before trusting them."""

    robustness: pl.DataFrame  # the store's table of that name, with a row for each bound
    warnings: list[str]
    failed: int  # cells that failed, and images that could not be read
    store: ShownStore
    report: Path | str | None
    job_file: Path | str | None  # None for a module or an array, which no file can name

    @property
    def clean_accuracy(self) -> float | None:
        """The share of the images that the model gets right."""
        clean, images = self.robustness.select("clean", "images").row(0)
        return None if clean is None else clean / images

    @property
    def robust_accuracy(self) -> dict[float, float | None]:
        """The share of the images that are robust, by the bound that was used. `robustness` explains a None."""
        rows = self.robustness.select("eps", "robust", "images").iter_rows()
        return {eps: None if robust is None else robust / images for eps, robust, images in rows}

    def _repr_html_(self) -> str:
        warnings = "".join(f"<p><b>Warning.</b> {html.escape(each)}</p>" for each in self.warnings)
        return self.store._repr_html_() + warnings

    def __repr__(self) -> str:
        from sweep.analyses.formats import to_display
        from sweep.analyses.robust_accuracy import for_reading

        shown = to_display(for_reading(self.robustness).drop("job", "defense"))
        files = [f"{name}: {path}" for name, path in (("Report", self.report), ("Job file", self.job_file)) if path]
        lines = [*(f"warning: {each}" for each in self.warnings), *files]
        return "\n".join([table(shown.columns, shown.iter_rows()), "", *map(printable, lines)]).rstrip()


def evaluate(
    model: Place | nn.Module,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | Iterable[float | str] | None = None,
    norm: str = "linf",
    attack: str = "cascade",
    weights: Place | None = None,
    args: Mapping[str, Any] | None = None,
    name: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    classes: Place | Sequence[str] | None = None,
    split: str | None = None,
    count: int | None = None,
    out: Place | None = None,
    report: bool = True,
    workers: int | None = None,
    device: str | None = None,
    address: str | None = None,
) -> Evaluation:
    """Measures a model's clean accuracy, and its robust accuracy at each `eps`. Finished work is never done again.

    `model` is a name, "file.py:function" or a module, and `images` is a path, an array, a tensor or a Dataset. The
    other arguments are the job file's keys of those names, and `sweep.run`'s options. Raises InputError for bad input.
    """
    with LibrariesFirst():
        from sweep.analyses.cautions import cautions
        from sweep.analyses.notices import notices
        from sweep.store.folder import Folder

        classes = _absolute(classes) if classes != "folders" else classes
        described = {"weights": _absolute(weights), "mean": mean, "std": std, "size": size, "classes": classes}
        source = {"path": _absolute(images), "labels": _absolute(labels)} if _is_path(images) else None
        job: dict[str, Any] = {
            "images": (source or {"array": images, "labels": labels}) | {"split": split, "count": count},
            "models": [_named(_model_block(model), name) | _plain(described) | ({"args": args} if args else {})],
            "attacks": [_attack_block(attack.lower(), norm.lower(), eps)],
        }
        name = str(job["models"][0]["name"])
        folder = Folder(out or Path("runs", _file_name(name)))
        # No file can name a module, an array or another object. Such a job stays unnamed, and so replaces no other.
        if has_file := bool(source) and _is_path(model) and is_writable(args or {}):
            given = [f"{key}-{value}" for key, value in (args or {}).items()]
            stem = _file_name("-".join([Path(weights).stem if weights else name, *given, attack, norm]).lower())
            job["name"] = _free_name(folder, stem)
        try:
            summary = sweep.run(job, folder.root, workers=workers, device=device, address=address)
        except InputError as error:
            # The caller wrote no job, so a place in one would only puzzle them.
            place = rf"^the job: ((models|attacks)\[0\]( \({re.escape(name)}\))?(\.|: ))?"
            raise InputError(re.sub(place, "", str(error))) from error.__cause__

        # The file comes last, so that a mistyped call leaves the earlier one as it was.
        job_file = _write_job(folder, _free_name(folder, stem), job) if has_file else None
        store, page = summary.store, None
        errors = store.errors.select("message").unique(maintain_order=True).head(3).collect().to_series()
        warnings = [each.removeprefix(f"{summary.job}: ") for each in (*cautions(store), *notices(store), *errors)]
        if report:
            try:
                page = sweep.report(folder.root)
            except InputError as error:
                warnings.append(f"`sweep report` failed: {error}")
        return Evaluation(store.robustness.collect(), warnings, summary.failed, store, page, job_file)


def _model_block(model: Place | nn.Module) -> dict[str, Any]:
    if not isinstance(model, str | os.PathLike):
        return {"name": type(model).__name__, "module": model}
    file, _, function = (text := os.fspath(model)).rpartition(":")
    if file and function.isidentifier():
        return {"name": function, "factory": f"{_absolute(file)}:{function}"}
    if os.path.isfile(text):  # noqa: PTH113 (Path raises on a name that is too long.)
        raise InputError(
            f"{text} is a file: give the model as a name from `sweep list` or as file.py:function, "
            "and a checkpoint as --weights"
        )
    return {"name": text}


def _named(block: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Gives a model another name. One from the zoo is then found by `arch`."""
    return block | {"name": name} | ({"arch": block["name"]} if len(block) == 1 else {}) if name else block


def _attack_block(name: str, norm: str, eps: Any) -> dict[str, Any]:
    from sweep.attacks import ATTACKS
    from sweep.attacks.base import Feedback

    if norm not in USUAL_EPS:
        raise unknown("norm", norm, USUAL_EPS)
    if name not in ATTACKS:
        raise unknown("attack", name, ATTACKS)
    keys = {"eps"} if norm == "linf" else {"eps", "norm"}
    able = [each for each, kind in ATTACKS.items() if keys <= {key.name for key in dataclasses.fields(kind.settings)}]
    able = [each for each in able if ATTACKS[each].feedback is not Feedback.TRANSFER]
    if ATTACKS[name].feedback is Feedback.TRANSFER:
        raise InputError(f"{name} never queries the model, so it gives no robust accuracy; use {', '.join(able)}")
    if name not in able:
        raise InputError(
            f"{name} takes no bound in {norm}, so it gives no robust accuracy there; use {', '.join(able)}"
        )
    return {
        "name": name,
        "norm": norm if "norm" in keys else None,
        "eps": USUAL_EPS[norm] if eps is None else _plain(eps),
    }


def _plain(value: Any) -> Any:
    """Turns tensors, arrays and tuples into the lists and numbers that a job file can hold."""
    if hasattr(value, "tolist"):
        return value.squeeze().tolist()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, Iterable) and not isinstance(value, str) else value


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _absolute(value: Any) -> Any:
    """Makes a path mean the same from the job file's folder. Any other value stays."""
    return Path(value).expanduser().absolute().as_posix() if _is_path(value) and value else value


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)[-100:]


def _free_name(folder: Folder, stem: str) -> str:
    """Gives the first name whose file and whose job in the store the user has not made their own."""
    from sweep.store.layout import Layout

    jobs = sweep.open(folder.root).jobs if Layout(folder.root).exists() else {}

    def is_free(name: str) -> bool:
        file = f"{name}.toml"
        # The user may have grown a copy elsewhere, whose results a job of the same name would hide.
        if (paths := jobs.get(name, {}).get("origin", {}).get("paths")) and not {file, folder.url(file)} & set(paths):
            return False
        header, _, body = (folder.read(file) or b"").partition(b"\n")
        return not folder.is_taken(file) or header + b"\n" == _HEADER.format(zlib.crc32(body)).encode()

    return next(filter(is_free, (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))))


def _write_job(folder: Folder, name: str, job: Mapping[str, Any]) -> Path | str:
    blocks = {"[images]": job["images"], "[[models]]": job["models"][0], "[[attacks]]": job["attacks"][0]}
    lines = ["# `sweep run FILE --out FOLDER` runs it, and with this file's folder keeps the work that is done."]
    for heading, keys in blocks.items():
        lines += ["", heading, *(f"{key} = {inline_toml(value)}" for key, value in keys.items() if value is not None)]
    body = "\n".join([*lines, ""]).encode()
    folder.write(file := f"{name}.toml", _HEADER.format(zlib.crc32(body)).encode() + body)
    return folder.root / file if isinstance(folder.root, Path) else folder.url(file)
