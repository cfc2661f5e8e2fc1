"""The trainer and its augmentation, against plain torch."""

import dataclasses
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.transforms.v2 import functional as transforms

from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.engine.messages import TrainTask
from sweep.engine.trainer import Trainer
from sweep.kernels.augment import shifted
from sweep.models.classifier import Classifier
from sweep.models.zoo import ZOO
from sweep.training.settings import TrainingSettings
from tests import nets

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CPU = torch.device("cpu")


def task_for(network, count=21, side=12, adversary=None, **settings):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (count, 3, side, side), dtype=np.uint8), rng.integers(0, 5, count)
    fitted = TrainingSettings(**settings).fitted(images.shape[1:], 0)
    return TrainTask("key", pickle.dumps(Classifier(network, [0.5], [0.25])), images, labels, fitted, adversary)


def trained(task, device=CPU):
    trainer = Trainer(task, device)
    trainer.run(600)
    return safetensors.torch.load(trainer.result().weights), trainer.result().curve


@given(st.integers(0, 3), st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_augmentation_is_torchvisions_pad_crop_and_flip(padding, height, width, seed):
    rng = np.random.default_rng(seed)
    images = torch.from_numpy(rng.integers(0, 256, (4, 3, height, width), dtype=np.uint8))
    corners, mirrored = rng.integers(2 * padding + 1, size=(4, 2)), rng.random(4) < 0.5
    ours = shifted(images.to(DEVICE), padding, corners, mirrored).cpu()
    for image, own, (top, left), flip in zip(images, ours, corners.tolist(), mirrored, strict=True):
        expected = transforms.crop(transforms.pad(image, [padding]), top, left, height, width)
        assert own.equal(transforms.hflip(expected) if flip else expected)


def test_full_batch_training_gives_the_weights_of_a_plain_loop():
    network = nets.convnet(scale=0.1)
    network[3] = nn.Identity()
    task = task_for(network, epochs=5, shift=0, flip=False)
    weights, curve = trained(task)

    images, labels, losses = (torch.tensor(task.images) / 255 - 0.5) / 0.25, torch.tensor(task.labels), []
    optimizer = torch.optim.SGD(network.train().requires_grad_().parameters(), 0.01, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(network(images), labels))
        losses[-1].backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(weights, dict(network.state_dict()), atol=1e-5, rtol=1e-4)
    assert [row["loss"] for row in curve] == pytest.approx([loss.item() for loss in losses], rel=1e-4)


@pytest.mark.parametrize("adversary", [None, (8, 2)])
def test_resuming_after_every_step_changes_nothing(adversary):
    task = task_for(nets.convnet(), adversary=adversary, epochs=2, batch_size=5)
    trainer, steps = Trainer(dataclasses.replace(task, snapshot=b"cut short"), CPU), 0
    while not trainer.is_done:
        steps += trainer.run(1e-7) > 0
        trainer = Trainer(dataclasses.replace(task, snapshot=trainer.snapshot()), CPU)
    assert steps == 8
    torch.testing.assert_close(safetensors.torch.load(trainer.result().weights), trained(task)[0], atol=0, rtol=0)


def test_madrys_images_keep_their_bound_and_raise_the_loss():
    task = task_for(nets.Spy(nets.convnet()), count=2, adversary=(8, 5), epochs=1, shift=0, flip=False, rate=1e-9)
    task.images[1], task.labels[1] = task.images[0], task.labels[0]
    trainer = Trainer(dataclasses.replace(task, keeps_statistics=True), DEVICE)
    trainer.run(600)
    levels = (trainer._classifier.network.seen[-1] * 0.25 + 0.5) * 255
    assert (levels - torch.tensor(task.images)).abs().max().item() == pytest.approx(8, abs=1e-3)
    clean = trained(dataclasses.replace(task, adversary=None, keeps_statistics=True), DEVICE)[1]
    assert trainer.result().curve[0]["loss"] > clean[0]["loss"] + 1


def test_only_madrys_form_has_the_new_revision():
    forms = [pickle.loads(pickle.dumps(AdversarialTraining(form))) for form in ("samples", "madry")]
    assert [each.revision for each in forms] == [1, 2] and "revision" not in forms[1].canonical()


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv2d(3, 4, 3), nn.Linear(400, 5)

    def forward(self, images):
        return self.head(self.features(images).view(len(images), -1))


def test_a_network_that_flattens_with_view_learns():
    curve = trained(task_for(Viewing(), epochs=30, shift=0, flip=False), DEVICE)[1]
    assert curve[0]["accuracy"] < 0.6 and curve[-1]["accuracy"] == 1


@pytest.mark.parametrize("name", [name for name in ZOO if "/" in name])
def test_every_cifar_architecture_takes_a_step(name):
    network = ZOO[name].build(ZOO[name].classes)
    (first, before), (weights, curve) = (
        next(network.named_parameters()),
        trained(task_for(network, 2, 32, epochs=1), DEVICE),
    )
    assert np.isfinite(curve[0]["loss"]) and not torch.allclose(weights[first], before, atol=1e-5, rtol=0)
