"""SQL on a store's tables, in which a bound can be written in any of its usual ways."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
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
_NAME = r"""(?:(?:\w+|"[^"]*")\.)?(?:(?:eps|linf|l2)\b|"(?:eps|linf|l2)")"""
_COLUMN = rf"(?>{_NAME}|(?:MIN|MAX)\s*\(\s*{_NAME}\s*\))(?!\s*(?:[+*%:.(]|-[^-]|/[^*]))"
_OPERATOR = r"<>|!=|<=|>=|==|=|<|>"
_ORDERS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}  # each with its mirror image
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
        asked = _asked_bounds(store) if "eps" in words else ([], [])
        return pl.SQLContext(tables).execute(with_meant_bounds(sql, *asked)).collect()
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n\nResolved plan")[0].strip()
        hint = f" (tables: {', '.join(views)})" if "relation" in reason else ""
        raise InputError(f"the query failed: {reason}{hint}") from None


def _asked_bounds(store: "Store") -> tuple[list[float], list[float]]:
    """Gives the jobs' values of `eps` in L∞, and those in L2."""
    both = pl.concat([each.select("norm", "eps") for each in (store.cells, store.all_results)])
    bounds = both.drop_nulls("eps").unique().collect()
    return bounds.remove(norm="l2")["eps"].to_list(), bounds.filter(norm="l2")["eps"].to_list()


def with_meant_bounds(sql: str, linf: Collection[float], l2: Collection[float] = ()) -> str:
    """Rewrites each comparison of `eps`, `linf` or `l2` with a number: as 8-bit levels in L∞, and as it is in L2.

    Polars cuts 8.0/255 to seven decimals, and a job's 0.05 runs as 12/255. `linf` and `l2` list the jobs' `eps`.
    """
    in_both = set(l2) & {*linf, *(whole_levels(each) / 255 for each in linf)}

    def rewritten(piece: re.Match[str]) -> str:
        if not (column := piece["column"] or piece["second"]):
            return piece[0]
        name = re.findall(r"\w+", column)[-1].lower()
        plain, in_levels = _comparison(piece, _value, _value), _comparison(piece, _level, _level)
        if name != "eps":
            return f"{column} {plain if name == 'l2' else in_levels} "

        def limit(text: str, *, upper: bool) -> float:
            """The least or the largest `eps` that runs as the bound which the text names."""
            levels = whole_levels(value := _level(text))
            # A number that is nobody's bound, as in `eps < 0.035`, is only a threshold.
            if value != levels / 255 and value not in linf:
                return value
            return math.nextafter((levels + 1) / 255, 0) if upper else levels / 255

        if piece["low"] or (piece["operator"] or piece["mirrored"]) in _ORDERS:
            in_linf = f"{column} {_comparison(piece, partial(limit, upper=False), partial(limit, upper=True))}"
        else:
            in_linf = f"FLOOR({column} * 255) {_comparison(piece, _count_levels, _count_levels)}"
        if not l2:
            return f"{in_linf} "
        # A subquery or a group may lack `norm`, so the value tells the norm wherever it can.
        if in_both and "(" not in column:
            is_l2 = f"{''.join(column.rpartition('.')[:2])}norm = 'l2'"
        else:
            is_l2 = f"{column} IN ({', '.join(f'{each:.17e}' for each in l2)})"
        return f"(CASE WHEN {is_l2} THEN {column} {plain} ELSE {in_linf} END) "

    return _PIECE.sub(rewritten, sql)


def _comparison(piece: re.Match[str], lower: Callable[[str], float], upper: Callable[[str], float]) -> str:
    """Writes what follows a comparison's column. A number is read as the `lower` or `upper` end of what it means."""
    negation, operator = piece["not"] or "", piece["operator"]
    if piece["low"]:
        return f"{negation}BETWEEN {lower(piece['low']):.17e} AND {upper(piece['high']):.17e}"
    if piece["list"]:
        return f"{negation}IN ({', '.join(f'{lower(each):.17e}' for each in piece['list'].split(','))})"
    operator = operator or _ORDERS.get(piece["mirrored"], piece["mirrored"])
    return f"{operator} {(upper if operator in ('<=', '>') else lower)(piece['number'] or piece['first']):.17e}"


def _count_levels(text: str) -> int:
    return whole_levels(_level(text))


def _level(text: str) -> float:
    return meant_level(_value(text))


def _value(text: str) -> float:
    value = 1.0
    for operator, digits in re.findall(rf"([*/]?)[^\d.*/]*({_DIGITS})", re.sub(r"(?i)float\d+", "", text).lower()):
        value = value * float(digits) if operator != "/" else value / (float(digits) or math.nan)
    if not math.isfinite(value * 255):
        raise InputError(f"the query failed: {text.strip()} is not a finite number")
    # The order of a product's factors can move its last bit off the level.
    level = round(value * 255) / 255
    return level if math.isclose(value, level, rel_tol=1e-12) else value
