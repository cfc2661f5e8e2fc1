"""The class that Ray makes actors from. It finds the product, whatever files a user's folders hold."""

from pathlib import Path
from typing import Any

import sweep


def actor_class(user_folders: list[str], searched: list[str]) -> type:
    """Workers search only those of the `user_folders` that the driver has `searched`, and search them last.

    In a session that the calling program started, Ray has put them all first.
    The class is local so that it is sent by value: to import it, a worker would first have to find `sweep`.
    """
    root = str(Path(sweep.__file__).parents[1])

    class Actor:
        def __init__(self, *arguments: Any) -> None:
            import os
            import sys

            # The worker's own folder differs from the driver's where a job's `working_dir` was uploaded.
            removed = {*user_folders, os.path.realpath(os.curdir)}
            last = searched + [entry for entry in sys.path if os.path.realpath(entry) in removed - {*user_folders}]
            sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) not in removed]

            import importlib.machinery
            import importlib.util

            # The driver's own copy where this node has it, which may be a bare checkout, or else the installed one.
            spec = importlib.machinery.PathFinder.find_spec("sweep", [root])
            spec = spec if spec and spec.origin else importlib.util.find_spec("sweep")
            if spec and spec.loader and "sweep" not in sys.modules:
                sys.modules["sweep"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules["sweep"])
            sys.path += last
            self._actor = importlib.import_module("sweep.driver.actor").Actor(*arguments)

        def introduce(self) -> Any:
            return self._actor.introduce()

        def work(self, order: Any) -> Any:
            return self._actor.work(order)

    return Actor
