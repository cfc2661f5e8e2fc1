"""Keeps torch's threads from spinning while other programs want the cores.

After each operation OpenMP's threads spin for milliseconds, waiting for one another. On a busy machine they spin on
the very cores that the late ones need, and every small operation then takes a time slice of the operating system.
GNU's OpenMP, which torch uses on Linux, reads its wait policy only when it is loaded. But it hardly spins once it has
more threads than there are CPUs (see GOMP_SPINCOUNT in its manual), so sleeping threads are added to make that so.
Using fewer threads would do too, but would change the last bits of sums, and with them trained weights.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

import torch

_THREADS = Path("/proc/self/task")
_WATCH_SECONDS = 0.5
_BUSY_SHARE = 0.25  # of its time, that some thread spends waiting for a core
_CALM_SECONDS = 3.0  # for which the machine must not have been busy, before threads may spin again
_PARALLEL_VALUES = 2**17  # enough for torch to use its threads


@contextmanager
def no_spinning_when_busy() -> Iterator[None]:
    """Inside, torch's threads sleep as they wait if cores are short. If not, they spin, which is a little faster."""
    done = threading.Event()
    if torch.get_num_threads() > 1 and _THREADS.is_dir():
        threading.Thread(target=_watch, args=(done,), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(done: threading.Event) -> None:
    calm, sleepers, waited, busy_at = threading.Event(), 0, _seconds_waited(), 0.0
    while not done.wait(_WATCH_SECONDS):
        before, waited = waited, _seconds_waited()
        if any(seconds - before.get(thread, 0) > _BUSY_SHARE * _WATCH_SECONDS for thread, seconds in waited.items()):
            busy_at = time.monotonic()
            while sleepers < len(os.sched_getaffinity(0)) and (added := _add_sleepers(until=calm)):
                sleepers += added
        elif time.monotonic() > busy_at + _CALM_SECONDS:
            calm.set()
            calm, sleepers = threading.Event(), 0
    calm.set()


def _seconds_waited() -> dict[str, float]:
    """Gives how long each thread of this process has been ready to run with no core to run on."""
    waited = {}
    for thread in _THREADS.iterdir():
        with suppress(OSError):
            waited[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waited


def _add_sleepers(until: threading.Event) -> int:
    """Starts idle OpenMP threads and counts them: none while torch is held to one thread, when nothing spins anyway."""
    count: SimpleQueue[int] = SimpleQueue()

    def sleep() -> None:
        # Each Python thread that calls torch gets a team of OpenMP threads, which lasts as long as it does.
        count.put(others := torch.get_num_threads() - 1)
        if others:
            torch.ones(_PARALLEL_VALUES, device="cpu")
            until.wait()

    threading.Thread(target=sleep, daemon=True).start()
    return count.get()
