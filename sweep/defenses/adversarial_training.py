"""Fine-tuning on adversarial images: a fixed set of them as in paper 2, or fresh ones as in Madry et al. (2018)."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from sweep.defenses.base import Defense
from sweep.errors import InputError
from sweep.settings import setting
from sweep.training.settings import MOST_EPOCHS, TrainingSettings

_DEFAULTS: dict[str, dict[str, Any]] = {
    "samples": {"epochs": 10, "rate": 0.001, "samples": 500},
    "madry": {"epochs": 10, "rate": 0.01, "eps": 8 / 255, "steps": 7, "flip": True},
}
_OWN_KEYS = {"samples": ("samples", "attack"), "madry": ("eps", "steps", "flip")}


@dataclass(frozen=True)
class AdversarialTraining(Defense):
    """Fine-tunes the model on adversarial versions of [train_images]; the derived model then judges, or is attacked."""

    name = "adversarial_training"
    revision = 1

    form: Literal["samples", "madry"] = setting(
        "samples", "a fixed set beside its clean originals, or PGD in each batch"
    )
    epochs: int = setting(None, "passes over the images", low=1, high=MOST_EPOCHS)
    rate: float = setting(None, "the first epoch's learning rate; 0.01 for madry", low=1e-9, high=10)
    batch_size: int | None = setting(None, "by default 128, or 16 above 64 px", low=2, high=2**16)
    samples: int = setting(None, "samples: how many training images are attacked", low=1, high=10**6)
    attack: str | None = setting(None, "samples: the attack that makes them; by default the first that it judges")
    eps: float = setting(None, "madry: PGD's L∞ bound; by default 8/255")
    steps: int = setting(None, "madry: PGD's steps; by default 7", low=1, high=1000)
    flip: bool = setting(None, "madry: mirror half of the images; by default true")

    def __post_init__(self) -> None:
        super().__post_init__()
        for form, keys in _OWN_KEYS.items():
            if form != self.form and (given := [key for key in keys if getattr(self, key) is not None]):
                raise InputError(f'{given[0]}: it needs form = "{form}"')
        for key, value in _DEFAULTS[self.form].items():
            if getattr(self, key) is None:
                self.fill(key, value)
        if self.form == "madry":
            self.fill_level("eps")
            self.fill("revision", 2)  # Each form has its own, so that a change to one retrains none of the other's.

    @property
    def training(self) -> TrainingSettings:
        """Gives the fine-tuning's settings. Fixed samples are not augmented, which would undo their noise."""
        augmentation: dict[str, Any] = {"flip": self.flip} if self.form == "madry" else {"flip": False, "shift": 0}
        return TrainingSettings(self.epochs, self.rate, batch_size=self.batch_size, **augmentation)  # type: ignore[arg-type]

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        return images
