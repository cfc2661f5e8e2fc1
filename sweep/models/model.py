"""A job's model: how to build it, and the facts that planning needs without building it."""

import dataclasses
import inspect
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from sweep.cache import FileFacts, stamp
from sweep.errors import InputError, describe
from sweep.images.pixels import Resize, Shape
from sweep.kernels.hazards import Hazards, find_hazards
from sweep.models.architecture import Architecture
from sweep.models.behaviour import Behaviour, Observation, mixed
from sweep.models.checks import count_classes
from sweep.models.classes import Aliases, Classes, dataset_classes
from sweep.models.classifier import Classifier, adapted, bands_advice, probe_images
from sweep.models.fingerprints import fingerprint, module_origin
from sweep.models.own_code import OwnCode
from sweep.models.pickling import copy_of, pickle_model
from sweep.models.readouts import LayerMeans, Penultimate, find_head, find_layers, patch_logits
from sweep.models.weights import load_weights, own_weights, read_checkpoint
from sweep.models.zoo import find_architecture
from sweep.versions import version_of


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model: from an `arch`, a `factory` or a `module`, with whatever the job overrides."""

    arch: str | None = None
    factory: tuple[Path, str] | None = None
    module: nn.Module | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    weights_prefix: str | None = None
    output: str | int | None = None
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
class ModelCard:
    """The facts about a model that planning needs. Those of a named architecture are cached on disk."""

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
    fingerprint: str  # of that and its weights; its id, unless it depends on more
    layers: list[str]
    stages: list[str]  # a few of those, evenly spread
    hazards: Hazards
    quantised: bool
    resize: Resize  # as published
    behaviour: Behaviour


class Model:
    """One of a job's models: its `card` of facts, and the means to build its classifier on request."""

    pending: str | None = None  # why it has no weights to run with

    def __init__(self, spec: ModelSpec, image_shape: Shape, name: str = "") -> None:
        """`image_shape` stands in for whatever a factory's spec leaves out."""
        self.spec, self._image_shape, self.name = spec, image_shape, name
        self._built: Classifier | None = None
        self._code_digest: str | None = None
        self.card = self._remembered_card() if spec.arch else self._new_card()[0]
        self.classes = Classes(self.card.class_count, self.card.aliases)

    @property
    def id(self) -> str:
        return self.card.model_id

    def classifier(self) -> Classifier:
        """Gives a classifier that the caller may change. It is built again if an earlier one was given away."""
        built, self._built = self._built, None
        if built is None:
            with self._building() as build:
                built = build.classifier
                is_same = self.spec.blank or fingerprint(built, self.card.origin) == self.card.fingerprint
                # A model that keeps tensors of its passes has its fingerprint only after the same passes.
                if not is_same and _card_of(self.spec, build).fingerprint != self.card.fingerprint:
                    raise InputError("its weights changed while the job was running; run the job again")
        return built

    def lend(self) -> Classifier:
        """Gives the classifier for a use that leaves it as it is, and keeps it for the next."""
        self._built = self.classifier()
        return self._built

    def key(self, target: "Model | None" = None, reads: str = "logits") -> str:
        """Names it for workers, by its content. As a surrogate or observer, it takes the images of a `target`."""
        readout = {"logits": "", "penultimate": f" before {self.card.head}"}.get(reads, f" {reads}")
        return f"{self.id} {self.card.shape} {(target or self).card.shape}{readout}"

    def check_compatible(self, target: "Model") -> None:
        """Refuses to be a surrogate or observer for a model with other classes or channels."""
        if (self.card.class_count, self.card.shape[0]) != (target.card.class_count, target.card.shape[0]):
            raise InputError(f"{self.name} must have as many classes and channels as {target.name}")
        if self.classes.names != target.classes.names and sorted(self.classes.names) == sorted(target.classes.names):
            raise InputError(f"{self.name} must list its classes in the same order as {target.name}")

    def pickled(self, shown: Shape, reads: str) -> bytes:
        classifier = self.classifier()
        classifier.resize_to = None if shown == self.card.shape else self.card.shape[1:]
        network: nn.Module = patch_logits(classifier) if reads == "patches" else classifier
        if reads == "penultimate":
            network = Penultimate(classifier, str(self.card.head))
        elif reads.startswith("layers "):
            network = LayerMeans(classifier, json.loads(reads.removeprefix("layers ")), shown)
        return pickle_model(network)

    def _remembered_card(self) -> ModelCard:
        """Gives a named architecture's card from the cache. A factory can read any file, so its card is not cached."""
        libraries = (
            "timm",
            "torch",
            "torchvision",
            *(["transformers"] if str(self.spec.arch).startswith("hf/") else []),
        )
        own_code = stamp([*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(Hazards))])
        bands = None if self._image_shape[0] in (1, 3) else self._image_shape[0]
        facts = FileFacts("model", self.spec, bands, list(map(version_of, libraries)), own_code)
        if known := facts.get("card"):
            tuples = {key: tuple(known[key]) for key in ("shape", "mean", "std")}
            resize = Resize(**known["resize"] | {"fill": tuple(known["resize"]["fill"])})
            parts = {"hazards": Hazards(**known["hazards"]), "behaviour": Behaviour(**known["behaviour"])}
            return ModelCard(**known | tuples | parts | {"resize": resize})
        card, stamps = self._new_card()
        facts.put("card", stamps, dataclasses.asdict(card))
        facts.save()
        return card

    @contextmanager
    def _building(self) -> Iterator["_Build"]:
        """Builds the classifier. Inside, its factory's modules are still loaded, and its draws are seeded."""
        spec, stamps = self.spec, []
        architecture = find_architecture(spec.arch) if spec.arch else None
        with _seeded(spec.seed), OwnCode(*spec.factory) if spec.factory else nullcontext() as code:
            if architecture is None:
                network = _own_network(spec, code)
            elif spec.blank:
                network = architecture.build(len(spec.classes) or architecture.classes)
            else:
                weights = spec.weights or architecture.weights_file()
                stamps = stamp([weights, *architecture.described_by] if weights.exists() else [])
                network = architecture.load(weights, spec.weights_prefix, published=spec.weights is None)
            mean, std = _normalisation(spec, architecture)
            height, width = spec.size or (architecture.size if architecture else self._image_shape[1:])
            shape = _input_channels(spec, network, self._image_shape[0]), height, width
            if {len(mean), len(std)} - {1, shape[0]}:
                advice = "" if shape[0] in (1, 3) else f"; {bands_advice(shape[0])}"
                raise InputError(f"mean and std need one value, or one for each of its {shape[0]} channels{advice}")
            with Observation(network.eval(), code, is_named=architecture is not None) as observation:
                classifier = adapted(network, mean, std, shape, spec.output)
            classifier.allows_fast_backend = spec.fast
            if self._code_digest not in (None, digest := observation.digest_of_factory_files()):
                raise InputError("its code or configuration changed while the job was running; run the job again")
            self._code_digest = digest
            yield _Build(classifier, shape, architecture, observation, stamps)

    def _new_card(self) -> tuple[ModelCard, list[list[Any]]]:
        """Gives its card, and the stamps of the files that a named architecture was read from."""
        with self._building() as build:
            self._built = build.classifier
            return _card_of(self.spec, build), build.stamps


@dataclass(frozen=True)
class _Build:
    classifier: Classifier
    shape: Shape
    architecture: Architecture | None
    observation: Observation
    stamps: list[list[Any]]


def _card_of(spec: ModelSpec, build: _Build) -> ModelCard:
    classifier, shape, architecture, observation = build.classifier, build.shape, build.architecture, build.observation
    mean, std = _normalisation(spec, architecture)
    is_vouched_for = bool(architecture or spec.classes or spec.head) or spec.output is not None
    count = count_classes(classifier, shape, observation.generators, is_vouched_for=is_vouched_for)
    if observation.code:
        origin = observation.code.digest + json.dumps(spec.args, sort_keys=True, default=str)
    else:
        origin = spec.arch or module_origin(classifier, shape)
    origin += "" if spec.output is None else f" output {spec.output}"
    head, (layers, stages) = find_head(classifier, shape, count, spec.head), find_layers(classifier, shape)
    hazards = find_hazards(classifier, probe_images(1, shape)[0])
    if spec.blank:
        # Random weights differ in their last bits between machines, which must not rename what is trained from them.
        first_id = mixed(origin, count, mean, std, spec.seed)
        behaviour = Behaviour(first_id, first_id, inference=first_id, training="")
    else:
        behaviour = observation.behaviour(classifier, shape, hazards, first_id := fingerprint(classifier, origin))
    return ModelCard(
        model_id=behaviour.model_id,
        shape=shape,
        class_count=count,
        aliases=_aliases(spec, architecture, count),
        parameters=sum(parameter.numel() for parameter in classifier.parameters()),
        family=architecture.family if architecture else None,
        depth=architecture.depth if architecture else None,
        mean=mean,
        std=std,
        head=head,
        origin=origin,
        fingerprint=first_id,
        layers=layers,
        stages=stages,
        hazards=hazards,
        quantised=classifier.quantised,
        resize=architecture.resize if architecture else Resize(),
        behaviour=behaviour,
    )


def _normalisation(spec: ModelSpec, architecture: Architecture | None) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean, std = (architecture.mean, architecture.std) if architecture else ((0.0,), (1.0,))
    return spec.mean or mean, spec.std or std


def model_for_planning(spec: ModelSpec, image_shape: Shape, name: str = "") -> Model:
    """Downloads nothing: where published weights are not cached, the model is `pending` and has a provisional id."""
    published = find_architecture(spec.arch) if spec.arch and not (spec.weights or spec.blank) else None
    if published is None or published.source is None or not published.has_classifier or published.source.cached():
        return Model(spec, image_shape, name)
    model = Model(dataclasses.replace(spec, blank=True), image_shape, name)
    model.pending = "its weights are not downloaded yet"
    return model


def _own_network(spec: ModelSpec, code: OwnCode | None) -> nn.Module:
    try:
        # A copy, since the program's own module should stay on its device and in its mode.
        network = copy_of(spec.module)
    except Exception as error:
        raise InputError(f"module cannot be copied ({describe(error)}); build it in a `factory`") from error
    if code:
        network = code.use(lambda build: build(**spec.args))
    if not isinstance(network, nn.Module):
        given = "its factory returned" if code else "module is"
        raise InputError(f"{given} a {type(network).__name__}, not a torch.nn.Module")
    if path := spec.weights:
        load_weights(network, own_weights(network, read_checkpoint(path), path, spec.weights_prefix), path)
    return network


def _input_channels(spec: ModelSpec, network: nn.Module, bands: int) -> int:
    """Grey and colour images are converted to suit the model. Any other bands reach it as they are."""
    if spec.channels and spec.channels != bands and {spec.channels, bands} != {1, 3}:
        raise InputError(f"channels is {spec.channels}, but {bands_advice(bands)}")
    first = next((module.in_channels for module in network.modules() if isinstance(module, nn.Conv2d)), bands)
    return spec.channels or (first if {first, bands} == {1, 3} else bands)


def _aliases(spec: ModelSpec, architecture: Architecture | None, count: int) -> Aliases:
    if spec.classes and len(spec.classes) != count:
        raise InputError(f"classes has {len(spec.classes)} names, but the model gives {count} logits")
    if spec.classes or architecture is None or count != architecture.classes:
        return [[name] for name in spec.classes]
    return dataset_classes(architecture.dataset) if architecture.dataset else architecture.class_names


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
