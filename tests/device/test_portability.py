import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability, tmp_path):
    pytest.importorskip("triton")
    output = python("-m", "tests.device.compile_kernels", capability, TRITON_INTERPRET="0", TRITON_HOME=str(tmp_path))
    sizes = dict(line.split() for line in output.splitlines())
    assert {"mark_kernel", "breed_kernel", "signs_kernel", "sign_step_kernel"} <= set(sizes)
    assert all(int(size) > 1000 for size in sizes.values())


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_any_device_and_writes_its_figures(tmp_path):
    blocked = "import runpy, sys; sys.modules.update(ray=None, polars=None, pydantic=None)"
    running = "runpy.run_module('benchmarks', run_name='__main__')"
    python("-c", f"{blocked}; {running}", "device", "--only", "resnet20 bim", "--out", str(tmp_path / "gpu.md"))
    model, attack, precision, _, rate = (tmp_path / "gpu.md").read_text().splitlines()[-1].split(" | ")[:5]
    assert (model, attack, precision) == ("| resnet20", "bim", "auto") and int(rate.replace(",", "")) > 0


def test_a_worker_and_its_tests_and_benchmark_need_no_ray_polars_or_pydantic():
    modules = [
        "sweep." + ".".join(file.relative_to(ROOT).with_suffix("").parts).removeprefix("sweep.")
        for folder in (
            "kernels",
            "sweep/attacks",
            "sweep/defenses",
            "sweep/engine",
            "sweep/models",
            "sweep/probes",
            "sweep/training",
        )
        for file in (ROOT / folder).glob("[!_]*.py")
    ]
    script = f"""
import importlib, sys, pytest
sys.modules.update(ray=None, polars=None, pydantic=None)
for name in {[*modules, "benchmarks.device"]}:
    importlib.import_module(name)
sys.exit(pytest.main(["tests/device", "-q", "-k", "spy and ea"]))
"""
    assert " passed" in python("-c", script)
