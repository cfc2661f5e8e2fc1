"""Joins Ray, or starts it on this machine so that it listens on loopback only and contacts nothing."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import ray

from sweep.cache import cache_folder
from sweep.driver import ray_cleanup, ray_private
from sweep.errors import InputError

_LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def ray_session(address: str | None, cpus: int, gpus: Sequence[int] = ()) -> Iterator[None]:
    """Connects to Ray for the block. A session that the calling program already has is used, and left running."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        # Ray caches its authentication token, and each session must read its own.
        ray_private.forget_token()
        stack.callback(ray_private.forget_token)
        try:
            if address:
                _join(address)
            else:
                _start_local(stack, cpus, gpus)
            yield
        finally:
            ray.shutdown()


def _join(address: str) -> None:
    try:
        ray_private.init(address=address)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"--address {address}: cannot join the cluster: {error}") from None


def _start_local(stack: ExitStack, cpus: int, gpus: Sequence[int]) -> None:
    home, folder = _private_home(), stack.enter_context(ray_cleanup.folder_for_ray())
    stack.enter_context(_environment(_LOCAL_ONLY | _showing_only(gpus)))
    stack.enter_context(ray_private.loopback_only())
    # HOME changes while Ray starts. These keep packages and caches in the real one, for this process's threads too.
    real = {
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(cache_folder().parent),
        "SWEEP_HOME": str(Path.home()),
    }
    # Without SPT_NOENV, a process that Ray renames writes its new name over its environment, and so over the mark.
    with _environment(real | {"HOME": str(home), ray_cleanup.MARK: folder, "SPT_NOENV": "1"}):
        ray_private.init(folder, address="local", num_cpus=cpus, num_gpus=len(gpus), include_dashboard=False)


def _showing_only(gpus: Sequence[int]) -> dict[str, str]:
    """Gives the environment in which Ray hands out only these GPUs, which torch numbers among the visible ones."""
    if list(gpus) == list(range(len(gpus))):
        return {}
    import torch

    name = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
    shown = os.environ[name].split(",") if name in os.environ else range(max(gpus) + 1)
    return {name: ",".join(str(shown[number]) for number in gpus)}


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _private_home() -> Path:
    """Makes a home folder for Ray's processes, so that nothing is written to the user's."""
    home = cache_folder() / "ray-home"
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Ray's head asks the cloud metadata addresses where it is, unless its home holds this file.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        # Ray would make its own token, but with a log line in the middle of the progress display.
        (home / ".ray").mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=home) as token, suppress(FileExistsError):
            print(secrets.token_hex(32), end="", file=token, flush=True)
            os.link(token.name, home / ".ray" / "auth_token")
    except OSError as error:
        raise InputError(f"cannot write to {home} ({error.strerror}); point XDG_CACHE_HOME at a folder") from None
    return home
