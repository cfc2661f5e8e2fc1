"""What a model does, as digests that tell a changed model from one whose files were merely edited."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sweep.images.pixels import Shape
from sweep.kernels.hazards import Hazards
from sweep.models.classifier import Classifier, probe_images
from sweep.models.contents import Contents
from sweep.models.operations import Operations
from sweep.models.own_code import OwnCode, digest_of_files, watching_reads

# What these hold ends up in the weights, which every id covers.
_CHECKPOINTS = (".pt", ".pth", ".th", ".ckpt", ".bin", ".tar", ".safetensors", ".npy", ".npz")


@dataclass(frozen=True)
class Behaviour:
    """A model's ids, and the digests that they stand for. The store keeps it in `models.behaviour`."""

    model_id: str
    start_id: str  # names it as the start of a training
    inference: str  # decides its logits and their gradients in eval mode
    training: str  # of all its own code and attributes, since training runs code that eval mode does not

    def as_text(self) -> str:
        return json.dumps(asdict(self))


def mixed(*facts: Any) -> str:
    """Makes an id of plain values."""
    return hashlib.sha256(repr(list(facts)).encode()).hexdigest()[:32]


class Observation:
    """A context for a network's first pass, which notes what the network is made of and what it imports and reads."""

    is_self_contained = True  # whether its weights and its factory's digest cover all that it depends on

    def __init__(self, network: nn.Module, code: OwnCode | None, *, is_named: bool) -> None:
        self._code, self._stack = code, ExitStack()
        self._read_late: set[Path] = set()
        # Before it runs, since what it may keep of a pass differs between machines.
        self._contents = Contents() if is_named else Contents().add(network)
        self._is_named, self.generators = is_named, self._contents.generators
        if code:
            code.imported_by_functions = self._contents.imported_by_functions

    def __enter__(self) -> "Observation":
        if not self._is_named:
            self._stack.enter_context(watching_reads(self._read_late))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def behaviour(self, classifier: Classifier, shape: Shape, hazards: Hazards, fingerprint: str) -> Behaviour:
        """`fingerprint` stays its id where that covers all that it depends on."""
        imported_late = self._code.imported(late=True) if self._code else set()
        # The code that the contents reach is in their digest already, without its comments.
        late = {each for each in imported_late | self._read_late if each not in self._contents.source_files}
        training = "" if self._is_named else mixed(self._contents.digest(), digest_of_files(late))
        operations, asks_for_device = self._record(classifier, shape)
        # One pass does not show a branch that it did not take, nor a backward pass of the model's own.
        is_partly_hidden = hazards.branches or hazards.own_backward or asks_for_device
        inference = mixed(operations, training) if is_partly_hidden else operations

        if code := self._code:
            sources = self._contents.source_files | code.imported()
            read = {each for each in code.files_read if not each.name.endswith(_CHECKPOINTS)}
            is_covered = sources <= code.hashed and not read
        else:
            is_covered = self._is_named or not is_partly_hidden
        # Packed weights are no parameters. And rows from shared batches are wrong for a model that mixes them.
        self.is_self_contained = is_covered and not (late or classifier.quantised or hazards.uses_batch_mates)
        if self.is_self_contained:
            return Behaviour(fingerprint, fingerprint, inference, training)
        model_id = mixed(fingerprint, inference)
        return Behaviour(model_id, mixed(model_id, training), inference, training)

    def _record(self, classifier: Classifier, shape: Shape) -> tuple[str, bool]:
        """Hashes a pass as for a query, and one as for a gradient, which shows where gradients are cut."""
        record, asks_for_device = Contents(self._contents.tensor_digests), False
        for count, with_gradient in ((2, False), (1, True)):
            with torch.set_grad_enabled(with_gradient):
                images = probe_images(count, shape).requires_grad_(with_gradient).clone()
                with Operations(images, record) as operations:
                    logits = classifier(images)
            operations.note_output(logits)
            asks_for_device |= operations.asks_for_device
        return record.digest(), asks_for_device
