"""Fresh Python environments that hold the libraries which the product asks for, and nothing of ours."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def tracked_files():
    return subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()


def clone(folder):
    """Only the tracked files, so that no earlier build's leftovers get into a wheel."""
    for name in tracked_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def pip(*arguments):
    subprocess.check_call([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)])


def distributions(requirements):
    """Those of this environment that pip would install for the requirements."""
    found, waiting = {}, [(text, "") for text in requirements]
    while waiting:
        text, extra_asked = waiting.pop()
        if (wanted := Requirement(text)).marker and not wanted.marker.evaluate({"extra": extra_asked}):
            continue
        for extra in {"", *wanted.extras}:
            if (wanted.name, extra) not in found:
                found[wanted.name, extra] = distribution = importlib.metadata.distribution(wanted.name)
                waiting += [(each, extra) for each in distribution.requires or ()]
    return found.values()


class Environment:
    """Its libraries are links to this environment's, which saves installing torch again."""

    def __init__(self, folder, *extras):
        venv.create(folder, symlinks=True)
        self.python, self.sweep = folder / "bin/python", folder / "bin/sweep"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        optional = [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
        for distribution in distributions(PROJECT["dependencies"] + optional):
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / name).is_symlink():
                    (self.packages / name).symlink_to(distribution.locate_file(name))
        assert "No module named 'sweep'" in self.run(self.python, "-c", "import sweep", cwd=folder, status=1)

    def install(self, *arguments):
        pip("--python", self.python, "install", "--no-deps", "--ignore-installed", *arguments)

    def run(self, *arguments, cwd, status=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(arguments, cwd=cwd, env=variables, capture_output=True, text=True, timeout=400)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr
