"""A model's class names, and how a user's label finds its index."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sweep.errors import InputError, unknown
from sweep.text_files import read_text, whole_number

Aliases = Sequence[Sequence[str]]  # for each class, its main name and then any others

CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100 = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree
wolf woman worm
"""


def dataset_classes(dataset: str) -> Aliases:
    if dataset in ("cifar10", "cifar100"):
        return [[name] for name in (CIFAR10 if dataset == "cifar10" else CIFAR100).split()]
    from timm.data import ImageNetInfo

    info = ImageNetInfo(dataset)
    lemmas = info.label_descriptions()
    return [[*text.split(", "), text, wnid] for text, wnid in zip(lemmas, info.label_names(), strict=True)]


def read_class_file(path: Path) -> list[str]:
    """Reads class names from a file that has one a line, or a JSON list."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return [line.strip() for line in text.splitlines() if line.strip()]
    try:
        names = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path} must hold a list of names")
    return names


class Classes:
    def __init__(self, count: int, aliases: Aliases = ()) -> None:
        self.count = count
        self.names = [names[0] for names in aliases]
        self._by_main_name: dict[str, set[int]] = defaultdict(set)
        self._by_any_name: dict[str, set[int]] = defaultdict(set)
        for index, names in enumerate(aliases):
            self._by_main_name[_plain(names[0])].add(index)
            for name in names:
                self._by_any_name[_plain(name)].add(index)

    def index(self, given: str | int) -> int:
        """Text is a name first and a number second, since class folders are often named by numbers."""
        if isinstance(given, str):
            found = sorted(self._by_main_name.get(_plain(given)) or self._by_any_name.get(_plain(given), set()))
            if len(found) == 1:
                return found[0]
            if found:
                raise InputError(f"class {given!r} is ambiguous; use its index, {' or '.join(map(str, found))}")
            number = whole_number(given)
            parts = re.split(r"\s*[;,|]\s*|\s+", given.strip("[]() "))
            if len(parts) > 1 and all(each.isdigit() or _plain(each) in self._by_any_name for each in parts):
                raise InputError(f"class {given!r} lists several classes, and an image must have exactly one")
            if number is None and self.names:
                raise unknown("class", given, self.names)
            if number is None:
                raise InputError(f"class {given!r} is a name, but the model has none; give the model `classes`")
            given = number
        if not 0 <= given < self.count:
            raise InputError(f"class {given} is out of range; the model's classes are 0 to {self.count - 1}")
        return given


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
