"""Finds out which devices work, by computing on them. As a script, it prints the numbers of the working GPUs."""

import subprocess
import sys
import warnings
from collections.abc import Iterator

import torch

_TRIAL_SECONDS = 120


def device_error(device: torch.device) -> Exception | None:
    """Tries a small sum on the device, and gives what went wrong, if anything.

    A GPU can be listed and yet be too old for this torch. And after some errors CUDA fails every call of the process.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            total = torch.arange(64, device=device).sum().item()
    except Exception as error:
        return error
    return None if total == 63 * 32 else ArithmeticError("it gets a sum wrong")


def listed_gpus() -> int:
    """Counts the GPUs that torch lists. Apple's are not among them, nor AMD's unless torch was built for those."""
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.device_count()


def working_gpus() -> Iterator[int]:
    """Gives the numbers of the GPUs that work. This process keeps some memory on each one that it has tried."""
    return (number for number in range(listed_gpus()) if device_error(torch.device("cuda", number)) is None)


def working_gpus_for_others() -> list[int]:
    """Finds the working GPUs in a subprocess, so that this process takes none of the workers' memory."""
    if not listed_gpus():
        return []
    try:
        output = subprocess.run([sys.executable, "-P", __file__], capture_output=True, timeout=_TRIAL_SECONDS).stdout
    except subprocess.TimeoutExpired as hung:
        output = hung.stdout or b""
    return [int(line) for line in output.splitlines() if line.isdigit()]


if __name__ == "__main__":
    for working in working_gpus():
        print(working, flush=True)
