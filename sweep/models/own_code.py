"""Running a user's own code, named as "file.py:function", and noting all that it imports and reads."""

import ast
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

from sweep.errors import InputError, describe, unknown
from sweep.models.libraries import KNOWN_LIBRARIES, OWN_PACKAGES, file_of, is_installed, loaded_own_modules

_NOT_CONFIGURATION = (".pyc", ".so")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_watchers: list[tuple[set[Path], set[Path]]] = []  # the files read, and those written


class OwnCode:
    """A context in which a file, its neighbours and any folder that it adds to `sys.path` can be imported.

    Those modules are imported afresh and then left out of `sys.modules`. So an edit is always seen, and cloudpickle
    sends their code to workers that do not have the files.
    """

    def __init__(self, file: Path, function: str) -> None:
        if not file.is_file():
            raise InputError(f"{file} does not exist")
        self.file, self._function = file, function
        self.files_read: set[Path] = set()  # while the code was imported and called, other than code
        self.hashed: set[Path] = set()  # the file, and the neighbours that it had imported by then
        self.digest = ""  # of those
        self.imported_by_functions: set[str] = set()  # modules that the result will import as it runs

    def __enter__(self) -> "OwnCode":
        self._hidden = {name: sys.modules.pop(name) for name in self._neighbours()}
        self._before, self._path, self._wrote_bytecode = set(sys.modules), list(sys.path), sys.dont_write_bytecode
        self._at_first = self._before
        sys.path.insert(0, str(self.file.parent))
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        sys.dont_write_bytecode = True
        return self

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Keeps a neighbour such as `profile.py` from hiding a library from the libraries that import it."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        importer = frame.f_globals.get("__name__", "")
        is_library = importer.partition(".")[0] in KNOWN_LIBRARIES or is_installed(frame.f_code.co_filename)
        # That one module of ours imports on behalf of the user's functions.
        if path is None and is_library and importer != "sweep.models.contents":
            return PathFinder.find_spec(name, self._path)
        return None

    def use(self, use: Callable[[Any], Any]) -> Any:
        """Imports the function or class, and gives what `use` makes of it."""
        try:
            with watching_reads(self.files_read):
                result = use(self._import())
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.file.name}:{self._function} failed with {describe(error)}") from error
        self.hashed = {self.file} | _source_files(self._neighbours().values())
        self.files_read -= _source_files(loaded_own_modules().values())
        self.digest = digest_of_files(self.hashed, self._function)
        self._at_first = set(sys.modules)
        return result

    def imported(self) -> set[Path]:
        """Gives the files of the user's modules that the code needs, also those that the program had loaded before."""
        own = loaded_own_modules()
        waiting, found = [name for name in own if name not in self._before], set()
        while waiting:
            if (name := waiting.pop()) in own and name not in found:
                found.add(name)
                waiting += [name.rpartition(".")[0], *_imports_at_the_top(own[name])]
        return _source_files(own[name] for name in found)

    def imported_late(self) -> set[Path]:
        """Gives the files of the user's modules that were first imported after `use`, as by a `forward`."""
        return _source_files(each for name, each in loaded_own_modules().items() if name not in self._at_first)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
        neighbours = self._neighbours()
        imported = {name: each for name, each in loaded_own_modules().items() if name not in self._before}
        taken = {name: sys.modules.pop(name) for name in neighbours | imported}
        sys.path[:], sys.dont_write_bytecode = self._path, self._wrote_bytecode
        # A package that the program can import anyway, such as one installed from a checkout, stays as Python left it.
        staying = [name for name in imported if name not in neighbours and _can_import(name.partition(".")[0])]
        sys.modules.update({name: taken.pop(name) for name in staying} | self._hidden)
        for module in taken.values():
            if type(module) is ModuleType:
                module.__class__ = _TravellingModule
        late = self.imported_by_functions | (taken.keys() - self._at_first)
        packages = {name.partition(".")[0] for name in late}
        if importable := {name: each for name, each in taken.items() if name.partition(".")[0] in packages}:
            _let_methods_import(taken, importable)

    def _import(self) -> Any:
        spec = importlib.util.spec_from_file_location(f"_factory_{self.file.stem}", self.file)
        if spec is None or spec.loader is None:
            raise InputError(f"{self.file} is not a Python file")
        self.module = module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        importlib.invalidate_caches()
        spec.loader.exec_module(module)
        if not callable(found := getattr(module, self._function, None)):
            raise unknown("name", self._function, [name for name, value in vars(module).items() if callable(value)])
        return found

    def _neighbours(self) -> dict[str, ModuleType]:
        """The loaded modules that are importable because they sit in the file's folder."""
        folder = self.file.parent

        def is_neighbour(name: str, module: ModuleType) -> bool:
            file, package = file_of(module), name.partition(".")[0]
            if file is None or package in OWN_PACKAGES or not file.startswith(str(folder)):
                return False
            return Path(file).parent == folder or Path(file).is_relative_to(folder / package)

        return {name: module for name, module in list(sys.modules.items()) if is_neighbour(name, module)}


def digest_of_files(files: Iterable[Path], salt: str = "") -> str:
    """Hashes their contents, whatever their names and line endings."""
    contents = sorted(each.read_bytes().replace(b"\r\n", b"\n") for each in files)
    return hashlib.sha256(b"\0".join([salt.encode(), *contents])).hexdigest()


@contextmanager
def watching_reads(files: set[Path]) -> Iterator[None]:
    """Adds to `files` those of the user's that Python opens for reading, and does not write."""
    _listen()
    _watchers.append((set(), set()))
    try:
        yield
    finally:
        read, written = _watchers.pop()
        # A library that is installed from a checkout reads its own source as it is imported.
        loaded = list(sys.modules.items()) if read else []
        libraries = {file_of(module) for name, module in loaded if name.partition(".")[0] in KNOWN_LIBRARIES}
        files |= {file for file in read - written if str(file) not in libraries and file.is_file()}


@functools.cache
def _listen() -> None:
    """Installs the hook that sees files being opened. It runs once, since an audit hook cannot be removed."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and _watchers and isinstance(args[0], str | os.PathLike):
            name, (read, written) = os.path.abspath(args[0]), _watchers[-1]  # noqa: PTH100
            is_elsewhere = is_installed(name) or name.endswith(_NOT_CONFIGURATION) or name.startswith(_SYSTEM_FOLDERS)
            if not is_elsewhere and not _is_a_librarys_affair(sys._getframe(1)):
                (written if args[2] & (os.O_WRONLY | os.O_RDWR) else read).add(Path(name))

    sys.addaudithook(hook)


def _is_a_librarys_affair(frame: FrameType | None) -> bool:
    """Whether a file is opened by a library as it is imported, or to quote a line in a warning."""
    while frame and (is_installed(file := frame.f_code.co_filename) or file.startswith("<frozen")):
        if frame.f_code.co_name == "<module>" or frame.f_globals.get("__name__") == "linecache":
            return True
        frame = frame.f_back
    return False


def _source_files(modules: Iterable[ModuleType]) -> set[Path]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return {Path(os.path.normpath(file)) for file in files if file}


def _imports_at_the_top(module: ModuleType) -> list[str]:
    """Names what a module imports outside its functions. Some of the names may not be modules."""
    names: list[str] = []
    with suppress(OSError, SyntaxError, ImportError):  # A namespace package has only a folder.
        nodes: list[ast.AST] = [ast.parse(Path(str(file_of(module))).read_bytes())]
        for node in nodes:
            if isinstance(node, ast.Import):
                names += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                names += [base, *(f"{base}.{each.name}" for each in node.names)]
            elif not isinstance(node, ast.FunctionDef | ast.expr):
                nodes += ast.iter_child_nodes(node)
    return names


def _can_import(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


class _TravellingModule(ModuleType):
    """A module that is pickled whole, even if it refers to itself or another of its name is loaded."""

    def __reduce__(self) -> tuple[Any, ...]:
        left_out = "__builtins__", "__loader__", "__spec__", "__path__"
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return _TravellingModule, (self.__name__,), state | ({"__path__": []} if "__path__" in vars(self) else {})


def _let_methods_import(modules: Mapping[str, ModuleType], importable: Mapping[str, ModuleType]) -> None:
    """Makes the methods of the modules' classes find `importable` on any machine, without loading it for others."""
    classes = {each for module in modules.values() for each in vars(module).values() if isinstance(each, type)}
    for kind in (each for each in classes if each.__module__ in modules):
        for name, member in list(vars(kind).items()):
            if isinstance(member, staticmethod):
                setattr(kind, name, staticmethod(_with_modules(member.__func__, importable)))
            elif isinstance(member, FunctionType) and (name == "__call__" or not name.startswith("__")):
                setattr(kind, name, _with_modules(member, importable))


def _with_modules(function: Callable[..., Any], modules: Mapping[str, ModuleType]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _loaded(modules):
            return function(*args, **kwargs)

    return call


@contextmanager
def _loaded(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    hidden = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(hidden)
