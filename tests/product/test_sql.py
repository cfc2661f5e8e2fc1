"""A bound in SQL means the same however it is written."""

import operator

import polars as pl
import pytest

from sweep import InputError
from sweep.store.sql import with_meant_bounds
from tests.product.jobs import run
from tests.product.made_up import cell, store_of
from tests.product.test_commands import printed

# Each row's name is its number of levels. 0.031 is as release 0.1.0 stored and ran it.
ASKED = {2: 2 / 255, 7: 0.031, 8: 8 / 255, 12: 0.05, 16: 16 / 255}
EIGHT = (
    *("8/255", "8.0/255", "8 / 255.0", "(8.0/255)", "'8/255'", "CAST(8 AS DOUBLE)/255", "CAST(8.0/255 AS float8)"),
    *("8::float/255", "1.0/255*8", "0.031", ".0314", "0.0313725", "3.1E-2", repr(8 / 255)),
)
OPERATORS = {"=": "eq", "<>": "ne", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("store"), job=[cell(levels, eps=eps) for levels, eps in ASKED.items()])


def matching(store, condition):
    return [int(name) for name in store.query(f"SELECT image FROM results AS r WHERE {condition}")["image"]]


@pytest.mark.parametrize("sign", OPERATORS)
def test_every_level_compares_as_its_whole_number(sign):
    rows = pl.DataFrame({name: [level / 255 for level in range(256)] for name in ("eps", "linf")}).with_row_index()
    compare = getattr(operator, OPERATORS[sign])
    spellings = [(8, text) for text in EIGHT] + [(at, f"{at}.0/255") for at in range(1, 256, 7)]
    for (level, text), column in ((each, column) for each in spellings for column in ("eps", "linf")):
        tests = f"SELECT {column} {sign} {text} AS plain, {text}{sign}{column} AS mirrored FROM self"
        expected = [(compare(at, level), compare(level, at)) for at in range(256)]
        assert rows.sql(with_meant_bounds(tests, [])).rows() == expected, tests


@pytest.mark.parametrize(
    ("condition", "levels"),
    [
        ("eps = 0.05", [12]),
        ("eps = 12/255", [12]),
        ("r.eps = 0.047 AND NOT success", [12]),
        ('r."eps"=0.031', [8]),
        ("eps = 7/255", [7]),
        ("eps <= 12/255", [2, 7, 8, 12]),
        ("eps > 12/255", [16]),
        ("eps < 0.05", [2, 7, 8]),
        ("eps IN (2.0/255, 0.031, 0.05)", [2, 8, 12]),
        ("eps not in (8/255, 12/255)", [2, 7, 16]),
        ("eps BETWEEN 0.031 AND 12.0/255 AND label = 0", [8, 12]),
        ("eps NOT BETWEEN 2/255 AND 8/255", [12, 16]),
        ("linf <= 8.0/255 -- it's eps = 1", [2, 7, 8]),
        ("linf IN (0.031, 12/255)", [8, 12]),
        ("eps > 0.0312 AND eps < 0.032", [8]),
        ("ROUND(eps * 255) = 16", [16]),
        ("255 * eps > 15.5", [16]),
        ("eps = 4/255 + 4/255", [8]),
        ("1 - 0.94 < eps", [16]),
        ("linf < eps", [7, 12]),
        ("eps = (SELECT MAX(eps) FROM results)", [16]),
        ("image IN (SELECT image FROM results GROUP BY image HAVING MAX(eps) = 12.0/255)", [12]),
    ],
)
def test_conditions_do_what_is_meant(store, condition, levels):
    assert matching(store, condition) == levels


def test_a_jobs_own_number_finds_its_robust_accuracy(store):
    for condition in ("eps = 0.05", "eps >= 0.05 AND eps < 16/255", "eps BETWEEN 0.05 AND 0.06"):
        assert store.query(f"SELECT eps FROM robustness WHERE {condition}").rows() == [(12 / 255,)]


@pytest.mark.parametrize("shared", [[], [0.05]], ids=["distinct", "one number in both norms"])
def test_an_l2_bound_is_a_plain_number(tmp_path, shared):
    bounds = [("linf", 8 / 255), ("linf", 0.05), *(("l2", eps) for eps in (0.031, 36 / 255, 0.5, 0.501, 2.0, *shared))]
    store = store_of(tmp_path, job=[cell(at, norm=norm, eps=eps) for at, (norm, eps) in enumerate(bounds)])
    also = [7] * len(shared)
    for condition, rows in {
        "eps = 0.5": [4],
        "r.eps IN (36/255, 2)": [3, 6],
        "eps = 8/255": [0],
        "eps = 0.031": [0, 2],
        "eps = 12/255": [1],
        "eps = 0.05": [1, *also],
        "0.5 < eps": [5, 6],
        "NOT eps BETWEEN 0.032 AND 0.5": [0, 2, 5, 6],
        "norm = 'l2' AND l2 <= 36/255": [2, 3, *also],
        "image IN (SELECT image FROM results GROUP BY image HAVING MAX(eps) = 0.5)": [4],
    }.items():
        assert matching(store, condition) == rows, condition
    assert store.query("SELECT norm, eps FROM robustness WHERE eps = 0.5").rows() == [("l2", 0.5)]


def test_text_and_other_names_stay_as_they_are():
    sql = """SELECT 'it''s eps = 8/255', "eps = 0.031", steps = 0.031, eps_2 = 0.031 /* eps = 8/255 */ FROM t"""
    assert with_meant_bounds(sql, []) == sql


def test_a_bound_that_is_no_number_is_refused(store):
    with pytest.raises(InputError, match="8/0 is not a finite number"):
        matching(store, "eps = 8/0")


def test_export_reads_bounds_in_the_same_way(job, out, tmp_path):
    run(job | {"attacks": [{"name": "bim", "eps": ["2/255", 0.05]}]}, out)
    assert "6 images written" in printed("export", out, "--to", tmp_path / "png", "--where", "eps = 12.0/255")
