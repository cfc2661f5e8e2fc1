"""Running a function that cannot stop by itself, a time slice at a time."""

import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch


class _Abandoned(BaseException):
    """Unwinds the function. It is no Exception, so that the function's own handlers let it pass."""


class _Thread(threading.Thread):
    """Makes one call after another. A new thread for each would leave a new heap of freed memory behind."""

    def __init__(self) -> None:
        super().__init__(name="sliced-call", daemon=True)
        self.calls = SimpleQueue[Callable[[], None]]()
        self.start()

    def run(self) -> None:
        while True:
            self.calls.get()()


_idle: list[_Thread] = []


class SlicedCall:
    """A call in a thread of its own, which runs only inside `run`. It can be paused wherever it calls `checkpoint`."""

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self.result, self.seconds = None, 0.0
        self._error: BaseException | None = None
        self._deadline, self._is_over, self._is_abandoned = 0.0, False, False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = _idle.pop() if _idle and _idle[-1].is_alive() else _Thread()  # A fork leaves none alive.
        self._thread.calls.put(partial(self._call, function, device, torch.get_num_threads()))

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
        self._paused.acquire()

    def _call(self, function: Callable[[], Any], device: torch.device, threads: int) -> None:
        self._resumed.acquire()
        try:
            # A thread has its own device and count of threads, and an earlier call may have turned its autograd off.
            torch.set_num_threads(threads)
            with torch.accelerator.device_index(device.index), torch.enable_grad():
                self.result = function()
        except SystemExit as error:
            self._error = RuntimeError(f"it called exit({error.code})")
        except BaseException as error:
            self._error = error
        self._is_over = True
        _idle.append(self._thread)
        self._paused.release()
