"""The models and images that are measured."""

import csv
import functools
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from sweep.images import pixels
from sweep.models.classifier import Classifier
from sweep.models.model import Model, ModelSpec

MODELS = {
    "resnet20": "cifar10/resnet20",
    "resnet32": "cifar10/resnet32",
    "resnet56": "cifar10/resnet56",
    "mobilenetv3": "timm/mobilenetv3_small_100.lamb_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "resnet50",
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "densenet121": "densenet121",
    "deit": "timm/deit_tiny_patch16_224.fb_in1k",
    "vgg16": "vgg16",
}
_TRIED_FOR_A_HARD_ONE = 10


@dataclass(frozen=True)
class Workload:
    """A model with its images. If it is `hard`, those are only ones that five steps of BIM at 1/255 do not break."""

    name: str
    hard: bool = False

    @property
    def is_cifar(self) -> bool:
        return MODELS[self.name].startswith("cifar")

    @property
    def shape(self) -> pixels.Shape:
        return (3, 32, 32) if self.is_cifar else (3, 224, 224)

    @property
    def weights(self) -> Path | None:
        return data_folder() / "weights" / f"cifar10-{self.name}.th" if self.is_cifar else None

    def network(self) -> Classifier:
        return Model(ModelSpec(arch=MODELS[self.name], weights=self.weights), self.shape).classifier()

    @property
    def block(self) -> dict[str, str]:
        return {"name": MODELS[self.name]} | ({"weights": str(self.weights)} if self.weights else {})

    @functools.cache  # noqa: B019
    def images(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first of a seeded order that the model gets right, as uint8 [N, C, H, W], with their labels."""
        if self.hard:
            images, labels = Workload(self.name).images(_TRIED_FOR_A_HARD_ONE * count)
            left = _survive(self.network(), torch.from_numpy(images) / 255, torch.from_numpy(labels))
            return images[left][:count], labels[left][:count]
        if self.is_cifar:
            test = np.load(data_folder() / "cifar10-test.npz")
            order = np.random.default_rng(0).permutation(len(test["labels"]))[: 2 * count + 10]
            images, labels = np.ascontiguousarray(test["images"][order].transpose(0, 3, 1, 2)), test["labels"][order]
        else:
            folder = data_folder() / "imagenet-100"
            rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))[: count * 3 // 2 + 3]
            images = np.stack([pixels.prepare(pixels.decode(folder / row["file"]), self.shape, "crop") for row in rows])
            labels = np.array([int(row["label"]) for row in rows])
        network = self.network()
        logits = torch.cat([network(batch / 255) for batch in torch.from_numpy(images).split(8)])
        right = np.flatnonzero(logits.argmax(dim=1).numpy() == labels)[:count]
        return images[right], labels[right].astype(np.int64)


def _survive(network: Classifier, clean: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
    import torchattacks

    bim = torchattacks.BIM(network, eps=1 / 255, alpha=0.4 / 255, steps=5)
    batches = zip(clean.split(64), labels.split(64), strict=True)
    return torch.cat([network(bim(some, own)).argmax(dim=1) == own for some, own in batches]).numpy()


def data_folder() -> Path:
    if not (folder := os.environ.get("SWEEP_TEST_DATA")):
        raise SystemExit("SWEEP_TEST_DATA must name the folder of real images and weights; see docs/development.md")
    return Path(folder).resolve()
