"""One table or figure of the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

if TYPE_CHECKING:  # The end of a run prints tables, and must not wait for matplotlib.
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Exhibit:
    """A table, a figure, or a figure with its data. `name` is the stem of its files."""

    name: str
    title: str
    caption: str
    table: pl.DataFrame | None = None
    figure: Figure | None = None
    chapter: str = "Attacks and defenses"
    shown: pl.DataFrame | None = None  # the table for the page and for LaTeX, where it differs from the CSV file's
    is_open: bool = False  # on the page, where the others are folded
    note: str = ""  # under the table, in LaTeX
