"""The peers' untargeted attacks behind one signature. Images are [0, 1] floats."""

import logging
from collections.abc import Callable
from typing import Any

import foolbox
import numpy as np
import pyautoattack
import torch
import torchattack
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from torch import nn

from benchmarks import plain, wrapped

logging.getLogger("art").setLevel(logging.ERROR)

# The network, images, labels, batch size, and the settings of our own attack.
Peer = Callable[[nn.Module, np.ndarray, np.ndarray, int, dict[str, Any]], None]


def _device(network: nn.Module) -> torch.device:
    return next(network.parameters(), torch.zeros(0)).device


def _art(build: Callable[..., Any], *, probabilities: bool = False, together: bool = False) -> Peer:
    def run(network: nn.Module, images: np.ndarray, labels: np.ndarray, batch: int, settings: dict[str, Any]) -> None:
        classes = 10 if images.shape[-1] == 32 else 1000
        module = nn.Sequential(network, nn.Softmax(dim=1)) if probabilities else network
        options = {"clip_values": (0, 1), "device_type": "cpu" if _device(network).type == "cpu" else "gpu"}
        estimator = PyTorchClassifier(module, nn.CrossEntropyLoss(), images.shape[1:], classes, **options)
        size = batch if together else 1
        for start in range(0, len(images), size):
            build(estimator, batch, settings).generate(images[start : start + size])

    return run


def _batched(attack: Callable[[nn.Module, torch.Tensor, torch.Tensor, dict[str, Any]], Any]) -> Peer:
    def run(network: nn.Module, images: np.ndarray, labels: np.ndarray, batch: int, settings: dict[str, Any]) -> None:
        for some, own in zip(torch.from_numpy(images).split(batch), torch.from_numpy(labels).split(batch), strict=True):
            attack(network, some.to(_device(network)), own.to(_device(network)), settings)

    return run


def _foolbox(build: Callable[[dict[str, Any]], Any]) -> Peer:
    def attack(network: nn.Module, images: torch.Tensor, labels: torch.Tensor, settings: dict[str, Any]) -> None:
        try:
            build(settings).run(foolbox.PyTorchModel(network, (0, 1), device=images.device), images, labels)
        except ValueError as error:
            # One image without a start aborts its whole batch.
            if "init_attack failed" not in str(error):
                raise

    return _batched(attack)


def _plain(attack: Callable[..., None]) -> Peer:
    def run(network: nn.Module, images: np.ndarray, labels: np.ndarray, batch: int, settings: dict[str, Any]) -> None:
        for image, label in zip(images, labels.tolist(), strict=True):
            attack(network, image, label, batch, settings["eps"], settings["max_queries"])

    return run


def _hopskipjump_iterations(settings: dict[str, Any]) -> int:
    """Enough to use the budget."""
    return int((settings["max_queries"] * 1.5 / 100) ** (2 / 3)) + 1


def _autoattack(*parts: str) -> Peer:
    def attack(network: nn.Module, images: torch.Tensor, labels: torch.Tensor, settings: dict[str, Any]) -> None:
        chosen = {"attacks": list(parts), "version": "custom"} if parts else {}
        original = pyautoattack.AutoAttack(network, eps=settings["eps"], device=images.device, **chosen)
        original.run_standard_evaluation(images, labels)

    return _batched(attack)


PEERS: dict[str, dict[str, Peer]] = {
    "apgd": {"pyautoattack": _autoattack("apgd-ce")},
    "fab": {"pyautoattack": _autoattack("fab-t")},
    "autoattack": {"pyautoattack": _autoattack()},
    "cascade": {"pyautoattack": _autoattack()},
    "rays": {"plain": _plain(plain.rays)},
    "mi_fgsm": {"torchattack": _batched(lambda net, x, y, own: torchattack.MIFGSM(net, steps=own["steps"])(x, y))},
    "outside": {"torchattacks": _batched(lambda net, x, y, own: wrapped.bim(net, x, y, own["steps"]))},
    "ea": {"plain": _plain(plain.ea)},
    "mga": {"plain": _plain(plain.mga)},
    "bim": {"torchattacks": _batched(lambda net, x, y, own: torchattacks.BIM(net, steps=own["steps"])(x, y))},
    "pgd": {"torchattacks": _batched(lambda net, x, y, own: torchattacks.PGD(net, steps=own["steps"])(x, y))},
    "simba": {
        "ART": _art(
            lambda model, _, own: evasion.SimBA(
                model, max_iter=own["max_queries"] // 2, epsilon=own["step"], verbose=False
            ),
            probabilities=True,
        )
    },
    "square": {
        "ART": _art(
            lambda model, batch, own: evasion.SquareAttack(
                model, max_iter=own["max_queries"] // 3, eps=own["eps"], p_init=0.05, batch_size=batch, verbose=False
            ),
            together=True,
        ),
        "torchattacks": _batched(
            lambda net, x, y, own: torchattacks.Square(net, eps=own["eps"], n_queries=own["max_queries"], p_init=0.05)(
                x, y
            )
        ),
    },
    "hopskipjump": {
        "ART": _art(
            lambda model, batch, own: evasion.HopSkipJump(
                model, batch, max_iter=_hopskipjump_iterations(own), verbose=False
            )
        ),
        "Foolbox": _foolbox(lambda own: foolbox.attacks.HopSkipJumpAttack(steps=_hopskipjump_iterations(own))),
    },
    "boundary": {
        "ART": _art(
            lambda model, batch, own: evasion.BoundaryAttack(
                model, batch, targeted=False, max_iter=own["max_queries"] // 21, verbose=False
            )
        ),
        "Foolbox": _foolbox(lambda own: foolbox.attacks.BoundaryAttack(steps=own["max_queries"])),
    },
}
