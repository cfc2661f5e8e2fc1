"""A fast back end is used only while it is the user's model."""

import dataclasses

import numpy as np
import pytest
import torch

from sweep.attacks import ATTACKS
from sweep.defenses.base import Defense
from sweep.engine.batcher import Batcher
from sweep.engine.messages import Failure
from sweep.kernels.errors import CannotRun
from sweep.kernels.hazards import Hazards, find_hazards
from sweep.kernels.precision import full_precision
from sweep.testing.harness import (
    DEVICE,
    attack,
    batcher_for,
    essence,
    finish,
    logits_of,
    pictures,
    runner_for,
    settings_for,
    succeeded,
    tasks_for,
)
from tests import awkward_nets as awkward
from tests import nets

HAZARDS = {
    "StraightThrough": Hazards(own_backward=True),
    "BackwardHook": Hazards(own_backward=True),
    "TensorHook": Hazards(own_backward=True),
    "Branch": Hazards(branches=True),
    **dict.fromkeys(["ForwardHook", "Frozen", "InPlace", "View", "Masked"], Hazards()),
}


def with_black_corners(count):
    images = pictures(count)
    images[::2, :, 0, 0] = 0
    return images


@pytest.mark.parametrize("name", [*HAZARDS, "Centred"])
def test_what_a_trace_would_miss_is_found(name):
    expected = HAZARDS.get(name, Hazards(uses_batch_mates=True))
    assert find_hazards(getattr(awkward, name)(), torch.from_numpy(pictures(1)[0]) / 255) == expected


def test_a_check_of_a_shape_or_of_a_constant_is_no_branch():
    class Checking(awkward.Base):
        def forward(self, images):
            assert images.shape[1] == 3 and self.norm.running_var.min() > 0
            return super().forward(images)

    assert find_hazards(Checking(), torch.rand(3, 12, 12)) == Hazards()


@pytest.mark.parametrize("name", HAZARDS)
def test_every_attack_breaks_the_same_images_as_on_the_plain_module(name):
    fast, plain = (runner_for(getattr(awkward, name)(), fast=each) for each in (True, False))
    broken = {}
    for kind in ATTACKS:
        settings = settings_for(kind, 4 if kind in ("bim", "pgd") else 60, eps=16 / 255)
        tasks = tasks_for(plain, with_black_corners(6), settings)
        broken[kind] = succeeded(plain, tasks, attack(kind, plain, tasks))
        assert succeeded(plain, tasks, attack(kind, fast, tasks)) == broken[kind], kind
    assert sum(broken["hopskipjump"]) >= 5 and (sum(broken["pgd"]) >= 5 or name == "Frozen")


@pytest.mark.parametrize("name", ["View", "ForwardHook"])
def test_these_keep_their_fast_back_ends_and_print_nothing(name, capfd, caplog):
    runner = runner_for(getattr(awkward, name)(), fast=True)
    assert "torch" not in (runner.scores.name, runner.gradients.name) or DEVICE.type == "cuda"  # where it may win
    assert capfd.readouterr() == ("", "") and not caplog.text


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU needs no export")
def test_a_fallback_prints_one_plain_line(capfd, caplog):
    assert runner_for(awkward.Unexportable(), fast=True).scores.name.startswith("torch")
    assert len(caplog.messages) == 1 and "\n" not in caplog.messages[0] and "Traceback" not in capfd.readouterr().err


def going_wrong(runner, kind, after):
    """From its `after`th batch on, the fast back end has the classes in another order."""
    backend, batches = getattr(runner, kind), []

    def forward(images):
        batches.append(1)
        return backend.forward(images).roll(int(len(batches) > after), 1)

    runner.backends[kind, "float32"] = dataclasses.replace(backend, forward=forward)


@pytest.mark.parametrize("name", ["square", "simba", "hopskipjump", "pgd"])
@pytest.mark.parametrize("after", [0, 3])
def test_a_back_end_that_goes_wrong_in_a_run_is_dropped_and_its_cells_are_done_again(name, after, caplog):
    runner, plain = runner_for(fast=True), runner_for()
    going_wrong(runner, "gradients" if name == "pgd" else "scores", after)
    tasks = tasks_for(plain, pictures(4), settings_for(name, 8 if name == "pgd" else 80, eps=1 / 255, step=0.02))
    runs, expected = attack(name, runner, tasks), attack(name, plain, tasks)
    assert [run.backend for run in runs] == ["torch"] * 4 and len(caplog.messages) == 1
    assert [(run.queries, run.stop_reason) for run in runs] == [(run.queries, run.stop_reason) for run in expected]
    assert succeeded(plain, tasks, runs) == succeeded(plain, tasks, expected)


def test_a_snapshot_from_a_dropped_back_end_is_not_resumed():
    runner, plain = runner_for(fast=True), runner_for()
    (task,) = tasks_for(plain, pictures(1), settings_for("square", 60, eps=1 / 255), tau=1 - 1e-12)
    batcher = batcher_for("square", runner_for(nets.convnet(seed=1)), [task])
    for _ in range(20):
        batcher.run(1e-9)
    tainted = dataclasses.replace(task, snapshot=batcher.release(1)[task.key])
    going_wrong(runner, "scores", 0)
    expected = essence(*attack("square", plain, [task]))
    assert essence(*attack("square", runner, [tainted])) == expected != essence(*attack("square", plain, [tainted]))


def test_a_back_end_that_raises_in_a_run_is_dropped():
    runner = runner_for(fast=True)
    runner.backends["scores", "float32"] = dataclasses.replace(runner.scores, forward=lambda images: images[99])
    (run,) = attack("square", runner, tasks_for(runner, pictures(1), settings_for("square", 5)))
    assert run.backend == "torch"


def test_a_defense_whose_fast_form_is_wrong_is_applied_in_its_plain_form(caplog):
    class Lazy(Defense):
        name = "lazy"

        def apply(self, images):
            return images.flip(3)

        def apply_fast(self, images):
            return images

    runner, images = runner_for(), pictures(4)
    tasks = tasks_for(runner, images[..., ::-1].copy(), settings_for("square", 300, eps=32 / 255))
    tasks = [dataclasses.replace(task, clean=image) for task, image in zip(tasks, images, strict=True)]
    batcher = Batcher(ATTACKS["square"], runner, defense=Lazy())
    batcher.waiting.extend(tasks)
    seen = logits_of(runner, [run.adversarial[..., ::-1] for run in finish(batcher, tasks)]).argmax(dim=1)
    assert all(seen.numpy() != [task.goal.label for task in tasks]) and "apply_fast" in caplog.text


def test_a_model_that_looks_at_its_batch_is_shown_one_image_at_a_time():
    network, runner = awkward.Centred().to(DEVICE), runner_for(awkward.Centred(), fast=True)
    images = (pictures(6) * np.linspace(0.2, 1, 6).reshape(-1, 1, 1, 1)).astype(np.uint8)
    tasks = tasks_for(runner, images, settings_for("square", 200, eps=8 / 255))
    runs = attack("square", runner, tasks)
    alone = [network(torch.tensor(run.adversarial[None]).to(DEVICE) / 255).argmax().item() for run in runs]
    expected = [found != task.goal.label for found, task in zip(alone, tasks, strict=True)]
    assert [run.stop_reason == "goal" for run in runs] == expected and any(expected)


@pytest.mark.parametrize("name", ["square", "bim"])
@pytest.mark.parametrize("seed", range(4))
def test_no_chance_flip_is_a_success_and_none_ends_a_search(name, seed):
    steady, fickle = runner_for(awkward.Base()), awkward.Fickle()
    fickle.luck.seed(seed)
    tasks = tasks_for(steady, pictures(40, seed=seed), settings_for(name, 100 if name == "square" else 2, eps=1 / 255))
    try:
        runs = attack(name, runner_for(fickle), tasks)
    except CannotRun as error:
        assert "answers the same image differently" in str(error)
        return
    kept = [(task, run) for task, run in zip(tasks, runs, strict=True) if not isinstance(run, Failure)]
    claimed = [bool(run.trace[-1, 2]) for _, run in kept]
    verdicts = succeeded(steady, *zip(*kept, strict=True)) if kept else []  # Every cell may have met a flip.
    assert all(won or not claim for won, claim in zip(verdicts, claimed, strict=True))


def precision_settings():
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    return [each.fp32_precision for each in switches]


@pytest.mark.parametrize("way", ["default", "tf32", "medium"])
def test_full_precision_holds_inside_and_the_callers_settings_come_back(way):
    untouched = precision_settings()
    try:
        if way == "tf32":
            torch.backends.fp32_precision = "tf32"
        elif way == "medium":
            torch.set_float32_matmul_precision("medium")
        before = precision_settings()
        with torch.autocast("cpu"):
            with full_precision():
                assert precision_settings() == ["ieee"] * 4
                ones = torch.full((256, 256), 1 + 2**-12)
                assert (ones @ torch.eye(256) == 1 + 2**-12).all()
            assert torch.is_autocast_enabled("cpu")
        assert precision_settings() == before and (before != untouched or way == "default")
        assert way != "medium" or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        for switch in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            switch.fp32_precision = "none"
    assert precision_settings() == untouched
