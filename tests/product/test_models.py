import os

import numpy as np
import pytest
import safetensors.torch
import torch

from sweep import InputError
from sweep.models.model import Model, ModelSpec
from tests import nets
from tests.product.jobs import NETS, assert_same_rows, labels_by, results_of, run, toy_images

SHAPE = (3, 12, 12)


def toy_with(weights):
    return Model(ModelSpec(factory=(NETS, "convnet"), weights=weights), SHAPE)


def test_checkpoints_load_however_they_were_wrapped(tmp_path):
    network, images = nets.convnet(seed=3).eval(), torch.rand(2, *SHAPE)
    state = network.state_dict()
    forms = [
        state,
        {f"module.{key}": value for key, value in state.items()},
        {"epoch": 3, "state_dict": {f"_orig_mod.{key}": value for key, value in state.items()}},
        {"net": {key: value for key, value in state.items() if "num_batches" not in key}, "acc": 0.9},
    ]
    for number, form in enumerate(forms):
        torch.save(form, tmp_path / f"{number}.pt")
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    models = [toy_with(file) for file in tmp_path.iterdir()]
    assert len({model.card.model_id for model in models}) == 1
    assert all(torch.equal(model.classifier()(images), network(images)) for model in models)


def test_bad_checkpoints_fail_by_name_and_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = nets.convnet().state_dict()
    torch.save({key: value for key, value in state.items() if key != "0.bias"}, tmp_path / "short.pt")
    torch.save(nets.convnet(classes=3).state_dict(), tmp_path / "other.pt")
    torch.save({"state_dict": state, "extra": Trap()}, tmp_path / "trap.pt")
    (tmp_path / "page.pt").write_text("<!DOCTYPE html><html>")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "short.pt").read_bytes()[:900])
    causes = {
        "short": "lacks 0.bias",
        "other": "wrong shape for 6.weight",
        "trap": "pickled code",
        "page": "is a web page",
        "cut": "cut short",
        "absent": "does not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.pt .*{cause}"):
            toy_with(tmp_path / f"{name}.pt")
    assert not (tmp_path / "ran").exists()


def test_train_mode_changes_no_row_and_softmax_is_refused(job, out, tmp_path):
    in_train_mode = results_of(job, out)
    job["models"][0]["factory"] = f"{NETS}:in_eval_mode"
    by_image = [rows.with_columns(task_id="image") for rows in (in_train_mode, results_of(job, tmp_path / "eval"))]
    assert_same_rows(*by_image, ignoring=("attack_id", "model_id"))
    job["models"][0]["factory"] = f"{NETS}:with_softmax"
    with pytest.raises(InputError, match="remove the final softmax"):
        run(job, out)


def test_a_model_sees_its_normalisation_once():
    model = Model(ModelSpec(factory=(NETS, "convnet"), mean=(0.1, 0.2, 0.3), std=(0.5,)), SHAPE)
    images = torch.rand(2, *SHAPE)
    expected = nets.convnet().eval()((images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5)
    torch.testing.assert_close(model.classifier()(images), expected)


def test_accuracy_near_chance_stops_the_run_before_any_attack(job, out):
    images = toy_images(30)
    np.savez(job["images"]["path"], images=images, labels=(labels_by(images) + 1) % 5)
    with pytest.raises(InputError, match=r"gets 0 of 30 clean images right.*normalisation"):
        run(job, out)
    job["models"][0]["check_accuracy"] = False
    rows = results_of(job, out)
    assert rows.select("status", "success", "queries").unique().rows() == [("misclassified", None, 0)]


def test_an_edit_to_a_factorys_neighbour_makes_a_new_model(tmp_path):
    (tmp_path / "build.py").write_text(
        "import torch\nfrom sizes import WIDTH\n"
        "def build():\n    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, WIDTH))"
    )
    cards = []
    for text in ("WIDTH = 4", "WIDTH = 4", "WIDTH = 6"):
        (tmp_path / "sizes.py").write_text(text)
        cards.append(Model(ModelSpec(factory=(tmp_path / "build.py", "build")), SHAPE).card)
    assert cards[0] == cards[1] and cards[2].class_count == 6 and cards[2].model_id != cards[0].model_id


@pytest.mark.parametrize(
    ("name", "file", "published"),
    [
        ("cifar10/resnet20", "cifar10-resnet20.th", 0.9173),
        ("cifar10/resnet32", "cifar10-resnet32.th", 0.9263),
        ("cifar10/resnet56", "cifar10-resnet56.th", 0.9339),
        ("cifar100/resnet56", "cifar100-resnet56.pt", 0.7263),
    ],
)
def test_cifar_resnets_reach_their_published_accuracy(data, name, file, published):
    model = Model(ModelSpec(arch=name, weights=data / "weights" / file), SHAPE)
    test = np.load(data / f"{name.partition('/')[0]}-test.npz")
    images, labels = test["images"][::3], test["labels"][::3]
    assert model.classes.names == test["classes"].tolist()
    assert (labels_by(images, model.classifier()) == labels).mean() == pytest.approx(published, abs=0.05)


@pytest.mark.parametrize(
    ("name", "message"), [("resnet5O", "nearest is 'resnet50'"), ("cifar10/resnet20", "`weights`")]
)
def test_a_model_that_cannot_be_had_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        Model(ModelSpec(arch=name), SHAPE)
