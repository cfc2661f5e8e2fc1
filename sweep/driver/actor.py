"""The Ray actor that runs a Worker in a process of its own."""

import dataclasses
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray

import sweep
from sweep.search_path import user_folders


def actor_class() -> Any:
    """Makes the actors' class, which finds this package first and so that no file of the user's hides a library.

    The class is local so that Ray sends it by value: to import it, a process would already have to find `sweep`.
    For the same reason, its methods import what they need of `sweep` themselves.
    """
    root, users = str(Path(sweep.__file__).parents[1]), user_folders()
    searched_by_driver = [folder for folder in users if folder in map(os.path.realpath, sys.path)]

    class Actor:
        def __init__(self, device: str, threads: int, memory_share: float) -> None:
            # Ray may have put the user's folders first on the path. They go last, along with the actor's own working
            # folder, which differs from the driver's where a submitted job's folder was uploaded.
            own = {os.path.realpath(os.curdir)} - {*users}
            last = searched_by_driver + [entry for entry in sys.path if os.path.realpath(entry) in own]
            sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) not in {*users, *own}]
            # The driver's copy is used where this node has it, as it may be a bare checkout, or else the installed one.
            spec = importlib.machinery.PathFinder.find_spec("sweep", [root])
            spec = spec if spec and spec.origin else importlib.util.find_spec("sweep")
            if spec and spec.loader and "sweep" not in sys.modules:
                sys.modules["sweep"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules["sweep"])
            sys.path += last

            self._module = importlib.import_module("sweep.driver.actor")
            self._lifetime = ExitStack()
            self._worker = self._module.start_worker(self._lifetime, device, threads, memory_share)

        def identify(self) -> tuple[str, list[str], str]:
            """Gives its node, its GPU if it has one, and the digest of its code."""
            node = ray.get_runtime_context().get_node_id()
            return node, list(map(str, ray.get_gpu_ids())), self._module.code_digest()

        def work(self, order: Any) -> Any:
            models = dict(zip(order.models, ray.get(list(order.models.values())), strict=True))
            return self._worker.work(dataclasses.replace(order, models=models))

    return ray.remote(Actor)


def start_worker(lifetime: ExitStack, device: str, threads: int, memory_share: float) -> Any:
    """Sets up an actor's process, and only then imports torch and makes the Worker."""
    # A local session gives Ray a private home, but compilers' and models' caches belong in the user's.
    if home := os.environ.get("SWEEP_HOME"):
        os.environ["HOME"] = home
    from sweep.engine.worker import Worker
    from sweep.kernels.memory import keep_freed_memory
    from sweep.kernels.spinning import no_spinning_when_busy

    keep_freed_memory()
    worker = Worker(device, threads, memory_share)
    lifetime.enter_context(no_spinning_when_busy())
    return worker


def code_digest() -> str:
    """Hashes the source that decides a result. A worker with other code would make rows that belie their ids."""
    names = "attacks", "defenses", "engine", "images", "kernels", "models", "probes", "training"
    folders = [next(folder for root in sweep.__path__ if (folder := Path(root, name)).is_dir()) for name in names]
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    files += sorted(Path(sweep.__path__[0]).glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in files)).hexdigest()
