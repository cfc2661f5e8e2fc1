"""What runs in each of Ray's worker processes."""

import ctypes
import dataclasses
import hashlib
import platform
from contextlib import ExitStack
from pathlib import Path

import ray

import sweep
from sweep.driver.ray_session import restore_home
from sweep.engine.messages import Order, Reply


class Actor:
    def __init__(self, device: str, threads: int, memory_share: float) -> None:
        restore_home()
        _keep_freed_memory()
        from sweep.engine.worker import Worker
        from sweep.kernels.spinning import no_spinning_when_busy

        self._worker = Worker(device, threads, memory_share)
        self._lifetime = ExitStack()
        self._lifetime.enter_context(no_spinning_when_busy())

    def introduce(self) -> tuple[str, list[str], str]:
        """Its node, its GPU if it has one, and its version."""
        return ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids())), code_digest()

    def work(self, order: Order) -> Reply:
        models = dict(zip(order.models, ray.get(list(order.models.values())), strict=True))
        return self._worker.work(dataclasses.replace(order, models=models))


def code_digest() -> str:
    """Of what decides a result on a worker. With another version there, rows would not be what their ids say."""
    folders = "attacks", "defenses", "engine", "images", "kernels", "models", "probes", "training"
    files = [file for name in folders for file in sorted(_folder(name).rglob("*.py"))]
    files += sorted(_folder(".").glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in files)).hexdigest()


def _folder(name: str) -> Path:
    return next(folder for root in sweep.__path__ if (folder := Path(root, name)).is_dir())


def _keep_freed_memory() -> None:
    """glibc gives image-sized blocks back to the kernel, and faulting them in again can halve a small model's speed."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
