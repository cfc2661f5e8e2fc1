"""A job with its images opened and its models built. Whatever is wrong with the input shows here."""

import itertools
from typing import Any

from sweep.defenses.base import Defense, NoDefense
from sweep.errors import InputError, located
from sweep.job.job import AttackChoice, Job
from sweep.job.schema import ModelBlock
from sweep.kernels.precision import full_precision
from sweep.models.classes import read_class_file
from sweep.models.model import Model, ModelSpec, model_for_planning
from sweep.planning.axes import Axes
from sweep.planning.datasets import Dataset
from sweep.planning.identities import identify
from sweep.planning.labels import resolve_labels
from sweep.planning.probing import probe_setups
from sweep.planning.targets import NONE, Targets
from sweep.planning.training import Training
from sweep.store.layout import Layout

LARGEST_JOB = 20_000_000


class Study:
    """What a job file's names stand for: its datasets, its models, the axes of its grid, its trainings and probes."""

    @full_precision()
    def __init__(self, job: Job, *, download: bool = True) -> None:
        self.job, self._download, self._identified = job, download, False
        self.models: dict[str, Model] = {}  # by name, with those that are only surrogates or observers
        self.trainings: dict[Model, Training] = {}  # by the model that each makes
        with located(job.origin):
            self.dataset = Dataset(job, "images", images := job.file.images)
            if job.file.train_images and (job.training or job.derived_models()):
                self._train_set = Dataset(job, "train_images", job.file.train_images)
                if not self._train_set.labelled:
                    raise InputError("train_images: the images have no labels")
            if not self.dataset.labelled and (images.classes or images.accuracy or images.select != "all"):
                key = "classes" if images.classes else "accuracy" if images.accuracy else "select"
                raise InputError(f"images.{key}: the images have no labels")
            attacked: list[Model] = []
            for number, block in enumerate(job.models):
                key = f"models[{number}]" if number < len(job.file.models) else "helper"
                with located(f"{key} ({block.name})"):
                    self.models[block.name] = model = self._build(block)
                    if not block.helper:
                        self._label(model, attacked)
                        attacked.append(model)
            self.axes = self._axes(attacked)
            self.probes = list(probe_setups(job, attacked, self.models))
            self._refuse_if_too_large()

    def match_store(self, layout: Layout) -> None:
        """Gives each model the id by which the store knows it, and each trained model its weights, if stored."""
        if not self._identified:
            identify(self.models, layout)
            self._identified = True
            for surrogates in self.axes.surrogates.values():
                surrogates.sort(key=Model.key)
        for training in self.trainings.values():
            if training.model.pending:
                training.name_provisionally()
            if not training.waits_for() and layout.has(weights := layout.weights(training.key)):
                training.model.adopt(layout.local_copy(weights), layout.url(weights))

    def describe(self, model: Model) -> dict[str, Any]:
        """Gives the columns that name a model, with the adversarial training that derived it, if any."""
        defense = ((training := self.trainings.get(model)) and training.defense) or NoDefense()
        names = {"model": model.name, "model_id": model.id}
        return names | {"defense": defense.name, "defense_params": defense.canonical()}

    def pickled_model(self, key: str) -> tuple[str, bytes]:
        """Gives the name and the pickle of the model that workers know by a `Model.key`."""
        for model in (*self.axes.evaluated, *self.models.values()):
            readouts = {"logits", *(each.probe.reads for each in self.probes if each.observer is model)}
            for target, reads in itertools.product(self.axes.models, readouts):
                if model.key(target, reads) == key:
                    with located(f"{self.job.origin}: {model.name}"):
                        return model.name, model.pickled(target.card.shape, reads)
        raise KeyError(key)

    def _build(self, block: ModelBlock) -> Model:
        settings = self.job.training.get(block.name)
        spec = _spec_of(block, self.job, self._train_set if settings else self.dataset)
        model = (Model if self._download else model_for_planning)(spec, self.dataset.first_shape(), block.name)
        return self._add(Training(self.job, self._train_set, model, settings)) if settings else model

    def _add(self, training: Training) -> Model:
        self.trainings[training.model] = training
        return training.model

    def _label(self, model: Model, earlier: list[Model]) -> None:
        """Resolves the images' labels against the classes of a model that is attacked."""
        for other in earlier:
            if other.key() == model.key():
                raise InputError(f"it is the same model as {other.name!r}, weights included; remove one of them")
        if (dataset := self.dataset).labelled:
            labels = resolve_labels(dataset.source, model.classes, self.job.file.images.classes or ())
            dataset.all_labels[model.name], dataset.labels[model.name] = labels

    def _axes(self, attacked: list[Model]) -> Axes:
        job, dataset, images = self.job, self.dataset, self.job.file.images
        targets, surrogates = {}, {}
        for index, choice in enumerate(job.attacks):
            for model in (model for model in attacked if model.name in choice.models):
                with located(f"{choice.key}.target, for {model.name}"):
                    labels = dataset.labels.get(model.name)
                    targets[model.name, index] = Targets(choice.target, model.classes, dataset.source.entries, labels)
                with located(f"{choice.key}.surrogates"):
                    surrogates[model.name, index] = self._surrogates(model, choice)
        derived: dict[tuple[str, Defense], Model] = {}
        for (name, defense), attack in job.derived_models().items():
            with located(f"adversarial_training, for {name}"):
                own = self._surrogates(self.models[name], attack) if attack else []
                training = Training(job, self._train_set, self.models[name], defense.training, defense, attack, own)
            derived[name, defense] = self._add(training)
        trained_on = self._train_set.contents.values() if self.trainings else ()
        return Axes(
            *(dataset, attacked, job.attacks, job.defenses, job.file.seed, targets, surrogates),
            checked=job.checked_models,
            count=images.count,
            correct_on=[model for model in attacked if images.select != "all" and model.name in job.select_models],
            min_confidence=images.min_confidence,
            trained_on=frozenset(content.image_id for content in trained_on),
            derived=derived,
        )

    def _surrogates(self, target: Model, attack: AttackChoice) -> list[Model]:
        """Gives an attack's surrogates, ordered by content, as their gradients are summed.

        The target is left out of them, unless the attack crafts one image for all targets.
        """
        by_key = {self.models[name].key(): self.models[name] for name in attack.settings.helpers}
        chosen = [model for _, model in sorted(by_key.items()) if model.id != target.id or attack.transfers]
        for model in chosen:
            model.check_compatible(target)
        return chosen

    def _refuse_if_too_large(self) -> None:
        labels = self.dataset.labels.get(self.axes.models[0].name)
        images = len(self.dataset.source.entries) if labels is None else int((labels != NONE).sum())
        if (bound := self.job.cells_for(min(images, self.axes.count or images))) > LARGEST_JOB:
            advice = "split the job, or set images.count"
            raise InputError(f"up to {bound:,} cells, and the limit is {LARGEST_JOB:,}; {advice}")


def _spec_of(block: ModelBlock, job: Job, dataset: Dataset) -> ModelSpec:
    """Resolves a model's block of the job file. `dataset` is where `classes = "folders"` looks."""
    classes: Any = block.classes or ()
    if classes == "folders":
        if not (classes := dataset.source.folders):
            raise InputError('classes = "folders" needs images in class folders')
    elif isinstance(classes, str):
        classes = read_class_file(job.path(classes))
    file, _, function = (block.factory or "").rpartition(":")
    size, training = job.file.images.size or block.size, job.training.get(block.name)
    return ModelSpec(
        arch=None if block.is_own_code else block.arch or block.name,
        factory=(job.path(file), function) if block.factory else None,
        module=block.module,
        args=block.args,
        weights=None if block.weights is None else job.path(block.weights),
        weights_prefix=block.weights_prefix,
        output=block.output,
        classes=tuple(classes),
        size=(size[0], size[-1]) if size else None,
        channels=block.channels,
        mean=tuple(block.mean) if block.mean else None,
        std=tuple(block.std) if block.std else None,
        fast=block.backend == "auto",
        head=block.head,
        blank=training is not None and block.weights is None and not block.is_own_code,
        seed=0 if training is None else job.file.seed if training.seed is None else training.seed,
    )
