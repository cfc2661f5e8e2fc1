"""One driver at a time writes to a store.

A driver writes a claim of its own, and holds the store if it then sees no other. That needs neither file locks nor
conditional writes. It renews the claim as its heartbeat, and a claim that is not renewed lapses.

Each write makes a draft, sees that the claim is still there, and moves the draft into place. A driver that takes over
deletes the old claim, and then the old drafts. So wherever the old driver was frozen, one of its last two steps fails.
"""

import contextlib
import json
import os
import random
import re
import socket
import sys
import threading
import time
import uuid
from typing import Any

import psutil

from sweep.errors import InputError
from sweep.store.layout import DRAFTS, ID, Layout

RENEW_SECONDS = 2.0
LAPSE_SECONDS = 30.0
_CLAIMS = "drivers"
_CLAIM_FIELDS = {"pid": int, "host": str, "space": int, "time": float}


class Lease:
    def __init__(self, layout: Layout) -> None:
        self.progress: dict[str, Any] = {}  # published with each heartbeat
        self._layout = layout
        self._released = threading.Event()
        self._acquire()
        self._thread = threading.Thread(target=self._keep_renewing, name="store-heartbeat", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if not self._layout.has(self._file):
            raise OSError("the store was moved, or this run was silent for so long that another took the store over")

    def write(self, path: str, content: bytes) -> None:
        """Writes a file of the store, unless the store is no longer ours."""
        try:
            self._layout.write_through(f"{DRAFTS}/{self._id}-{uuid.uuid4().hex}", path, content, self.check)
        except OSError:
            self.check()  # It has the better explanation.
            raise

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        # It lapses by itself.
        with contextlib.suppress(OSError):
            self._layout.delete(self._file)

    def _acquire(self) -> None:
        first_seen: dict[str, float] = {}
        while True:
            self._id = uuid.uuid4().hex
            self._file = f"{_CLAIMS}/{self._id}.claim"
            self._layout.write_through(f"{DRAFTS}/{self._id}", self._file, self._claim())
            if not (rivals := self._live_rivals()):
                self._delete_drafts()
                # One of those drafts may have become a renewed claim just before.
                if not (rivals := self._live_rivals()):
                    return
            self._layout.delete(self._file)
            for file, claim in rivals.items():
                if first_seen.setdefault(file, claim["time"]) != claim["time"]:
                    raise InputError(
                        f"another sweep is writing to {self._layout.root} (process {claim['pid']} on {claim['host']}); "
                        "wait for it, or use another --out"
                    )
                if claim["host"] != socket.gethostname() and first_seen.setdefault("told", now := time.time()) == now:
                    print(f"waiting up to {LAPSE_SECONDS:.0f} s for the driver on {claim['host']}", file=sys.stderr)
            time.sleep(random.uniform(0.2, 1))

    def _live_rivals(self) -> dict[str, dict[str, Any]]:
        """Clears away the others. Ages are by the file system's clock, so that the drivers' clocks need not agree."""
        written = _claims(self._layout)
        now, rivals = written.pop(self._file), {}
        for file, mtime in written.items():
            claim = _read_claim(self._layout, file)
            if claim and now - mtime < LAPSE_SECONDS * 1e9 and not _has_died_here(claim):
                rivals[file] = claim
            elif claim or file.endswith(".claim"):
                self._layout.delete(file)
        return rivals

    def _delete_drafts(self) -> None:
        for name, draft in self._layout.listing(DRAFTS).items():
            # A draft with a plain id is a first claim, which a rival may be making now.
            is_old = draft.is_file and draft.mtime_ns < time.time_ns() - 2 * LAPSE_SECONDS * 1e9
            if re.fullmatch(f"{ID}-{ID}", name) or (re.fullmatch(ID, name) and is_old):
                self._layout.delete(f"{DRAFTS}/{name}")

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            # If this lasts, the next write of rows fails too.
            with contextlib.suppress(OSError):
                self.write(self._file, self._claim())

    def _claim(self) -> bytes:
        claim = {"pid": os.getpid(), "host": socket.gethostname(), "space": _process_space(), "time": time.time()}
        return json.dumps(claim | self.progress).encode()


def last_heartbeat(layout: Layout) -> dict[str, Any]:
    """Gives the last run's heartbeat, and whether it is `live`. It is empty if that run ended in order."""
    claims = filter(None, (_read_claim(layout, file) for file in _claims(layout)))
    if not (claim := max(claims, key=lambda claim: claim["time"], default=None)):
        return {}
    return claim | {"live": time.time() < claim["time"] + LAPSE_SECONDS and not _has_died_here(claim)}


def _claims(layout: Layout) -> dict[str, int]:
    """Gives the files that may be claims, with the times of their writing. Those of format 1 end in .json."""
    found = layout.listing(_CLAIMS).items()
    return {f"{_CLAIMS}/{name}": each.mtime_ns for name, each in found if re.fullmatch(rf"{ID}\.(claim|json)", name)}


def _read_claim(layout: Layout, file: str) -> dict[str, Any] | None:
    try:
        claim = json.loads(layout.read(file) or b"")
        return claim if all(isinstance(claim[name], kind) for name, kind in _CLAIM_FIELDS.items()) else None
    except (ValueError, KeyError, TypeError):
        return None


def _has_died_here(claim: dict[str, Any]) -> bool:
    """Tells whether a claim's process on this machine has ended, so that a run can resume at once."""
    if (claim["host"], claim["space"]) != (socket.gethostname(), _process_space()):
        return False
    try:
        return psutil.Process(claim["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _process_space() -> int:
    """Containers can share a host name, and still not see each other's processes."""
    return os.stat("/proc/self/ns/pid").st_ino if sys.platform == "linux" else 0  # noqa: PTH116
