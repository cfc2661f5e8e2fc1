"""Robust accuracy is right, or missing with a reason."""

import itertools
import math
import subprocess
import sys
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import sweep
from sweep.analyses import rates, robust_accuracy
from sweep.analyses.cautions import cautions
from sweep.analyses.labels import labelled
from sweep.analyses.paper2 import hardening
from sweep.analyses.paper2.evidence import Evidence
from sweep.store.clean import clean_answers
from sweep.store.robustness import given_labels
from tests.product.jobs import run, write_job
from tests.product.made_up import CLASSES, cell, fooled, random_cells, store_of
from tests.product.test_commands import printed

MODELS = [f"m{number}" for number in range(60)]
BOUNDS = 2, 7, 8, 12, 0.03, 0.5, 0.501


def figures(store, *columns):
    rows = store.robustness.collect().iter_rows(named=True)
    return {(row["model"], row["defense"], bound_of(row)): tuple(row[name] for name in columns) for row in rows}


def bound_of(row):
    """An L∞ bound is an int of levels, and an L2 bound a float."""
    return row["eps"] if row["norm"] == "l2" else round(row["eps"] * 255)


def plain_loop(cells, bound):
    """Images, clean, robust, at most and left by oblivious attacks, of one defended model's cells."""
    in_l2 = isinstance(bound, float)

    def is_wrong(row):
        return row["status"] == "ok" and row["predicted"] != row["label"] and row["p_label"] < 0.59

    def aims(row):
        own = (row["eps"] or 0) if in_l2 else math.floor((row["eps"] or 0) * 255)
        return row["target"] is None and not row["tau"] and (row["norm"] == "l2") == in_l2 and own >= bound

    def is_within(row):
        return (row["l2"] if in_l2 else round(row["linf"] * 255)) <= bound

    images, clean, robust, left, by_ensemble, behind = {row["image"] for row in cells}, 0, [], [], [], set()
    for image in images:
        own = [row for row in cells if row["image"] == image]
        if own[0]["clean_predicted"] != own[0]["label"]:
            continue
        clean += 1
        breaking = [row for row in own if is_wrong(row) and is_within(row)]
        vain = [row for row in own if aims(row) and row["status"] == "ok" and row["queries"] and not is_wrong(row)]
        knowing = [row for row in vain if row["adaptive"] or row["defense"] == "none"]
        behind |= {row["attack"] for row in knowing + breaking}
        if not breaking:
            robust.append(bool(knowing))
            by_ensemble.append(any((row["attack"], row["stop_reason"]) == ("cascade", "steps") for row in knowing))
        if all(row["adaptive"] for row in breaking):
            stopped = [row for row in own if aims(row) and row["status"] == "misclassified"]
            left.append(any(not row["adaptive"] for row in vain + stopped))
    figure = (len(robust), not (all(by_ensemble) and "cascade" in behind)) if all(robust) else (None, None)
    oblivious = len(left) if all(left) and cells[0]["defense"] != "none" else None
    return len(images), clean, *figure, oblivious, sorted(behind)


@pytest.mark.parametrize("seed", range(4))
def test_random_stores_agree_with_a_plain_loop(seed, tmp_path):
    cells, defended = random_cells(seed, MODELS), defaultdict(list)
    for row in cells:
        defended[row["model"], row["defense"]].append(row)
    store = store_of(tmp_path / "all", job=cells)
    found = figures(store, "images", "clean", "robust", "at_most", "left_by_oblivious", "attacks")
    assert found == {(*key, bound): plain_loop(own, bound) for key, own in defended.items() for bound in BOUNDS}
    table = store.robustness.collect()
    assert (table["robust"].is_null() == table["reason"].is_not_null()).all()
    assert table["reason"].n_unique() == 7 and table["robust"].n_unique() >= 6 and table["at_most"].n_unique() == 3

    robust = {key: row[2] for key, row in found.items() if row[2] is not None}
    assert {type(bound) for *_, bound in robust} == {int, float}
    for (model, defense, bound), figure in robust.items():
        wider = [each for each in BOUNDS if type(each) is type(bound) and each > bound]
        assert all(robust.get((model, defense, each), 0) <= figure for each in wider)
    for model, bound in itertools.product(MODELS, BOUNDS):
        assert found[model, "identity", bound][:4] == found[model, "none", bound][:4]

    fewer = figures(store_of(tmp_path / "fewer", job=[row for row in cells if row["attack"] != "square"]), "robust")
    changes = [robust[key] - before for key, (before,) in fewer.items() if before is not None]
    assert max(changes) == 0 > min(changes)

    # A short list says nothing of unfinished cells, so it may give fewer figures but no others. None has L2.
    cells = [row for row in cells if row["norm"] != "l2"]
    found = figures(store_of(tmp_path / "linf", job=cells), "images", "clean", "robust")
    short = figures(store_of(tmp_path / "short", short=True, job=cells), "images", "clean", "robust", "reason")
    unfinished = {row["model"] for row in cells if not row["status"]}
    assert len(short) > 0.95 * len(found)
    for key, (*counts, reason) in short.items():
        assert (counts[2] is None) == bool(reason)
        assert all(
            own == true or (own is None and key[0] in unfinished) for own, true in zip(counts, found[key], strict=False)
        )


def test_each_missing_figure_has_its_reason(out):
    cases = {
        "no attack within this bound": [{"eps": None, "attack": "simba", "linf": 0.5, **fooled(0)}],
        "only targeted attacks, or ones with tau": [{"target": 1}, {"tau": 0.9}],
        "unfinished cells": [{"status": None}, {"eps": 4 / 255}],
        "some images were not searched within this bound": [
            {"eps": 16 / 255, **fooled(0)},
            {"attack": "square", "stop_reason": "goal"},
            {"attack": "transfer", "queries": 0},
        ],
        "its answers vary from one try to the next": [{"repeatable": False}],
    }
    cells = [cell(0, model=reason, **facts) for reason, rows in cases.items() for facts in rows]
    found = figures(
        store_of(out, job=[*cells, cell(0), cell(0, defense="jpeg")]), "robust", "reason", "left_by_oblivious"
    )
    assert [found[reason, "none", 8] for reason in cases] == [(None, reason, None) for reason in cases]
    assert found["m", "jpeg", 8] == (None, "no attack within this bound knew of the defense", 1)
    assert found["m", "none", 4] == (1, None, None)


def test_an_image_that_an_attack_passed_over_is_not_broken(out):
    passed = {"success": None, "predicted": None, "linf": None}
    cells = [
        cell(0),
        cell(0, target=0, status="is_target", **passed),
        cell(1, status="misclassified", clean_predicted=0, **passed),
        cell(0, defense="jpeg"),
        cell(1, defense="jpeg", status="misclassified", **passed),
        *(cell(image, defense="jpeg", adaptive=True) for image in (0, 1)),
    ]
    found = figures(store_of(out, job=cells), "clean", "robust", "left_by_oblivious")
    assert found == {("m", "none", 8): (1, 1, None), ("m", "jpeg", 8): (2, 2, 2)}


def test_clean_accuracy_is_right_when_only_the_misclassified_cells_are_done(out):
    wrong = {"status": "misclassified", "clean_predicted": 3, "success": None}
    store = store_of(out, job=[cell(image, **(wrong if image < 2 else {"status": None})) for image in range(8)])
    assert figures(store, "images", "clean", "robust", "reason") == {("m", "none", 8): (8, 6, None, "unfinished cells")}
    assert rates.clean_accuracy(clean_answers(store), given_labels(store).collect())["accuracy_rate"].item() == 0.75


def test_an_image_without_a_prediction_leaves_no_figure(out):
    store = store_of(out, job=[cell(0), cell(1, status=None, clean_predicted=None)])
    assert figures(store, "images", "clean", "robust") == {("m", "none", 8): (2, None, None)}


def test_jobs_keep_their_own_images_and_share_what_they_found(out):
    strong = [cell(image, attack="square", **fooled(image)) for image in (2, 3, 4)]
    store = store_of(out, weak=[cell(image) for image in range(4)], strong=strong)
    expected = [("strong", 3, 0, ["pgd", "square"]), ("weak", 4, 2, ["pgd", "square"])]
    for opened, rows in ((store, expected), (sweep.open(out, "weak"), expected[1:])):
        assert opened.query("SELECT job, images, robust, attacks FROM robustness").rows() == rows


def test_a_stored_tie_is_no_success(out):
    leads = [0, 4.9e-4, 5.1e-4]
    store = store_of(
        out, job=[cell(at, **fooled(at) | {"p_label": 0.6 / math.exp(lead)}) for at, lead in enumerate(leads)]
    )
    assert store.results.collect()["success"].to_list() == [False, False, True]
    assert figures(store, "robust") == {("m", "none", 8): (2,)}


def test_bounds_are_counted_and_labelled_as_they_were_used(out):
    store = store_of(out, job=[cell(0, eps=eps) for eps in (0.031, 0.05, 12 / 255)])
    assert store.robustness.collect()["eps"].to_list() == [7 / 255, 12 / 255]
    assert labelled(store.results.collect())["attack"].to_list() == [
        "pgd eps=7/255",
        "pgd eps=12/255 (asked for as 0.05)",
        "pgd eps=12/255 (asked for as 12/255)",
    ]
    assert labelled(store.results.head(1).with_columns(eps=None).collect())["attack"].item() == "pgd eps=0.031"
    shown = next(robust_accuracy.exhibits(store, linf=0.031)).shown
    assert shown.select("bound", "robust").rows() == [(f"L∞ {levels}/255", "at most 100.0%") for levels in (7, 8, 12)]


def test_rows_without_a_norm_are_shown_with_theirs(out):
    minimisers = [("hopskipjump", '{"norm":"linf"}'), ("boundary", "{}")]
    cells = [cell(0, eps=None, attack=name, attack_params=params) for name, params in minimisers]
    store = store_of(out, job=[*cells, cell(0), cell(0, norm="l2", eps=0.5)])
    assert store.results.collect()["norm"].to_list() == ["linf", "l2", "linf", "l2"]


def test_labels_are_short_and_still_tell_settings_apart(out):
    def labels(*alphas):
        rows = results.select(pl.all().gather([0] * len(alphas)))
        params = [f'{{"alpha":{alpha},"eps":0.5,"norm":"l2"}}' for alpha in alphas]
        return [
            each.removeprefix("pgd eps=0.5 norm=l2 ")
            for each in labelled(rows.with_columns(attack_params=pl.Series(params)))["attack"]
        ]

    results = store_of(out, job=[cell(0, norm="l2", eps=0.5)]).results.collect()
    assert labels(1 / 765, 2 / 255, 4 / 3) == ["alpha=0.00131", "alpha=2/255", "alpha=1.33"]
    assert labels(1 / 765, 1 / 765.4) == ["alpha=0.0013072", "alpha=0.0013065"]


def test_a_curve_starts_at_clean_accuracy_and_keeps_the_norms_apart(out):
    cells = [
        cell(image, attack=attack, norm=norm, eps=eps, **(fooled(image) if image < broken else {}))
        for attack, norm, eps, broken in [
            ("pgd", "linf", 2 / 255, 1),
            ("pgd", "linf", 8 / 255, 3),
            ("cascade", "l2", 0.05, 0),
            ("cascade", "l2", 0.5, 2),
        ]
        for image in range(4)
    ]
    table, curves = robust_accuracy.exhibits(store_of(out, job=cells))
    assert table.shown.select("bound", "robust").rows() == [
        ("L∞ 2/255", "at most 75.0%"), ("L∞ 8/255", "at most 25.0%"), ("L2 0.05", "100.0%"), ("L2 0.5", "50.0%"),
    ]  # fmt: skip
    lines = [[line.get_xydata().tolist() for line in axes.lines] for axes in curves.figure.axes]
    assert lines == [
        [[[0, 1], [2, 0.75], [8, 0.25]], [[2, 0.75], [8, 0.25]]],
        [[[0, 1], [0.05, 1], [0.5, 0.5]], []],
    ]


@pytest.mark.parametrize(
    ("images", "answer", "collapsed"),
    [
        (range(40), lambda image: {"clean_predicted": image // 4 % CLASSES}, True),
        (range(8), lambda image: {"clean_predicted": 0}, True),
        ([*range(0, 160, 4), 1, 2, 3], lambda image: {"clean_predicted": 0}, True),
        (range(0, 80, 4), lambda image: {"clean_confidence": 0.25, "label_source": "predicted"}, True),
        (range(0, 80, 4), lambda image: {}, False),
        (range(40), lambda image: {"clean_predicted": 0} if image % 2 else {}, False),
    ],
    ids=["guessing", "constant", "the common class", "constant without labels", "one class of images", "poor"],
)
def test_a_collapsed_model_gets_no_credit(out, images, answer, collapsed):
    store = store_of(out, job=[cell(image, **answer(image)) for image in images])
    ((is_collapsed, robust),) = figures(store, "collapsed", "robust").values()
    assert is_collapsed == (robust is None) == any("m has collapsed" in each for each in cautions(store)) == collapsed


def test_selecting_its_right_answers_does_not_hide_a_collapsed_model(out):
    notes = {"accuracy": [{"model": "m", "model_id": "m", "images": 100, "top1": 26}]}
    assert figures(store_of(out, notes=notes, job=[cell(0), cell(1)]), "collapsed") == {("m", "none", 8): (True,)}


def test_defenses_are_compared_on_the_same_images(out):
    """JPEG alone gets images 0 and 1 wrong, and only under JPEG is image 2 right."""
    cells = []
    for image in range(8):
        own, passed = {"clean_predicted": 3} if image < 2 else {}, {"status": "misclassified", "success": None}
        cells += [
            cell(image, **(passed | {"clean_predicted": 3} if image == 2 else fooled(image))),
            cell(image, defense="jpeg", **own, **(passed if image == 2 else fooled(image) if image < 4 else {})),
            cell(
                image, defense="jpeg", adaptive=True, **own, **(passed if own else fooled(image) if image < 7 else {})
            ),
        ]
    effect = rates.defense_effect(labelled(store_of(out, job=cells).results_by_job.collect()))
    assert effect.select("defense", "successes", "attacked", "label_restored").rows() == [
        ("none", 5, 5, 0),
        ("jpeg", 1, 5, 4),
        ("jpeg, adaptive", 4, 5, 1),
    ]


def test_an_unfinished_store_of_the_first_format_is_read_without_torch(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    rows = sweep.open(tmp_path / "store").results.collect()
    left = [
        sum(not own.filter(pl.col("linf") <= levels / 255)["success"].any() for own in rows.partition_by("image"))
        for levels in (8, 12)
    ]
    code = (
        "import sys, sweep; print(sweep.open('store').robustness.collect()['robust'].to_list(), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == f"{left} False\n"


def brightness():
    """Class 1 if the pixels' mean is above 100 levels, and an exact tie at 100."""
    head = nn.Linear(48, 2)
    head.weight.data, head.bias.data = torch.tensor([[0.0], [255 / 48]]).repeat(1, 48), torch.tensor([100.0, 0])
    return nn.Sequential(nn.Flatten(), head)


def grey(levels):
    return np.broadcast_to(np.array(levels, np.uint8).reshape(-1, 1, 1, 1), (len(levels), 4, 4, 3))


def test_a_run_ends_with_the_figures_that_arithmetic_gives(out, tmp_path):
    levels = [level for level in range(88, 113) if level != 100]
    np.savez(tmp_path / "grey.npz", images=grey(levels), labels=[int(level > 100) for level in levels])
    np.savez(tmp_path / "dark.npz", images=grey(range(40, 56)), labels=[0] * 16)
    job = {
        "images": {"path": str(tmp_path / "grey.npz")},
        "train_images": {"path": str(tmp_path / "dark.npz")},
        "models": [{"name": "mean", "factory": f"{__file__}:brightness", "backend": "torch"}],
        "attacks": [{"name": "bim", "eps": ["4/255", "8/255"]}, {"name": "simba", "step": 1.0, "max_queries": 60}],
        "defenses": [
            {"name": "bit_squeeze", "bits": 8, "attacks": "simba", "adaptive": [False, True]},
            {"name": "adversarial_training", "form": "madry", "eps": "128/255", "rate": 1, "adaptive": True},
        ],
    }
    said = printed("run", write_job(job, tmp_path / "job.toml"), "--out", out, "--workers", 0)
    found = figures(sweep.open(out), "clean", "robust", "reason")
    for bound in (4, 8):
        # An image that lies exactly the bound away from 100 can only be brought to a tie.
        assert found["mean", "none", bound] == (24, sum(abs(level - 100) >= bound for level in levels), None)
        assert found["mean", "bit_squeeze", bound] == (24, None, "no attack within this bound")
        assert found["mean", "adversarial_training", bound] == (12, None, "collapsed: no better than chance")
    assert "at most 75.0%" in said and "at most 41.7%" in said
    assert "warning: job: mean with adversarial_training form=madry eps=128/255 has collapsed" in said
    assert "gradient" not in said

    evidence = Evidence(sweep.open(out))
    assert set(evidence.all_rows["defense_name"]) - set(evidence.rows["defense_name"]) == {"adversarial_training"}
    table = hardening._side_by_side(evidence).table.filter(pl.col("series").str.starts_with("bim eps=8/255"))
    assert table.select("collapsed", "successes", "attacked").rows() == [("no", 14, 24), ("yes", None, None)]


def test_a_defense_that_only_an_unbounded_attack_met_has_no_figure_on_resnet20(cifar_job, out):
    cifar_job["attacks"] = [{"name": "pgd"}, {"name": "simba", "max_queries": 100}]
    cifar_job["defenses"] = [{"name": "bit_squeeze", "bits": 8, "attacks": "simba", "adaptive": [False, True]}]
    found = figures(run(cifar_job, out).store, "robust", "left_by_oblivious")
    assert list(found.values()) == [(0, None), (None, None)]
