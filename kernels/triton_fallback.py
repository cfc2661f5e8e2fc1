"""Runs a kernel's Triton form where Triton works, and its torch form on the same GPU elsewhere."""

import importlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from sweep.kernels.memory import is_out_of_memory

_works: dict[str, bool] = {}  # by kernel, once it has been tried

log = logging.getLogger(__name__)


def triton_or_torch(module: str, name: str, torch_form: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """Calls the function `name` of `sweep.kernels.MODULE`, or else `torch_form`, which gives the same values.

    Triton may be absent, and needs a C compiler, Python's headers and a recent GPU when a kernel is first launched.
    """
    if all(_works.values()):
        try:
            with nullcontext() if name in _works else _without_stderr():
                result = getattr(importlib.import_module(f"sweep.kernels.{module}"), name)(*arguments)
            _works[name] = True
            return result
        except Exception as error:
            if is_out_of_memory(error):
                raise
            _works[name] = False
            # The words of a failed compilation hold temporary paths, which would make each worker's line a new one.
            reason = "its C code does not compile" if hasattr(error, "cmd") else str(error).partition("\n")[0][:200]
            log.warning("Triton is not used, so GPUs run slower kernels: %s", reason, extra={"about_machine": True})
    return torch_form(*arguments)


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Hides what the C compiler prints."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
