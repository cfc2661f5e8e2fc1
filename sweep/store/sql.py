"""SQL on a store's tables, in which a bound can be written in any of its usual ways."""

import math
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import polars as pl

from sweep.errors import InputError
from sweep.settings import meant_level, whole_levels

if TYPE_CHECKING:
    from sweep.store.reader import Store

_DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_REAL = r"(?:double(?:\s+precision)?|float\d*|real)\b"
_FACTOR = rf"(?:{_DIGITS}|CAST\s*\(\s*{_DIGITS}\s+AS\s+{_REAL}\s*\))(?:::{_REAL})?"
_PRODUCT = rf"{_FACTOR}(?:\s*[*/]\s*{_FACTOR})*"
# A number, and not the start of a longer expression.
_NUMBER = (
    rf"(?>{_PRODUCT}|'{_PRODUCT}'|(?:CAST\s*)?\(\s*{_PRODUCT}\s*(?:AS\s+{_REAL}\s*)?\))(?!\w|\s*(?:[+*%:]|-[^-]|/[^*]))"
)
_NAME = r"""(?:(?:\w+|"[^"]*")\.)?(?:(?:eps|linf)\b|"(?:eps|linf)")"""
_COLUMN = rf"(?>{_NAME}|(?:MIN|MAX)\s*\(\s*{_NAME}\s*\))(?!\s*(?:[+*%:.(]|-[^-]|/[^*]))"
_OPERATOR = r"<>|!=|<=|>=|==|=|<|>"
# Whatever is not a comparison is matched whole, so that nothing inside a string, a comment or a name is changed.
_PIECE = re.compile(
    rf"""(?P<column>{_COLUMN})\s*(?:
            (?P<operator>{_OPERATOR})\s*(?P<number>{_NUMBER})
          | (?P<not>NOT\s+)?(?:
                BETWEEN\s*(?P<low>{_NUMBER})\s*AND\s*(?P<high>{_NUMBER})
              | IN\s*\((?P<list>\s*{_NUMBER}(?:\s*,\s*{_NUMBER})*)\s*\)))
      | (?P<first>{_NUMBER})\s*(?P<mirrored>{_OPERATOR})\s*(?P<second>{_COLUMN})
      | --[^\n]* | /\*.*?\*/ | '[^']*' | [-+*/%]\s*(?:{_COLUMN}|{_NUMBER}) | "[^"]*" | [\w.]+""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def run_query(store: "Store", sql: str, views: Sequence[str]) -> pl.DataFrame:
    """Runs one SELECT. Only the tables that it names are opened."""
    words = set(re.findall(r"\w+", sql.lower()))
    tables = {name: getattr(store, name) for name in views if name in words or "show" in words}
    tables |= {name: store.probe(name) for name in store.own_probes if name in words or "show" in words}
    try:
        asked = _asked_bounds(store) if "eps" in words else []
        return pl.SQLContext(tables).execute(with_meant_bounds(sql, asked)).collect()
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n\nResolved plan")[0].strip()
        hint = f" (tables: {', '.join(views)})" if "relation" in reason else ""
        raise InputError(f"the query failed: {reason}{hint}") from None


def _asked_bounds(store: "Store") -> list[float]:
    bounds = pl.concat([store.cells.select("eps"), store.all_results.select("eps")])
    return bounds.unique().collect()["eps"].to_list()


def with_meant_bounds(sql: str, asked: Collection[float]) -> str:
    """Rewrites each comparison of `eps` or `linf` with a number, so that it compares 8-bit levels.

    Polars cuts 8.0/255 to seven decimals, and a job's 0.05 runs as 12/255. `asked` has the jobs' values of `eps`.
    """

    def rewritten(piece: re.Match[str]) -> str:
        if not (column := piece["column"] or piece["second"]):
            return piece[0]
        is_eps = column.lower().rstrip('") \t\n').endswith("eps")

        def limit(text: str, *, upper: bool) -> str:
            """The least or the largest `eps` that runs as the bound which the text names."""
            value = _value(text)
            levels = whole_levels(value)
            # A number that is nobody's bound, as in `eps < 0.035`, is only a threshold.
            if is_eps and (value == levels / 255 or value in asked):
                value = math.nextafter((levels + 1) / 255, 0) if upper else levels / 255
            return f"{value:.17e}"

        negation, operator = piece["not"] or "", piece["operator"] or piece["mirrored"]
        if piece["low"]:
            return (
                f"{column} {negation}BETWEEN {limit(piece['low'], upper=False)} AND {limit(piece['high'], upper=True)} "
            )
        numbers = (piece["list"] or piece["number"] or piece["first"]).split(",")
        if operator in ("<", "<=", ">", ">="):
            operator = operator if piece["column"] else operator.translate(str.maketrans("<>", "><"))
            return f"{column} {operator} {limit(numbers[0], upper=operator in ('<=', '>'))} "
        values = [f"{whole_levels(value) if is_eps else value:.17e}" for value in map(_value, numbers)]
        test = f"{operator} {values[0]}" if operator else f"{negation}IN ({', '.join(values)})"
        return f"FLOOR({column} * 255) {test} " if is_eps else f"{column} {test} "

    return _PIECE.sub(rewritten, sql)


def _value(text: str) -> float:
    value = 1.0
    for operator, digits in re.findall(rf"([*/]?)[^\d.*/]*({_DIGITS})", re.sub(r"(?i)float\d+", "", text).lower()):
        value = value * float(digits) if operator != "/" else value / (float(digits) or math.nan)
    if not math.isfinite(value * 255):
        raise InputError(f"the query failed: {text.strip()} is not a finite number")
    # The order of a product's factors can move its last bit off the level.
    level = round(value * 255) / 255
    return level if math.isclose(value, level, rel_tol=1e-12) else meant_level(value)
