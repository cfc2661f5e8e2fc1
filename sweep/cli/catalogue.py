"""What `sweep list` prints."""

import dataclasses
import json
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from sweep.attacks import ATTACKS
from sweep.defenses import DEFENSES
from sweep.job.load import bundled_jobs
from sweep.job.schema import AttackBlock, DefenseBlock, ImagesBlock, JobFile, ModelBlock, ProbeBlock, TrainImagesBlock
from sweep.models.zoo import ZOO
from sweep.probes import PROBES
from sweep.settings import Settings
from sweep.terminal import table
from sweep.training.settings import TrainingSettings


def catalogue_text() -> str:
    models = [
        (
            name,
            "×".join(map(str, each.size)),
            each.classes,
            each.family,
            each.depth,
            each.source or "needs `weights` or `train`",
        )
        for name, each in ZOO.items()
    ]
    jobs = [(name, path.read_text().partition("\n")[0].lstrip("# ")) for name, path in bundled_jobs().items()]
    sections = {
        "Models (also timm/<any timm model>, hf/<a transformers classifier>, or a factory)": table(
            ("name", "size", "classes", "family", "depth", "weights"), models
        ),
        "Attacks": _methods({name: (attack, attack.settings) for name, attack in ATTACKS.items()}),
        "Defenses": _methods({name: (defense, defense) for name, defense in DEFENSES.items()}),
        "Probes": _methods({name: (probe, probe) for name, probe in PROBES.items()}),
        "Training": _methods({"train": (TrainingSettings, TrainingSettings)}),
        "Bundled jobs": table(("name", "what it does"), jobs),
        "Keys of a job": _keys(JobFile),
        "Keys of [images]": _keys(ImagesBlock),
        "Keys of [train_images]": _keys(TrainImagesBlock),
        "Keys of [[models]]": _keys(ModelBlock),
        "Keys of any [[attacks]]": _keys(AttackBlock),
        "Keys of any [[defenses]]": _keys(DefenseBlock),
        "Keys of any [[probes]]": _keys(ProbeBlock),
    }
    return "\n\n".join(f"{title}\n{'=' * len(title)}\n{text}" for title, text in sections.items())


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


def _keys(block: type[BaseModel]) -> str:
    rows = [
        (key, "required" if field.is_required() else _shown(field.default), text + _choices(field.annotation))
        for key, field in block.model_fields.items()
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
