"""What a notebook has at hand serves in a job: a Dataset, a class, an export."""

import numpy as np
import pytest
import torch
import torchvision
from torch.utils.data import DataLoader, Subset, TensorDataset

import sweep
from sweep.cli.catalogue import catalogue_text
from sweep.errors import InputError
from sweep.images.items import Items
from sweep.job.load import load_job
from sweep.job.overrides import apply_override
from sweep.methods import Defense, GeneratorAttack, Query
from sweep.store.export import export_images
from tests.product.jobs import labels_by, results_of, run, save_picture, toy_images

IMAGES = toy_images(6)
TENSORS = TensorDataset(torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255, torch.tensor(labels_by(IMAGES)))


def test_a_dataset_gives_the_cells_of_the_same_images_in_a_file(job, out, tmp_path):
    expected = set(results_of(job, out)["task_id"])
    for label in range(5):
        for row, image in enumerate([*IMAGES[labels_by(IMAGES) == label], *toy_images(1, seed=10 + label)]):
            save_picture(tmp_path / f"folders/{label}/{row}.png", image)
    folders = torchvision.datasets.ImageFolder(tmp_path / "folders")
    assert set(results_of(job | {"images": {"array": TENSORS}}, out)["task_id"]) == expected
    assert set(results_of(job | {"images": {"array": Subset(TENSORS, [4, 1])}}, out)["task_id"]) < expected
    assert set(results_of(job | {"images": {"array": folders}}, out)["task_id"]) > expected


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(3, 12, 12), 0


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (TensorDataset(TENSORS.tensors[0] * 4 - 2, TENSORS.tensors[1]), "without normalisation"),
        (Noisy(torch.zeros(3)), "random transforms"),
        (DataLoader(TENSORS), r"give its `\.dataset`"),
    ],
)
def test_a_dataset_that_would_mislead_is_refused(job, out, dataset, words):
    with pytest.raises(InputError, match=words):
        run(job | {"images": {"array": dataset}}, out)


def test_a_dataset_may_lack_labels_and_count_its_classes():
    dataset = TensorDataset(TENSORS.tensors[0])
    dataset.classes = 4
    items = Items(dataset)
    assert [entry.label for entry in items.entries] == [None] * len(dataset) and items.class_names == ()


def methods(shade):
    class Darken(Defense):
        by: float = 0.9

        def apply(self, images):
            return images * self.by

    class Fill(GeneratorAttack):
        def run(self, cell, saved):
            yield Query(torch.full_like(cell.clean, shade))

    return {
        "attacks": [{"name": "fill", "factory": Fill}],
        "defenses": [{"name": "dark", "factory": Darken, "by": 0.5}],
    }


def test_a_class_that_is_defined_on_the_spot_is_named_by_its_code(job, out):
    rows = results_of(job | methods(1.0), out)
    assert len(rows) == 12 and np.all(sweep.open(out).adversarial_image(rows.filter("success")["attack_id"][0]) == 255)
    assert run(job | methods(1.0), out).computed == 0 and run(job | methods(0.0), out).computed == 12


def test_an_export_is_a_labelled_set_on_which_the_model_is_wrong(job, out, tmp_path):
    store, folder = run(job, out).store, tmp_path / "exported"
    assert (
        export_images(store, folder, "success AND image < '3'")
        + export_images(store, folder, "success AND image >= '3'")
        == 6
    )
    again = results_of(job | {"images": {"path": str(folder)}}, tmp_path / "again")
    assert again["status"].to_list() == ["misclassified"] * 6 and sorted(again["label"]) == sorted(labels_by(IMAGES))
    (folder / "exported.csv").write_text("mine")
    with pytest.raises(InputError, match="not a file that sweep wrote"):
        export_images(store, folder)


def test_a_list_can_be_of_a_kind_or_of_a_name():
    assert catalogue_text("PGD").startswith("pgd: ") and "square" not in catalogue_text("pgd")
    assert "jpeg: " in catalogue_text("defenses") and "pgd: " not in catalogue_text("defense")
    with pytest.raises(InputError, match="square"):
        catalogue_text("sqare")


def test_an_override_can_address_all_models_or_a_tag():
    sizes = ["models.all.size=64", "models.trio.size=96", "models.resnet50.size=128"]
    models = {each.name: each.size for each in load_job("paper1", sizes).file.models}
    assert (models["vgg16"], models["bagnet17"], models["resnet50"]) == ([64], [96], [128])


def test_an_override_reads_pythons_words_and_leaves_a_factorys_arguments_alone():
    given = {"weights": "V1", "labels": 10, "group": 4, "flag": False, "none": None, "half": 0.5, "pair": [1, 2]}
    texts, job = given | {"half": ".5", "pair": "(1, 2)"}, {"models": [{"name": "n"}]}
    for key, text in texts.items():
        apply_override(job, f"models.n.args.{key}={text}")
    apply_override(job, "models.n.name=False")
    assert job["models"] == [{"name": "False", "args": given}]
