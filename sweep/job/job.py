"""A job with its keys checked and its grids expanded."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sweep.attacks import ATTACKS
from sweep.attacks.base import AttackKind, Feedback
from sweep.attacks.outside import Outside
from sweep.attacks.settings import AttackSettings
from sweep.defenses import DEFENSES
from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.defenses.base import Defense, NoDefense
from sweep.defenses.chain import Chain
from sweep.errors import InputError, located, unknown
from sweep.job.messages import explain
from sweep.job.methods import expand, expand_outside, single
from sweep.job.registry import Registry
from sweep.job.schema import AttackBlock, DefenseBlock, JobFile, ModelBlock, ProbeBlock, Target
from sweep.models.zoo import ZOO
from sweep.probes import PROBES
from sweep.probes.activations import Activations, Layers
from sweep.probes.base import Observers, Probe
from sweep.probes.heatmap import Heatmap, Texture
from sweep.training.settings import TrainingSettings


@dataclass(frozen=True)
class AttackChoice:
    """One point of an attack block's grid."""

    key: str  # where it stands in the file
    attack: type[AttackKind]
    settings: AttackSettings
    target: Target | None
    tau: float | None
    models: frozenset[str]
    repeats: int
    precision: str = "float32"
    label: str | None = None

    def __post_init__(self) -> None:
        if self.attack.feedback is Feedback.LABELS or issubclass(self.attack, Outside):
            if self.precision not in ("auto", "float32"):
                reason = "runs the plain module" if issubclass(self.attack, Outside) else "works at the boundary"
                raise InputError(f"precision: {self.attack.name} {reason}, and so only in float32")
            object.__setattr__(self, "precision", "float32")
        elif self.attack.needs_float32 and self.precision == "auto":
            object.__setattr__(self, "precision", "float32")
        if self.transfers and not self.settings.helpers:
            raise InputError(f'surrogates: {self.attack.name} needs the models to craft on, as in ["resnet50"]')

    @property
    def transfers(self) -> bool:
        """Whether its image is crafted on surrogates alone, and so serves every model that sees the same pixels."""
        return self.attack.feedback is Feedback.TRANSFER

    @property
    def needs_start(self) -> bool:
        """Whether it starts from an image of its target class, as a targeted label-only attack must."""
        return self.attack.feedback is Feedback.LABELS and self.target is not None


@dataclass(frozen=True)
class DefenseChoice:
    """One point of a defense block's grid, with the models and attacks that it applies to."""

    defense: Defense
    models: frozenset[str]
    attacks: frozenset[str]
    repeats: int | None  # judge only an attack's first so many repeats
    adaptive: bool = False
    label: str | None = None

    @property
    def preprocessor(self) -> Defense:
        return NoDefense() if isinstance(self.defense, AdversarialTraining) else self.defense


@dataclass(frozen=True)
class ProbeChoice:
    """One point of a probe block's grid, with the attack runs that it applies to."""

    key: str
    probe: Probe
    models: frozenset[str]
    attacks: list[str]
    repeats: int | None
    on: str
    count: int | None
    observers: tuple[str, ...] | None  # None is every model that suits


class Job:
    def __init__(self, given: dict[str, Any], source: Path | None = None) -> None:
        """`source` is the job's file. A job from Python has none."""
        self.origin = origin = str(source or "the job")
        self.source = source.resolve() if source else None
        self._folder = source.absolute().parent if source else Path.cwd()
        self._methods = Registry(self.path)
        with located(origin):
            try:
                self.file = JobFile.model_validate(given)
            except ValidationError as error:
                raise explain(error, given) from None
            self.name = self.file.name or (source.stem if source else "job")
            names = [model.name for model in self.file.models]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise InputError(f"models: two are named {repeated[0]!r}; give each its own name, and set `arch`")
            self.models = list(self.file.models)  # joined by helpers that the file names but does not describe
            if all(model.helper for model in self.models):
                raise InputError("models: every one is a helper, so there is nothing to attack")
            with located("images.select_models"):
                self.select_models = self._models_named(self.file.images.select_models)
            self.checked_models = frozenset(model.name for model in self.models if model.check_accuracy)
            self.training: dict[str, TrainingSettings] = {}
            for number, model in enumerate(self.models):
                if model.train is not None:
                    with located(f"models[{number}].train"):
                        self.training[model.name] = single(model.train, TrainingSettings)
                        self._require_train_images()
            self.attacks: list[AttackChoice] = []
            for number, attack in enumerate(self.file.attacks):
                with located(key := f"attacks[{number}]"):
                    self.attacks += self._attack_choices(key, attack)
            self.defenses = [DefenseChoice(NoDefense(), frozenset(names), frozenset(self._attacks_named(None)), None)]
            for number, defense in enumerate(self.file.defenses):
                with located(f"defenses[{number}]"):
                    self.defenses += self._defense_choices(defense)
            self.probes: list[ProbeChoice] = []
            for number, probe in enumerate(self.file.probes):
                with located(key := f"probes[{number}]"):
                    self.probes += self._probe_choices(key, probe)

    def path(self, given: str) -> Path:
        return Path(os.path.normpath(self._folder / Path(given.replace("\\", "/")).expanduser()))

    def runs_per_image(self) -> Iterator[tuple[AttackChoice, DefenseChoice, int]]:
        for attack, defense in itertools.product(self.attacks, self.defenses):
            if attack.attack.name in defense.attacks:
                repeats = min(attack.repeats, defense.repeats or attack.repeats)
                yield attack, defense, len(attack.models & defense.models) * repeats

    def cells_for(self, images: int) -> int:
        return images * sum(count for _, _, count in self.runs_per_image())

    def derived_models(self) -> dict[tuple[str, AdversarialTraining], AttackChoice | None]:
        """Lists the adversarial trainings by model name and defense, each with the attack that makes its samples."""
        return {
            (name, each.defense): self._sampler(name, each.defense.attack)
            for each in self.defenses
            if isinstance(each.defense, AdversarialTraining)
            for name in sorted(each.models)
            if any(name in choice.models and choice.attack.name in each.attacks for choice in self.attacks)
        }

    def _sampler(self, model: str, name: str | None) -> AttackChoice | None:
        """Gives an untargeted attack with the settings of the job's first of that name, or else the defaults."""
        if name is None:
            return None
        own = sorted(
            (each for each in self.attacks if each.attack.name == name), key=lambda each: model not in each.models
        )
        attack, settings = (own[0].attack, own[0].settings) if own else (ATTACKS[name], ATTACKS[name].settings())
        return AttackChoice("the samples' attack", attack, settings, None, None, frozenset([model]), 1)

    def _require_train_images(self) -> None:
        if self.file.train_images is None:
            raise InputError("training needs a [train_images] block, with the `path` of a labelled set")

    def _attack_choices(self, key: str, block: AttackBlock) -> list[AttackChoice]:
        attack, repeats = self._methods.attack(block), block.repeats or self.file.repeats
        with located("models"):
            models = self._models_named(block.models)
        targets: Sequence[Target | None] = block.target or [None]
        taus: Sequence[float | None] = block.tau or [None]
        points = expand_outside(block, attack) if issubclass(attack, Outside) else expand(block, attack.settings)
        with located("surrogates"):
            points = [each.with_helpers(self._helpers_named(each.helpers)) for each in points]
        grid = itertools.product(points, targets, taus, [models], [repeats], block.precision, [block.label])
        return [AttackChoice(key, attack, *point) for point in grid]

    def _defense_choices(self, block: DefenseBlock) -> list[DefenseChoice]:
        kind = self._methods.find("defense", block.name, block.factory, DEFENSES)
        with located("models"):
            models = self._models_named(block.models)
        attacks = self._attacks_named(block.attacks)
        defenses = self._methods.chains(block.model_extra or {}) if kind is Chain else expand(block, kind)
        if kind is AdversarialTraining:
            self._require_train_images()
            defenses = [_with_sampler(each, attacks[0], self._attacks_named(None)) for each in defenses]
        return [
            DefenseChoice(defense, models, frozenset(attacks), block.repeats, adaptive, block.label)
            for defense, adaptive in itertools.product(defenses, block.adaptive)
        ]

    def _probe_choices(self, key: str, block: ProbeBlock) -> list[ProbeChoice]:
        kind = self._methods.find("probe", block.name, block.factory, PROBES)
        with located("models"):
            models = self._models_named(block.models)
        with located("observers"):
            if block.observers and kind.observers is Observers.OWN:
                raise InputError(f"{block.name} uses only the attacked model")
            observers = self._helpers_named(block.observers) if block.observers else None
        limits = models, self._attacks_named(block.attacks), block.repeats, block.on, block.count or kind.default_count
        if kind.needs_two_attacks and sum(choice.attack.name in limits[1] for choice in self.attacks) < 2:
            raise InputError(f"{block.name} needs two attacks")
        probes = [*expand(block, kind), *([Texture()] if kind is Heatmap else [])]
        if kind is Activations:
            probes = [Activations(), *(Layers(each.layers) for each in expand(block, Activations) if each.layers)]
        return [ProbeChoice(key, probe, *limits, observers) for probe in probes]

    def _attacks_named(self, wanted: list[str] | None) -> list[str]:
        attacks = [attack.name for attack in self.file.attacks]
        if strangers := [name for name in wanted or () if name not in attacks]:
            raise InputError(f"attacks: {unknown('attack', strangers[0], attacks)}")
        return wanted or attacks

    def _models_named(self, wanted: Sequence[str] | None, *, helpers: bool = False) -> frozenset[str]:
        labels = {model.name: [model.name, *model.tags] for model in self.models if helpers or not model.helper}
        known = list(itertools.chain(*labels.values()))
        if strangers := [label for label in wanted or () if label not in known]:
            raise unknown("model or tag", strangers[0], [*known, *(ZOO if helpers else ())])
        return frozenset(name for name, own in labels.items() if wanted is None or set(own) & set(wanted))

    def _helpers_named(self, wanted: Sequence[str]) -> tuple[str, ...]:
        for name in wanted:
            is_described = any(name in (model.name, *model.tags) for model in self.models)
            if not is_described and (name in ZOO or name.startswith(("timm/", "hf/"))):
                self.models.append(ModelBlock.model_validate({"name": name, "helper": True}))
        return tuple(sorted(self._models_named(wanted, helpers=True)))


def _with_sampler(defense: Defense, first_attack: str, own_attacks: list[str]) -> Defense:
    assert isinstance(defense, AdversarialTraining)
    if defense.attack not in (None, *ATTACKS, *own_attacks):
        raise InputError(f"attack: {unknown('attack', str(defense.attack), ATTACKS)}")
    return replace(defense, attack=defense.attack or first_attack) if defense.form == "samples" else defense
