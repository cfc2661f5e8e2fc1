"""Local sessions of real Ray that are too slow for the main suite."""

import os
import subprocess
import sys

import numpy as np
import pytest

import sweep
from tests.product.jobs import assert_same_rows, command, results_of, toy_images, write_job

BAD_WORKER = """
import os, ray, time
from sweep.testing.nets import Spy, convnet

class Network(Spy):
    '''The first worker to use it is the bad one.'''

    def __init__(self):
        super().__init__(convnet())

    def forward(self, images):
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            try:
                os.symlink(str(os.getpid()), os.environ["BAD_WORKER"])
            except FileExistsError:
                pass
            if os.readlink(os.environ["BAD_WORKER"]) == str(os.getpid()):
                if os.environ["FAULT"] == "sticky":
                    import torch
                    torch.arange = None
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            time.sleep(0.01 * len(images))
        return self.network(images)
"""


@pytest.mark.parametrize(("fault", "note"), [("plain", "others run"), ("sticky", "has stopped working")])
def test_a_bad_actor_fails_no_cell(job, out, tmp_path, fault, note):
    (tmp_path / "net.py").write_text(BAD_WORKER)
    np.savez(job["images"]["path"], images=toy_images(60))
    job["models"][0] |= {"factory": f"{tmp_path}/net.py:Network", "backend": "torch"}
    environment = os.environ | {"BAD_WORKER": str(tmp_path / "pid"), "FAULT": fault}
    said = command("run", write_job(job, tmp_path / "job.toml"), "--out", out, "--workers", 2, env=environment).stderr
    assert note in said and "Traceback" not in said, said
    assert_same_rows(sweep.open(out).results.collect(), results_of(job, tmp_path / "alone"))


def test_a_session_uses_its_own_token_and_leaves_the_callers_in_force(tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("the-callers")
    script = """
import os, ray
from ray._raylet import AuthenticationTokenLoader
from sweep.driver.ray_session import ray_session

token, before = AuthenticationTokenLoader.instance().get_raw_token, dict(os.environ)
assert token() == "the-callers"
with ray_session(None, 1):
    assert token() != "the-callers" and ray.get(ray.remote(lambda: 7).remote()) == 7
    assert "GPU" not in ray.cluster_resources()
assert token() == "the-callers"
assert not {name for name, _ in os.environ.items() ^ before.items()} - {"PYTHONBREAKPOINT"}  # Ray sets that one.
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"HOME": str(tmp_path)}, check=True, timeout=120)


def test_workers_get_only_the_gpus_that_work():
    """Ray takes our word for the number of GPUs, so none is needed."""
    script = """
import os, ray
from sweep.driver.ray_session import ray_session

@ray.remote(num_gpus=1, num_cpus=0)
class Asked:
    def shown(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]

with ray_session(None, 1, [0, 2]):
    actors = [Asked.remote(), Asked.remote()]
    assert sorted(ray.get([each.shown.remote() for each in actors])) == ["4", "7"]
assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,7"
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "4,5,7"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)
