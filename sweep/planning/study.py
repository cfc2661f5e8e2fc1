"""A job with its images found and its models identified. Whatever is wrong with the input shows here."""

import copy
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.defenses.base import Defense, NoDefense
from sweep.errors import InputError, describe, located
from sweep.images import pixels
from sweep.images.source import Content, Source
from sweep.job.job import AttackChoice, DefenseChoice, Job
from sweep.job.schema import ModelBlock
from sweep.kernels.precision import full_precision
from sweep.models.model import Card, Model, model_for_planning
from sweep.models.trained import TrainedModel
from sweep.planning import ids
from sweep.planning.datasets import dataset_name, open_dataset
from sweep.planning.identities import identify
from sweep.planning.labels import resolve_labels
from sweep.planning.subjects import Subject, fit_for, recipe_of
from sweep.planning.targets import Targets
from sweep.planning.training import Training, TrainingImages
from sweep.planning.viewings import viewings_of
from sweep.store.layout import Layout
from sweep.training.settings import TrainingSettings

_DECODERS = 16


class Study:
    @full_precision()
    def __init__(self, job: Job, *, download: bool = True) -> None:
        self.job, self.images = job, job.file.images
        self.contents: dict[int, Content] = {}
        self.unreadable: dict[int, str] = {}
        self._download, self._identified = download, False
        with located(job.origin):
            self.source = open_dataset(job, "images", self.images)
            self.dataset = dataset_name(job, self.images)
            self._train_images = TrainingImages(job) if job.training or job.derived_models() else None
            self.trainings: dict[Subject, Training] = {}
            self.labelled = self.source.entries[0].label is not None
            if not self.labelled and (self.images.classes or self.images.accuracy or self.images.select != "all"):
                key = "classes" if self.images.classes else "accuracy" if self.images.accuracy else "select"
                raise InputError(f"images.{key}: the images have no labels")
            self.subjects: list[Subject] = []
            self.models: dict[str, Subject] = {}  # with the helpers
            for number, block in enumerate(job.models):
                key = f"models[{number}]" if number < len(job.file.models) else "helper"
                with located(f"{key} ({block.name})"):
                    self.models[block.name] = subject = self._subject(block)
                self.subjects += [] if block.helper else [subject]
            self.surrogates: dict[tuple[str, int], list[Subject]] = {}
            self.targets: dict[tuple[str, int], Targets] = {}
            for number, choice in enumerate(job.attacks):
                for subject in (subject for subject in self.subjects if subject.name in choice.models):
                    with located(f"{choice.key}.target, for {subject.name}"):
                        targets = Targets(choice.target, subject.model.classes, self.source.entries, subject.labels)
                        self.targets[subject.name, number] = targets
                    with located(f"{choice.key}.surrogates"):
                        self.surrogates[subject.name, number] = self._surrogates(subject, choice.settings.helpers)
            self._derived: dict[tuple[str, Defense], Subject] = {
                key: self._derive(*key, attack) for key, attack in job.derived_models().items()
            }
            contents = self._train_images.contents.values() if self._train_images else ()
            self.trained_on = {content.image_id for content in contents}
            self.viewings = list(viewings_of(job, self.subjects, self.models))

    @property
    def judges(self) -> list[Subject]:
        """The attacked models, and then those that defenses derive from them."""
        return [*self.subjects, *self._derived.values()]

    def judge_of(self, subject: Subject, choice: DefenseChoice) -> Subject:
        return self._derived.get((subject.name, choice.defense), subject)

    def describe(self, subject: Subject) -> dict[str, Any]:
        defense = ((training := self.trainings.get(subject)) and training.defense) or NoDefense()
        names = {"model": subject.name, "model_id": subject.model_id}
        return names | {"defense": defense.name, "defense_params": defense.canonical()}

    def adopt_trained(self, layout: Layout) -> None:
        """Gives each model the id by which the store knows it, and each that is trained its weights, if stored."""
        if not self._identified:
            identify({name: subject.model for name, subject in self.models.items()}, layout)
            self._identified = True
            for helpers in self.surrogates.values():
                helpers.sort(key=Subject.resident_name)
        for training in self.trainings.values():
            if training.model.pending:
                training.name_provisionally()
            if not self.unready_for(training) and layout.has(weights := layout.weights(training.key)):
                training.model.adopt(layout.local_copy(weights), layout.url(weights))

    @staticmethod
    def unready_for(training: Training) -> Subject | None:
        needed = [training.base, *training.surrogates] if training.base else []
        return next((each for each in needed if each.model.pending), None)

    def on_training_images(self, training: Training) -> "Study":
        """The study whose adversarial images are the samples of an adversarial training."""
        assert self._train_images and training.base and training.attack and training.defense
        other, base = copy.copy(self), replace(training.base, all_labels=training.labels, labels=training.labels)
        other.job = job = copy.copy(self.job)
        job.attacks, job.defenses, job.select_models = [training.attack], job.defenses[:1], frozenset([base.name])
        job.file = job.file.model_copy(update={"seed": training.settings.seed})
        selection = {"select": "correct-on-all", "min_confidence": None, "count": training.defense.samples}
        other.images, other.labelled = self.images.model_copy(update=selection), True
        other.source, other.dataset = self._train_images.source, self._train_images.dataset
        other.contents, other.unreadable, other.trained_on = self._train_images.contents, {}, set()
        other.subjects, other._derived, other.viewings = [base], {}, []
        other.targets = {(base.name, 0): Targets(None, base.model.classes, [], None)}
        other.surrogates = {(base.name, 0): list(training.surrogates)}
        return other

    def read(self, index: int) -> Content | None:
        """None for an image that cannot be decoded, whose reason is kept in `unreadable`."""
        if index not in self.contents and index not in self.unreadable:
            try:
                self.contents[index] = self.source.content(index)
            except Exception as error:  # Decoders raise many kinds.
                self.unreadable[index] = describe(error)
        return self.contents.get(index)

    def read_ahead(self, images: Sequence[int]) -> None:
        """On every core, since decoding and hashing let go of the interpreter."""
        if len(fresh := [index for index in images if index not in self.contents]) > 1:
            count = min(_DECODERS, os.cpu_count() or 1)
            with ThreadPoolExecutor(count) as threads:
                list(threads.map(lambda first: list(map(self.read, fresh[first::count])), range(count)))

    def clean_ids(self, subject: Subject, images: list[int]) -> np.ndarray:
        shape = subject.model.card.shape
        if subject.block.is_own_code and subject.model.recipe.size is None:
            for index in images:
                if (self.contents[index].height, self.contents[index].width) != shape[1:]:
                    raise InputError(f"{self.job.origin}: the images differ in size, so {subject.name} needs a `size`")
        originals = ids.parse(self.contents[index].image_id for index in images)
        fits = [fit_for(self.images.fit, subject.model.card, self.contents[index]) for index in images]
        known = {fit: ids.of(shape, fit if isinstance(fit, str) else astuple(fit)) for fit in set(fits)}
        return ids.combine(originals, np.array([known[fit] for fit in fits], dtype=np.uint64).reshape(-1, 2))

    def clean_image(self, subject: Subject, index: int) -> np.ndarray:
        return self._prepared(self.source, index, self.contents[index], subject.model.card)

    def training_image(self, card: Card, index: int) -> np.ndarray:
        assert self._train_images is not None
        return self._prepared(self._train_images.source, index, self._train_images.contents[index], card)

    def _prepared(self, source: Source, index: int, content: Content, card: Card) -> np.ndarray:
        picture = source.load(index)
        if pixels.digest(picture) != content.image_id:
            raise ValueError("the image changed while the job was running")
        return pixels.prepare(picture, card.shape, fit_for(self.images.fit, card, content))

    def _subject(self, block: ModelBlock) -> Subject:
        settings = self.job.training.get(block.name)
        recipe = recipe_of(
            block, self.job, self._train_images.source if settings and self._train_images else self.source
        )
        model = (Model if self._download else model_for_planning)(recipe, self._first_shape())
        training = self._training(block.name, model, settings) if settings else None
        subject = self._labelled(block, training.model if training else model)
        self.trainings |= {subject: training} if training else {}
        return subject

    def _derive(self, name: str, defense: AdversarialTraining, attack: AttackChoice | None) -> Subject:
        base = self.models[name]
        with located(f"adversarial_training, for {name}"):
            surrogates = tuple(self._surrogates(base, attack.settings.helpers if attack else ()))
            origin = {"base": base, "defense": defense, "attack": attack, "surrogates": surrogates}
            training = self._training(name, base.model, defense.training, **origin)
        self.trainings[subject := replace(base, model=training.model)] = training
        return subject

    def _training(self, name: str, initial: Model, settings: TrainingSettings, **origin: Any) -> Training:
        assert self._train_images is not None
        fitted, images = settings.fitted(initial.card.shape, self.job.file.seed), self._train_images.chosen_for(initial)
        return Training(name, TrainedModel(initial), fitted, *images, **origin)

    def _labelled(self, block: ModelBlock, model: Model) -> Subject:
        if block.helper:
            return Subject(block, model)
        for earlier in self.subjects:
            if (earlier.model_id, earlier.model.card.shape) == (model.card.model_id, model.card.shape):
                raise InputError(f"it is the same model as {earlier.name!r}, weights included; remove one of them")
        if not self.labelled:
            return Subject(block, model)
        return Subject(block, model, *resolve_labels(self.source, model.classes, self.images.classes or ()))

    def _surrogates(self, target: Subject, names: Sequence[str]) -> list[Subject]:
        """Never the target, under any name or size. They are ordered by content, as their gradients are summed."""
        helpers = {self.models[name].resident_name(): self.models[name] for name in names}
        chosen = [helper for _, helper in sorted(helpers.items()) if helper.model_id != target.model_id]
        for helper in chosen:
            helper.check_can_see(target)
        return chosen

    def _first_shape(self) -> pixels.Shape:
        for index in range(len(self.source.entries)):
            if content := self.read(index):
                return self.source.channels, content.height, content.width
        raise InputError(f"no image can be read; for {self.source.entries[0].name}: {self.unreadable[0]}")


def defense_id(defense: Defense) -> np.ndarray:
    return ids.of(*defense.identity())


def prediction_ids(subject: Subject, clean_ids: np.ndarray, defense: Defense) -> np.ndarray:
    return ids.combine(ids.parse([subject.model_id]), clean_ids, defense_id(defense))
