"""What keeps stores from being merged: one id that means different models in two of them."""

import json
from typing import Any

import safetensors

from sweep.errors import InputError
from sweep.store.layout import Layout
from sweep.store.parts import scan


def refuse_clashing_models(layouts: list[Layout]) -> None:
    """Within a store, a model that behaves otherwise gets another id. Two stores had no way to agree on that."""
    seen: dict[tuple[Any, ...], tuple[str, Layout]] = {}
    for layout in layouts:
        rows = scan(layout, "models").select("model", "behaviour", "model_id", "channels", "height", "width")
        for name, behaviour, *key in rows.drop_nulls().collect().iter_rows():
            inference, first = seen.setdefault(tuple(key), (own := json.loads(behaviour)["inference"], layout))
            if inference != own and first is not layout:
                raise InputError(
                    f"the model {name!r} has one id in {first.root} and {layout.root}, but computes differently, so "
                    "their rows cannot be pooled; run one store's jobs again with --out set to the other"
                )


def refuse_clashing_weights(layouts: list[Layout]) -> None:
    """Two machines seldom end one training at the same weights, and a store has room for only one outcome."""
    seen: dict[str, Layout] = {}
    for layout, file in ((each, file) for each in layouts for file in each.files("weights")):
        if (first := seen.setdefault(file, layout)) is not layout and _tensors(first, file) != _tensors(layout, file):
            raise InputError(
                f"{first.root} and {layout.root} each made the same training, and got different weights ({file}); "
                "run one store's jobs again with --out set to the other"
            )


def _tensors(layout: Layout, file: str) -> dict[str, Any]:
    return dict(safetensors.deserialize(layout.read_intact(file)))
