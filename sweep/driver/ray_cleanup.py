"""Clears up after a local Ray session however the driver ends, from a process that outlives the driver.

Ray's agents stay for minutes after a driver is killed, and nothing else would delete Ray's temporary folder.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARK = "SWEEP_RAY_FOLDER"  # an environment variable that holds the folder, in the processes started for it
# Ray adds about 70 bytes to make its sockets' paths, which may have 107.
_LONGEST_TEMP_PATH = 16
_KILLING_SECONDS = 10.0


@contextmanager
def folder_for_ray() -> Iterator[str]:
    """Gives a temporary folder. It is deleted at the end, and Ray's processes that have it as MARK are killed."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
    folder = tempfile.mkdtemp(prefix="sweep-", dir=parent)
    # In a session of its own, a signal to the driver's group does not reach it.
    cleaner = subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield folder
    finally:
        # Closing the pipe would not wake it, since the pipe stays open in any fork of the calling program.
        cleaner.communicate(b".")


def _started_for(folder: str) -> list[psutil.Process]:
    """Finds Ray's processes. The mark alone would also find what another thread started while Ray was starting."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if (command.startswith("ray::") or folder in command) and process.environ().get(MARK) == folder:
                found.append(process)
    return found


def _clear_up(folder: str) -> None:
    deadline = time.monotonic() + _KILLING_SECONDS
    while (processes := _started_for(folder)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.buffer.read(1)
    _clear_up(sys.argv[1])
