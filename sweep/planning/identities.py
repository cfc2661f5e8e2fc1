"""Matching a job's models with those that a store remembers.

A model that behaves as a stored one takes its id, and one whose id is stored with another behaviour gets a new id.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

import polars as pl
import torch

from sweep.models.behaviour import Behaviour, mixed
from sweep.models.model import Model
from sweep.models.trained import untrained
from sweep.store.layout import Layout
from sweep.store.parts import scan
from sweep.store.stored_images import read_images

_PREDICTIONS_CHECKED = 8
_CONFIDENCE_TOLERANCE = 1e-3


def identify(models: Mapping[str, Model], layout: Layout) -> None:
    """Gives the models, which come by name, the ids that they have in this store."""
    rows = scan(layout, "models").select("model", "channels", "height", "width", "behaviour").drop_nulls().collect()
    stored = [(name, tuple(shape), Behaviour(**json.loads(text))) for name, *shape, text in rows.iter_rows()]
    built = {name: untrained(model) for name, model in models.items() if not untrained(model).pending}
    # Operations depend on the size of the images, and so does every cell's id.
    known = {
        name: [(called, each) for called, shape, each in stored if shape == model.card.shape]
        for name, model in built.items()
    }
    found = _stored_ids({name: model.card.behaviour for name, model in built.items()}, known)
    for name, model in built.items():
        own, earlier = model.card.behaviour, [each for _, each in known[name]]
        model_id = found.get(own.model_id, own.model_id)
        if own.model_id not in found and (
            any(each.model_id == own.model_id for each in earlier) or _predicts_otherwise(model, layout)
        ):
            model_id = mixed(own.model_id, own.inference)
        behaviour = replace(own, model_id=model_id, start_id=_start_id(own, model_id, earlier))
        model.card = replace(model.card, model_id=model_id, behaviour=behaviour)


def _stored_ids(own: Mapping[str, Behaviour], known: Mapping[str, list[tuple[str, Behaviour]]]) -> dict[str, str]:
    """Maps a model's own id to that of a stored model which behaves the same.

    Two models of one job may behave the same and must stay two. So an id goes first to the model that has it anyway,
    then to one of the stored name, and only then to any other.
    """
    matches = [
        (each.model_id != mine.model_id, called != name, order, mine.model_id, each.model_id)
        for name, mine in own.items()
        for order, (called, each) in enumerate(known[name])
        if each.inference == mine.inference
    ]
    found: dict[str, str] = {}
    for *_, own_id, stored_id in sorted(matches):
        if own_id not in found and stored_id not in found.values():
            found[own_id] = stored_id
    return found


def _start_id(own: Behaviour, model_id: str, earlier: list[Behaviour]) -> str:
    same_id = [each for each in earlier if each.model_id == model_id]
    if same := [each for each in same_id if each.training == own.training]:
        return same[0].start_id
    return own.start_id if model_id == own.model_id and not same_id else mixed(model_id, own.training)


def _predicts_otherwise(model: Model, layout: Layout) -> bool:
    """Tries a model of the user's on stored images, for a store that has its id but does not say how it behaved."""
    if model.spec.arch:
        return False
    shape = dict(zip(("channels", "height", "width"), model.card.shape, strict=True))
    predictions = scan(layout, "predictions").filter(model_id=model.card.model_id, defense="none")
    kept = scan(layout, "clean_images").filter(**shape).select("clean_id")
    rows = predictions.join(kept, "clean_id", "semi").sort("clean_id").head(_PREDICTIONS_CHECKED).collect()
    for clean_id, image in read_images(layout, "clean_images", rows["clean_id"]) if len(rows) else ():
        predicted, confidence = rows.filter(pl.col("clean_id") == clean_id).select("predicted", "confidence").row(0)
        with torch.no_grad():
            now = model.lend()(torch.from_numpy(image).permute(2, 0, 1)[None].contiguous() / 255)[0].softmax(dim=0)
        if (
            predicted >= len(now)
            or max(abs(now[predicted] - confidence), now.max() - confidence) > _CONFIDENCE_TOLERANCE
        ):
            return True
    return False
