"""The models that a job trains, and the images that it trains them on."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.errors import InputError, located
from sweep.job.job import AttackChoice, Job
from sweep.models.model import Model
from sweep.models.trained import TrainedModel
from sweep.planning import ids
from sweep.planning.axes import Axes
from sweep.planning.datasets import Dataset
from sweep.planning.labels import resolve_labels
from sweep.planning.targets import NONE, Targets
from sweep.training.settings import TrainingSettings

LARGEST_SET_BYTES = 4 * 10**9


class Training:
    """The making of one model from `initial`: by its `train` table, or by the `defense` of adversarial training."""

    def __init__(
        self,
        job: Job,
        dataset: Dataset,
        initial: Model,
        settings: TrainingSettings,
        defense: AdversarialTraining | None = None,
        attack: AttackChoice | None = None,
        surrogates: Sequence[Model] = (),
    ) -> None:
        """`attack` makes adversarial samples to train on, if the defense takes that form."""
        self._job, self.dataset, self.model = job, dataset, TrainedModel(initial)
        self.settings = settings.fitted(initial.card.shape, job.file.seed)
        self.defense, self.attack, self._surrogates = defense, attack, list(surrogates)
        with located("train_images"):
            self.images, self._digest = self._choose_images()
        self.name_provisionally()

    def name_provisionally(self) -> None:
        """Gives the model this training's key as its id, until there are weights to name it by."""
        self.model.card = replace(self.model.card, model_id=self.key)

    def waits_for(self) -> Model | None:
        """Gives a model that this training needs, and that has no weights yet."""
        needed = [self.model.initial, *self._surrogates] if self.defense else []
        return next((each for each in needed if each.pending), None)

    @property
    def key(self) -> str:
        """A hash of all that goes into it. That is final once the models that it starts from are trained."""
        initial = self.model.initial
        start = initial.id if isinstance(initial, TrainedModel) else initial.card.behaviour.start_id
        facts = [start, self._digest, self.settings.revision, self.settings.canonical()]
        if self.defense:
            facts += [self.defense.revision, self.defense.canonical()]
        if self.attack:
            keys = tuple(sorted(each.key() for each in self._surrogates))
            facts += [self.attack.attack.revision, self.attack.settings.with_helpers(keys).canonical()]
        return ids.text(ids.of(*facts)).item()

    @property
    def image_count(self) -> int:
        """The most images in one epoch. Each adversarial sample comes with its clean image."""
        return 2 * min(len(self.images), self.defense.samples) if self.attack and self.defense else len(self.images)

    @property
    def query_bound(self) -> int:
        """The most queries that making its samples can take."""
        return self.attack.settings.query_bound * self.image_count // 2 if self.attack else 0

    def sample_axes(self) -> Axes:
        """Gives the axes of the grid whose adversarial images are the samples."""
        assert self.attack and self.defense and self.settings.seed is not None
        job, base = self._job, self.model.initial
        return Axes(
            *(self.dataset, [base], [self.attack], job.defenses[:1], self.settings.seed),
            targets={(base.name, 0): Targets(None, base.classes, [], None)},
            surrogates={(base.name, 0): self._surrogates},
            checked=job.checked_models,
            count=self.defense.samples,
            correct_on=[base],
        )

    def _choose_images(self) -> tuple[list[int], str]:
        """Gives the images to train on, and a digest of them and their labels as the model sees them."""
        dataset, model, block = self.dataset, self.model, self._job.file.train_images
        assert block is not None
        labels = resolve_labels(dataset.source, model.classes, block.classes or (), "classes")[1]
        chosen = _balanced(labels, block.count).tolist()
        if len(chosen) < 2:
            raise InputError("training needs at least 2 images")
        if (size := len(chosen) * int(np.prod(model.card.shape))) > LARGEST_SET_BYTES:
            raise InputError(
                f"{len(chosen):,} images take {size / 1e9:.1f} GB at this model's size, and the limit is "
                f"{LARGEST_SET_BYTES / 1e9:g}; set `count`"
            )
        contents = [dataset.contents[image] for image in dataset.readable(chosen)]
        if unreadable := sorted(dataset.unreadable.items()):
            raise InputError(f"cannot read {dataset.source.entries[unreadable[0][0]].name} ({unreadable[0][1]})")
        dataset.source.save_digests()
        dataset.labels[model.name] = np.where(np.isin(np.arange(len(labels)), chosen), labels, NONE)
        fit = max((dataset.fit(model.card, each.size) for each in contents), key=lambda each: each != "crop")
        facts = [model.card.shape, fit, [each.image_id for each in contents], labels[chosen].tolist()]
        return chosen, hashlib.sha256(repr(facts).encode()).hexdigest()


def _balanced(labels: np.ndarray, count: int | None) -> np.ndarray:
    """Takes each class's first image, then each class's second, and so on. Gives them in the set's order."""
    by_class = np.argsort(labels, kind="stable")[(labels == NONE).sum() :]
    rank = np.arange(len(by_class)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(rank, kind="stable")[:count]])
