"""What `sweep list` prints."""

import dataclasses
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any

from sweep.attacks import ATTACKS
from sweep.defenses import DEFENSES
from sweep.errors import unknown
from sweep.job.load import bundled_jobs
from sweep.job.schema import AttackBlock, DefenseBlock, ImagesBlock, JobFile, ModelBlock, ProbeBlock, TrainImagesBlock
from sweep.models.zoo import ZOO
from sweep.probes import PROBES
from sweep.settings import Settings
from sweep.terminal import table
from sweep.training.settings import TrainingSettings


def catalogue_text(what: str | None = None) -> str:
    """Gives everything, or what a kind or a name stands for."""
    wanted, names, texts = (what or "").lower(), [], []
    for title, (kind, entries, render) in _sections().items():
        names += [kind, *(entries if kind != "keys" else ())]
        if not wanted or wanted in (kind, kind.removesuffix("s")):
            texts.append(f"{title}\n{'=' * len(title)}\n{render(entries)}")
        elif wanted in entries and kind != "keys":
            texts.append(render({wanted: entries[wanted]}))
    if not texts:
        raise unknown("name", wanted, dict.fromkeys(names))
    return "\n\n".join(texts)


def _sections() -> dict[str, tuple[str, Mapping[str, Any], Callable[[Mapping[str, Any]], str]]]:
    """By title: each section's kind, its entries by name, and what writes those out."""
    blocks = {
        "a job": JobFile,
        "[images]": ImagesBlock,
        "[train_images]": TrainImagesBlock,
        "[[models]]": ModelBlock,
        "any [[attacks]]": AttackBlock,
        "any [[defenses]]": DefenseBlock,
        "any [[probes]]": ProbeBlock,
    }
    return {
        "Models (also timm/<any timm model>, hf/<a transformers classifier>, or a factory)": ("models", ZOO, _models),
        "Attacks": ("attacks", {name: (attack, attack.settings) for name, attack in ATTACKS.items()}, _methods),
        "Defenses": ("defenses", {name: (defense, defense) for name, defense in DEFENSES.items()}, _methods),
        "Probes": ("probes", {name: (probe, probe) for name, probe in PROBES.items()}, _methods),
        "Training": ("training", {"train": (TrainingSettings, TrainingSettings)}, _methods),
        "Bundled jobs": ("jobs", bundled_jobs(), _jobs),
        **{f"Keys of {name}": ("keys", block.model_fields, _keys) for name, block in blocks.items()},  # type: ignore[attr-defined]
    }


def _models(models: Mapping[str, Any]) -> str:
    rows = [
        (
            name,
            "×".join(map(str, each.size)),
            each.classes,
            each.family,
            each.depth,
            each.source or "needs `weights` or `train`",
        )
        for name, each in models.items()
    ]
    return table(("name", "size", "classes", "family", "depth", "weights"), rows)


def _jobs(jobs: Mapping[str, Any]) -> str:
    rows = [(name, path.read_text().partition("\n")[0].lstrip("# ")) for name, path in jobs.items()]
    return table(("name", "what it does"), rows)


def _methods(methods: Mapping[str, tuple[type, type[Settings]]]) -> str:
    texts = []
    for name, (method, settings) in methods.items():
        defaults, types = settings(), typing.get_type_hints(settings)
        rows = [
            (field.name, _shown(getattr(defaults, field.name)), field.metadata["help"] + _choices(types[field.name]))
            for field in dataclasses.fields(settings)
        ]
        texts.append(f"{name}: {method.__doc__}\n{table(('setting', 'default', 'meaning'), rows)}")
    return "\n\n".join(texts)


def _keys(fields: Mapping[str, Any]) -> str:
    rows = [
        (key, "required" if field.is_required() else _shown(field.default), text + _choices(field.annotation))
        for key, field in fields.items()
        if (text := field.description)
    ]
    return table(("key", "default", "meaning"), rows)


def _shown(value: Any) -> str:
    if isinstance(value, float) and len(repr(value)) > 8 and round(value * 255) / 255 == value:
        return f'"{round(value * 255)}/255"'
    return "" if value is None else json.dumps(value)


def _choices(annotation: Any) -> str:
    is_literal = typing.get_origin(annotation) is typing.Literal
    return f": {' or '.join(map(json.dumps, typing.get_args(annotation)))}" if is_literal else ""
