"""The models that a job trains, and the images that it trains them on."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.errors import InputError, describe, located
from sweep.images.source import Content
from sweep.job.job import AttackChoice, Job
from sweep.models.model import Model
from sweep.models.trained import TrainedModel
from sweep.planning import ids
from sweep.planning.datasets import dataset_name, open_dataset
from sweep.planning.labels import resolve_labels
from sweep.planning.subjects import Subject, fit_for
from sweep.planning.targets import NONE
from sweep.training.settings import TrainingSettings

LARGEST_SET_BYTES = 4 * 10**9


class TrainingImages:
    def __init__(self, job: Job) -> None:
        assert job.file.train_images is not None
        self.block, self._fit = job.file.train_images, job.file.images.fit
        self.source = open_dataset(job, "train_images", self.block)
        self.dataset = self.block.name or f"{dataset_name(job, job.file.images)} (training)"
        if self.source.entries[0].label is None:
            raise InputError("train_images: the images have no labels")
        self.contents: dict[int, Content] = {}  # of those that any model is trained on

    def chosen_for(self, model: Model) -> tuple[np.ndarray, str]:
        """Each image's label, or NONE if it is left out; and a digest of the others as the model sees them."""
        with located("train_images"):
            labels = resolve_labels(self.source, model.classes, self.block.classes or (), "classes")[1]
            chosen = _balanced(labels, self.block.count)
            if len(chosen) < 2:
                raise InputError("training needs at least 2 images")
            if (size := len(chosen) * int(np.prod(model.card.shape))) > LARGEST_SET_BYTES:
                raise InputError(
                    f"{len(chosen):,} images take {size / 1e9:.1f} GB at this model's size, and the limit is "
                    f"{LARGEST_SET_BYTES / 1e9:g}; set `count`"
                )
            contents = [self._read(index) for index in chosen.tolist()]
            fit = max((fit_for(self._fit, model.card, each) for each in contents), key=lambda each: each != "crop")
            facts = [model.card.shape, fit, [each.image_id for each in contents]]
        self.source.save_digests()
        digest = hashlib.sha256(repr([*facts, labels[chosen].tolist()]).encode()).hexdigest()
        return np.where(np.isin(np.arange(len(labels)), chosen), labels, NONE), digest

    def _read(self, index: int) -> Content:
        if index not in self.contents:
            try:
                self.contents[index] = self.source.content(index)
            except Exception as error:  # Decoders raise many kinds.
                raise InputError(f"cannot read {self.source.entries[index].name} ({describe(error)})") from None
        return self.contents[index]


@dataclass(frozen=True, eq=False)
class Training:
    """Of a model with `train`, or of one that `defense` derives from `base`."""

    name: str
    model: TrainedModel
    settings: TrainingSettings
    labels: np.ndarray  # of the training images; NONE for those left out
    digest: str
    base: Subject | None = None
    defense: AdversarialTraining | None = None
    attack: AttackChoice | None = None  # makes the samples
    surrogates: tuple[Subject, ...] = ()

    def __post_init__(self) -> None:
        self.name_provisionally()

    def name_provisionally(self) -> None:
        self.model.card = replace(self.model.card, model_id=self.key)

    @property
    def key(self) -> str:
        """Names it by all that goes into it. That is final once the models that it starts from are trained."""
        initial = self.model.initial
        start = initial.card.model_id if isinstance(initial, TrainedModel) else initial.card.behaviour.start_id
        facts = [start, self.digest, self.settings.revision, self.settings.canonical()]
        if self.defense:
            facts += [self.defense.revision, self.defense.canonical()]
        if self.attack:
            helpers = tuple(sorted(each.resident_name() for each in self.surrogates))
            facts += [self.attack.attack.revision, self.attack.settings.with_helpers(helpers).canonical()]
        return ids.text(ids.of(*facts)).item()

    @property
    def image_count(self) -> int:
        """In one epoch, at most."""
        count = int((self.labels != NONE).sum())
        return 2 * min(count, self.defense.samples) if self.attack and self.defense else count

    @property
    def query_bound(self) -> int:
        return self.attack.settings.query_bound * self.image_count // 2 if self.attack else 0


def _balanced(labels: np.ndarray, count: int | None) -> np.ndarray:
    """Each class's first image, then each class's second, and so on; in the set's order."""
    by_class = np.argsort(labels, kind="stable")[(labels == NONE).sum() :]
    rank = np.arange(len(by_class)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(rank, kind="stable")[:count]])
