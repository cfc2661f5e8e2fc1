"""Every use of a name that Ray does not make public. pyproject.toml bounds Ray's version because of them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, utils
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.job_config import JobConfig


class _WithoutUserFolders(JobConfig):
    """Ray adds the working folder and the script's to every worker's path, where they would hide its own imports."""

    def _serialize(self) -> Any:
        self._py_driver_sys_path.clear()
        return super()._serialize()


def init(folder: str | None = None, **options: Any) -> None:
    """Calls `ray.init` quietly. A Ray that it starts keeps its sockets and logs in the folder."""
    if folder:
        options["_temp_dir"] = folder
    ray.init(job_config=_WithoutUserFolders(), logging_level=logging.ERROR, log_to_driver=False, **options)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Does for this process what RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 does, which Ray reads only on import."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def forget_token() -> None:
    """Makes Ray read its token anew. It would keep the first one for the life of the process."""
    AuthenticationTokenLoader.instance().reset_cache()


def cpu_quota() -> int:
    """Counts the CPUs, within a container's quota."""
    return int(utils.get_num_cpus(override_docker_cpu_warning=True))
