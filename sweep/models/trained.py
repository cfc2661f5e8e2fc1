"""A model whose weights come from training, and are kept in the store."""

from dataclasses import replace
from pathlib import Path

import safetensors
import safetensors.torch

from sweep.errors import InputError
from sweep.models.classifier import Classifier
from sweep.models.fingerprints import fingerprint
from sweep.models.model import Model
from sweep.models.weights import load_weights, read_checkpoint


class TrainedModel(Model):
    """A model that the job trains. Until it adopts its weights, it is `pending` and has a provisional id."""

    def __init__(self, initial: Model) -> None:
        self.initial, self.name, self.spec, self.classes = initial, initial.name, initial.spec, initial.classes
        self.card, self.pending = initial.card, "it is not trained yet"
        self._weights: Path | None = None

    def classifier(self) -> Classifier:
        if self._weights is None:
            raise InputError(self.pending)
        classifier = self.initial.classifier()
        load_weights(classifier.network, read_checkpoint(self._weights), self._weights)
        return classifier

    def checkpoint(self, weights: bytes) -> bytes:
        """Makes the file to store. It has the model's id in its header, so that planning need not build the model."""
        state, classifier = safetensors.torch.load(weights), self.initial.classifier()
        classifier.network.load_state_dict(state, strict=False)
        # Two models that differ beyond their fingerprints may well be trained to the same weights.
        built = untrained(self).card
        origin = built.origin + ("" if built.model_id == built.fingerprint else built.behaviour.inference)
        return safetensors.torch.save(state, {"model_id": fingerprint(classifier, origin)})

    def adopt(self, weights: Path, stored_at: str) -> None:
        try:
            with safetensors.safe_open(weights, "numpy") as file:
                model_id = file.metadata()["model_id"]
        except (safetensors.SafetensorError, KeyError, TypeError):
            raise InputError(f"{stored_at} is damaged; delete it, and the model is trained again") from None
        self.card, self.pending, self._weights = replace(self.card, model_id=model_id), None, weights


def untrained(model: Model) -> Model:
    """Gives the model as its spec builds it, before any training."""
    return untrained(model.initial) if isinstance(model, TrainedModel) else model
