"""Refusing a model whose outputs are random, or are not logits."""

import os
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from sweep.errors import InputError
from sweep.images.pixels import Shape
from sweep.models.classifier import NO_CLASSIFIER, Classifier, probe_images
from sweep.models.operations import Operations, Origin

_HEAD_NAMES = ("fc", "head", "heads", "classifier", "last_linear")
_REMOVED_HEAD = "a removed head"
_ACTIVATIONS = frozenset(("relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "elu"))
_USUAL_WIDTH = 64  # features nearly always come in multiples of this


@torch.no_grad()
def count_classes(classifier: Classifier, shape: Shape, generators: Sequence[Any], *, is_vouched_for: bool) -> int:
    """Gives the number of logits. `generators` are the model's own sources of random numbers.

    A model is vouched for when it is a named classifier, or the user has named its classes, head or output.
    """
    images = probe_images(2, shape)
    with Operations(shown := images.clone()) as operations, _marking_removed_heads(classifier, operations) as widths:
        logits = classifier(shown)
    _refuse_if_random(classifier, images, logits, generators)
    origin = operations.origins.get(logits, Origin(0, from_image=False))
    if (logits >= 0).all() and torch.allclose(logits.sum(dim=1).float(), torch.ones(2), atol=1e-4):
        raise InputError("it returns probabilities, which distort confidences and gradients; remove the final softmax")
    if _are_squashed(classifier, images, logits, origin):
        if "softmax" in origin.since_layer:
            raise InputError("it returns probabilities, which are not logits; remove the final softmax")
        raise InputError(
            "it returns sigmoids, which are not logits. If each image has one class, remove the final sigmoid. "
            "If it can have several, the largest output is not the model's answer: "
            "study one label at a time, with a model that returns (0, z) for that label's logit z"
        )
    if not is_vouched_for:
        _refuse_if_features(classifier, origin.since_layer, logits.shape[1], widths)
    return logits.shape[1]


def _are_squashed(classifier: Classifier, images: torch.Tensor, logits: torch.Tensor, origin: Origin) -> bool:
    """Tells whether the outputs are probabilities: in [0, 1], and from a sigmoid or the like after the last layer."""

    def in_range(values: torch.Tensor) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    if origin.from_image:
        return origin.squashed and in_range(logits)
    # They were computed out of torch's sight, as in NumPy. Logits would leave the range for so loud an image.
    return in_range(logits) and not torch.equal(*logits) and in_range(classifier((images - 0.5) * 1000))


def _refuse_if_features(classifier: Classifier, last: frozenset[str], width: int, removed_heads: set[int]) -> None:
    is_activated = bool(last & _ACTIVATIONS)
    if classifier.output_is_guessed and (is_activated or any("pool" in name or "norm" in name for name in last)):
        raise InputError(
            "it returns several tensors, and the first looks like features; give the logits' position as `output`"
        )
    ends_like_a_backbone = "layer_norm" in last or (is_activated and last & {"batch_norm", "group_norm"})
    if (_REMOVED_HEAD in last and width in removed_heads) or (ends_like_a_backbone and width % _USUAL_WIDTH == 0):
        raise InputError(f"{NO_CLASSIFIER}. If its {width} outputs really are logits, name them with `classes`")


@contextmanager
def _marking_removed_heads(classifier: Classifier, operations: Operations) -> Iterator[set[int]]:
    """Marks features that pass an `Identity` where a head would be, and collects their widths."""
    widths: set[int] = set()

    def mark(_: nn.Module, __: object, output: Any) -> None:
        origin = operations.origins.get(output) if torch.is_tensor(output) else None
        if origin and any(name in _ACTIVATIONS or "norm" in name for name in origin.since_layer):
            operations.origins[output] = replace(origin, since_layer=origin.since_layer | {_REMOVED_HEAD})
            widths.add(output[0].numel())

    with ExitStack() as hooks:
        for name, module in classifier.network.named_modules():
            is_empty = isinstance(module, nn.Identity) or (isinstance(module, nn.Sequential) and not len(module))
            if is_empty and not set(name.split(".")[-2:]).isdisjoint(_HEAD_NAMES):
                hooks.enter_context(module.register_forward_hook(mark))
        yield widths


def _refuse_if_random(classifier: Classifier, images: torch.Tensor, logits: torch.Tensor, own: Sequence[Any]) -> None:
    """Refuses a model that draws random numbers. It watches for draws, since repeats would miss a rare flip."""

    def states() -> list[Any]:
        of_torch = [each for each in (torch.default_generator, *own) if isinstance(each, torch.Generator)]
        others = [each for each in own if not isinstance(each, torch.Generator | random.SystemRandom)]
        plain = random.getstate(), np.random.get_state(), others
        return [pickle.dumps(plain), *(each.get_state().numpy().tobytes() for each in of_torch)]

    before = states()
    with _watching_entropy() as draws:
        again = classifier(images.clone())
    if draws or states() != before or not torch.allclose(logits, again, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise InputError(
            "it draws random numbers or answers the same image differently in eval mode, so a chance flip would "
            "count as a success; take the dropout or noise out of forward(), and move any that is meant to defend it "
            "into a random defense, such as noise"
        )


@contextmanager
def _watching_entropy() -> Iterator[list[str]]:
    """Collects the calls by which a new generator, such as `default_rng()`, gets a seed from the system."""
    calls: list[str] = []

    def note(frame: Any, event: str, called: Any) -> None:
        if event == "c_call" and (called is os.urandom or called.__qualname__ == "Generator.seed"):
            calls.append(called.__name__)
        elif event == "call" and frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            calls.append("seed")

    # A profiler that is written in C could not be put back.
    if sys.getprofile() is not None:
        yield calls
        return
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
