"""A job's model: how to build it, and the facts that planning needs without building it."""

import copy
import dataclasses
import hashlib
import importlib.metadata
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from sweep.cache import FileFacts, stamp
from sweep.errors import InputError, describe
from sweep.images.pixels import Shape
from sweep.kernels.hazards import Hazards, find_hazards
from sweep.models.classes import Aliases, Classes, dataset_classes
from sweep.models.classifier import Classifier, count_classes
from sweep.models.factory import use_factory
from sweep.models.given import behaviour_digest, code_by_value
from sweep.models.readouts import LayerMeans, Penultimate, find_head, find_layers, patch_logits
from sweep.models.weights import is_counter, load_weights, read_checkpoint
from sweep.models.zoo import find_architecture


@dataclass(frozen=True)
class Recipe:
    """An `arch`, a `factory` or a `module`, and whatever the job overrides."""

    arch: str | None = None
    factory: tuple[Path, str] | None = None
    module: nn.Module | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    classes: tuple[str, ...] = ()
    size: tuple[int, int] | None = None
    channels: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    fast: bool = True
    head: str | None = None
    blank: bool = False  # an `arch` with random weights
    seed: int = 0


@dataclass(frozen=True)
class Card:
    model_id: str
    shape: Shape
    class_count: int
    aliases: Aliases
    parameters: int
    family: str | None
    depth: int | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    head: str | None  # the name of the last linear layer
    origin: str  # its architecture, or its factory's code and arguments
    layers: list[str]
    stages: list[str]  # a few of those, evenly spread
    hazards: Hazards


class Model:
    pending: str | None = None  # why it has no weights to run with

    def __init__(self, recipe: Recipe, image_shape: Shape) -> None:
        """`image_shape` stands in for whatever a factory's recipe leaves out."""
        self.recipe, self._image_shape = recipe, image_shape
        self._built: Classifier | None = None
        self.card = self._remembered_card() if recipe.arch else self._build()[0]
        self.classes = Classes(self.card.class_count, self.card.aliases)

    def classifier(self) -> Classifier:
        if self._built is None and self._build()[0].model_id != self.card.model_id:
            raise InputError("its weights changed while the job was running; run the job again")
        assert self._built is not None
        built, self._built = self._built, None
        return built

    def resident_name(self, shown: Shape, reads: str = "logits") -> str:
        """What a worker calls this model when it takes images of that shape."""
        readout = {"logits": "", "penultimate": f" before {self.card.head}"}.get(reads, f" {reads}")
        return f"{self.card.model_id} {self.card.shape} {shown}{readout}"

    def pickled(self, shown: Shape, reads: str) -> bytes:
        classifier = self.classifier()
        classifier.resize_to = None if shown == self.card.shape else self.card.shape[1:]
        network: nn.Module = patch_logits(classifier) if reads == "patches" else classifier
        if reads == "penultimate":
            network = Penultimate(classifier, str(self.card.head))
        elif reads.startswith("layers "):
            network = LayerMeans(classifier, json.loads(reads.removeprefix("layers ")), shown)
        try:
            with nullcontext() if self.recipe.module is None else code_by_value():
                return cloudpickle.dumps(network)
        except Exception as error:
            raise InputError(f"it cannot be pickled for the workers ({describe(error)})") from error

    def _remembered_card(self) -> Card:
        """Only for named architectures: a factory can read any file, so it is built every time."""
        versions = [importlib.metadata.version(package) for package in ("timm", "torchvision")]
        own_code = stamp(sorted(Path(__file__).parent.glob("*.py")))
        facts = FileFacts("model", self.recipe, versions, own_code)
        if known := facts.get("card"):
            tuples = {key: tuple(known[key]) for key in ("shape", "mean", "std")}
            return Card(**known | tuples | {"hazards": Hazards(**known["hazards"])})
        card, stamps = self._build()
        facts.put("card", stamps, dataclasses.asdict(card))
        facts.save()
        return card

    def _build(self) -> tuple[Card, list[list[Any]]]:
        recipe, stamps = self.recipe, []
        architecture = find_architecture(recipe.arch) if recipe.arch else None
        with _seeded(recipe.seed):
            if architecture and recipe.blank:
                network, origin = architecture.build(len(recipe.classes) or architecture.classes), recipe.arch
            elif architecture:
                weights = recipe.weights or architecture.weights_file()
                stamps = stamp([weights] if weights.exists() else [])
                network, origin = architecture.load(weights, published=recipe.weights is None), recipe.arch
            else:
                network, origin = _from_factory(recipe)

        mean = recipe.mean or (architecture.mean if architecture else (0.0,))
        std = recipe.std or (architecture.std if architecture else (1.0,))
        height, width = recipe.size or (architecture.size if architecture else self._image_shape[1:])
        shape = recipe.channels or _input_channels(network) or self._image_shape[0], height, width
        if {len(mean), len(std)} - {1, shape[0]}:
            raise InputError(f"mean and std need one value, or one for each of its {shape[0]} channels")
        self._built = Classifier(network, mean, std, recipe.fast)
        count = count_classes(self._built, shape)
        origin = origin if recipe.module is None else behaviour_digest(self._built, shape)

        aliases: Aliases = [[name] for name in recipe.classes]
        if aliases and len(aliases) != count:
            raise InputError(f"classes has {len(aliases)} names, but the model gives {count} logits")
        if not aliases and architecture and architecture.dataset and count == architecture.classes:
            aliases = dataset_classes(architecture.dataset)
        parameters = sum(parameter.numel() for parameter in network.parameters())
        family, depth = (architecture.family, architecture.depth) if architecture else (None, None)
        head = find_head(self._built, shape, count, recipe.head)
        # Random weights differ in their last bits between machines, which must not rename what is trained from them.
        facts = repr([origin, count, mean, std, recipe.seed]).encode()
        model_id = hashlib.sha256(facts).hexdigest()[:32] if recipe.blank else fingerprint(self._built, str(origin))
        described = model_id, shape, count, aliases, parameters, family, depth, mean, std, head, str(origin)
        example = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return Card(*described, *find_layers(self._built, shape), find_hazards(self._built, example)), stamps


def model_for_planning(recipe: Recipe, image_shape: Shape) -> Model:
    """Downloads nothing: where published weights are not cached, the model is `pending` and has a provisional id."""
    source = find_architecture(recipe.arch).source if recipe.arch and not (recipe.weights or recipe.blank) else None
    if source is None or source.cached():
        return Model(recipe, image_shape)
    model = Model(dataclasses.replace(recipe, blank=True), image_shape)
    model.pending = "its weights are not downloaded yet"
    return model


def _from_factory(recipe: Recipe) -> tuple[nn.Module, str]:
    try:
        # A copy, since the program's own module should stay on its device and in its mode.
        network, source_digest = copy.deepcopy(recipe.module), ""
    except Exception as error:
        raise InputError(f"module cannot be copied ({describe(error)}); build it in a `factory`") from error
    if recipe.factory:
        network, source_digest = use_factory(*recipe.factory, lambda build: build(**recipe.args))
    if not isinstance(network, nn.Module):
        given = "its factory returned" if recipe.factory else "module is"
        raise InputError(f"{given} a {type(network).__name__}, not a torch.nn.Module")
    if recipe.weights:
        load_weights(network, read_checkpoint(recipe.weights), recipe.weights)
    return network, source_digest + json.dumps(recipe.args, sort_keys=True, default=str)


def _input_channels(network: nn.Module) -> int | None:
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    return first.in_channels if first and first.in_channels in (1, 3) else None


def fingerprint(classifier: Classifier, origin: str) -> str:
    """Covers what a factory loads by itself too, also into buffers and plain attributes that no checkpoint has."""
    tensors = dict(classifier.named_parameters()) | dict(classifier.named_buffers())
    for prefix, module in classifier.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
                tensors[f"{prefix}.{name}"] = torch.as_tensor(value)
    digest = hashlib.sha256(origin.encode())
    for name, tensor in sorted(tensors.items()):
        if not is_counter(name):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Weights that are left random must come out the same on every run, or no run could be resumed."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
