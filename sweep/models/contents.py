"""A digest of all that an object is made of: its data, and the user's code that it can reach, wherever that lies."""

import ast
import contextlib
import dis
import hashlib
import importlib
import importlib.util
import linecache
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sweep.models.libraries import KNOWN_LIBRARIES, file_of, is_installed, is_own

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, torch.dtype, type(...))
_CONFIGURATION = (".json", ".toml", ".yaml", ".yml", ".ini", ".cfg", ".npy", ".npz", ".pt", ".pth", ".safetensors")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class ObjectDigest:
    """Hashes what `add` is given. Comments, layout, file names and the version of Python make no difference."""

    def __init__(self, tensor_digests: dict[int, tuple[Any, bytes]] | None = None) -> None:
        self.source_files: set[Path] = set()  # of the user's code
        self.imported_by_functions: set[str] = set()  # the user's modules that are imported only once a function runs
        self.generators: list[Any] = []
        self.tensor_digests = {} if tensor_digests is None else tensor_digests  # shared, so weights are hashed once
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # each object is kept, so that its id is not used again
        self._texts: set[str] = set()  # the strings in the user's code
        self._packages: set[str] = set()
        self._definitions: dict[str, dict[CodeType, str]] = {}

    def digest(self) -> str:
        return self._hash.hexdigest()[:32]

    def named_files(self) -> set[Path]:
        """Gives the configuration files that the code names, since it may open them only when it runs."""
        names = [text for text in self._texts if text.endswith(_CONFIGURATION)]
        folders = {Path.cwd(), *(each.parent for each in self.source_files)}
        # Unlike Path.is_file, this takes any text.
        return {folder / name for folder in folders for name in names if os.path.isfile(folder / name)}  # noqa: PTH113

    def add(self, *values: Any) -> "ObjectDigest":
        waiting: list[Any] = [values]
        while waiting:
            value = waiting.pop()
            if isinstance(value, _PLAIN):
                self._hash.update(f"{value!r} ".encode(errors="backslashreplace"))
            elif isinstance(value, torch.Tensor | np.ndarray) and value.dtype != object:
                self._hash.update(self._tensor_digest(value))
            elif isinstance(value, tuple):
                waiting += [*reversed(value), len(value)]
            elif id(value) in self._seen:
                waiting.append(("as before", self._seen[id(value)][0]))
            else:
                self._seen[id(value)] = len(self._seen), value
                waiting.append(tuple(self._parts(value)))
        return self

    def _tensor_digest(self, value: torch.Tensor | np.ndarray) -> bytes:
        if id(value) not in self.tensor_digests:
            digest = hashlib.sha256(f"{value.dtype} {tuple(value.shape)}".encode())
            digest.update(tensor_bytes(value))
            self.tensor_digests[id(value)] = value, digest.digest()
        return self.tensor_digests[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) is list:
            yield from value
        elif type(value) is dict:
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, ModuleType):
            yield from self._module(value)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, nn.Module):
            # Hooks are filed under a number that counts all the hooks of the process.
            yield type(value)
            yield from (
                (key, *each.values()) if _is_hooks(key, each) else (key, each) for key, each in vars(value).items()
            )
        elif not isinstance(value, RemovableHandle):
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[Any]:
        yield type(value)
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | type | None):
            yield value.__name__, value.__self__  # which is the class, for the `apply` of an autograd function
        elif isinstance(value, torch.ScriptObject):  # as are the packed weights of a quantised layer
            with contextlib.suppress(Exception):
                yield value.__getstate__()
        elif value is not os.environ:
            yield getattr(value, "__dict__", {}).get("__wrapped__")
            try:
                pickled = value.__reduce_ex__(4)
                yield (
                    pickled
                    if isinstance(pickled, str)
                    else (*pickled[:3], *(tuple(each or ()) for each in pickled[3:5]))
                )
            except Exception:  # What cannot be pickled shows only its attributes.
                yield dict(getattr(value, "__dict__", {}))

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, names = function.__code__, function.__globals__
        module = str(names.get("__name__"))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        if _is_library(module, code.co_filename):
            yield self._library(module, function.__qualname__)
            return
        self._note_source(code.co_filename)
        yield self._definition(code), function.__defaults__, function.__kwdefaults__
        for inner in _nested(code):
            self._texts |= {each for each in inner.co_consts if isinstance(each, str)}
        steps = [
            step for inner in _nested(code) for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"
        ]
        for name in sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")} & set(names)):
            yield name, None if name == "__file__" else names[name]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                # The two steps before it give the number of leading dots, and the names after "import".
                yield self._imported(step.argval, names, steps[at - 1].argval, steps[at - 2].argval)

    def _imported(self, name: str, names: dict[str, Any], wanted: tuple[str, ...] | None, level: int) -> Any:
        """Imports now what a function would import later, if it is the user's."""
        with contextlib.suppress(Exception, SystemExit):  # It fails again if the function ever runs.
            name = importlib.util.resolve_name("." * level + name, names.get("__package__"))
            spec = importlib.util.find_spec(package := name.partition(".")[0])
            place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ())))
            if place and Path(place).exists() and not _is_library(package, place):
                __import__(name, fromlist=wanted or ())
                self.imported_by_functions.add(name)
                return sys.modules[package], sys.modules[name]
            return self._library(package, name)
        return name

    def _class(self, kind: type) -> Iterator[Any]:
        module = sys.modules.get(kind.__module__)
        is_importable = module is not None and not is_own(kind.__module__, module) and kind.__module__ != "__main__"
        if is_importable and "<locals>" not in kind.__qualname__:
            yield self._library(kind.__module__, kind.__qualname__)
            return
        self._note_source(file_of(module) or "")
        yield kind.__bases__
        yield from sorted((name, each) for name, each in vars(kind).items() if _is_content(name, each))

    def _module(self, module: ModuleType) -> Iterator[Any]:
        if not is_own(module.__name__, module):
            yield self._library(module.__name__, "")
            return
        self._note_source(file_of(module) or "")
        yield from sorted((name, each) for name, each in vars(module).items() if _is_content(name, each))

    def _library(self, module: str, name: str) -> tuple[str, ...]:
        """Gives what stands for a library in the digest: a well-known one's name, or any other's whole source."""
        package = module.partition(".")[0]
        if package in KNOWN_LIBRARIES | sys.stdlib_module_names | self._packages:
            return package, name
        self._packages.add(package)
        try:
            file = Path(str(importlib.util.find_spec(package).origin))  # type: ignore[union-attr]
        except (AttributeError, ValueError, ImportError):
            return package, name
        files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
        return package, name, *(hashlib.sha256(each.read_bytes()).hexdigest() for each in files if each.is_file())

    def _note_source(self, file: str) -> None:
        if file.endswith(".py") and not is_installed(file) and Path(file).is_file():
            self.source_files.add(Path(os.path.normpath(file)))

    def _definition(self, code: CodeType) -> Any:
        """A function's source without comments; or its bytecode, where the file no longer says what runs."""
        if code.co_filename not in self._definitions:
            self._definitions[code.co_filename] = _definitions_in(code.co_filename)
        return self._definitions[code.co_filename].get(code) or tuple(
            (inner.co_code, inner.co_names, *(each for each in inner.co_consts if not isinstance(each, CodeType)))
            for inner in _nested(code)
        )


def tensor_bytes(value: torch.Tensor | np.ndarray) -> memoryview:
    if isinstance(value, np.ndarray):
        return memoryview(value.tobytes())
    plain = value.detach().cpu()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    flat = plain.reshape(-1)
    return (
        (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format))
        .view(torch.uint8)
        .numpy()
        .data
    )


def _is_library(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    return package in KNOWN_LIBRARIES or is_installed(file) or file.startswith("<frozen")


def _is_hooks(name: str, value: Any) -> bool:
    return name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _is_content(name: str, value: Any) -> bool:
    """Leaves out what Python itself notes in a class or module, such as its place and docstring."""
    if name.startswith("__"):
        return isinstance(value, FunctionType) and not value.__code__.co_filename.startswith("<string")
    return name != "_abc_impl"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _definitions_in(file: str) -> dict[CodeType, str]:
    linecache.checkcache(file)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
        compiled = compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    by_line: dict[int, str] = {}
    for node in reversed(list(ast.walk(tree))):  # Inner ones first, so that the outer lose those docstrings too.
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            by_line[line] = by_line.get(line, "") + ast.unparse(node)
    return {code: by_line[code.co_firstlineno] for code in _nested(compiled) if code.co_firstlineno in by_line}
