"""Finds the built-in method, or loads the user's, that a block's `name` and its `factory` or `outside` stand for."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sweep.attacks import ATTACKS
from sweep.attacks.base import AttackKind, Feedback
from sweep.defenses import DEFENSES
from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.defenses.base import Defense
from sweep.defenses.chain import Chain
from sweep.errors import InputError, located, unknown
from sweep.job.methods import grid, limited_product
from sweep.job.schema import AttackBlock, DefenseBlock
from sweep.plugins import adopt_method, load_method, load_outside
from sweep.store.reader import VIEWS

# No analysis looks for these built-in methods by name, so a job may give the names to its own.
_OPEN_NAMES = "apgd", "fab", "rays", "mi_fgsm", "noise", "resize_pad"


class Registry:
    def __init__(self, path: Callable[[str], Path]) -> None:
        self._path = path
        self._found: dict[tuple[str, str], tuple[str | type | None, Any]] = {}

    def attack(self, block: AttackBlock) -> type[AttackKind]:
        if block.outside is None:
            if block.black_box:
                raise InputError("black_box: it describes an `outside` function")
            return self.find("attack", block.name, block.factory, ATTACKS)
        if block.factory is not None:
            raise InputError("give only one of factory and outside")
        found = self.find("attack", block.name, block.outside, ATTACKS, key="outside")
        return type(found.__name__, (found,), {"feedback": Feedback.SCORES}) if block.black_box else found

    def find(
        self, kind: str, name: str, factory: str | type | None, built_in: Mapping[str, Any], key: str = "factory"
    ) -> Any:
        if (kind, name) not in self._found:
            found = _built_in(name, built_in) if factory is None else self._load(kind, name, factory, built_in, key)
            self._found[kind, name] = factory, found
        elif factory is None:
            _built_in(name, built_in)
        if self._found[kind, name][0] != factory:
            raise InputError(f"name: another {kind} is also named {name!r}")
        return self._found[kind, name][1]

    def _load(self, kind: str, name: str, factory: str | type, built_in: Mapping[str, Any], key: str) -> Any:
        is_taken = name in (*built_in, "none") and name not in _OPEN_NAMES
        if is_taken or (kind == "probe" and (name in VIEWS or not name.isidentifier())):
            raise InputError(f"name: {name!r} is taken, or cannot name a table; choose another, of letters and digits")
        if isinstance(factory, type):
            with located(key):
                return adopt_method(kind, factory, name)
        file, _, symbol = factory.rpartition(":")
        if not file:
            raise InputError(f'{key} must look like "methods.py:{"Class" if key == "factory" else "function"}"')
        load = load_outside if key == "outside" else partial(load_method, kind)
        with located(key):
            return load(self._path(file), symbol, name)

    def chains(self, given: Mapping[str, Any]) -> list[Defense]:
        """Expands a `chain` block into one defense for each combination of its links' settings."""
        if strangers := set(given) - {"of"}:
            raise unknown("key", min(strangers), ["of", *DefenseBlock.model_fields])
        links, axes = given.get("of"), []
        if not isinstance(links, list) or not links or not all(isinstance(link, dict) for link in links):
            raise InputError('of: must list the preprocessors, as in [{name = "median"}, {name = "jpeg"}]')
        preprocessors = {name: kind for name, kind in DEFENSES.items() if kind not in (Chain, AdversarialTraining)}
        for number, link in enumerate(links):
            with located(f"of[{number}]"):
                name, factory = str(link.get("name")), link.get("factory")
                factory = factory if factory is None or isinstance(factory, type) else str(factory)
                settings = {key: value for key, value in link.items() if key not in ("name", "factory")}
                axes.append(grid(settings, self.find("defense", name, factory, preprocessors), ("name", "factory")))
        return [Chain(links) for links in limited_product(axes)]


def _built_in(name: str, built_in: Mapping[str, Any]) -> Any:
    if name not in built_in:
        raise unknown("name", name, built_in)
    return built_in[name]
