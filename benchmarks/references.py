"""The original AutoAttack's survivors in each case. They take hours, so each result is kept in the cache."""

import hashlib
import json
import tempfile
import time
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from pyautoattack import AutoAttack
from torch import nn

import sweep
from benchmarks import robust_nets
from benchmarks.workloads import Workload, data_folder
from sweep.cache import cache_folder
from sweep.models.classifier import Classifier
from sweep.models.weights import load_weights, read_checkpoint
from sweep.settings import fraction

_ROBUST = {
    "resnet4b": ("cifar10-resnet4b.pth", (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "trades": ("mnist-trades-smallcnn.pt", (0.0,), (1.0,)),
}


@dataclass(frozen=True)
class Case:
    """A model, a bound, and the first so many images of a seeded order."""

    model: str
    norm: str
    bound: str
    count: int

    @property
    def eps(self) -> float:
        return fraction(self.bound)

    def __str__(self) -> str:
        return f"{self.model} {self.norm} {self.bound} {self.count}"


class _Rounding(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images * 255).round() / 255


class _Scaling(nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits * 1000


def network_of(model: str) -> nn.Module:
    """`model` may end in -rounding, for one that rounds its input to 8 bits, or in -scaled, for logits times 1,000."""
    name, _, form = model.partition("-")
    if name in _ROBUST:
        (file, mean, std), bare = _ROBUST[name], getattr(robust_nets, name)()
        load_weights(bare, read_checkpoint(path := data_folder() / "weights" / file), path)
        network = Classifier(bare, mean, std)
    else:
        network = _madry() if name == "madry" else Workload(name).network()
    layers = {"": [network], "rounding": [_Rounding(), network], "scaled": [network, _Scaling()]}[form]
    return (nn.Sequential(*layers) if form else network).eval()


def images_of(model: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the first of a seeded order, as uint8 [N, C, H, W], with their labels."""
    test = np.load(data_folder() / ("mnist-test.npz" if model == "trades" else "cifar10-test.npz"))
    order = np.random.default_rng(0).permutation(len(test["labels"]))[:count]
    images = test["images"][order].reshape(count, *test["images"].shape[1:3], -1)
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2)), test["labels"][order].astype(np.int64)


def original(case: Case) -> tuple[set[int], float]:
    """Gives the images that pyautoattack leaves, and its CPU seconds."""
    network, (images, labels) = network_of(case.model), images_of(case.model, case.count)
    weights = hashlib.sha256(safetensors.torch.save({k: v.contiguous() for k, v in network.state_dict().items()}))
    file = cache_folder() / "benchmarks" / f"{case} {weights.hexdigest()[:8]}.json".replace("/", "_")
    if not file.exists():
        attack, start = AutoAttack(network, norm=case.norm.capitalize(), eps=case.eps, seed=0), time.process_time()
        adversarial, _ = attack.run_standard_evaluation(torch.from_numpy(images) / 255, torch.from_numpy(labels))
        seconds, survivors = time.process_time() - start, np.flatnonzero(network(adversarial).argmax(dim=1) == labels)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"survivors": survivors.tolist(), "seconds": seconds}))
    kept = json.loads(file.read_text())
    return set(kept["survivors"]), kept["seconds"]


def _madry() -> Classifier:
    """ResNet-20, after an epoch of our own Madry training at 4/255."""
    workload, file = Workload("resnet20"), cache_folder() / "benchmarks/madry.safetensors"
    if not file.exists():
        job = {
            "images": {"path": str(data_folder() / "cifar10-test.npz"), "count": 2},
            "train_images": {"path": str(data_folder() / "cifar10-train.npz")},
            "models": [workload.block],
            "attacks": [{"name": "bim", "steps": 1}],
            "defenses": [{"name": "adversarial_training", "form": "madry", "eps": "4/255", "epochs": 1}],
        }
        with tempfile.TemporaryDirectory() as folder:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(next(sweep.run(job, folder, workers=0).out.glob("weights/*")).read_bytes())
    classifier = workload.network()
    load_weights(classifier.network, read_checkpoint(file), file)
    return classifier
