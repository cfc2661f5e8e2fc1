"""A model as data. Libraries are imported only when a network is built, since that takes seconds."""

import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from sweep.errors import InputError, unknown
from sweep.images.pixels import Resize
from sweep.models.classifier import NO_CLASSIFIER
from sweep.models.downloads import HubFile, WebFile
from sweep.models.weights import State, load_weights, own_weights, read_checkpoint

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Architecture:
    build: Callable[[int], nn.Module]  # from the number of classes
    family: str | None
    depth: int | None
    source: HubFile | WebFile | None = None
    parameters: int | None = None  # as its source states
    dataset: str | None = "imagenet-1k"
    classes: int = 1000
    size: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    resize: Resize = Resize(crop_pct=224 / 256)  # noqa: RUF009
    class_names: Sequence[Sequence[str]] = ()  # where no `dataset` gives them
    has_classifier: bool = True  # false if the published weights give features
    described_by: tuple[Path, ...] = ()  # the configuration files that it was read from
    convert: Callable[[State], State] | None = None
    load_published: Callable[[Path], nn.Module] | None = None  # where its library must do the converting

    def weights_file(self) -> Path:
        if not self.has_classifier:
            raise InputError(NO_CLASSIFIER)
        if self.source is None:
            raise InputError("it has no weights to download; give a checkpoint as `weights`, or `train` it")
        return self.source.fetch()

    def load(self, weights: Path, prefix: str | None = None, *, published: bool) -> nn.Module:
        if published and self.load_published:
            return self.load_published(weights)
        state = read_checkpoint(weights)
        state = self.convert(state) if self.convert else state
        network = self.build(self.classes)
        state = own_weights(network, state, weights, prefix)
        # A fine-tuned checkpoint has its own number of classes, which its last layer shows.
        *_, (head, own) = network.named_parameters()
        if head in state and len(own) == self.classes != len(state[head]):
            network = self.build(len(state[head]))
        load_weights(network, state, weights)
        return network


def builder(function: str, *args: Any, classes_as: str = "classes", **options: Any) -> Callable[[int], nn.Module]:
    """Gives a function that imports "module:function" only when it is called."""
    module, name = function.split(":")
    return lambda classes: getattr(importlib.import_module(module), name)(*args, **{classes_as: classes}, **options)


def timm_architecture(name: str) -> Architecture:
    import timm

    if not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        raise unknown("timm model", name, timm.list_pretrained(name.partition(".")[0] + ".*")) from None
    config = config or timm.models.PretrainedCfg()

    def load_published(file: Path) -> nn.Module:
        return timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay={"file": str(file), "custom_load": False}
        )

    source: HubFile | WebFile | None = WebFile(config.url) if isinstance(config.url, str) and config.url else None
    if config.hf_hub_id:
        source = HubFile(config.hf_hub_id, config.hf_hub_filename or HubFile.filename)
    # Some checkpoints have a background class in front, which timm drops as it loads them.
    classes = config.num_classes - (config.label_offset or 0)
    dataset = timm.data.infer_imagenet_subset({"num_classes": classes})
    # CLIP's image towers state the width of their embedding as a number of classes.
    is_embedding = dataset is None and re.search("clip|_pe_core", f"{name}.{config.tag}")
    fill = tuple(round(255 * each) for each in config.mean) if config.crop_mode == "border" else ()
    return Architecture(
        builder("timm:create_model", name, classes_as="num_classes"),
        family=_timm_family(name, timm.models.model_entrypoint(name).__module__.rpartition(".")[2]),
        depth=None,
        source=source,
        dataset=dataset,
        classes=classes or Architecture.classes,
        size=config.input_size[1:],
        mean=config.mean,
        std=config.std,
        resize=Resize(config.crop_mode, config.crop_pct, config.interpolation, fill),
        has_classifier=classes > 0 and not is_embedding,
        load_published=load_published,
    )


def _timm_family(name: str, module: str) -> str:
    """Names a model's family by timm's module, unless that only hosts it, as `efficientnet` does MobileNetV2."""
    return module if module in name else re.split(r"v?\d|_", name.removeprefix("tf_"))[0]
