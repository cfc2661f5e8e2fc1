"""Running a function that cannot stop by itself, a time slice at a time."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch


class _Abandoned(BaseException):
    """Unwinds the function. It is no Exception, so that the function's own handlers let it pass."""


class SlicedCall:
    """A call in a thread of its own, which runs only inside `run`. It can be paused wherever it calls `checkpoint`."""

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self.result, self.seconds = None, 0.0
        self._error: BaseException | None = None
        self._deadline, self._is_over, self._is_abandoned = 0.0, False, False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(
            target=self._call, args=(function, device, torch.get_num_threads()), daemon=True
        )
        self._thread.start()

    def run(self, deadline: float) -> bool:
        """Lets it work until a checkpoint past the deadline. Says if it has returned, and raises what it raised."""
        self._deadline, start = deadline, time.perf_counter()
        self._resumed.release()
        self._paused.acquire()
        self.seconds += time.perf_counter() - start
        if self._error is not None:
            raise self._error
        return self._is_over

    def checkpoint(self) -> None:
        if threading.current_thread() is self._thread and time.perf_counter() > self._deadline:
            if not self._is_abandoned:
                self._paused.release()
                self._resumed.acquire()
            if self._is_abandoned:
                raise _Abandoned

    def abandon(self) -> None:
        """Ends a call that is paused."""
        self._is_abandoned, self._deadline = True, 0.0
        self._resumed.release()
        self._thread.join()

    def _call(self, function: Callable[[], Any], device: torch.device, threads: int) -> None:
        self._resumed.acquire()
        try:
            # Each thread has its own device and count of threads.
            torch.set_num_threads(threads)
            with torch.accelerator.device_index(device.index):
                self.result = function()
        except SystemExit as error:
            self._error = RuntimeError(f"it called exit({error.code})")
        except BaseException as error:
            self._error = error
        self._is_over = True
        self._paused.release()
