"""The rows that say what a run was made with."""

import json
import os
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sweep.job.schema import ModelBlock
from sweep.models.model import Model
from sweep.models.trained import untrained
from sweep.planning.study import Study
from sweep.versions import version_of

_PACKAGES = ("advsweep", "torch", "torchvision", "timm", "openvino", "ray", "numpy", "pillow", "polars")


def model_row(block: ModelBlock, model: Model) -> dict[str, Any]:
    card = model.card
    return {
        "model_id": card.model_id,
        "model": block.name,
        "source": model.spec.arch or block.factory or type(block.module).__name__,
        "weights": "trained by this job" if block.train is not None else block.weights and Path(block.weights).name,
        "family": block.family or card.family,
        "group": block.group,
        "behaviour": untrained(model).card.behaviour.as_text(),
        "depth": block.depth or card.depth,
        "parameters": card.parameters,
        **dict(zip(("channels", "height", "width"), card.shape, strict=True)),
        "class_count": card.class_count,
        "tags": block.tags,
        "classes": model.classes.names,
        "mean": list(map(float, card.mean)),
        "std": list(map(float, card.std)),
    }


def training_rows(study: Study) -> list[dict[str, Any]]:
    return [
        study.describe(model)
        | {"training_id": training.key, "images": training.image_count, "settings": training.settings.canonical()}
        for model, training in study.trainings.items()
        if not model.pending
    ]


def run_row(study: Study, run_id: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: version_of(name) for name in _PACKAGES}
    return {
        "run_id": run_id,
        "job": study.job.name,
        "started": datetime.now(UTC),
        "definition": json.dumps(study.job.file.model_dump(exclude_unset=True), default=str),
        "versions": json.dumps(versions),
        "hardware": json.dumps({"platform": platform.platform(), "cpus": os.cpu_count()}),
    }
