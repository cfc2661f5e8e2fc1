"""Checkpoints. Loading one never runs its code."""

import argparse
import logging
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from sweep.errors import InputError, unknown

State = dict[str, torch.Tensor]

log = logging.getLogger(__name__)


def read_checkpoint(path: Path) -> State:
    if not path.is_file():
        raise InputError(f"weights file {path} does not exist")
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            # Training scripts often save their arguments beside the weights.
            with torch.serialization.safe_globals([argparse.Namespace]):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{path} {_why_unreadable(path, error)}") from None
    return {_bare(key): tensor for key, tensor in _find_tensors(content, path).items()}


def own_weights(network: nn.Module, state: State, path: Path, prefix: str | None = None) -> State:
    """Takes from a checkpoint the network's part, under the network's names, and leaves what a wrapper added."""
    own = _tensors_of(network)
    prefixes = {key[: found.end()] for key in state for found in re.finditer(r"^|\.", key)}
    if prefix is None:
        fitting = sorted(each for each in prefixes if all(each + key in state for key in own)) if own else []
        if len(fitting) > 1:
            choices = " or ".join(f'"{each}"' for each in fitting)
            raise InputError(f"{path} holds several sets of weights; choose one with weights_prefix = {choices}")
        if not fitting:
            return _wrapped(state, own) or _under(state, _nearest_prefix(state, own, prefixes))
        prefix = fitting[0]
    elif (prefix := prefix and _bare(prefix.removesuffix(".") + ".")) not in prefixes:
        raise unknown("weights_prefix", prefix, sorted(each for each in prefixes if each.count(".") < 3))
    inside = _under(state, prefix)
    # A `layer4` beside the network's `layer3` is from a deeper network, and must stay to be refused.
    parts = {_part(key) for key in own} | {_part(name) for name, _ in network.named_children()}
    kept = {key: tensor for key, tensor in inside.items() if _part(key) in parts}
    if strangers := [key for key in state if not key.startswith(prefix) or key.removeprefix(prefix) not in kept]:
        log.warning("%s: left out, as they are not the model's: %s", path.name, _listed(strangers))
    return kept


def _under(state: State, prefix: str) -> State:
    return {_bare(key.removeprefix(prefix)): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _nearest_prefix(state: State, own: State, prefixes: set[str]) -> str:
    """Picks the prefix that matches most keys, so that the error names those that are really missing."""
    return max(sorted(prefixes), key=lambda each: sum(each + key in state for key in own))


def _wrapped(state: State, own: State) -> State | None:
    """Fits a checkpoint to a network that wraps the module it was saved from, or gives None."""
    prefix = next(iter(own), "").partition(".")[0] + "."
    wrapped = {prefix + key: tensor for key, tensor in state.items()}
    return wrapped if own and own.keys() <= wrapped.keys() else None


def _part(key: str) -> str:
    return re.sub(r"\d", "", key.partition(".")[0])


def _tensors_of(network: nn.Module) -> State:
    state = network.state_dict()
    return {_bare(key): each for key, each in state.items() if _holds_weights(each) and not is_counter(key)}


def _holds_weights(value: object) -> bool:
    """A quantised linear layer keeps its weight and bias in a tuple."""
    return torch.is_tensor(value[0] if isinstance(value, tuple) and value else value)


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def load_weights(network: nn.Module, state: State, path: Path) -> None:
    own = _tensors_of(network)
    problems = {
        "lacks": [key for key in own if key not in state],
        "has the unexpected": [key for key in state if key not in own and not is_counter(key)],
        "has the wrong shape for": [
            f"{key} ({list(state[key].shape)}, not {list(tensor.shape)})"
            for key, tensor in own.items()
            if key in state and torch.is_tensor(tensor) and state[key].shape != tensor.shape
        ],
    }
    if found := [f"{problem} {_listed(keys)}" for problem, keys in problems.items() if keys]:
        raise InputError(f"{path} does not fit the model: it {'; it '.join(found)}")
    # The network's own dict carries the version numbers that some modules, such as MNASNet, insist on.
    filled = network.state_dict()
    filled.update({key: state[_bare(key)] for key in filled if _bare(key) in state})
    network.load_state_dict(filled)


def is_counter(key: str) -> bool:
    """Tells whether a key is batch norm's count of updates, which has no effect on a trained model."""
    return key.endswith("num_batches_tracked")


def _bare(key: str) -> str:
    """Removes from a key the prefixes that DataParallel and torch.compile add."""
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))


def _find_tensors(content: object, path: Path) -> Mapping[str, torch.Tensor]:
    def is_state(value: object) -> bool:
        return isinstance(value, Mapping) and bool(value) and all(torch.is_tensor(each) for each in value.values())

    if isinstance(content, Mapping):
        if is_state(content):
            return content
        nested = ["state_dict"] if "state_dict" in content else [key for key in content if is_state(content[key])]
        if len(nested) == 1:
            return _find_tensors(content[nested[0]], path)
        if nested:
            return {f"{name}.{key}": tensor for name in nested for key, tensor in content[name].items()}
        if tensors := {key: each for key, each in content.items() if _holds_weights(each)}:
            return tensors
    raise InputError(f"{path} holds no state dict; save it with torch.save(model.state_dict(), path)")


def _why_unreadable(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if start.startswith(b"<"):
        return "is a web page, not a checkpoint; download it again from the file's direct link"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not a checkpoint; run git lfs pull"
    if isinstance(error, pickle.UnpicklingError) and "global" in str(error).lower():
        return "holds pickled code, which is never run; save it with torch.save(model.state_dict(), path)"
    return f"is not a readable checkpoint, or is cut short ({type(error).__name__})"
