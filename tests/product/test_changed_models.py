"""A changed model never shows old rows, and one that behaves as before keeps its ids."""

import json
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sweep
from sweep.driver import provenance
from sweep.job.load import load_job
from sweep.models.model import Model, ModelSpec
from sweep.planning.plan import plan_job
from sweep.planning.study import Study
from tests import nets
from tests.product.jobs import results_of, run, toy_images

SHAPE = (3, 12, 12)
FACTORY = """
import json, os, sys, torch
from pathlib import Path
from sweep.testing.nets import convnet
sys.path.insert(0, str(Path(__file__).parent / "../lib"))
{top}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = convnet()
        {init}
    def forward(self, x):
        {forward}
"""
OWN_BACKWARD = """
import torch
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()
    @staticmethod
    def backward(context, gradient):
        return gradient * VALUE
f = Scale.apply
"""
PLAIN = "def f(x):\n    return x * VALUE"
USES_BLOCKS = {"top": "from blocks import f", "forward": "return self.body(f(x))"}
READS_CONFIG = "json.loads(Path(__file__).with_name('config.json').read_text())"
# The factory's parts, the other file, and its text.
EDITS = {
    "a library beside its folder": (USES_BLOCKS, "lib/blocks.py", PLAIN),
    "a namespace package": (USES_BLOCKS | {"top": "from parts.blocks import f"}, "lib/parts/blocks.py", PLAIN),
    "a configuration": (
        {"init": f"self.k = {READS_CONFIG}", "forward": "return self.body(x * self.k)"},
        "model/config.json",
        "VALUE",
    ),
    "an import in forward": ({"forward": "import blocks; return self.body(blocks.f(x))"}, "model/blocks.py", PLAIN),
    "an import by name": (
        {"top": "import importlib", "forward": "return self.body(importlib.import_module('blocks').f(x))"},
        *("lib/blocks.py", PLAIN),
    ),
    "a backward pass": (USES_BLOCKS, "lib/blocks.py", OWN_BACKWARD),
    "a cut gradient": (USES_BLOCKS, "lib/blocks.py", "def f(x):\n    return x + (x if VALUE == 1 else x.detach())"),
    "the wiring": (USES_BLOCKS, "lib/blocks.py", "def f(x):\n    return x - [x * 0.5, x * 0.25][VALUE - 1]"),
    "a branch not taken": (
        USES_BLOCKS,
        "lib/blocks.py",
        "K = VALUE\ndef f(x):\n    return x * K if x.mean() > 0.99 else x",
    ),
    "a configuration read in such a branch": (
        {"forward": f"return self.body(x * {READS_CONFIG} if x.mean() > 0.99 else x)"},
        *("model/config.json", "VALUE"),
    ),
    "an import in such a branch": (
        {"forward": "if x.mean() > 0.99:\n            from blocks import f; x = f(x)\n        return self.body(x)"},
        *("lib/blocks.py", PLAIN),
    ),
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_factory(folder, **parts):
    write(folder / "model/net.py", FACTORY.format(**{"top": "", "init": ""} | parts))
    return f"{folder}/model/net.py:Net"


def card_of(folder):
    return Model(ModelSpec(factory=(folder / "model/net.py", "Net")), SHAPE).card


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_runs_again_wherever_it_lies_and_a_comment_does_not(job, out, tmp_path, edit):
    parts, file, text = EDITS[edit]
    np.savez(job["images"]["path"], images=toy_images(2))
    job["models"] = [{"name": "net", "factory": write_factory(tmp_path, **parts), "backend": "torch"}]
    job["attacks"][0]["steps"] = 1
    write(tmp_path / file, text.replace("VALUE", "1"))
    before = results_of(job, out)
    write(tmp_path / file, text.replace("VALUE", "2"))
    assert plan_job(Study(load_job(job)), out).reasons == {"changed model": 2}
    # Also for a store that does not say how its models behaved.
    assert card_of(tmp_path).model_id != before["model_id"][0]

    write(
        tmp_path / file,
        "# A remark.\n" * file.endswith(".py") * (edit != "an import by name") + text.replace("VALUE", "1"),
    )
    write_factory(tmp_path, **parts | {"top": parts.get("top", "") + "\n# Another.\ndef unused(): pass"})
    assert plan_job(Study(load_job(job)), out).done == 2


def test_behaviour_does_not_depend_on_the_folder_or_the_process(tmp_path):
    parts, file, text = EDITS["a backward pass"]
    for folder in (tmp_path / "here", tmp_path / "some/where"):
        write_factory(
            folder, **parts, init="self.body.register_forward_hook(lambda *_: None); self.kinds = {'a', 'b', 'c'}"
        )
        write(folder / file, text.replace("VALUE", "1"))
    script = (
        "import pathlib, torch; from sweep.models.model import Model, ModelSpec; torch.backends.mkldnn.enabled = False;"
        f"recipe = ModelSpec(factory=(pathlib.Path(r'{folder}/model/net.py'), 'Net'));"
        f"print(Model(recipe, {SHAPE}).card.behaviour.as_text())"
    )
    for each in (tmp_path / "here", folder):  # The toy's own weights would depend on the kernels.
        path = each / "model/net.py"
        path.write_text(
            path.read_text().replace("convnet()", "torch.nn.Sequential(torch.nn.Conv2d(3, 4, 12), torch.nn.Flatten())")
        )
    elsewhere = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert elsewhere.strip() == card_of(tmp_path / "here").behaviour.as_text()


STEPS = st.lists(
    st.tuples(st.sampled_from(["add", "mul", "maximum"]), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3
)


class Wired(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = [(name, a % (at + 2), b % (at + 2)) for at, (name, a, b) in enumerate(steps)]

    def forward(self, images):
        values = [images, images - 3]
        for name, a, b in self.steps:
            values.append(getattr(torch, name)(values[a], values[b]))
        return values[-1].flatten(1)[:, :3] - 2


@settings(max_examples=20)
@given(STEPS, st.data())
def test_two_wirings_have_one_behaviour_only_if_they_are_the_same(steps, data):
    other = [(name, data.draw(st.sampled_from([a, a, a + 1])), b) for name, a, b in steps]
    first, second = Wired(steps), Wired(other)
    digests = {Model(ModelSpec(module=each), (3, 2, 2)).card.behaviour.inference for each in (first, second)}
    assert (len(digests) == 1) == (first.steps == second.steps)


@pytest.mark.parametrize("remembered", [True, False])
def test_a_change_that_no_file_shows_is_seen_and_undoing_it_brings_the_rows_back(
    job, out, tmp_path, monkeypatch, remembered
):
    parts = {"init": "self.k = float(os.environ['GAIN'])", "forward": "return self.body(x) * self.k"}
    job["models"] = [{"name": "net", "factory": write_factory(tmp_path, **parts), "backend": "torch"}]
    monkeypatch.setenv("GAIN", "1")
    with monkeypatch.context() as patch:
        if not remembered:
            row = provenance.model_row
            patch.setattr("sweep.driver.run.model_row", lambda *given: row(*given) | {"behaviour": None})
        first = results_of(job, out)
    counts = []
    for gain in ("2", "2", "1"):
        monkeypatch.setenv("GAIN", gain)
        counts.append(run(job, out).computed)
    assert counts == [6, 0, 0]
    assert sweep.open(out).results.collect()["task_id"].sort().equals(first["task_id"].sort())


def test_two_models_of_a_job_that_behave_alike_stay_two(job, out):
    first = results_of(job, out)
    job["models"].insert(0, job["models"][0] | {"name": "twin", "args": {"scale": 1}})
    assert [run(job, out).computed for _ in range(2)] == [6, 0]
    assert set(sweep.open(out).results.filter(model="toy").collect()["task_id"]) == set(first["task_id"])


def test_a_model_is_trained_again_when_code_changes_that_only_training_runs(job, out, tmp_path):
    np.savez(tmp_path / "train.npz", images=toy_images(10, seed=1), labels=np.arange(10) % 5)
    forward = "return self.body(f(x) if self.training else x)"
    factory = write_factory(tmp_path, **USES_BLOCKS | {"forward": forward})
    job["train_images"] = {"path": tmp_path / "train.npz"}
    job["models"] = [{"name": "net", "factory": factory, "train": {"epochs": 1}, "backend": "torch"}]
    counts = []
    for remark, value in (("", "1"), ("# A remark.", "1"), ("", "2")):
        write(tmp_path / "lib/blocks.py", PLAIN.replace("VALUE", value))
        write_factory(tmp_path, top=f"from blocks import f {remark}", forward=forward)
        summary = run(job, out)
        counts.append((summary.models_trained, summary.computed))
    assert counts == [(1, 6), (0, 0), (1, 6)]


def test_a_model_that_mixes_its_batch_does_not_have_the_id_of_its_weights_alone(tmp_path, monkeypatch):
    write_factory(tmp_path, forward="return self.body(x / x.max())")
    card = card_of(tmp_path)
    monkeypatch.setattr("sweep.models.model.find_hazards", lambda *_: type(card.hazards)())
    assert card.hazards.uses_batch_mates and card.model_id != card_of(tmp_path).model_id


DEFENSE = """
import json, sys
from pathlib import Path
from sweep.methods import Defense
sys.path.insert(0, str(Path(__file__).parent / "../lib"))
{}
class Mine(Defense):
    def apply(self, images):
        {}
"""
DEFENSES = {
    "an import in apply": ("", "from blocks import f; return f(images)", "model/blocks.py", PLAIN),
    "a library to_device its folder": ("import blocks", "return blocks.f(images)", "lib/blocks.py", PLAIN),
    "a configuration": (f"K = {READS_CONFIG}", "return images * K", "model/config.json", "VALUE"),
    "a configuration read in apply": ("", f"return images * {READS_CONFIG}", "model/config.json", "VALUE"),
}


@pytest.mark.parametrize("edit", DEFENSES)
def test_an_edit_to_what_a_defense_uses_makes_a_new_defense(job, tmp_path, edit):
    top, body, file, text = DEFENSES[edit]
    write(tmp_path / "model/mine.py", DEFENSE.format(top, body))
    job["defenses"], revisions = [{"name": "mine", "factory": f"{tmp_path}/model/mine.py:Mine"}], []
    for value in (0.5, 0.5, 0.25):
        write(tmp_path / file, text.replace("VALUE", str(value)))
        defense = load_job(job).defenses[1].defense
        assert defense.apply(torch.ones(1)) == value
        revisions.append(defense.revision)
    assert revisions[0] == revisions[1] != revisions[2]


def test_a_defense_is_the_same_whether_or_not_the_program_has_imported_its_helpers(job, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "installed")
    write(tmp_path / "installed/study_helper.py", "from study_constants import K")
    write(tmp_path / "model/mine.py", DEFENSE.format("from study_helper import K", "return images * K"))
    job["defenses"], revisions = [{"name": "mine", "factory": f"{tmp_path}/model/mine.py:Mine"}], []
    for value in (1, 1, 2):
        write(tmp_path / "installed/study_constants.py", f"K = {value}")
        revisions.append(load_job(job).defenses[1].defense.revision)
    assert revisions[0] == revisions[1] != revisions[2]


def test_code_travels_to_a_process_without_its_files_and_namesakes_stay_apart(job, tmp_path):
    things = []
    for value in (2, 3):
        folder = tmp_path / str(value)
        write_factory(folder, forward="import blocks; return blocks.inner.f(x).flatten(1)[:, :2]")
        write(folder / "lib/blocks/__init__.py", "from . import inner")
        write(folder / "lib/blocks/inner.py", "import blocks\n" + PLAIN.replace("VALUE", str(value)))
        things.append(Model(ModelSpec(factory=(folder / "model/net.py", "Net")), SHAPE).pickled(SHAPE, "logits"))
    write(folder / "model/mine.py", DEFENSE.format("", "from blocks.inner import f; return f(images) + 1"))
    job["defenses"] = [{"name": "mine", "factory": f"{folder}/model/mine.py:Mine"}]
    things.append(cloudpickle.dumps(load_job(job).defenses[1].defense.apply))
    for file in list(tmp_path.rglob("*.py")):
        file.unlink()
    script = (
        "import pickle, sys, torch; sys.modules.update(ray=None, polars=None, pydantic=None);"
        "loaded = [pickle.loads(each) for each in pickle.load(sys.stdin.buffer)];"
        "print([each(torch.ones(1, 3, 12, 12)).max().item() for each in loaded])"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(things))) == [2, 3, 4]


def test_a_neighbour_does_not_hide_a_library_from_another(tmp_path, monkeypatch):
    for name in ("profile", "cProfile"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    write_factory(tmp_path, top="import cProfile", forward="return self.body(x)")
    write(tmp_path / "model/profile.py", "raise RuntimeError('this is a script')")
    assert card_of(tmp_path).class_count == 5


def test_loading_a_pickled_module_leaves_the_programs_own_class_alone():
    """This rests on a private name of cloudpickle's, and fails if that moves."""

    class Mine(nets.Spy):
        def forward(self, images):
            return self.network(images)

    forward = Mine.forward
    assert cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID is not None
    loaded = pickle.loads(Model(ModelSpec(module=Mine(nets.convnet())), SHAPE).pickled(SHAPE, "logits"))
    assert Mine.forward is forward and type(loaded.network) is not Mine
