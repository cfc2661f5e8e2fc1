"""The label files of two public sets: ImageNet's solution CSV from Kaggle, and the NIPS 2017 set's `images.csv`."""

from collections.abc import Mapping
from pathlib import Path

from sweep.errors import InputError
from sweep.images.folders import SUFFIXES
from sweep.images.source import Entry
from sweep.text_files import whole_number

EXPORTED = "exported.csv"  # what `sweep export` writes beside its images
NAMES = (EXPORTED, "LOC_val_solution.csv", "images.csv", "dev_dataset.csv")
_IMAGE_FOLDERS = ("images", "val", "ILSVRC/Data/CLS-LOC/val", "ILSVRC2012_img_val", ".")


def find_label_file(folder: Path) -> Path | None:
    return next((folder / name for name in NAMES if (folder / name).is_file()), None)


def files_by_id(root: Path, ids: set[str]) -> dict[str, str]:
    """Finds images by their ids, in the first of the usual folders that has any of the images."""
    for folder in (root / name for name in _IMAGE_FOLDERS if (root / name).is_dir()):
        files = [file for file in sorted(folder.iterdir()) if file.stem in ids and file.suffix.lower() in SUFFIXES]
        if files:
            return {file.stem: file.relative_to(root).as_posix() for file in files}
    raise InputError(
        f"none of its images is in {root}, or there in {', '.join(_IMAGE_FOLDERS[:-1])}; "
        "give their folder as images.path, and this file as images.labels"
    )


def entry_of(row: Mapping[str, str], files: Mapping[str, str]) -> Entry:
    # An image that is not there keeps its id as its name, and so becomes an error of its own.
    name = files.get(row["imageid"], row["imageid"])
    if row.get("predictionstring"):
        return Entry(name, row["predictionstring"].split()[0])
    if not row.get("truelabel"):
        raise InputError("it has no TrueLabel or PredictionString")
    return Entry(name, _from_one(row["truelabel"]), _from_one(row["targetclass"]) if row.get("targetclass") else None)


def _from_one(text: str) -> int:
    if (number := whole_number(text)) is None or not 1 <= number <= 1000:
        raise InputError(f"the NIPS 2017 set numbers its classes from 1 to 1000, and this has {text!r}")
    return number - 1
