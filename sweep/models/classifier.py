"""A network with its normalisation, so that everything else gives it [0, 1] pixels and gets float32 logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sweep.errors import InputError, describe, unknown
from sweep.images.pixels import Shape
from sweep.models.pickling import is_quantised

NO_CLASSIFIER = (
    "it is a feature extractor without a classifier, so its outputs are not logits; choose a model that was "
    "fine-tuned for classification, or add a trained linear layer to it in a `factory`"
)


class Classifier(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], allows_fast_backend: bool = True
    ) -> None:
        super().__init__()
        self.network = network.float().cpu()
        self.allows_fast_backend = allows_fast_backend
        self.quantised = any(map(is_quantised, network.modules()))
        self.resize_to: tuple[int, ...] | None = None  # for a helper that is shown another model's images
        # `adapted` settles these beforehand, so that `forward` has no test that a tracer cannot follow.
        self.input_type: torch.dtype | None = None
        self.output: str | int | None = None  # the logits' key or position in what the network returns
        self.output_is_attribute = self.output_is_guessed = self.casts_output = False
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.resize_to:
            images = nn.functional.interpolate(images, self.resize_to, mode="bilinear", antialias=True)
        images = (images - self.mean) / self.std
        logits = self.network(images if self.input_type is None else images.to(self.input_type))
        if self.output is not None:
            logits = getattr(logits, str(self.output)) if self.output_is_attribute else logits[self.output]
        return logits.float() if self.casts_output else logits


def probe_images(count: int, shape: Shape) -> torch.Tensor:
    """Gives images of noise to try a model on, the same on every call."""
    return torch.rand((count, *shape), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def adapted(
    network: nn.Module, mean: Sequence[float], std: Sequence[float], shape: Shape, output: str | int | None
) -> Classifier:
    """Tries a network on two images, to learn which type it takes and where it puts its logits."""
    weights = network.state_dict(keep_vars=True)
    as_given = {name: each.data for name, each in weights.items() if torch.is_tensor(each) and each.is_floating_point()}
    as_given = {name: each for name, each in as_given.items() if each.dtype != torch.float32}
    classifier, errors = Classifier(network, mean, std), []
    # Float32 comes first. A network that casts to its own type needs its weights back, and perhaps its input cast.
    for input_type in (None, None, next(iter(as_given.values())).dtype) if as_given else (None,):
        classifier.input_type = input_type
        try:
            returned = classifier(probe_images(2, shape))
            break
        except Exception as error:
            errors.append(error)
            weights = network.state_dict(keep_vars=True)
            for name, each in as_given.items():
                weights[name].data = each.cpu()
    else:
        size = "×".join(map(str, shape))
        advice = "check size and channels" if shape[0] in (1, 3) else bands_advice(shape[0])
        raise InputError(f"it fails on a batch of {size} images ({describe(errors[0])}); {advice}") from errors[0]
    logits = _find_logits(classifier, returned, output)
    if not _has_rows(logits) or logits.shape[1] < 2:
        given = f"shape {tuple(logits.shape)}" if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        advice = (
            "; for two classes and one logit z, return (0, z)"
            if torch.is_tensor(logits) and logits.numel() == 2
            else ""
        )
        raise InputError(f"it returns {given} for 2 images; it must return a tensor with one logit per class{advice}")
    classifier.casts_output = logits.dtype not in (torch.float32, torch.float64)
    return classifier


def bands_advice(bands: int) -> str:
    return (
        f"the images have {bands} bands, and none is dropped: give a model that takes {bands} channels, "
        "or an array of only the bands that it takes, such as images[..., :3]"
    )


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and len(value) == 2


def _find_logits(classifier: Classifier, returned: Any, output: str | int | None) -> Any:
    if isinstance(returned, torch.Tensor):
        if output is not None:
            raise InputError("output: it returns one tensor, so there is nothing to choose")
        return returned
    parts: dict[Any, Any] = dict(enumerate(returned)) if isinstance(returned, tuple | list) else {}
    if isinstance(returned, Mapping):
        parts |= returned
    else:
        parts |= {name: getattr(returned, name) for name in dir(returned) if not name.startswith("_")}
    rows = [key for key, each in parts.items() if _has_rows(each)]
    if output is None and not rows:
        return returned
    if output is None:
        output = "logits" if "logits" in rows else 0 if 0 in rows else rows[0] if len(rows) == 1 else None
        classifier.output_is_guessed = output == 0 and len({parts[key].shape for key in rows}) > 1
    if output is None:
        choices = " or ".join(f"{key!r}" for key in rows)
        raise InputError(f"it returns several tensors that could be its logits; choose one with output = {choices}")
    if output not in parts:
        raise unknown("output", str(output), map(str, rows))
    if output == "pooler_output":  # what a transformers model without a head returns
        raise InputError(NO_CLASSIFIER)
    classifier.output = output
    classifier.output_is_attribute = isinstance(output, str) and not isinstance(returned, Mapping)
    return parts[output]
