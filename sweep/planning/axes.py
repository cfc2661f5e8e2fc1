"""The axes of a grid of cells: images, models, attacks and defenses."""

from dataclasses import dataclass, field

from sweep.defenses.base import Defense
from sweep.job.job import AttackChoice, DefenseChoice
from sweep.models.model import Model
from sweep.planning.datasets import Dataset
from sweep.planning.targets import Targets


@dataclass(frozen=True)
class Axes:
    """All that a grid is planned from. A job has one grid, and one more for each training on adversarial samples."""

    dataset: Dataset
    models: list[Model]  # those that are attacked
    attacks: list[AttackChoice]
    defenses: list[DefenseChoice]  # the first is no defense
    seed: int
    targets: dict[tuple[str, int], Targets]  # by a model's name and an attack's index
    surrogates: dict[tuple[str, int], list[Model]]  # likewise
    checked: frozenset[str]  # the names of the models whose clean accuracy must be above chance
    count: int | None  # of images to select
    correct_on: list[Model]  # the models that must classify an image correctly, for it to be selected
    min_confidence: float | None = None
    trained_on: frozenset[str] = frozenset()  # the ids of training images, which are never selected
    derived: dict[tuple[str, Defense], Model] = field(default_factory=dict)  # by adversarial training, from a model

    @property
    def evaluated(self) -> list[Model]:
        """The attacked models, and then those that adversarial training derives from them."""
        return [*self.models, *self.derived.values()]

    def pipelines(self) -> dict[tuple[str, int], tuple[Model, Defense]]:
        """Gives the model and the preprocessor that classify a cell's image, by its `model` and `defense_index`."""
        return {
            (model.name, index): (self.derived.get((model.name, each.defense), model), each.preprocessor)
            for model in self.models
            for index, each in enumerate(self.defenses)
        }
