"""Writes the report: one self-contained page, and each table and figure as files."""

import base64
import hashlib
import io
import os
import re
import warnings
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import polars as pl
import polars.selectors as cs

from sweep.analyses.answer import Answer
from sweep.analyses.budget_sections import Distances
from sweep.analyses.cautions import cautions
from sweep.analyses.exhibit import Exhibit
from sweep.analyses.formats import is_numeric, to_csv, to_display, to_latex
from sweep.analyses.gallery import lead_example
from sweep.analyses.labels import short_names
from sweep.analyses.notices import notices
from sweep.analyses.sections import LEADING, exhibits
from sweep.analyses.style import RC
from sweep.errors import InputError
from sweep.store.folder import Folder
from sweep.store.outputs import Written, recorded, replace_outputs
from sweep.store.reader import Store

_PAGE = "index.html"
_MOST_ROWS_ON_PAGE, _MOST_WITHOUT_CONTENTS = 500, 12
_NAMES = "job", "model", "attack", "goal", "defense", "dataset"  # said once, if every row has the same
_PIXELS_AN_INCH = 115


def write_report(
    store: Store,
    l2: float | None = None,
    linf: float | None = None,
    to: str | os.PathLike[str] | None = None,
    *,
    papers: Collection[int] = (),
) -> Path | str:
    """Writes into the folder `to`, by default the store's `report`. Gives the page's path or, on S3, its address.

    A paper's chapter appears for the jobs that are named after it, and for every job if it is among `papers`.
    """
    if strangers := set(papers) - {1, 2}:
        raise InputError(f"paper: must be 1 or 2, not {strangers.pop()!r}")
    folder, files, answer = Folder(to or store.layout.url("report")), dict[str, bytes](), Answer(store, is_whole=True)
    short = short_names(store.models.select("model").collect().to_series())
    with matplotlib.rc_context(RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        sections = [
            _section(exhibit, files, short, len(store.jobs) > 1)
            for exhibit in exhibits(store, answer, Distances(l2, linf), papers)
        ]
    # The verdicts on a paper's claims are what its job is run for, so its chapter comes before the general ones.
    sections.sort(key=lambda each: not each["chapter"].startswith("Paper"))
    here = Path(__file__).parent
    script = (here / "report.js").read_text(encoding="utf-8")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(here), autoescape=True)
    page = templates.get_template("report.html").render(
        title=", ".join(store.jobs) or "No jobs",
        sentences=list(answer.sentences()),
        example=lead_example(store, answer.results),
        cautions=list(cautions(store)),
        notices=list(notices(store)),
        leading=[each for each in sections if each["name"] in LEADING],
        sections=[each for each in sections if each["name"] not in LEADING],
        is_long=len(sections) > _MOST_WITHOUT_CONTENTS or len(answer.table) > _MOST_WITHOUT_CONTENTS,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    try:
        replace_outputs(folder, files | {_PAGE: page.encode()}, recorded(folder) or _linked_files(folder))
    except OSError as error:
        raise InputError(
            f"cannot write to {folder.root}: {error.strerror or error}; give --to another folder"
        ) from None
    return folder.root / _PAGE if isinstance(folder.root, Path) else folder.url(_PAGE)


def _linked_files(folder: Folder) -> Written:
    """Finds the files of a report that has no record: our page, and those that it links which are no newer than it."""
    page = folder.read(_PAGE) or b""
    if " · advsweep</title>".encode() not in page:
        return {}
    linked = [file.decode() for file in re.findall(rb'<a href="((?:tables|figures)/[\w.-]+)">', page)]
    written = folder.info(_PAGE).mtime_ns
    unchanged = [file for file in linked if (info := folder.info(file)).is_file and info.mtime_ns <= written]
    return {file: [zlib.crc32(folder.read(file) or b"")] for file in [_PAGE, *unchanged]}


def _section(
    exhibit: Exhibit, all_files: dict[str, bytes], short: dict[str, str], several_jobs: bool
) -> dict[str, Any]:
    """Gives what the page shows of an exhibit, and adds its files to `all_files`."""
    section: dict[str, Any] = {
        name: getattr(exhibit, name) for name in ("name", "title", "caption", "chapter", "is_open")
    }
    files: dict[str, bytes] = {}
    if exhibit.figure is not None:
        # With a layout engine, each save would first draw the whole figure once more.
        if engine := exhibit.figure.get_layout_engine():
            engine.execute(exhibit.figure)
            exhibit.figure.set_layout_engine(None)
        for suffix in ("png", "pdf"):
            exhibit.figure.savefig(drawn := io.BytesIO(), format=suffix)
            files[f"figures/{exhibit.name}.{suffix}"] = drawn.getvalue()
        section["image"] = base64.b64encode(files[f"figures/{exhibit.name}.png"]).decode()
        section["width"] = round(exhibit.figure.get_figwidth() * _PIXELS_AN_INCH)
    if exhibit.table is not None:
        table = exhibit.table if exhibit.shown is None else exhibit.shown
        table = table if several_jobs else table.drop("job", strict=False)
        table = table.with_columns(cs.by_name("model", require_all=False).cast(pl.String).replace(short))
        for suffix, text in (("csv", to_csv(exhibit.table)), ("tex", to_latex(table, exhibit.note))):
            files[f"tables/{exhibit.name}.{suffix}"] = text.encode()
        if exhibit.figure is None:
            shared = [name for name in _NAMES if name in table.columns and table[name].n_unique() == 1 < len(table)]
            shared = shared if exhibit.name != "main" else []
            section["shared"] = [(name, str(table[name][0])) for name in shared]
            shown = to_display(table.drop(shared).head(_MOST_ROWS_ON_PAGE))
            section["columns"] = [(column.name, is_numeric(column)) for column in shown]
            section["rows"], section["hidden_rows"] = shown.rows(), len(table) - len(shown)
    all_files |= files
    return section | {"files": list(files)}
