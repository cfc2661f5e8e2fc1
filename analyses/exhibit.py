from dataclasses import dataclass

import polars as pl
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
