"""Adversarial images as PNG files, and trained weights under their models' names. No file of the user's is replaced."""

import io
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

from sweep.errors import InputError
from sweep.images.label_files import EXPORTED
from sweep.images.pixels import to_picture
from sweep.store.folder import Folder
from sweep.store.layout import ID
from sweep.store.outputs import in_the_way
from sweep.store.reader import Store

_MOST_BANDS_IN_PNG = 4
_MANIFEST = {"file": pl.String, "label": pl.Int64, "target": pl.Int64}
_UNSAFE_IN_A_NAME = r"[^\w.-]|^[.-]"


def export_images(store: Store, folder: str | os.PathLike[str], where: str | None = None) -> int:
    """Writes `<attack_id>.png` for each attack with a row of `results` that meets the SQL condition.

    A manifest gives each its clean image's label, so that the folder is a set of images itself.
    """
    rows = store.query(f"SELECT * FROM results WHERE ({where or 'true'}\n)")

    def files() -> Iterable[tuple[str, bytes]]:
        for attack_id, image in store.adversarial_images(rows["attack_id"].unique()):
            if image.shape[2] > _MOST_BANDS_IN_PNG:
                np.save(file := io.BytesIO(), image)
                yield f"{attack_id}.npy", file.getvalue()
            else:
                to_picture(image.transpose(2, 0, 1)).save(file := io.BytesIO(), "PNG", compress_level=1)
                yield f"{attack_id}.png", file.getvalue()

    place = Folder(folder)
    listed = _listed(place)
    names = _write_new(place, files(), _same_picture)
    own = rows.select(file=pl.col("attack_id") + ".png", label="label", target="target").filter(
        pl.col("file").is_in(names)
    )
    if len(own):
        place.write(EXPORTED, pl.concat([listed, own]).unique("file").sort("file").write_csv().encode())
    return len(names)


def _listed(folder: Folder) -> pl.DataFrame:
    """Reads the manifest of an earlier export, to add to it. Any other file of that name is the user's."""
    lines = (folder.read(EXPORTED) or b"").decode(errors="replace").splitlines()
    is_ours = lines[:1] == [",".join(_MANIFEST)] and all(
        re.fullmatch(rf"{ID}\.png,\d+,\d*", line) for line in lines[1:]
    )
    if folder.is_taken(EXPORTED) and not is_ours:
        raise in_the_way(folder, [EXPORTED])
    return pl.read_csv("\n".join(lines).encode(), schema=_MANIFEST) if lines else pl.DataFrame(schema=_MANIFEST)


def export_weights(store: Store, folder: str | os.PathLike[str]) -> list[Path]:
    def files() -> Iterable[tuple[str, bytes]]:
        for row in store.trained_models.unique("training_id", keep="first", maintain_order=True).collect().to_dicts():
            words = [row["model"][:100], *({row["defense"]} - {"none"}), row["training_id"][:8]]
            weights = store.layout.read_intact(store.layout.weights(row["training_id"]))
            yield f"{re.sub(_UNSAFE_IN_A_NAME, '_', '-'.join(words))}.safetensors", weights

    return [Path(folder, name) for name in _write_new(Folder(folder), files(), bytes.__eq__)]


def _write_new(folder: Folder, files: Iterable[tuple[str, bytes]], same: Callable[[bytes, bytes], bool]) -> list[str]:
    """Writes the files that are not there yet, and then raises if the name of any is taken by something else."""
    names, taken = [], []
    try:
        folder.make()
        for name, content in files:
            names.append(name)
            if not folder.is_taken(name):
                folder.write(name, content, durable=False)
            elif not same(folder.read(name) or b"", content):
                taken.append(name)
    except OSError as error:
        raise InputError(f"cannot write to {folder.root}: {error.strerror or error}") from None
    if taken:
        raise in_the_way(folder, taken)
    return names


def _same_picture(first: bytes, second: bytes) -> bool:
    """Compares pixels, since another version of Pillow may encode them otherwise."""
    try:
        with Image.open(io.BytesIO(first)) as one, Image.open(io.BytesIO(second)) as other:
            return (one.size, one.mode, one.tobytes()) == (other.size, other.mode, other.tobytes())
    except (OSError, SyntaxError):
        return first == second
