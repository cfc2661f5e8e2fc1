"""Paper 2's jobs, statistics and report."""

import importlib
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sweep
from sweep import InputError
from sweep.analyses import inference
from sweep.analyses.report import write_report
from sweep.cli.jobs import plan_jobs
from sweep.job.load import load_job
from sweep.models.zoo import ZOO
from sweep.planning.plan import bounds_without_images, plan_job
from sweep.planning.study import Study
from tests import nets
from tests.product.jobs import NETS, labels_by, run, toy_images


def tiny_job(folder, dataset, classes):
    network = nets.convnet(classes=classes)
    for name, seed in ((dataset, classes), (f"{dataset}-train", 100)):
        images = toy_images(4, seed)
        np.savez(folder / name, images=images, labels=labels_by(images, network))
    models = [
        {"name": f"net{depth}", "factory": f"{NETS}:convnet", "args": {"classes": classes, "scale": depth}}
        | {"family": "toy", "depth": depth, "group": group}
        for depth, group in ((1, "light"), (2, "middle"), (3, "heavy"))
    ]
    return {
        "name": dataset,
        "repeats": 2,
        "images": {"path": folder / f"{dataset}.npz"},
        "train_images": {"path": folder / f"{dataset}-train.npz"},
        "models": [model | {"backend": "torch"} for model in models],
        "attacks": [{"name": name, "max_queries": 40} for name in ("simba", "hopskipjump", "boundary", "mga")],
        "defenses": [{"name": name} for name in ("bit_squeeze", "median", "jpeg")]
        + [{"name": "adversarial_training", "epochs": 1, "rate": 1e-5, "attacks": "simba", "adaptive": [False, True]}],
    }


@pytest.mark.slow
def test_a_tiny_run_has_every_table_and_figure(tmp_path, out, monkeypatch):
    monkeypatch.setattr("sweep.analyses.paper1.exhibits", lambda store: ())
    first, second = tiny_job(tmp_path, "many", 8), tiny_job(tmp_path, "few", 3)
    study = Study(load_job(first))
    plan = plan_job(study, out)
    assert bounds_without_images(study.job, 4)[0] == len(plan.missing) == 4 * 2 * 3 * (4 * 4 + 2)
    assert not run(first, out).failed + run(second | {"defenses": [], "repeats": 1}, out).failed

    page = write_report(store := sweep.open(out), papers=[2]).read_text()
    titles = re.findall(r"<h3>((?:Table|Figure) \w+)\.", page)
    expected = [f"Table {each}" for each in ("I", "II", "III", "IV")] + [
        f"Figure {each}" for each in [*"12345678", "9a", "9b"]
    ]
    assert sorted(titles) == sorted(expected) and "lacks data" not in page

    def table(name):
        return pl.read_csv(out / f"report/tables/paper2_{name}.csv")

    assert all(len(table(name)) for name in ("adversarial_training", "learning_curves", "paired_comparisons", "claims"))
    assert set(table("rank_correlations")["against"]) == {"depth"}
    rows = store.results.filter(dataset="many", attack="simba").collect()
    noise = rows.filter(defense="none", model="net2").group_by("image").agg(pl.mean("noise_rate"))["noise_rate"]
    shown = table("figure_1").filter(series="simba", model="net2").row(0, named=True)
    assert (shown["noise"], shown["noise_high"]) == pytest.approx(
        (noise.mean(), stats.ttest_1samp(noise, 0).confidence_interval().high)
    )
    won = rows.filter("success", defense="none")["attack_id"].implode()
    survive = rows.filter(pl.col("attack_id").is_in(won), defense="jpeg")["success"].mean()
    assert table("figure_8_numbers").filter(series="simba", defense="jpeg quality=75")["success_rate"].item() == survive


def test_jobs_that_share_a_model_keep_their_own_groups(job, out):
    run(job | {"name": "grouped", "models": [job["models"][0] | {"group": "light"}]}, out)
    run(job, out)
    groups = [sweep.open(out, name).models.collect()["group"].item() for name in ("grouped", "job", None)]
    assert groups == ["light", None, "light"]


@pytest.mark.parametrize(
    ("name", "cells", "dataset"),
    [
        ("paper1", 12 * 100 * 2, "image-net.org"),
        ("paper2-complexity", 12 * 1000 * 4 * 10, "image-net.org"),
        ("paper2-diversity", 8 * 1000 * 3, "image-net.org"),
        ("paper2-defenses", 12 * 1000 * (3 * 4 + 2), "image-net.org"),
        ("paper2-cifar10", 18 * 1000 * 3 * 4, "CIFAR-10: .*cs.toronto.edu"),
        ("paper2-cifar100", 18 * 1000 * 3 * 4, "CIFAR-100: .*cs.toronto.edu"),
        ("paper2-small", 20 * (18 * 4 + 3 * 2), "CIFAR-10: .*cs.toronto.edu"),
    ],
)
def test_a_bundled_job_states_its_size_and_where_its_dataset_is_to_be_had(name, cells, dataset, out, capsys):
    plan_jobs([name], str(out), [], with_estimate=False)
    assert re.search(f"at most {cells:,} cells.*queries: at most.*{dataset}", capsys.readouterr().out, re.DOTALL)
    with pytest.raises(InputError, match=f"{dataset}.*--set images.path"):
        sweep.run(name, out)


def test_planning_downloads_nothing(job, out, monkeypatch):
    # timm takes the downloader by name when it is imported, which an earlier test may not have done.
    importlib.import_module("timm")
    monkeypatch.setenv("TORCH_HOME", str(out))
    monkeypatch.delattr("torch.hub.download_url_to_file")
    study = Study(load_job(job | {"models": [{"name": "shufflenet_v2", "size": 32}]}), download=False)
    assert len(plan_job(study, out).missing) == 6 and "not downloaded" in study.axes.models[0].pending


def test_mgas_surrogates_are_three_from_other_families():
    for choice in load_job("paper2-complexity").attacks[3:]:
        families = {ZOO[name].family for name in choice.settings.helpers}
        assert len(families) == 3 and families.isdisjoint(ZOO[name].family for name in choice.models)


@given(st.integers(0, 999), st.integers(3, 30))
def test_paired_comparisons_match_scipy(seed, images):
    matrix = np.random.default_rng(seed).normal(size=(images + 1, 3))
    matrix[0] = np.nan, np.nan, 1
    pairs = list(inference.paired_differences(matrix))
    for pair in pairs:
        test = stats.ttest_rel(matrix[1:, pair.second], matrix[1:, pair.first])
        assert (pair.low, pair.high, pair.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
    assert [pair.images for pair in pairs] == [images] * 3


def test_holm_and_spearman_on_worked_examples():
    assert inference.holm(np.array([0.04, 0.01, 0.03, 0.005])) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    depths, noise = np.array([18, 34, 50, 101]), np.random.default_rng(0).normal(size=(50, 4))
    clear, unclear = inference.rank_correlation(noise + depths, depths), inference.rank_correlation(noise, depths)
    assert (clear.rho, clear.low, clear.high, clear.p) == pytest.approx((1, 1, 1, 2 / 24))
    assert unclear.rho == pytest.approx(stats.spearmanr(noise.mean(axis=0), depths).statistic)
    assert unclear.low < 0 < unclear.high


def test_repeats_of_an_image_do_not_narrow_an_interval():
    rows = pl.DataFrame({"image_id": list("abcd"), "value": [1.0, 2, 3, 5], "success": [True, True, True, False]})
    rows = rows.with_columns(status=pl.lit("ok"), model=1)
    once, tenfold = (inference.estimates(pl.concat([rows] * n), ["model"], x=pl.col("value")) for n in (1, 10))
    assert once.drop("attacked", "successes").row(0) == pytest.approx(tenfold.drop("attacked", "successes").row(0))
