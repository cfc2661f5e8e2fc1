"""Decoding and resizing. Arrays are uint8 [C, H, W]."""

import functools
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np
from PIL import Image, ImageOps

Shape = tuple[int, int, int]
Picture = Image.Image | np.ndarray  # an RGB picture; or an array, where its bands are neither grey nor RGB

LARGEST_PIXELS = 250_000_000
# Pillow would warn of photos that phones take, and refuse some.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, LARGEST_PIXELS)


@dataclass(frozen=True)
class Resize:
    """How an image is scaled before its centre is cropped to a model's size. The names are timm's."""

    crop_mode: str = "center"  # it covers the frame; "squash" stretches it, and "border" fits it inside
    crop_pct: float = 1.0  # the crop's share of the frame, by side
    interpolation: str = "bilinear"
    fill: tuple[int, ...] = ()  # the colour of a border
    rounds_down: bool = False  # the offset of the crop, as transformers does


FITS = {"crop": Resize(), "squash": Resize("squash")}
Fit = Literal["crop", "squash"] | Resize


def decode(file: Path | IO[bytes]) -> Image.Image:
    """Decodes a file to 8-bit RGB, upright by its EXIF tag. Alpha, gamma and colour profiles are ignored."""
    with Image.open(file, formats=_formats()) as opened:
        _check_size(*opened.size, "it has")
        picture = ImageOps.exif_transpose(opened)
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255 instead of scaling them.
        values, top = np.asarray(picture), 1 if picture.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values lie outside 0..{top}, so the scale is unknown; save it with 8 or 16 bits")
        picture = Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    picture.info.pop("transparency", None)
    return picture.convert("RGB")


@functools.cache
def _formats() -> list[str]:
    """Lists the formats that may be decoded. Pillow would hand PostScript to Ghostscript, which runs it."""
    Image.init()
    return [name for name in Image.ID if name not in ("EPS", "WMF")]


def _check_size(width: int, height: int, what: str) -> None:
    if width * height > LARGEST_PIXELS:
        raise ValueError(f"{what} {width:,} × {height:,} pixels, and the limit is {LARGEST_PIXELS:,}")


def size_of(picture: Picture) -> tuple[int, int]:
    """Its height and width."""
    return (picture.shape[1], picture.shape[2]) if isinstance(picture, np.ndarray) else (picture.height, picture.width)


def digest(picture: Picture) -> str:
    header = picture.shape if isinstance(picture, np.ndarray) else picture.size
    return hashlib.sha256(b"%d " * len(header) % header + picture.tobytes()).hexdigest()[:32]


def prepare(picture: Picture, shape: Shape, fit: Fit) -> np.ndarray:
    """Makes a model's input of a picture. One that already has the size keeps its pixels."""
    if isinstance(picture, np.ndarray):
        return np.concatenate([prepare(Image.fromarray(band), (1, *shape[1:]), fit) for band in picture])
    channels, height, width = shape
    if picture.size != (width, height):
        picture = _resized(picture, width, height, FITS[fit] if isinstance(fit, str) else fit)
    return from_picture(picture.convert("L") if channels == 1 else picture)


def _resized(picture: Image.Image, width: int, height: int, resize: Resize) -> Image.Image:
    """Sizes and offsets are rounded as torchvision's and timm's transforms round them."""
    across, down = math.floor(width / resize.crop_pct), math.floor(height / resize.crop_pct)
    if resize.crop_mode == "center":
        size = max(across, picture.width * down // picture.height), max(down, picture.height * across // picture.width)
        _check_size(*size, "it is so narrow that cropping would take")
    elif resize.crop_mode == "border":
        ratio = max(picture.width / across, picture.height / down)
        size = max(1, round(picture.width / ratio)), max(1, round(picture.height / ratio))
    else:
        size = across, down
    scaled = picture.resize(size, Image.Resampling[resize.interpolation.upper()])
    rounded = math.floor if resize.rounds_down else round
    left, top = (rounded(spare / 2) if spare > 0 else -(-spare // 2) for spare in (size[0] - width, size[1] - height))
    cropped = Image.new(picture.mode, (width, height), resize.fill[: len(picture.getbands())] or 0)
    cropped.paste(scaled, (-left, -top))
    return cropped


def from_picture(picture: Image.Image) -> np.ndarray:
    return np.stack([np.asarray(channel) for channel in picture.split()])


def to_picture(image: np.ndarray) -> Image.Image:
    """Takes 1 to 4 bands. The last of 2 or 4 goes in the place of alpha, which PNG keeps exactly."""
    return Image.merge(("L", "LA", "RGB", "RGBA")[len(image) - 1], [Image.fromarray(band) for band in image])
