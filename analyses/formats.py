"""A table as CSV, as LaTeX, and for reading. Users' text stays text in each."""

import json
import re
import textwrap
import unicodedata
from functools import partial
from typing import Any

import polars as pl
import polars.selectors as cs


def _greek_name(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return name.capitalize() if letter.isupper() else name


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
    # LaTeX has no command for omicron, nor for the capitals that look Latin.
    **{letter: f"$\\{_greek_name(letter)}$" for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"},
    **{"ℓ": r"$\ell$", "ϵ": r"$\epsilon$", "ε": r"$\varepsilon$", "µ": r"$\mu$", "₁": "$_1$", "₂": "$_2$"},
    "×": r"$\times$",
    "–": "--",
    "“": "``",
    "”": "''",
    '"': "{\\ttfamily\\char34}",
    **{"≤": r"$\leq$", "≥": r"$\geq$", "∞": r"$\infty$", "−": "$-$", "±": r"$\pm$"},
}
_MOST_RESIZED = 300
_FORMULA = r"^([=+\-@\t\r])"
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
    safe = table.with_columns(nested).with_columns(cs.string().str.replace(_FORMULA, "'$1"))
    return safe.rename(lambda name: re.sub(_FORMULA, r"'\1", name)).write_csv()


def to_display(table: pl.DataFrame) -> pl.DataFrame:
    """Text under readable headings. Rates other than noise are percentages; `x_low` and `x_high` are an interval."""
    shown = {}
    for name in table.columns:
        if table[name].dtype == pl.String and not name.isidentifier():  # Such a heading holds a user's words.
            shown[name] = table[name].fill_null("–").to_list()
            continue
        stem, _, suffix = name.rpartition("_")
        heading = _HEADINGS.get(name) or " ".join(_HEADINGS.get(word, word) for word in name.split("_"))
        is_share = f"{stem}_rate" in table.columns and not stem.endswith(("noise", "learning"))
        is_interval = table[name].dtype != pl.String and {f"{stem}_low", f"{stem}_high"} <= {*table.columns}
        if suffix == "low" and is_interval:
            limits = table.select(name, f"{stem}_high").iter_rows()
            heading = f"{stem.replace('_', ' ')}, 95% interval" if "95% interval" in shown else "95% interval"
            form = "{:.0%}".format if is_share else partial(_text, is_share=False)
            shown[heading] = ["–" if low is None else f"{form(low)} to {form(high)}" for low, high in limits]
        elif suffix != "high" or not is_interval:
            shown[heading] = [_text(value, is_share and suffix == "rate") for value in table[name].to_list()]
    return pl.DataFrame(shown, schema=dict.fromkeys(shown, pl.String))


def is_numeric(column: pl.Series) -> bool:
    """Of a column for display."""
    return bool(column.str.contains(r"^(–|(at most )?(-?[\d.,]+(e[+-]\d+)?%?( to )?){1,2})$").all())


def to_latex(table: pl.DataFrame, note: str = "") -> str:
    """Gives a tabular that fits the line it is put in: long text wraps, and what is still too wide shrinks."""
    shown = to_display(table)
    rows = [" & ".join(map(_escape, row)) + r" \\" for row in shown.iter_rows()]
    header = " & ".join(_stacked(column.name, "r" if is_numeric(column) else "l") for column in shown) + r" \\"
    alignment = "".join(map(_alignment, shown))
    lines = [
        r"% Needs \usepackage{booktabs} and \usepackage{graphicx}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *(rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
    ]
    # TeX cannot hold hundreds of rows in one box.
    lines = lines if len(rows) <= _MOST_RESIZED else [lines[0], *lines[2:-1], r"\end{tabular}"]
    return "\n".join([*lines, *[rf"\par\smallskip{{\footnotesize\raggedright {_escape(note)}\par}}"] * bool(note), ""])


def _alignment(column: pl.Series) -> str:
    return "r" if is_numeric(column) else "p{16em}" if (column.str.len_chars() > 45).any() else "l"


def _stacked(heading: str, side: str) -> str:
    lines = textwrap.wrap(heading, 12, break_long_words=False, break_on_hyphens=False)
    body = r"\\".join(map(_escape, lines))
    return body if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{body}\end{{tabular}}"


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
