"""What a paper's analyses make of a store: exhibits, verdicts on its claims, and what the data is not enough for."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import polars as pl

from sweep.analyses.exhibit import Exhibit

LEAST_IMAGES = 10


@dataclass(frozen=True)
class Missing:
    title: str
    advice: str


@dataclass(frozen=True)
class Claim:
    text: str  # with the rule that decides it
    paper: str
    images: int = 0  # the fewest images behind any of its numbers
    holds: bool | None = None
    numbers: str = ""

    @property
    def verdict(self) -> str:
        if self.holds is None or self.images < LEAST_IMAGES:
            return "too little data"
        return "held" if self.holds else "not held"


Findings = Iterator[Exhibit | Missing | Claim]


def only_exhibits(findings: Iterable[Exhibit | Missing | Claim]) -> Iterator[Exhibit]:
    """Gives the tables and figures, without the numbers that they have in the paper."""
    for each in findings:
        if isinstance(each, Exhibit):
            title = re.sub(r"^(Table|Figure|Section)s? [A-Z\d.]*\d[.:] ", "", each.title)
            yield replace(each, title=title[0].upper() + title[1:])


def as_exhibits(findings: Iterable[Exhibit | Missing | Claim], citation: str) -> Iterator[Exhibit]:
    """Gives the verdicts on a paper's claims, then its tables and figures, and last what the store lacks."""
    found = list(findings)
    claims = [
        (each.text, each.verdict, each.images, each.numbers or None, each.paper)
        for each in found
        if isinstance(each, Claim)
    ]
    missing = [(each.title, each.advice) for each in found if isinstance(each, Missing)]
    caption = (
        f"The main claims of {citation}, each with the rule that decides it here. A verdict needs {LEAST_IMAGES} "
        "images an attack, and is not a test of significance."
    )
    columns = "claim", "verdict", "images", "this_run", "paper"
    table = pl.DataFrame(claims, columns, orient="row", infer_schema_length=None)
    yield Exhibit("claims", "The paper's claims against this run", caption, table, is_open=True)
    yield from (each for each in found if isinstance(each, Exhibit))
    if missing:
        table = pl.DataFrame(missing, ["absent", "what_to_add_to_the_job"], orient="row")
        yield Exhibit("absent", "What the store lacks data for", "A rerun computes only what is new.", table)


def for_each_attack(text: str, paper: str, table: pl.DataFrame, holds: pl.Expr, numbers: str) -> Iterator[Claim]:
    """`table` has a row for each series, with `images`. `numbers` is a format of its columns."""
    if table.is_empty():
        yield Claim(text, paper)
    for row in table.with_columns(holds=holds).iter_rows(named=True):
        known = row["holds"] is not None
        yield Claim(
            text, paper, row["images"], row["holds"], f"{row['series']}: {numbers.format(**row) if known else '–'}"
        )


def beside_paper(table: pl.DataFrame, paper: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """The paper's columns appear where they apply to any row."""
    joined = table.join(paper, keys, "left", maintain_order="left")
    return joined.drop(name for name in paper.columns if name not in keys and joined[name].is_null().all())
