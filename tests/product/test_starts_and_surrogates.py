import json

import numpy as np
import polars as pl
import pytest

from sweep import InputError
from sweep.analyses.report import write_report
from sweep.attacks import ATTACKS
from sweep.job.load import load_job
from tests.product.jobs import NETS, assert_same_rows, labels_by, results_of, run, toy_images


def net(name, **options):
    return {"name": name, "factory": f"{NETS}:convnet", **options}


def test_every_attack_runs_on_its_name_alone_with_the_papers_values(job):
    job["attacks"] = [{"name": name} for name in ATTACKS if name != "mi_fgsm"]
    params = {each.attack.name: json.loads(each.settings.canonical()) for each in load_job(job).attacks}
    papers = {
        "simba": {"step": 0.5, "iterations": 6000, "basis": "dct"},
        "hopskipjump": {"iterations": 20, "norm": "l2"},
        "boundary": {"step": 0.01, "iterations": 1000},
        "mga": {"eps": pytest.approx(0.047, abs=1e-4), "max_queries": 1000, "mutation_rate": 0.001},
        "square": {"eps": 0.05, "area": 0.05, "max_queries": 10_000},
    }
    assert {name: {key: params[name][key] for key in values} for name, values in papers.items()} == papers


@pytest.mark.parametrize("name", ["hopskipjump", "boundary"])
def test_a_targeted_attack_starts_from_the_set_or_has_no_start(job, out, name):
    images = toy_images(60)
    labels = labels_by(images)
    images, labels = images[labels != 4], labels[labels != 4]
    # The first image of class 3 is one that the model puts elsewhere.
    labels[np.flatnonzero(labels != 3)[0]], labels[0] = 3, 3
    np.savez(job["images"]["path"], images=images, labels=labels)
    job["images"] |= {"classes": [1], "count": 2}
    job["attacks"] = [{"name": name, "target": [3, 4], "max_queries": 300}]
    rows = results_of(job, out).select("target", "status", "success", pl.col("queries") > 0).rows()
    assert rows == [(3, "ok", True, True)] * 2 + [(4, "no_start", None, False)] * 2

    job["images"]["count"] = 3
    assert run(job, out).computed == 2
    images[np.flatnonzero((labels == 3) & (labels_by(images) == 3))[0], 0, 1, 0] ^= 1
    np.savez(job["images"]["path"], images=images, labels=labels)
    assert run(job, out).computed == 3


def test_no_start_is_a_row_with_its_queries_also_for_a_defense_added_later(job, out, tmp_path):
    np.savez(job["images"]["path"], images=toy_images(2))
    job["models"][0]["factory"] = f"{NETS}:Constant"
    job["attacks"] = [{"name": "hopskipjump"}]
    run(job, out)
    job["defenses"] = [{"name": "jpeg"}]
    rows = results_of(job, out)
    assert rows.select("status", "success", "queries").rows() == [("no_start", None, 100)] * 4
    assert_same_rows(rows, results_of(job, tmp_path / "at-once"))


@pytest.mark.slow
def test_surrogates_help_are_not_attacked_and_never_include_the_target(job, out):
    job["models"] = [net("toy", tags="all", args={"scale": 10}), net("twin", tags="all", helper=True, size=13)]
    job["attacks"] = [{"name": "mga", "eps": "8/255", "surrogates": [["all"], ["toy"]]}]
    summary = run(job, out)
    rows = summary.store.results.collect()
    assert set(rows["model"]) == {"toy"}
    queries = {
        tuple(json.loads(params)["surrogates"]): own["queries"].mean()
        for (params,), own in rows.group_by("attack_params")
    }
    assert set(queries) == {("twin",), ()} and queries["twin",] < queries[()] / 2
    assert "against toy, mga ran with no surrogate" in write_report(summary.store).read_text()

    job["models"][1]["name"] = "renamed"
    assert run(job, out).computed == 0
    job["models"][1]["args"] = {"seed": 1}
    assert run(job, out).computed == 6


def test_a_surrogate_must_exist_and_share_the_targets_classes(job, out):
    job["models"].append(net("other", helper=True, args={"classes": 7}))
    for name, message in (
        ("othr", "nearest is 'other'"),
        ("other", "as many classes"),
        ("cifar10/resnet20", "`weights`"),
    ):
        job["attacks"] = [{"name": "mga", "surrogates": name}]
        with pytest.raises(InputError, match=message):
            run(job, out)


def test_one_model_at_two_sizes_is_two_residents(job, out):
    np.savez(job["images"]["path"], images=toy_images(2))
    job["models"] = [net("small", size=12), net("large", size=20)]
    job["attacks"] = [{"name": "square", "max_queries": 50}]
    assert results_of(job, out)["backend"].to_list() == ["openvino"] * 4
