"""A user's own code, named as "file.py:function"."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from sweep.errors import InputError, describe, unknown

OWN_PACKAGES = ("sweep", "__main__")


def use_factory(file: Path, function: str, use: Callable[[Any], Any]) -> tuple[Any, str]:
    """What `use` makes of the function or class, and a digest of the file and of the neighbours that it imported.

    Those modules are imported afresh and left out of `sys.modules`. So an edit is always seen, and cloudpickle sends
    their code along with the result to workers that do not have the files.
    """
    if not file.is_file():
        raise InputError(f"{file} does not exist")
    hidden = _remove_modules(file.parent)
    sys.path.insert(0, str(file.parent))
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        result = use(_import(file, function))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{file.name}:{function} failed with {describe(error)}") from error
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(file.parent))
        imported = _remove_modules(file.parent)
        sys.modules.update(hidden)
    files = {file} | {Path(str(module.__file__)) for module in imported.values()}
    sources = sorted(each.read_bytes().replace(b"\r\n", b"\n") for each in files)
    return result, hashlib.sha256(b"\0".join([function.encode(), *sources])).hexdigest()


def _import(file: Path, function: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"_factory_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.invalidate_caches()
    spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        raise unknown("name", function, [name for name, value in vars(module).items() if callable(value)])
    return getattr(module, function)


def _remove_modules(folder: Path) -> dict[str, ModuleType]:
    """Takes out of `sys.modules` those that are importable because they sit in `folder`."""

    def is_local(name: str, module: ModuleType) -> bool:
        file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if not isinstance(file, str) or package in OWN_PACKAGES or not file.startswith(str(folder)):
            return False
        return Path(file).parent == folder or Path(file).is_relative_to(folder / package)

    return {name: sys.modules.pop(name) for name, module in list(sys.modules.items()) if is_local(name, module)}
