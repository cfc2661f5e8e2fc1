"""Published checkpoints whose keys differ from the network's. Each function leaves a fitting checkpoint alone."""

import re

from sweep.models.weights import State

_TIMM_VGG = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}


def from_timm_vgg(state: State) -> State:
    """Converts weights from timm, which holds the hidden linear layers as convolutions."""
    converted = {}
    for key, tensor in state.items():
        layer, _, kind = key.rpartition(".")
        is_matrix = layer in _TIMM_VGG and kind == "weight"
        converted[f"{_TIMM_VGG.get(layer, layer)}.{kind}"] = tensor.flatten(1) if is_matrix else tensor
    return converted


def from_old_densenet(state: State) -> State:
    """Renames `norm.1` to `norm1`, since torchvision's own files still have the old keys."""
    return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", key): tensor for key, tensor in state.items()}


def without_side_heads(state: State) -> State:
    """Drops the auxiliary heads of GoogLeNet and Inception, which serve only in training."""
    return {key: tensor for key, tensor in state.items() if not key.startswith(("aux1.", "aux2.", "AuxLogits."))}


def from_pretrainedmodels(state: State) -> State:
    return {key.replace("last_linear.", "fc."): tensor for key, tensor in state.items()}
