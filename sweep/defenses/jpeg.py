"""JPEG compression (Dziugaite, Ghahramani and Roy, 2016), through Pillow's codec with its 4:2:0 chroma subsampling."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from sweep.defenses.base import Defense
from sweep.images.pixels import from_picture, to_picture
from sweep.kernels.jpeg import jpeg_round_trip
from sweep.settings import setting

_SMALL_IMAGE = 40 * 40  # up to here, calling the codec costs more than its arithmetic


@dataclass(frozen=True)
class Jpeg(Defense):
    """Saves the image as a JPEG and reads it back."""

    name = "jpeg"
    revision = 1

    quality: int = setting(75, "Pillow's quality", low=1, high=100)

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        levels = _grey_or_rgb(images * 255).round_().to(torch.uint8).cpu().numpy()
        decoded = torch.from_numpy(np.stack([self._round_trip(image) for image in levels]))
        return decoded.to(images.device).reshape(images.shape) / 255

    def apply_fast(self, images: torch.Tensor) -> torch.Tensor:
        if images.is_cuda or images.shape[2:].numel() <= _SMALL_IMAGE:
            return jpeg_round_trip(_grey_or_rgb(images * 255).round(), self.quality).reshape(images.shape).float() / 255
        return self.apply(images)

    def _round_trip(self, image: np.ndarray) -> np.ndarray:
        encoded = io.BytesIO()
        to_picture(image).save(encoded, "JPEG", quality=self.quality)
        return from_picture(Image.open(encoded))


def _grey_or_rgb(images: torch.Tensor) -> torch.Tensor:
    """With any other number of bands, each is compressed as a grey image."""
    return images if images.shape[1] == 3 else images.reshape(-1, 1, *images.shape[2:])
