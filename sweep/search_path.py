"""Keeps a user's files, such as a `random.py` beside their script, from hiding the libraries that we import.

It imports only what Python has loaded before any script runs, so that nothing can hide its own imports.
"""

import os
import sys


def user_folders() -> list[str]:
    """The working folder and the running script's, which Python and Ray put before the installed libraries."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return [_resolved(os.curdir), *([os.path.dirname(_resolved(script))] if script else [])]


def _resolved(path: str) -> str:
    try:
        return os.path.realpath(path)
    except FileNotFoundError:  # The working folder has been deleted.
        return path


class LibrariesFirst:
    """Inside this context the user's folders are searched last. They get their places back afterwards."""

    def __enter__(self) -> None:
        folders = user_folders()
        self._moved = [(place, entry) for place, entry in enumerate(sys.path) if _resolved(entry) in folders]
        sys.path.sort(key=lambda entry: _resolved(entry) in folders)

    def __exit__(self, *_: object) -> None:
        moved = [entry for _, entry in self._moved]
        sys.path[:] = [entry for entry in sys.path if entry not in moved]
        for place, entry in self._moved:
            sys.path.insert(place, entry)
