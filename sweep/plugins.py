"""A user's own attack, defense or probe, named as "file.py:name" or given as a class.

Its revision is the hash of its source.
"""

import dataclasses
import inspect
import typing
from functools import partial
from pathlib import Path
from typing import Any

from sweep.attacks.base import Attack, AttackKind
from sweep.attacks.outside import Outside
from sweep.attacks.settings import BoundedSettings
from sweep.attacks.simple import SimpleAttack
from sweep.defenses.base import Defense
from sweep.errors import InputError
from sweep.models.contents import ObjectDigest
from sweep.models.own_code import OwnCode, digest_of_files
from sweep.probes.simple import SimpleProbe
from sweep.settings import Settings

BASES: dict[str, tuple[type, ...]] = {
    "attack": (SimpleAttack, AttackKind),
    "defense": (Defense,),
    "probe": (SimpleProbe,),
}


def _prepared(kind: str, symbol: str, found: Any) -> Any:
    if not isinstance(found, type) or not issubclass(found, BASES[kind]):
        raise InputError(f"{symbol} must be a subclass of sweep.methods.{BASES[kind][0].__name__}")
    if inspect.isabstract(found):
        raise InputError(f"{symbol} must define {', '.join(sorted(vars(found)['__abstractmethods__']))}")
    settings: Any = found.settings if issubclass(found, Attack) else found
    _declare_settings(settings)
    if kind == "attack" and "eps" in settings.__dataclass_fields__ and not issubclass(settings, BoundedSettings):
        raise InputError(f"{symbol} has an eps that nothing enforces: inherit BoundedSettings, or rename it")
    return found


def adopt_method(kind: str, given: type, name: str) -> Any:
    """Takes a class of the calling program's. Its revision is the hash of its code and of all that this uses."""
    method = _prepared(kind, given.__name__, given)
    contents = ObjectDigest().add(method, getattr(method, "settings", None))
    digest = contents.digest() + (digest_of_files(files) if (files := contents.named_files()) else "")
    return type(given.__name__, (method,), {"name": name, "revision": digest + str(getattr(method, "revision", ""))})


def load_method(kind: str, file: Path, symbol: str, name: str) -> Any:
    with OwnCode(file, symbol) as code:
        method = code.use(partial(_prepared, kind, symbol))
        digest = code.digest + _digest_of_the_rest(code, method, getattr(method, "settings", None))
    # A subclass, since the file may only have imported the class.
    return type(symbol, (method,), {"name": name, "revision": digest + str(getattr(method, "revision", ""))})


def load_outside(file: Path, symbol: str, name: str) -> type[Outside]:
    def as_attack(function: Any) -> type[Outside]:
        if isinstance(function, type):
            raise InputError(f"{symbol} is a class; write a function (model, images, labels) that makes and runs it")
        return type(symbol, (Outside,), {"name": name, "function": staticmethod(function)})

    with OwnCode(file, symbol) as code:
        attack = code.use(as_attack)
        attack.revision = code.digest + _digest_of_the_rest(code, attack.function)
        # As one of the file's classes, it takes along the modules that the function imports only when it runs.
        attack.__module__ = code.module.__name__
        vars(code.module)[f"_{symbol}_as_attack"] = attack
    return attack


def _digest_of_the_rest(code: OwnCode, *parts: object) -> str:
    """Hashes what a method uses besides its file and the neighbours that this imports at its top, if anything."""
    contents = ObjectDigest().add(*parts)
    code.imported_by_functions = contents.imported_by_functions
    used = contents.source_files | contents.named_files() | code.imported() | code.files_read
    rest = {each.resolve() for each in used} - {each.resolve() for each in code.hashed}
    return digest_of_files(rest) if rest else ""


def _declare_settings(settings: type) -> None:
    """Annotated attributes become settings. Their types are resolved now, while the user's module can be found."""
    for each in reversed(settings.__mro__):
        if issubclass(each, Settings) and not each.__module__.startswith("sweep."):
            types = typing.get_type_hints(each)
            each.__annotations__ = {name: types[name] for name in inspect.get_annotations(each)}
            if "__dataclass_fields__" not in vars(each):
                dataclasses.dataclass(frozen=True)(each)
