"""How often `mi_fgsm` transfers from ResNet-50, and its CPU time, beside torchattack's on the same photos."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torchattack

from benchmarks.workloads import Workload
from sweep.attacks.goals import Goal
from sweep.attacks.mi_fgsm import MiFgsmSettings
from sweep.engine.messages import AttackTask
from sweep.kernels.execution import torch_threads
from sweep.testing.harness import attack, runner_for

_SOURCE, _TARGETS = "resnet50", ("resnet18", "densenet121", "mobilenetv2", "mobilenetv3", "deit")
_PHOTOS, _EPS, _PEERS_BATCH = 32, 16 / 255, 4
HEADER = "form", "by", "CPU seconds", *_TARGETS
_FORMS = {
    "plain": ({}, torchattack.MIFGSM),
    "diversity": ({"diversity": 0.5}, partial(torchattack.DIFGSM, resize_rate=1.1, diversity_prob=0.5)),
}


def measure(only: str) -> Iterator[tuple[Any, ...]]:
    source, targets = Workload(_SOURCE), [Workload(name).network() for name in _TARGETS]
    (images, labels), network = source.images(_PHOTOS), source.network()
    clean, truth = torch.from_numpy(images) / 255, torch.from_numpy(labels)
    right = [target(clean).argmax(dim=1) == truth for target in targets]

    def fooled(adversarial: torch.Tensor) -> list[str]:
        saved = adversarial.detach().mul(255).round() / 255
        wrong = [target(saved).argmax(dim=1) != truth for target in targets]
        return [f"{int((each & own).sum())}/{int(own.sum())}" for each, own in zip(wrong, right, strict=True)]

    with torch_threads(1):
        runner = runner_for(network, source.shape, fast=True)
        _ = runner.backend("gradients", "auto")
        for form, (keys, peer) in (each for each in _FORMS.items() if only in each[0]):
            settings, start = MiFgsmSettings(eps=_EPS, **keys), time.process_time()
            tasks = [AttackTask(str(at), images[at], Goal(int(labels[at])), settings, at, ()) for at in range(_PHOTOS)]
            ours = np.stack([run.adversarial for run in attack("mi_fgsm", runner, tasks, precision="auto")])
            yield form, "advsweep", f"{time.process_time() - start:.0f}", *fooled(torch.from_numpy(ours) / 255)
            torch.manual_seed(0)
            batches, start = zip(clean.split(_PEERS_BATCH), truth.split(_PEERS_BATCH), strict=True), time.process_time()
            theirs = torch.cat([peer(network, eps=_EPS)(*batch) for batch in batches])
            yield form, "torchattack", f"{time.process_time() - start:.0f}", *fooled(theirs)
