import csv
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from sweep.analyses.paper1.transfer import _outcomes
from sweep.analyses.pictures import Picture, mosaic, pictures
from sweep.analyses.rates import wilson
from sweep.analyses.report import write_report
from tests.product.jobs import run, toy_images, undefended

AWKWARD = "=1+1 <script>$a_b%&"


@given(st.integers(1, 500).flatmap(lambda total: st.tuples(st.integers(0, total), st.just(total))))
def test_intervals_match_scipy(counts):
    successes, total = counts
    low, high = wilson(pl.lit(successes / total), pl.lit(float(total)))
    expected = binomtest(successes, total).proportion_ci(method="wilson")
    assert pl.select(low=low, high=high).row(0) == pytest.approx(tuple(expected), abs=1e-9)


def test_the_report_is_offline_complete_and_keeps_text_as_text(job, out):
    np.savez(job["images"]["path"], images=toy_images(6)[[0, 1, 2, 3, 4, 5, 5]])
    job["models"][0]["name"] = AWKWARD
    job["attacks"].append({"name": "ea", "eps": "32/255", "max_queries": 400})
    job["defenses"] = [{"name": "jpeg"}]
    store = run(job, out).store
    page, folder = write_report(store).read_text(), out / "report"

    assert page.count("<script") == 1 and "&lt;script&gt;" in page
    links = re.findall(r'(?:href|src)="(?!data:|#)([^"]*)"', page)
    assert len(links) > 15 and all((folder / link).stat().st_size for link in links)
    for kind, suffixes in (("tables", {".csv", ".tex"}), ("figures", {".png", ".pdf"})):
        stems = {file.stem for file in (folder / kind).iterdir()}
        assert {file.name for file in (folder / kind).iterdir()} == {a + b for a in stems for b in suffixes}
    assert re.search("<h3>(.*)</h3>", page)[1] == "Accuracy, clean and under attack"
    assert "Figure A2" not in page and "<h2>Paper" not in page
    assert "clean prediction serves as the label" in page and "merged" in page
    assert r"\textless{}script\textgreater{}\$a\_b\%\&" in (folder / "tables/success.tex").read_text()

    rows = undefended(store.results.collect())
    for line in csv.DictReader((folder / "tables/success.csv").read_text().splitlines()):
        own = rows.filter(pl.col("attack") == line["attack"].split()[0])
        assert line["model"] == f"'{AWKWARD}"
        assert (int(line["attacked"]), int(line["successes"])) == (6, own["success"].sum())
    for file in (folder / "tables").glob("*.csv"):
        header = file.read_text().partition("\n")[0]
        assert "success_rate" in header or not re.search("queries|l2|noise", header), file.name


@pytest.mark.parametrize(("bands", "drawn"), [(1, [0] * 3), (2, [0] * 3), (4, [0, 1, 2]), (13, [0, 1, 2])])
def test_an_image_is_drawn_whatever_its_bands(bands, drawn):
    image = np.random.default_rng(0).integers(0, 256, (5, 5, bands), dtype=np.uint8)
    assert (mosaic([image], 1)[:5, :5] == image[..., drawn]).all()
    shown = pictures([[Picture(image)]]).axes[0].images[0].get_array()
    assert (np.atleast_3d(shown) == image[..., drawn]).all()


def test_an_observers_own_mistakes_are_no_transfer():
    answers = [(0, 0)] * 27 + [(0, 1)] + [(2, 2)] * 6 + [(1, 1)] * 3
    views = pl.DataFrame(answers, ["clean_predicted", "predicted"], orient="row").with_row_index("attack_id")
    (row,) = _outcomes(views.with_columns(label=0, target=1, label_change=0.0, series=0), "series").to_dicts()
    assert (row["trials"], row["wrong_when_clean"], row["target_rate"], row["other_rate"]) == (28, 9, 1 / 28, 0)
    assert (row["all_trials_target_rate"], row["all_trials_other_rate"]) == (4 / 37, 6 / 37)


def test_a_store_in_which_nothing_was_attacked_still_has_a_report(job, out):
    job["images"]["classes"] = job["attacks"][0]["target"] = int(np.load(job["images"]["path"])["labels"][0])
    assert "100.0%" in write_report(run(job, out).store).read_text()


def test_distance_against_queries_agrees_with_the_traces(job, out):
    job["attacks"] = [
        {"name": "hopskipjump", "max_queries": 400},
        {"name": "square", "eps": "8/255", "max_queries": 100},
    ]
    store = run(job, out).store
    write_report(store, l2=0.9)
    rows, traces = store.results.collect(), store.traces.collect()

    def nearest(attack, budget):
        runs = rows.filter(pl.col("attack") == attack.split()[0])["attack_id"]
        known = traces.filter("met", pl.col("queries") <= budget)
        return np.array([min(known.filter(attack_id=run)["l2"], default=np.inf) for run in runs])

    def table(name):
        return pl.read_csv(out / f"report/tables/{name}.csv").iter_rows(named=True)

    for line in [*table("l2_by_queries"), *table("equal_budgets")]:
        distances = nearest(line["attack"], line["queries"])
        assert line["successes"] == np.isfinite(distances).sum()
        assert (line["median_l2"] or np.inf) == pytest.approx(np.median(distances))
    for line in table("success_within_l2"):
        assert line["successes"] == (nearest(line["attack"], line["queries"]) <= 0.9).sum()
    # Square's failures were stopped at 100, so nothing is known of it at 400.
    assert [(line["attack"][:3], line["queries"]) for line in table("equal_budgets")] == [
        ("hop", 100), ("hop", 400), ("squ", 100),
    ]  # fmt: skip
