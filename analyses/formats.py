"""A table as CSV, as LaTeX, and for reading. Users' text stays text in each."""

import json
import re
from functools import partial
from typing import Any

import polars as pl
import polars.selectors as cs

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
    "τ": r"$\tau$",
    "×": r"$\times$",
    "–": "--",
}
_HEADINGS = {
    "l2": "L2",
    "linf": "L∞",
    "series": "attack",
    "sd": "SD",
    "top1": "top-1",
    "top5": "top-5",
    "paper": "paper's",
    "papers": "paper's",
}
_HEADINGS["median_noise_rate_paper"] = "median noise rate, in paper 2's units"


def to_csv(table: pl.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    nested = [
        pl.Series(
            name,
            [None if value is None else json.dumps(value, default=str) for value in table[name].to_list()],
            pl.String,
        )
        for name, kind in table.schema.items()
        if kind.is_nested()
    ]
    return table.with_columns(nested).with_columns(cs.string().str.replace(r"^([=+\-@\t\r])", "'$1")).write_csv()


def to_display(table: pl.DataFrame) -> pl.DataFrame:
    """Text under readable headings. Rates other than noise are percentages; `x_low` and `x_high` are an interval."""
    shown = {}
    for name in table.columns:
        stem, _, suffix = name.rpartition("_")
        heading = _HEADINGS.get(name) or " ".join(_HEADINGS.get(word, word) for word in name.split("_"))
        is_share = f"{stem}_rate" in table.columns and not stem.endswith(("noise", "learning"))
        if suffix == "low":
            limits = table.select(name, f"{stem}_high").iter_rows()
            heading = f"{stem.replace('_', ' ')}, 95% interval" if "95% interval" in shown else "95% interval"
            form = "{:.0%}".format if is_share else partial(_text, is_share=False)
            shown[heading] = ["–" if low is None else f"{form(low)} to {form(high)}" for low, high in limits]
        elif suffix != "high":
            shown[heading] = [_text(value, is_share and suffix == "rate") for value in table[name].to_list()]
    return pl.DataFrame(shown, schema=dict.fromkeys(shown, pl.String))


def is_numeric(column: pl.Series) -> bool:
    """Of a column for display."""
    return bool(column.str.contains(r"^(–|(at most )?(-?[\d.,]+(e[+-]\d+)?%?( to )?){1,2})$").all())


def to_latex(table: pl.DataFrame) -> str:
    shown = to_display(table)
    header, *rows = (" & ".join(map(_escape, row)) + r" \\" for row in [shown.columns, *shown.iter_rows()])
    alignment = "".join("r" if is_numeric(column) else "l" for column in shown)
    lines = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}", ""])


def _escape(text: str) -> str:
    return re.sub(r"L∞|.|\n", lambda found: r"$L_\infty$" if found[0] == "L∞" else _LATEX.get(found[0], found[0]), text)


def _text(value: Any, is_share: bool) -> str:
    if value is None:
        return "–"
    if is_share:
        return f"{value:.1%}"
    if isinstance(value, float):
        return (
            f"{value:,.0f}" if abs(value) >= 100 or (value.is_integer() and value != 1) else f"{value:#.3g}".rstrip(".")
        )
    return f"{value:,}" if isinstance(value, int) else str(value)
