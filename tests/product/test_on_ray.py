"""The command line on real Ray."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest

import sweep
from sweep.driver.ray_cleanup import MARK
from sweep.store.layout import Layout
from sweep.store.snapshots import Snapshots
from tests.product.jobs import NETS, SWEEP, assert_same_rows, command, results_of, toy_images, wait_until, write_job


class Runs:
    """Starts sweeps whose every descendant can be found by a mark in its environment."""

    def __init__(self, path, out):
        self.arguments, self.mark = [*SWEEP, "run", path, "--out", str(out), "--workers", "2"], uuid.uuid4().hex

    def start(self):
        # Ray's workers overwrite their environment with their title unless told not to.
        environment = os.environ | {"SWEEP_TEST_MARK": self.mark, "SPT_NOENV": "1"}
        self.driver = subprocess.Popen(
            self.arguments, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        return self.driver

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [each for each in everyone if (each.info["environ"] or {}).get("SWEEP_TEST_MARK") == self.mark]


@pytest.fixture
def runs(job, out, tmp_path):
    np.savez(job["images"]["path"], images=toy_images(4))
    job["attacks"] = [{"name": "ea", "target": "random", "tau": 1 - 1e-15, "iterations": 1500}]
    job["defenses"] = [{"name": "median"}]
    job["models"][0] |= {"factory": f"{NETS}:Slow", "backend": "torch"}
    runs = Runs(write_job(job, tmp_path / "job.toml"), out)
    yield runs
    for process in runs.processes():
        process.kill()


def snapshots(out):
    return {file.name: file.stat().st_mtime_ns for file in (out / "snapshots").glob("*")}


@pytest.mark.slow
def test_kills_and_ctrl_c_change_no_row_and_leave_no_process(job, out, tmp_path, runs, monkeypatch):
    (tmp_path / "slow").touch()
    monkeypatch.setenv("SLOW_WHILE_EXISTS", str(tmp_path / "slow"))
    # Killed as Ray starts, and then twice in the middle of long cells.
    driver = runs.start()
    wait_until(lambda: len(runs.processes()) > 3)
    driver.kill()
    for _ in range(2):
        before, driver = snapshots(out), runs.start()
        wait_until(lambda: snapshots(out) != before)  # noqa: B023
        (folder,) = {each.info["environ"].get(MARK) for each in runs.processes()} - {None}
        assert any(Path(folder).iterdir())
        driver.kill()
        wait_until(lambda: not runs.processes() and not Path(folder).exists(), 15)  # noqa: B023

    before, driver = snapshots(out), runs.start()
    next(line for line in driver.stderr if "queries/s" in line)
    os.killpg(driver.pid, signal.SIGINT)
    assert driver.wait(10) == 130 and "Progress is saved" in driver.stderr.read()
    assert len(Snapshots(Layout(out)).file_of) == 4 and not snapshots(out).items() & before.items()

    (tmp_path / "slow").unlink()
    assert runs.start().wait(200) == 0
    wait_until(lambda: not runs.processes(), 15)
    assert not snapshots(out)
    assert_same_rows(sweep.open(out).all_results.collect(), results_of(job, tmp_path / "unbroken"))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_a_local_sweep_listens_and_connects_on_loopback_only(job, out, tmp_path):
    from sweep.models.zoo import find_architecture

    name = "timm/mobilenetv3_small_100.lamb_in1k"
    find_architecture(name).weights_file()
    np.savez(job["images"]["path"], images=toy_images(2))
    job |= {"models": [{"name": name, "size": 32}], "attacks": [{"name": "ea", "max_queries": 100}]}
    tracing = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg", "-o", tmp_path / "calls"]
    arguments = [*SWEEP, "run", write_job(job, tmp_path / "job.toml"), "--out", out]
    # Without --workers so small a job runs in the driver, which then loads OpenVINO itself.
    both = '"$@" --workers 1 && "$@" --set seed=1'
    subprocess.run([*tracing, "sh", "-c", both, "sh", *arguments], check=True, timeout=300)

    calls = re.findall(r'(\w+)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)".*', (tmp_path / "calls").read_text())
    assert {"bind", "connect"} <= {call for call, _ in calls}
    outside = {
        (call, text) for call, text in calls if not ipaddress.ip_address(text.removeprefix("::ffff:")).is_loopback
    }
    assert not outside
    assert set(sweep.open(out).all_results.collect()["backend"]) == {"openvino"}


@pytest.mark.slow
def test_joining_a_cluster_where_one_image_crashes_its_worker(job, out, tmp_path):
    images = toy_images(4)
    images[2, 0] = 255
    np.savez(job["images"]["path"], images=images)
    job["models"][0] |= {"factory": f"{NETS}:Crashing"}
    head = """
import sys, ray
from sweep.driver.ray_session import ray_session
with ray_session(None, 2):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""
    token = os.path.join(os.environ["XDG_CACHE_HOME"], "advsweep/ray-home/.ray/auth_token")  # noqa: PTH118
    environment = os.environ | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with subprocess.Popen(
        [sys.executable, "-c", head], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as ray:
        address, path = ray.stdout.readline().strip(), write_job(job, tmp_path / "job.toml")
        command("run", path, "--out", out, "--address", address, "--workers", 1, status=1, env=environment)
        assert ray.poll() is None
    store = sweep.open(out)
    assert store.results.collect()["image"].to_list() == ["0", "1", "3"]
    assert "its worker died 3 times" in store.errors.collect()["message"].item()
