"""The keys of a model's `train` table. The defaults are paper 2's recipe."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from sweep.errors import InputError
from sweep.images.pixels import Shape
from sweep.settings import Settings, setting

MOST_EPOCHS = 100_000
_SMALL_IMAGE = 64 * 64


@dataclass(frozen=True)
class TrainingSettings(Settings):
    """SGD on the cross-entropy, with a cosine rate that steps each epoch. The last epoch's weights are kept."""

    revision: ClassVar[int] = 1  # part of every trained model's name: raise it when results change

    epochs: int = setting(200, "passes over [train_images]", low=1, high=MOST_EPOCHS)
    rate: float = setting(0.01, "the first epoch's learning rate", low=1e-9, high=10)
    momentum: float = setting(0.9, "SGD's", low=0, high=0.9999)
    weight_decay: float = setting(5e-4, "SGD's", low=0, high=1)
    batch_size: int = setting(None, "by default 128, or 16 above 64 px", low=2, high=2**16)
    shift: int = setting(None, "pad by so many black pixels and crop at random; by default 4 at 32 px", low=0)
    flip: bool = setting(True, "mirror half of the images left to right")
    seed: int = setting(None, "by default the job's", low=0, high=2**63 - 1)

    def fitted(self, shape: Shape, seed: int) -> Self:
        """Gives a copy with the defaults filled in that follow from the image's shape and the job's seed."""
        side = min(shape[1:])
        if (self.shift or 0) >= side:
            raise InputError(f"shift: must be below {side}, the image's shorter side")
        return replace(
            self,
            batch_size=self.batch_size or (128 if shape[1] * shape[2] <= _SMALL_IMAGE else 16),
            shift=side // 8 if self.shift is None else self.shift,
            seed=seed if self.seed is None else self.seed,
        )

    def rate_in(self, epoch: int) -> float:
        return self.rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
