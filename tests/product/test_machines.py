"""What a run takes from its machine, and from Ray."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

import sweep
from sweep.driver import ray_private
from sweep.driver.actor import code_digest
from sweep.driver.options import WorkerOptions
from sweep.kernels import devices
from sweep.search_path import LibrariesFirst
from sweep.store.export import export_weights
from tests.product.jobs import labels_by, run, toy_images, write_job

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("given", "joined"), [("localhost:6379", "localhost:6379"), ("auto", "auto"), ("local", None), ("", None)]
)
def test_an_address_is_taken_whole(given, joined, monkeypatch):
    assert WorkerOptions(given).cluster == joined
    monkeypatch.setenv("RAY_ADDRESS", given)
    assert WorkerOptions().cluster == joined


def test_gpus_that_torch_cannot_use_leave_the_work_to_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "device_error", lambda device: RuntimeError("too old"))
    assert WorkerOptions().torch_device() == "cpu" and len(caplog.messages) == 1
    with pytest.raises(sweep.InputError, match="none that torch can use"):
        WorkerOptions(device="gpu").torch_device()
    monkeypatch.setattr(devices, "device_error", lambda device: None if device.index else RuntimeError("too old"))
    assert (WorkerOptions().torch_device(), WorkerOptions(device="cpu").torch_device()) == ("cuda:1", "cpu")


@pytest.mark.parametrize("layout", ["checkout", "wheel"])
def test_the_workers_digest_covers_the_kernels_and_not_the_way_of_installing(layout, tmp_path, monkeypatch):
    ours, kernels = code_digest(), tmp_path / ("kernels" if layout == "checkout" else "sweep/kernels")
    shutil.copytree(ROOT / "sweep", tmp_path / "sweep")
    shutil.copytree(ROOT / "kernels", kernels)
    monkeypatch.setattr(sweep, "__path__", [str(tmp_path / "sweep"), str(tmp_path)])
    digests = {code_digest()}
    assert digests == {ours}
    for file in (files := [*kernels.glob("*.py"), tmp_path / "sweep/engine/worker.py"]):
        file.write_bytes(file.read_bytes() + b"#")
        digests.add(code_digest())
    assert len(digests) == 1 + len(files)


def test_rays_private_names_are_in_one_file_and_nothing_is_mocked():
    files = [file for folder in ("sweep", "kernels", "analyses") for file in (ROOT / folder).rglob("*.py")]
    private = r"\bray(\.\w+)*\._[a-z]|\b_temp_dir\b|\bunittest\b"
    assert [file.name for file in files if re.search(private, file.read_text())] == ["ray_private.py"]


def test_rays_private_names_still_do_what_they_are_used_for(monkeypatch):
    """tests/cluster/test_local_ray.py checks the token, test_on_ray.py the folder, and tests/installs the path."""
    from ray._private import services

    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "a routable address")
    monkeypatch.setattr(ray_private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_private.loopback_only():
        assert ray.util.get_node_ip_address() in ("127.0.0.1", "::1")
    assert ray.util.get_node_ip_address() == "a routable address"
    assert 1 <= ray_private.cpu_quota() <= os.cpu_count()
    ray_private.forget_token()


def test_the_users_folder_is_searched_last_and_then_gets_its_place_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", "/first", str(tmp_path), "/second"])
    with LibrariesFirst():
        assert sys.path == ["/first", "/second", "", str(tmp_path)]
        sys.path.append("/added")
    assert sys.path == ["", "/first", str(tmp_path), "/second", "/added"]


KILLED_IN_TRAINING = """
import glob, os, signal, sys, time
import sweep
from sweep.driver import scheduler
from sweep.engine.trainer import Trainer

def train_on(self, epoch, batch, real=Trainer._train_on):
    if (epoch, batch) == (2, 2):
        while not glob.glob(f"{sys.argv[2]}/snapshots/*"):  # They are written in the background.
            time.sleep(0.05)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, epoch, batch)

Trainer._train_on, scheduler.SLICE_SECONDS = train_on, 1e-7
sweep.run(*sys.argv[1:], workers=0, device="cpu")
"""


def test_training_that_is_killed_resumes_to_the_same_weights(job, out, tmp_path, monkeypatch):
    from sweep.engine.trainer import Trainer

    images = toy_images(40, seed=1)
    np.savez(tmp_path / "train.npz", images=images, labels=labels_by(images))
    job["train_images"] = {"path": str(tmp_path / "train.npz")}
    job["models"][0]["train"] = {"epochs": 4, "batch_size": 10}
    path = write_job(job, tmp_path / "job.toml")
    assert subprocess.call([sys.executable, "-c", KILLED_IN_TRAINING, path, out], timeout=120) == -signal.SIGKILL

    steps, real = [], Trainer._train_on
    monkeypatch.setattr(Trainer, "_train_on", lambda self, *step: (steps.append(step), real(self, *step))[1])
    resumed, unbroken = (
        export_weights(run(path, store, device="cpu").store, tmp_path / f"{store.name}-weights")[0]
        for store in (out, tmp_path / "unbroken")
    )
    assert steps[0] in [(1, 0), (2, 0)] and steps[-16] == (0, 0)
    assert resumed.read_bytes() == unbroken.read_bytes()
