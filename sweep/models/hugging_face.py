"""Image classifiers of the `transformers` library, with their processors' preprocessing and their class names."""

import copy
import importlib.util
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from sweep.errors import InputError, describe
from sweep.images.pixels import Resize
from sweep.models.architecture import Architecture
from sweep.models.classes import dataset_classes
from sweep.models.classifier import NO_CLASSIFIER
from sweep.models.downloads import HubFile
from sweep.models.weights import State

_WEIGHTS = "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
# The library is only ever shown the folder of cached files, and never runs a repository's code.
_SAFELY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_CONVNEXT_SQUASHES_FROM = 384


def transformers_architecture(repository: str) -> Architecture:
    if importlib.util.find_spec("transformers") is None:
        raise InputError("hf/ models need the transformers library: pip install 'advsweep[hf]'")
    files = tuple(HubFile(repository, name, ()).fetch() for name in ("config.json", "preprocessor_config.json"))
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(files[0].parent, **_SAFELY)
        processor = transformers.AutoImageProcessor.from_pretrained(files[1].parent, **_SAFELY)
    except Exception as error:
        reason = describe(error).partition("\n")[0]
        raise InputError(f"transformers cannot load it, and a repository's own code is never run ({reason})") from None
    automatic = transformers.AutoModelForImageClassification

    def config_for(classes: int) -> Any:
        resized = copy.deepcopy(config)
        resized.num_labels = classes
        return resized

    def build(classes: int) -> nn.Module:
        return automatic.from_config(config_for(classes), trust_remote_code=False)

    def convert(state: State) -> State:
        """`save_pretrained` writes some models' keys under other names than their modules have."""
        heads = [key for key in state if re.fullmatch(r"classifier(\.\d+)?\.weight", key)]
        if not heads:
            return state
        kind: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
        options = {"config": config_for(len(state[heads[-1]])), "ignore_mismatched_sizes": True}
        with _without_progress_bar():
            network, report = (kind[0] if isinstance(kind, tuple) else kind).from_pretrained(
                None, state_dict=dict(state), output_loading_info=True, **options
            )
        return state if any(report.values()) else network.state_dict()

    def load_published(file: Path) -> nn.Module:
        for shard in set(json.loads(file.read_text())["weight_map"].values()) if file.suffix == ".json" else ():
            HubFile(repository, shard, ()).fetch()
        options = {"config": config, "weights_only": True, "output_loading_info": True, **_SAFELY}
        with _without_progress_bar():
            network, report = automatic.from_pretrained(file.parent, **options)
        if report["missing_keys"]:  # The library would fill them at random.
            raise InputError(f"its checkpoint lacks {min(report['missing_keys'])}: {NO_CLASSIFIER}")
        return network

    names = [config.id2label[index] for index in range(config.num_labels)]
    return Architecture(
        build,
        family=config.model_type,
        depth=None,
        source=HubFile(repository, alternatives=_WEIGHTS),
        dataset="imagenet-1k" if _is_imagenet(names) else None,
        classes=len(names),
        class_names=[[*name.split(", "), name] for name in names],
        has_classifier=any("Classification" in name for name in config.architectures or ["Classification"]),
        described_by=files,
        convert=convert,
        load_published=load_published,
        **_geometry(processor),
        **_normalisation(processor),
    )


@contextmanager
def _without_progress_bar() -> Iterator[None]:
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _is_imagenet(names: list[str]) -> bool:
    """Tells whether the classes are ImageNet's, so that wnids name them too. Lists spell a few differently."""
    if len(names) != 1000:
        return False
    return sum(name in known for name, known in zip(names, dataset_classes("imagenet-1k"), strict=True)) > 950


def _geometry(processor: Any) -> dict[str, Any]:
    def sides(size: Any) -> tuple[int, int]:
        return size.get("height") or size.get("shortest_edge"), size.get("width") or size.get("shortest_edge")

    kind = type(processor).__name__
    frame, mode = sides(processor.size), "center" if processor.size.get("shortest_edge") else "squash"
    size = sides(processor.crop_size) if getattr(processor, "do_center_crop", False) else frame
    if None in (*frame, *size) or getattr(processor, "do_flip_channel_order", False):
        raise InputError(f"the steps of its {kind} are not supported; load it in a `factory`, with size, mean and std")
    crop_pct = size[0] / (frame[0] + 1e-9)  # so that dividing by it never falls just short of the frame
    if kind.startswith("ConvNext") and frame[0] >= _CONVNEXT_SQUASHES_FROM:
        mode = "squash"
    elif kind.startswith(("ConvNext", "PoolFormer")):
        crop_pct *= processor.crop_pct
    elif kind.startswith("Levit") and mode == "center":
        crop_pct *= 224 / 256
    interpolation = Image.Resampling(processor.resample).name.lower()
    return {"size": size, "resize": Resize(mode, crop_pct, interpolation, rounds_down=True)}


def _normalisation(processor: Any) -> dict[str, Any]:
    """Folds the processor's rescaling and normalising into one mean and std for [0, 1] pixels."""
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = (np.atleast_1d(each).astype(float) for each in (mean, std))
    if processor.do_normalize and getattr(processor, "include_top", False):  # EfficientNet's divides twice.
        std = std * std
    scale = round(255 * processor.rescale_factor, 9) if processor.do_rescale else 255
    offset = 1 if processor.do_rescale and getattr(processor, "rescale_offset", False) else 0
    return {"mean": tuple(((mean + offset) / scale).tolist()), "std": tuple((std / scale).tolist())}
