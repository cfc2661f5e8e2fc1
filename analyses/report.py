"""Writes the report: one self-contained page, and each table and figure as files."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from sweep.analyses.budget_sections import Distances
from sweep.analyses.cautions import cautions
from sweep.analyses.exhibit import Exhibit
from sweep.analyses.formats import is_numeric, to_csv, to_display, to_latex
from sweep.analyses.sections import exhibits, notices
from sweep.analyses.style import RC
from sweep.store.folder import Folder
from sweep.store.reader import Store

_PAGE = "report/index.html"
_MOST_ROWS_ON_PAGE = 500


def write_report(store: Store, l2: float | None = None, linf: float | None = None) -> Path | str:
    """Gives the page's path or, on S3, its address."""
    folder = store.layout
    for name in ("tables", "figures"):
        folder.empty(f"report/{name}")
    with matplotlib.rc_context(RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        sections = [_write(exhibit, folder, len(store.jobs) > 1) for exhibit in exhibits(store, Distances(l2, linf))]
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("report.html").render(
        title=", ".join(store.jobs) or "No jobs",
        cautions=list(cautions(store)),
        notices=list(notices(store)),
        sections=sections,
    )
    folder.write(_PAGE, page.encode())
    return folder.root / _PAGE if isinstance(folder.root, Path) else folder.url(_PAGE)


def _write(exhibit: Exhibit, folder: Folder, several_jobs: bool) -> dict[str, Any]:
    section: dict[str, Any] = {name: getattr(exhibit, name) for name in ("name", "title", "caption", "chapter")}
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
    if exhibit.table is not None:
        table = exhibit.table if several_jobs else exhibit.table.drop("job", strict=False)
        for suffix, text in (("csv", to_csv(exhibit.table)), ("tex", to_latex(table))):
            files[f"tables/{exhibit.name}.{suffix}"] = text.encode()
        if exhibit.figure is None:
            shown = to_display(table.head(_MOST_ROWS_ON_PAGE))
            section["columns"] = [(column.name, is_numeric(column)) for column in shown]
            section["rows"], section["hidden_rows"] = shown.rows(), len(table) - len(shown)
    for file, content in files.items():
        folder.write(f"report/{file}", content)
    return section | {"files": list(files)}
