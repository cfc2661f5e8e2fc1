"""Which code is a library's, and so on every machine, and which is the user's own."""

import re
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

OWN_PACKAGES = ("sweep", "__main__")
# These are libraries even when they are installed from a checkout.
KNOWN_LIBRARIES = frozenset(("sweep", "torch", "torchvision", "timm", "transformers", "numpy", "scipy", "PIL"))
_STANDARD = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))


def is_installed(file: str) -> bool:
    return file.startswith(_STANDARD) or bool(re.search(r"(site|dist)-packages", file))


def file_of(module: object) -> str | None:
    """A module's file, or a namespace package's folder. It never wakes a lazy module."""
    facts = getattr(module, "__dict__", {})
    if isinstance(file := facts.get("__file__"), str):
        return file
    # Iterating over a namespace package's path would search for it again.
    folders = getattr(facts.get("__path__"), "_path", None)
    return folders[0] if isinstance(folders, list) and folders else None


def is_own(name: str, module: object) -> bool:
    """Whether a module is Python code of the user's."""
    file = file_of(module)
    if file is None or name.partition(".")[0] in KNOWN_LIBRARIES or is_installed(file):
        return False
    return file.endswith(".py") or Path(file).is_dir()


def loaded_own_modules() -> dict[str, ModuleType]:
    loaded = list(sys.modules.items())
    return {name: each for name, each in loaded if name.partition(".")[0] not in OWN_PACKAGES and is_own(name, each)}
