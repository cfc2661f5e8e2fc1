"""Which rows satisfy which `precision`."""

import polars as pl
import pytest

import sweep
from sweep.errors import InputError
from sweep.store.pruning import prune
from tests.product.jobs import NETS, results_of, run
from tests.rough import pretend_reduced_precision


def asking(job, precision):
    return job | {"attacks": [attack | {"precision": precision} for attack in job["attacks"]]}


def test_float32_rows_keep_their_ids_and_satisfy_auto(job, out, tmp_path, monkeypatch):
    exact = results_of(asking(job, "float32"), out)
    assert results_of(job, tmp_path / "auto")["task_id"].equals(exact["task_id"])
    pretend_reduced_precision(monkeypatch)
    assert run(job, out).computed == 0 and set(sweep.open(out).results.collect()["precision"]) == {"float32"}


def test_reduced_rows_satisfy_auto_on_any_machine_and_never_float32(job, out, monkeypatch):
    job["attacks"].append({"name": "mi_fgsm", "surrogates": "toy"})
    job["probes"] = [{"name": "transfer"}]
    job["models"].append({"name": "other", "factory": f"{NETS}:convnet", "args": {"scale": 2}})
    with monkeypatch.context() as patch:
        pretend_reduced_precision(patch)
        rough = results_of(job, out)
    assert (
        len(rough) == 24 and set(rough["precision"]) == {"bfloat16"} and rough["craft_id"].drop_nulls().n_unique() == 6
    )
    assert (again := run(job, out)).computed == again.probe_cells_computed == 0 < again.probe_cells
    assert len(prune(out, everything=True).rows) == 0

    job["defenses"] = [{"name": "jpeg"}]
    grown = results_of(job, out)
    assert (
        len(grown) == 48
        and set(grown["attack_id"]) == set(rough["attack_id"])
        and set(grown["precision"]) == {"bfloat16"}
    )
    assert len(dict(sweep.open(out).adversarial_images(grown["attack_id"]))) == 24
    assert set(sweep.open(out).traces.collect()["attack_id"]) >= set(rough.filter(attack="bim")["attack_id"])

    exact = results_of(asking(job, "float32"), out)
    assert set(exact["precision"]) == {"float32"} and set(exact["task_id"]).isdisjoint(grown["task_id"])
    assert len(sweep.open(out).all_results.collect()) == 96


def test_a_named_precision_is_a_setting_of_its_own(job, out):
    rows = results_of(asking(job, ["auto", "float32", "bfloat16"]), out)
    found = rows.group_by("precision", pl.col("attack_params").str.contains("bfloat16")).len().sort("precision").rows()
    assert found == [("bfloat16", True, 6), ("float32", False, 6)]


def test_a_label_only_attack_refuses_reduced_precision(job, out):
    job["attacks"] = [{"name": "boundary", "precision": "float16"}]
    with pytest.raises(InputError, match=r"precision: boundary .* only in float32"):
        run(job, out)


def test_a_model_that_is_wrong_already_keeps_its_row_when_another_has_the_image_crafted(job, out, monkeypatch):
    job["models"].append({"name": "other", "factory": f"{NETS}:convnet", "args": {"seed": 1}})
    job["attacks"] = [{"name": "mi_fgsm", "surrogates": "toy"}]
    pretend_reduced_precision(monkeypatch)
    rows = results_of(job, out)
    assert len(rows) == 12 and set(rows["status"]) == {"ok", "misclassified"} and run(job, out).computed == 0
