"""Probes as cells, and the report that is made of them."""

import re

import numpy as np
import polars as pl
import pytest
import scipy.signal
import torch

import sweep
from sweep import InputError
from sweep.analyses.paper1 import published, spectra
from sweep.analyses.report import write_report
from sweep.engine import worker
from sweep.engine.batcher import Batcher
from sweep.job.load import load_job
from sweep.models.architecture import Architecture
from sweep.models.zoo import ZOO
from sweep.planning.plan import plan_job
from sweep.planning.study import Study
from sweep.probes import PROBES
from sweep.store.parts import scan
from tests import nets
from tests.product.jobs import NETS, results_of, run, toy_images

TABLES = "1 2 3 4 5 6 7 A1 A2 A3"
FIGURES = "1 2 3 4 5 6 7 A1 A2 A3 A4 A5 A6"


@pytest.fixture
def probed(job):
    job["models"] = [
        {"name": "toy", "factory": f"{NETS}:convnet", "args": {"scale": 10}},
        {"name": "other", "factory": f"{NETS}:convnet", "args": {"scale": 3}, "size": 16, "helper": True},
    ]
    job["attacks"] = [{"name": "bim", "eps": "32/255"}, {"name": "square", "eps": "6/255", "max_queries": 60}]
    job["probes"] = [{"name": name} for name in PROBES]
    return job


def passes(out):
    return scan(sweep.open(out).layout, "probe_parts").collect()["passes"].sum()


def test_probes_join_a_finished_store_and_run_once(probed, out, monkeypatch):
    before = results_of(probed | {"probes": []}, out)
    planned = plan_job(Study(load_job(probed)), out).probes
    monkeypatch.delattr(Batcher, "run")
    summary = run(probed, out)
    assert summary.store.all_results.collect().sort("task_id").equals(before.sort("task_id"))
    assert (summary.failed, summary.probe_cells_computed) == (0, len(planned.cells))
    assert planned.settled and passes(out) == planned.missing["passes"].sum()
    assert run(probed, out).probe_cells_computed == 0 and passes(out) == planned.missing["passes"].sum()

    won, store = before.filter("success"), sweep.open(out)
    assert 6 < len(won) < 12
    assert set(store.shuffle.collect()["attack_id"]) == set(won["attack_id"])
    assert store.boost.collect()["image"].n_unique() == 4
    assert store.query("SELECT DISTINCT observer FROM transfer").rows() == [("other",)]
    # A factor of 1 gives the adversarial image, which the judge has seen.
    same = store.boost.filter(factor=1.0, control=False, tile=0, observer="toy").collect().join(won, "attack_id")
    assert same["p_label"].to_list() == pytest.approx(same["p_label_right"].to_list(), abs=1e-5)


def test_a_baseline_is_shared_and_on_chooses_the_images(probed, out):
    for attack in probed["attacks"]:
        attack["target"] = "random"
    probed["attacks"][1] |= {"eps": "24/255", "max_queries": 100}
    for on in ("common-success", "success", "all"):
        probed["probes"] = [{"name": "shuffle", "on": on}]
        store = run(probed, out).store
        rows = store.results.collect()
        tests = {
            "all": pl.lit(True),
            "success": pl.col("success"),
            "common-success": pl.col("success").all().over("image"),
        }
        expected = rows.filter(tests[on])
        assert len(expected) and set(store.shuffle.collect()["attack_id"]) == set(expected["attack_id"])
        assert passes(out) == len(store.shuffle.collect()) // len(expected) * (
            len(expected) + expected["image"].n_unique()
        )
    assert rows["success"].sum() < len(rows)


def test_an_interrupted_probe_resumes_and_shows_nothing_half_done(probed, out, tmp_path, monkeypatch):
    probed["probes"] = [{"name": "heatmap", "stride": 1}]
    calls, measure = iter(range(7)), worker.measure

    def failing(*arguments):
        return measure(*arguments) if next(calls, None) is not None else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(worker, "measure", failing)
        broken = run(probed, out)
    assert broken.failed and set(broken.store.heatmap.collect().group_by("probe_id").len()["len"]) <= {144}
    assert set(broken.store.errors.collect()["stage"]) == {"probe"}
    resumed, unbroken = run(probed, out), run(probed, tmp_path / "unbroken")
    assert passes(out) == passes(tmp_path / "unbroken") and resumed.store.errors.collect().is_empty()
    first, second = (each.store.heatmap.collect().sort("probe_id", "y", "x") for each in (resumed, unbroken))
    assert first.equals(second)


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ({"name": "shufle"}, "nearest is 'shuffle'"),
        ({"name": "patch", "tiles": [4, 99]}, "tiles: each must be from 1 to 12"),
        ({"name": "patch", "observers": "other"}, "only the attacked model"),
        ({"name": "transfer", "on": "common"}, "nearest is 'common-success'"),
    ],
)
def test_a_bad_probe_is_refused_before_any_attack(probed, out, probe, message):
    with pytest.raises(InputError, match=message):
        run(probed | {"probes": [probe]}, out)
    assert not out.exists()


@pytest.fixture
def stand_ins(monkeypatch, tmp_path):
    """Tiny networks under the names of paper 1's models, with BagNet's geometry for BagNet."""

    def bagnet(classes):
        layers = torch.nn.Conv2d(3, 8, 17, 8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
        return torch.nn.Sequential(*layers, torch.nn.Linear(8, classes))

    def convnet(classes):
        return nets.convnet(classes=classes, seed=len(built), scale=10)

    built = []
    for name in load_job("paper1").file.models:
        build = bagnet if name.name == "bagnet17" else convnet
        torch.manual_seed(0)
        torch.save(build(1000).state_dict(), tmp_path / f"{name.name}.pt")
        monkeypatch.setitem(ZOO, name.name, Architecture(build, "toy", 2))
        built.append(f"models.{name.name}.weights={tmp_path}/{name.name}.pt")
    return built


def test_the_plan_of_paper1_is_the_papers_grid(stand_ins, tmp_path, out):
    labels = np.repeat([*published.PAIRS, 0], 12)
    np.savez(tmp_path / "set.npz", images=toy_images(len(labels)), labels=labels)
    plan = plan_job(Study(load_job("paper1", [f"images.path={tmp_path}/set.npz", *stand_ins])), out)
    assert dict(plan.grid.cells.select("label", "target").unique().iter_rows()) == published.PAIRS
    assert (len(plan.missing), plan.query_bound) == (12 * 100 * 2, 1200 * (1 + 103_000 * 50 + 5))
    by_probe = dict(plan.probes.cells["probe"].value_counts().iter_rows())
    assert (by_probe["shuffle"], by_probe["transfer"], by_probe["texture"]) == (2000, 2000 * 9 + 600 * 2, 40)


@pytest.mark.slow
def test_a_tiny_run_has_every_table_and_figure(stand_ins, tmp_path, out):
    np.savez(tmp_path / "set.npz", images=np.random.default_rng(0).integers(0, 256, (3, 24, 24, 3), dtype=np.uint8))
    job = {
        "images": {"path": tmp_path / "set.npz", "size": 24},
        "models": [{"name": name, "weights": tmp_path / f"{name}.pt"} for name in published.TEXTURE_TRIO]
        + [{"name": "densenet121", "weights": tmp_path / "densenet121.pt"}],
        "attacks": [
            {"name": "ea", "max_queries": 100},
            {"name": "bim", "eps": "64/255", "target": "random", "steps": 20},
        ],
        "probes": [{"name": name, "on": "all", **({"factors": 3} if name == "boost" else {})} for name in PROBES],
    }
    job["attacks"][0] |= {"eps": "128/255", "max_queries": 1500, "models": "resnet50"}
    summary = run(job, out)
    assert not summary.failed
    page = write_report(summary.store, papers=[1]).read_text().split("<h2>Paper ")[1].split("<h2>")[0]
    titles = re.findall(r"<h3>((?:Table|Figure) A?\d|Section 5\.1)\.", page)
    expected = [f"Table {each}" for each in TABLES.split()] + [f"Figure {each}" for each in FIGURES.split()]
    assert sorted(titles) == sorted([*expected, "Section 5.1"]) and "lacks data" not in page
    for name in (
        "transfer_matrix",
        "figure_2_histograms",
        *(f"figure_{each}_mean" for each in ("1", "3", "4", "5", "7", "a6")),
    ):
        assert (out / f"report/figures/paper1_{name}.pdf").stat().st_size
    claims = pl.read_csv(out / "report/tables/paper1_claims.csv")
    assert set(claims.filter(pl.col("images") < 10)["verdict"]) == {"too little data"}

    # Table 5, worked out again for one model.
    views = summary.store.activations.filter(model="resnet50", observer="resnet50", attack="bim").collect()
    rose = [
        (np.array(row["units"]) > row["clean_units"])[np.array(row["label_weights"]) < 0].mean()
        for row in views.iter_rows(named=True)
    ]
    table = pl.read_csv(out / "report/tables/paper1_table_5.csv").filter(
        pl.col("series").str.starts_with("bim"), model="resnet50", weight="negative"
    )
    assert table.select("rose_rate", "paper_rose_rate").row(0) == pytest.approx((np.mean(rose), 0.6611))


def test_an_absent_table_says_what_to_add(job, out):
    write_report(run(job, out).store, papers=[1])
    advice = " ".join(pl.read_csv(out / "report/tables/paper1_absent.csv")["what_to_add_to_the_job"])
    assert all(f'name = "{name}"' in advice for name in PROBES if name != "plane") and "`target`" in advice


@pytest.mark.parametrize("shape", [(8, 8), (9, 14)])
def test_autocorrelation_matches_scipys_direct_one(shape):
    plane = np.random.default_rng(0).normal(size=shape)
    expected = scipy.signal.correlate2d(plane, plane, mode="same", boundary="symm")
    np.testing.assert_allclose(spectra.autocorrelation(plane), expected, atol=1e-9)


def test_white_and_smooth_noise_get_their_closed_form_numbers():
    white = np.random.default_rng(0).integers(-4, 5, (128, 128, 3))
    flat, doubled = spectra.profile(white), spectra.profile(white[:, ::2].repeat(2, axis=1))
    assert (flat.unchanged, flat.low_power, flat.correlation[1]) == pytest.approx((1 / 9, 1, 0), abs=0.03)
    assert flat.power[4:] == pytest.approx(1, abs=0.2)
    assert doubled.correlation[:3] == pytest.approx([1, 0.5, 0], abs=0.03) and doubled.low_power > 1.6
