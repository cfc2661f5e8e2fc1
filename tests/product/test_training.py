"""Training and adversarial training as stages of a sweep."""

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch

import sweep
from sweep import InputError
from sweep.driver import scheduler
from sweep.engine.trainer import Trainer
from sweep.job.load import load_job
from sweep.planning.plan import plan_job
from sweep.planning.study import Study
from sweep.store.export import export_weights
from tests import nets
from tests.product.jobs import NETS, assert_same_rows, labels_by, results_of, run, toy_images, undefended

MADRY = {"name": "adversarial_training", "form": "madry", "epochs": 2, "steps": 2}
SAMPLES = {"name": "adversarial_training", "samples": 10, "epochs": 2}


@pytest.fixture
def job(job, tmp_path):
    images = toy_images(40, seed=1)
    np.savez(tmp_path / "train.npz", images=images, labels=labels_by(images))
    return job | {"train_images": {"path": str(tmp_path / "train.npz")}}


@pytest.fixture
def tasks(monkeypatch):
    """What the workers were given to train."""
    given, start = [], Trainer.__init__
    monkeypatch.setattr(
        Trainer, "__init__", lambda self, task, device: (given.append(task), start(self, task, device))[1]
    )
    return given


def network_from(path):
    network = nets.convnet()
    network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval()


def test_a_model_is_trained_once_and_is_the_model_of_its_exported_weights(job, out, tmp_path, tasks):
    job["models"][0]["train"] = {"epochs": 3, "rate": 0.001}
    assert len(plan_job(Study(load_job(job)), out).trainings) == 1
    summary = run(job, out)
    assert (summary.models_trained, summary.computed, summary.failed) == (1, 6, 0)
    curve = summary.store.learning_curves.collect()
    assert curve["rate"].to_list() == pytest.approx([0.001, 0.00075, 0.00025]) and not list(out.glob("snapshots/*"))

    job["models"][0]["name"], job["attacks"][0]["steps"] = "a/../name", 3
    assert not plan_job(Study(load_job(job)), out).trainings
    assert run(job, out).computed == 6 and len(tasks) == 1

    (file,) = export_weights(sweep.open(out), tmp_path / "taken")
    rows = sweep.open(out).results.collect().sort("image")
    assert file.parent == tmp_path / "taken"
    assert rows["clean_predicted"].to_list() == labels_by(toy_images(6), network_from(file)).tolist()
    plain = job | {"models": [{"name": "loaded", "factory": f"{NETS}:convnet", "weights": file}]}
    assert run(plain, out).computed == 0

    for change in ({"seed": 1}, {"train_images": job["train_images"] | {"count": 30}}):
        assert run(job | change, out).models_trained == 1
    assert np.bincount(tasks[-1].labels).max() <= np.bincount(tasks[0].labels).max() and len(tasks[-1].labels) == 30


def test_an_interrupted_training_loses_at_most_an_epoch(job, out, tmp_path, monkeypatch):
    job["models"][0]["train"] = {"epochs": 4, "batch_size": 10}
    steps, step = [], Trainer._train_on

    def counted(self, epoch, batch):
        steps.append((epoch, batch))
        if len(steps) == 11:
            raise KeyboardInterrupt
        return step(self, epoch, batch)

    monkeypatch.setattr(Trainer, "_train_on", counted)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scheduler, "SLICE_SECONDS", 1e-7)
        run(job, out)
    resumed = results_of(job, out)
    assert steps[10:12] == [(2, 2), (2, 0)]
    assert_same_rows(resumed, results_of(job, tmp_path / "unbroken"))


def test_a_training_that_diverges_fails_alone(job, out):
    job["models"].append(
        job["models"][0] | {"name": "wild", "args": {"scale": 1e30}, "train": {"rate": 10, "epochs": 9}}
    )
    job["defenses"] = [MADRY]
    summary = run(job, out)
    assert summary.store.results.collect()["model"].to_list() == ["toy"] * 12
    errors = summary.store.errors.collect()
    assert set(errors["model"]) == {"wild"} and errors["message"].str.contains("lower `rate`").all()
    assert summary.failed == 2 + 12


@pytest.mark.parametrize("defense", [MADRY, SAMPLES])
def test_a_derived_model_judges_stored_images_and_is_attacked_afresh(job, out, tmp_path, defense):
    before = results_of(job, out)
    job["defenses"] = [defense | {"adaptive": [False, True], "rate": 0.003}, {"name": "jpeg"}]
    store = run(job, out).store
    rows, (trained,) = store.results.collect(), store.trained_models.collect().to_dicts()
    assert_same_rows(undefended(rows), before)
    assert_same_rows(rows, results_of(job, tmp_path / "at-once"))
    assert run(job, out).computed == 0

    derived, network = (
        rows.filter(defense="adversarial_training").sort("adaptive", "image"),
        network_from(trained["weights"]),
    )
    assert set(derived["derived_model_id"]) == {trained["model_id"]} != set(derived["model_id"])
    assert derived["clean_predicted"].to_list() == 2 * labels_by(toy_images(6), network).tolist()
    attacked = derived.filter(status="ok")
    images = np.stack([store.adversarial_image(attack_id) for attack_id in attacked["attack_id"]])
    assert attacked["predicted"].to_list() == labels_by(images, network).tolist()
    assert set(derived.filter(adaptive=False)["attack_id"]) == set(before["attack_id"])

    # An adaptive row is that of the derived model, attacked as any other.
    plain = job | {"models": [job["models"][0] | {"weights": trained["weights"]}], "defenses": []}
    names = "task_id", "model_id", "defense", "defense_params", "adaptive", "derived_model_id"
    own = results_of(plain, tmp_path / "plain")
    assert_same_rows(
        *(each.drop(names).with_columns(task_id="attack_id") for each in (derived.filter("adaptive"), own))
    )


def test_samples_are_adversarial_training_images_beside_their_originals(job, out, tasks):
    job["defenses"] = [SAMPLES]
    store = run(job, out).store
    (task,), training = tasks, [image.transpose(2, 0, 1).tobytes() for image in toy_images(40, seed=1)]
    clean, adversarial = np.split(task.images, 2)
    assert len(clean) == 10 and all(image.tobytes() in training for image in clean)
    assert np.abs(adversarial.astype(int) - clean).max() == 32
    assert task.labels.tolist() == 2 * labels_by(clean.transpose(0, 2, 3, 1)).tolist()
    assert (labels_by(adversarial.transpose(0, 2, 3, 1)) != task.labels[:10]).all()
    assert len(store.results.collect()) == 12


def test_no_image_that_was_trained_on_is_attacked_or_scored(job, out):
    images = np.concatenate([toy_images(3, seed=1), toy_images(4)])
    np.savez(job["images"]["path"], images=images, labels=labels_by(images))
    job["defenses"] = [MADRY]
    store = run(job, out).store
    assert set(store.results.collect()["image"]) == {"3", "4", "5", "6"}
    assert store.accuracy.collect()["images"].to_list() == [4, 4]
    with pytest.raises(InputError, match="also in train_images"):
        run(job | {"train_images": {}}, out)


def test_accuracy_covers_the_whole_set_whatever_is_selected(job, out):
    images, labels = toy_images(30), np.arange(30) % 8
    np.savez(job["images"]["path"], images=images, labels=labels)
    job["images"] |= {"count": 2, "accuracy": True}
    job["models"][0] |= {"args": {"classes": 8}, "check_accuracy": False}
    ranks = nets.convnet(classes=8).eval()(torch.tensor(images).permute(0, 3, 1, 2) / 255).argsort(descending=True)
    hits = ranks == torch.tensor(labels)[:, None]
    row = run(job, out).store.query("SELECT images, top1, top5 FROM accuracy").row(0)
    assert row == (30, hits[:, 0].sum(), hits[:, :5].sum())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"epoch": 2}}, r"models\[0\].train: unknown key 'epoch'; the nearest is 'epochs'"),
        ({"train": {"epochs": [1, 2]}}, "must be one value"),
        ({"train": {"shift": 12}}, "must be below 12"),
        ({"defenses": [MADRY | {"eps": 8}]}, 'did you mean "8/255"'),
        ({"defenses": [SAMPLES | {"eps": 0.1}]}, 'eps: it needs form = "madry"'),
        ({"defenses": [SAMPLES | {"attack": "simbaa"}]}, "nearest is 'simba'"),
        ({"defenses": [MADRY], "train_images": None}, r"needs a \[train_images\]"),
    ],
)
def test_bad_training_is_refused_before_anything_starts(job, out, change, message):
    job["models"][0]["train"] = change.get("train")
    with pytest.raises(InputError, match=message):
        run(job | {key: value for key, value in change.items() if key != "train"}, out)
    assert not out.exists()


def test_trained_weights_and_their_names_change_only_with_the_revision(job, out, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    head = torch.nn.Linear(432, 5)\n"
        "    head.weight.data.zero_(), head.bias.data.zero_()\n    return torch.nn.Sequential(torch.nn.Flatten(), head)"
    )
    job["models"] = [{"name": "linear", "factory": f"{tmp_path}/net.py:build", "train": {"epochs": 2, "batch_size": 8}}]
    for key in ("images", "train_images"):
        np.savez(job[key]["path"], images=toy_images(16, len(key)), labels=np.arange(16) % 5)
    job["defenses"] = [MADRY, SAMPLES]
    store = run(job, out).store
    assert store.trained_models.collect()["training_id"][0] == "aba725ab5f28c27370733fad57cd724d"
    assert store.learning_curves.collect()["loss"].to_list() == pytest.approx(
        [1.623, 1.617, 1.589, 1.602, 1.375, 1.3], abs=2e-3
    )


@pytest.mark.slow
def test_a_cifar_model_learns_from_nothing_on_ray(data, out):
    job = {
        "images": {"path": data / "cifar10-test.npz", "count": 200},
        "train_images": {"path": data / "cifar10-train.npz", "count": 1500},
        "models": [{"name": "cifar10/resnet20", "train": {"epochs": 2, "batch_size": 32}}],
        "attacks": [{"name": "bim", "steps": 1}],
    }
    rows = results_of(job, out, workers=2)
    assert rows.select((pl.col("clean_predicted") == pl.col("label")).mean()).item() > 0.22
