"""A wheel, an editable install and a bare checkout claim only `sweep`, and no file of a user's hides anything."""

import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import sweep
from tests.installs.environments import Environment, clone, pip, tracked_files
from tests.product.jobs import toy_images, write_job

NETWORK = """
from torch import nn

def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 5))
"""
SCRIPT = """
import sys
import sweep
before = list(sys.path)
summary = sweep.run("job.toml", "out", workers=1)
assert [entry for entry in sys.path if entry in before] == before and not summary.failed
"""
NAMES = """
import importlib.util, kernels, sweep.analyses.report, sweep.kernels.jpeg
assert hasattr(kernels, "get_kernel"), "it is not Hugging Face's"
assert not [name for name in ("analyses", "jobs", "tests", "benchmarks", "tools") if importlib.util.find_spec(name)]
print(sweep.__file__, sweep.kernels.jpeg.__file__, sweep.analyses.report.__file__)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, clone(folder / "clone"))
    shutil.rmtree(folder / "clone")
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "editable"])
def installed(request, tmp_path_factory):
    """With `transformers`, which brings a package named `kernels`."""
    folder = tmp_path_factory.mktemp(request.param)
    environment = Environment(folder / "env", "hf")
    is_wheel = request.param == "wheel"
    environment.install(*([request.getfixturevalue("wheel")] if is_wheel else ["--editable", clone(folder / "clone")]))
    environment.home = environment.packages / "sweep" if is_wheel else folder / "clone"
    return environment


def project(folder, environment, sparing=()):
    """A user's folder, with a small job and a script that fails in the name of every module that there is."""
    libraries = {each.name.removesuffix(".py") for each in environment.packages.iterdir()}
    standard = filter(importlib.util.find_spec, sys.stdlib_module_names)
    names = {*standard, *libraries, "sweep", "analyses"} - {"__future__", *sparing}
    for name in filter(str.isidentifier, names):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the user\\'s {name}.py was imported')")
    (folder / "model").mkdir()
    (folder / "model/net.py").write_text(NETWORK)
    np.savez(folder / "toys.npz", images=toy_images(2))
    job = {"images": {"path": "toys.npz"}, "models": [{"name": "toy", "factory": "model/net.py:convnet"}]}
    write_job(job | {"attacks": [{"name": "pgd"}, {"name": "square", "max_queries": 20}]}, folder / "job.toml")
    return folder


def assert_finished(store):
    assert len(rows := sweep.open(store).results.collect()) == 4 and "openvino" in rows["backend"]


def test_the_wheel_holds_every_tracked_file_and_claims_only_sweep(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    ours = [name for name in tracked_files() if name.split("/")[0] in ("sweep", "kernels", "analyses", "jobs")]
    expected = {"sweep/" + name.removeprefix("sweep/") for name in ours}
    assert {name for name in names if not name.split("/")[0].endswith(".dist-info")} == expected


def git_url(folder):
    author = "-c", "user.name=advsweep", "-c", "user.email=advsweep@example.com"
    for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        subprocess.check_call(["git", *step], cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_evaluate_and_the_demo_run_with_only_the_libraries_that_are_asked_for(source, wheel, tmp_path):
    environment = Environment(tmp_path / "env")
    environment.install(wheel if source == "wheel" else git_url(clone(tmp_path / "clone")))
    shutil.rmtree(tmp_path / "clone", ignore_errors=True)
    (tmp_path / "net.py").write_text(NETWORK)
    np.savez(tmp_path / "toys.npz", images=toy_images(2))
    environment.run(environment.sweep, "evaluate", "net.py:convnet", "toys.npz", "--out", "toy", cwd=tmp_path)
    assert sweep.open(tmp_path / "toy").robustness.collect()["clean"].to_list() == [2]
    environment.run(environment.sweep, "run", "demo", "--set", "attacks.ea.max_queries=100", cwd=tmp_path)
    environment.run(environment.sweep, "report", "runs/demo", cwd=tmp_path)
    assert (tmp_path / "runs/demo/report/index.html").stat().st_size


def test_an_install_leaves_other_names_alone_and_takes_nothing_from_this_checkout(installed, tmp_path):
    files = installed.run(installed.python, "-c", NAMES, cwd=tmp_path).split()[-3:]
    assert all(Path(file).resolve().is_relative_to(installed.home) for file in files)


def test_no_file_in_the_working_folder_hides_anything_from_the_command(installed, tmp_path):
    installed.run(
        installed.sweep, "run", "job.toml", "--out", "out", "--workers", "1", cwd=project(tmp_path, installed)
    )
    assert_finished(tmp_path / "out")


def test_no_file_beside_a_script_hides_anything_nor_does_a_folder_named_sweep(installed, tmp_path):
    # Python itself gives a script's `import sweep` a sweep.py that lies beside it, and puts any file before a
    # namespace package, wherever that is on the path.
    folders = [each for each in installed.packages.iterdir() if each.is_dir()]
    namespaces = [each.name for each in folders if not (each / "__init__.py").exists()]
    (project(tmp_path, installed, sparing=["sweep", *namespaces]) / "sweep").mkdir()
    (tmp_path / "study.py").write_text(SCRIPT)
    installed.run(installed.python, "study.py", cwd=tmp_path)
    assert_finished(tmp_path / "out")


def test_python_dash_m_takes_no_library_from_the_working_folder(installed, tmp_path):
    for name in ("random", "dataclasses", "typer", "torch", "kernels"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    (tmp_path / "sweep").mkdir()
    assert "square" in installed.run(installed.python, "-m", "sweep", "list", cwd=tmp_path)


def test_a_bare_checkout_works_beside_hugging_faces_kernels_in_the_driver_and_in_a_worker(tmp_path):
    """A worker joins only if its digest, which covers the kernels, is the driver's."""
    script = """
import os, kernels, sweep.analyses.report, sweep.kernels.jpeg
from sweep.driver.options import WorkerOptions
from sweep.driver.ray_pool import ray_pool
assert hasattr(kernels, "get_kernel")
os.chdir("..")
with ray_pool(WorkerOptions(workers=1, device="cpu")) as pool:
    pool.split_cores(1)
    while not (events := pool.receive(1)):
        pool.request(1)
print(events, sweep.kernels.jpeg.__file__)
"""
    environment, checkout = Environment(tmp_path / "env", "hf"), clone(tmp_path / "clone")
    said = environment.run(environment.python, "-c", script, cwd=checkout)
    assert "CPU worker 0" in said and str(checkout / "kernels/jpeg.py") in said
