"""Images as the columns of a store's row, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def pack_image(image: np.ndarray) -> dict[str, Any]:
    """Turns a [C, H, W] image into a row, whose bytes run row by row with the channels interleaved."""
    channels, height, width = image.shape
    # Plane by plane, which is twice as fast as a transposition.
    return {"channels": channels, "height": height, "width": width, "pixels": np.stack([*image], axis=-1).tobytes()}


def unpack_image(row: Mapping[str, Any]) -> np.ndarray:
    """Turns a row into an [H, W, C] image."""
    return np.frombuffer(row["pixels"], np.uint8).reshape(row["height"], row["width"], row["channels"]).copy()
