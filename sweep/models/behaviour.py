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
from sweep.models.contents import ObjectDigest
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

    def __init__(self, network: nn.Module, code: OwnCode | None, *, is_named: bool) -> None:
        self.code, self._stack = code, ExitStack()
        self._read_late: set[Path] = set()
        # Before it runs, since what it may keep of a pass differs between machines.
        self._contents = ObjectDigest() if is_named else ObjectDigest().add(network)
        self._is_named, self.generators = is_named, self._contents.generators
        if code:
            code.imported_by_functions = self._contents.imported_by_functions

    def __enter__(self) -> "Observation":
        if not self._is_named:
            self._stack.enter_context(watching_reads(self._read_late))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def digest_of_factory_files(self) -> str:
        """Hashes the code and configuration that its factory has used, to tell whether a second build is the same."""
        files = self._contents.source_files | self._configuration()
        return digest_of_files(files | self.code.hashed) if self.code else ""

    def _sources(self) -> set[Path]:
        return self._contents.source_files | (self.code.imported() if self.code else set())

    def _configuration(self) -> set[Path]:
        read = self.code.files_read if self.code else set()
        return {each for each in read if not each.name.endswith(_CHECKPOINTS)}

    def behaviour(self, classifier: Classifier, shape: Shape, hazards: Hazards, fingerprint: str) -> Behaviour:
        """Gives the model's ids and digests. Its id is `fingerprint`, unless it depends on more than that covers."""
        imported_late = self.code.imported_late() if self.code else set()
        # The code that the contents reach is in their digest already, without its comments.
        late = {each for each in imported_late | self._read_late if each not in self._contents.source_files}
        late |= {each for each in self._contents.named_files() if not each.name.endswith(_CHECKPOINTS)}
        training = "" if self._is_named else mixed(self._contents.digest(), digest_of_files(late))
        operations, asks_for_device = self._record(classifier, shape)
        # One pass does not show a branch that it did not take, nor a backward pass of the model's own.
        is_partly_hidden = hazards.branches or hazards.own_backward or asks_for_device
        inference = mixed(operations, training) if is_partly_hidden else operations

        if self.code:
            is_covered = self._sources() <= self.code.hashed and not self._configuration()
        else:
            is_covered = self._is_named or not is_partly_hidden
        # Packed weights are no parameters. And rows from shared batches are wrong for a model that mixes them.
        if is_covered and not (late or classifier.quantised or hazards.uses_batch_mates):
            return Behaviour(fingerprint, fingerprint, inference, training)
        model_id = mixed(fingerprint, inference)
        return Behaviour(model_id, mixed(model_id, training), inference, training)

    def _record(self, classifier: Classifier, shape: Shape) -> tuple[str, bool]:
        """Hashes a pass as for a query, and one as for a gradient, which shows where gradients are cut."""
        record, asks_for_device = ObjectDigest(self._contents.tensor_digests), False
        for count, with_gradient in ((2, False), (1, True)):
            with torch.set_grad_enabled(with_gradient):
                images = probe_images(count, shape).requires_grad_(with_gradient).clone()
                with Operations(images, record) as operations:
                    logits = classifier(images)
            operations.note_output(logits)
            asks_for_device |= operations.asks_for_device
        return record.digest(), asks_for_device
