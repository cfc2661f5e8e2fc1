import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from torch import nn

import sweep
from sweep import InputError
from sweep.analyses.report import write_report
from sweep.job.load import load_job
from tests import nets
from tests.product.docs import blocks, write_examples
from tests.product.jobs import (
    NETS,
    SWEEP,
    assert_same_rows,
    labels_by,
    results_of,
    run,
    toy_images,
    wait_until,
    write_job,
)


@pytest.fixture
def job(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path)
    return job | tomllib.loads(blocks("methods.md", "toml")[0])


@pytest.mark.slow
def test_the_documented_attack_passes_the_checks_of_every_attack(job):
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "test_my_methods.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "61 passed, 5 skipped" in done.stdout, done.stdout


def test_the_documented_nes_succeeds_and_its_traces_keep_the_bound(job, out):
    nes = {"name": "nes", "factory": "my_nes.py:Nes", "eps": ["1/255", "32/255"], "max_queries": 300}
    store = run(job | {"attacks": [nes], "defenses": [], "probes": []}, out).store
    points = store.query("SELECT eps, success, traces.linf FROM results JOIN traces USING (attack_id)")
    assert (points["linf"] <= points["eps"] + 1e-6).all() and points.filter(eps=32 / 255)["success"].mean() > 0.5


def test_the_documented_random_defense_repeats_and_may_take_a_built_in_ones_name(job, out, tmp_path):
    own = {"name": "noise", "factory": "my_random_defense.py:DropPixels", "adaptive": True}
    job |= {"attacks": [{"name": "pgd", "eps": "32/255", "eot": 2, "steps": 4}], "defenses": [own], "probes": []}
    assert_same_rows(rows := results_of(job, out), results_of(job, tmp_path / "again"))
    assert rows.filter("adaptive")["success"].mean() > 0.5
    assert sweep.open(out).robustness.collect()["robust"].null_count() == 0
    with pytest.raises(InputError, match="another defense is also named 'noise'"):
        load_job(job | {"defenses": [own, {"name": "noise"}]})


def test_the_documented_methods_are_run_reported_and_named_by_their_source(job, out, tmp_path):
    job["attacks"][0]["eps"] = "32/255"
    rows, store = results_of(job, out), sweep.open(out)
    assert len(rows) == 6 * 2 * 3 and rows.filter(defense="none")["success"].all() and rows["queries"].max() <= 500
    views = store.query("SELECT * FROM dim WHERE value = 1")
    assert len(views) == 12 and (views["predicted"] == views["target"]).all()
    assert (views["clean_predicted"] == views["label"]).all() and len(store.dim.collect()) == 48
    page = write_report(store).read_text()
    assert all(text in page for text in ("speckle eps=32/255 share=0.02", "blur, adaptive", "The probe dim"))
    assert run(job, out).computed == 0
    with (tmp_path / "my_methods.py").open("a") as file:
        file.write("# edited\n")
    assert run(job, out).computed == 36


@pytest.mark.slow
def test_the_documented_methods_run_on_two_workers_and_survive_a_kill(job, out, tmp_path, monkeypatch):
    (tmp_path / "slow").touch()
    monkeypatch.setenv("SLOW_WHILE_EXISTS", str(tmp_path / "slow"))
    job["models"][0] |= {"factory": f"{NETS}:Slow", "backend": "torch"}
    np.savez(job["images"]["path"], images=toy_images(4))
    job["attacks"][0] |= {"share": 0.1, "target": "random", "tau": 1 - 1e-15, "max_queries": 3000}
    arguments = [*SWEEP, "run", write_job(job, tmp_path / "job.toml"), "--out", out, "--workers", "2"]
    with subprocess.Popen(arguments) as driver:
        try:
            wait_until(lambda: any((out / "snapshots").glob("*")))
        finally:
            driver.kill()
    (tmp_path / "slow").unlink()
    subprocess.run(arguments, check=True, timeout=300)
    assert_same_rows(sweep.open(out).all_results.collect(), results_of(job, tmp_path / "unbroken"))


FAULTY = """
from __future__ import annotations
from typing import Literal
import numpy as np
from sweep.methods import GeneratorAttack, SimpleAttack

class Unfinished(SimpleAttack):
    pass

class Loose(GeneratorAttack):
    eps: float = 0.1

    def run(self, cell, saved):
        yield

class Climb(SimpleAttack):
    uses_gradients = True
    fault: Literal["none", "shape", "kind"] = "none"

    def start(self, clean):
        return {"next": clean, "count": 0}

    def propose(self, memory, clean, rng):
        return clean[0] if self.fault == "shape" else memory["next"]

    def update(self, memory, image, answer):
        memory["next"] = image + np.sign(answer.gradient) * self.eps / 4
        memory["count"] += 1
        memory["note"] = "text" if self.fault == "kind" else 0
"""


def test_a_white_box_attack_of_ones_own_retraces_bim_and_its_mistakes_are_named(job, out, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    hard = {"eps": "8/255", "target": "random", "tau": 1 - 1e-15}
    own = {"name": "climb", "factory": "faulty.py:Climb", "max_queries": 3, "fault": ["none", "shape", "kind"], **hard}
    job |= {"attacks": [own, {"name": "bim", "steps": 2, "alpha": "2/255", **hard}], "defenses": [], "probes": []}
    store = run(job, out).store
    climb, bim = (store.results.filter(attack=name).sort("image").collect() for name in ("climb", "bim"))
    np.testing.assert_allclose(climb["p_target"], bim["p_target"], rtol=1e-3)
    assert sorted(store.errors.collect()["message"].str.slice(0, 26).value_counts().rows()) == [
        ("TypeError: note cannot be ", 6),
        ("ValueError: propose must g", 6),
    ]
    for change, message in (
        ({"factory": "faulty.py:Unfinished"}, "must define propose, start, update"),
        ({"factory": "my_methods.py:Blur"}, "must be a subclass of sweep.methods.SimpleAttack"),
        ({"factory": "faulty.py:Loose"}, "has an eps that nothing enforces"),
        ({"name": "bim"}, "'bim' is taken"),
        ({"fault": "shap"}, "the nearest is 'shape'"),
    ):
        with pytest.raises(InputError, match=message):
            run(job | {"attacks": [own | change]}, out)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.network, self.factor = nets.convnet(), factor

    def forward(self, images):
        return self.network(images) * self.factor


def test_a_module_and_arrays_give_the_rows_of_the_same_files_and_an_edit_is_seen(job, out, tmp_path):
    job |= {"attacks": [{"name": "square", "max_queries": 50}], "defenses": [], "probes": []}
    images = toy_images(6)
    given = job | {
        "images": {"array": torch.tensor(images).permute(0, 3, 1, 2) / 255, "labels": labels_by(images).tolist()}
    }
    assert results_of(given, out)["task_id"].equals(results_of(job, tmp_path / "files")["task_id"])
    counts = [
        run(given | {"models": [{"name": "mine", "module": Scaled(factor)}]}, out).computed for factor in (1, 1, 2)
    ]
    assert counts == [6, 0, 6]
    with pytest.raises(InputError, match="module is a str"):
        run(given | {"models": [{"name": "mine", "module": "nets.py"}]}, out)


def test_a_tensor_that_a_module_only_refers_to_is_part_of_its_id(job, out):
    class Shifted(nets.Spy):
        def forward(self, images):
            return self.network(images) + shift

    counts = []
    for value in (0.0, 0.0, 1.0):
        shift, models = torch.full((5,), value), [{"name": "mine", "module": Shifted(nets.convnet())}]
        counts.append(run({"images": job["images"], "models": models, "attacks": [{"name": "bim"}]}, out).computed)
    assert counts == [6, 0, 6]


def test_a_methods_own_settings_keep_their_case_and_an_imported_class_its_name(job, tmp_path):
    (tmp_path / "more.py").write_text(
        "from sweep.defenses import Jpeg\nclass Mine(Jpeg):\n    norm: str = ''\n    T: int = 0"
    )
    job["defenses"] = [
        {"Name": "mine", "Factory": "more.py:Mine", "norm": "Linf", "T": 3},
        {"name": "same", "factory": "more.py:Jpeg"},
        {"name": "jpeg"},
    ]
    _, mine, same, jpeg = (choice.defense for choice in load_job(job).defenses)
    assert (mine.norm, mine.T, same.name, jpeg.name) == ("Linf", 3, "same", "jpeg")


def test_a_modules_own_classes_travel_with_it(tmp_path):
    from sweep.models.model import Model, ModelSpec

    (tmp_path / "model").write_bytes(Model(ModelSpec(module=Scaled(3)), (3, 12, 12)).pickled((3, 12, 12), "logits"))
    script = "import pickle, sys; sys.modules['tests'] = None; print(pickle.load(open('model', 'rb')).network.factor)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "3\n"
