"""Hours and disk for what a job has left to do, from a brief timing of each model: `sweep plan --estimate`."""

import math
import time
from dataclasses import dataclass

import polars as pl
import torch

from sweep.attacks.base import Feedback
from sweep.attacks.settings import EOT_DRAWS
from sweep.engine.model_cache import ModelCache
from sweep.engine.votes import VOTES
from sweep.kernels.execution import Runner
from sweep.kernels.spinning import no_spinning_when_busy
from sweep.models.model import Model
from sweep.models.trained import untrained
from sweep.planning.plan import Plan
from sweep.planning.study import Study

_ROW_BYTES, _TRACE_BYTES, _VIEW_BYTES, _UNITS_BYTES = 100, 500, 40, 4000
_TRAINING_COST = 1.5  # of a step, in gradients for the input alone


@dataclass(frozen=True)
class Speed:
    """The seconds that one image takes: on the fast back end, with its gradient, and on the plain module."""

    scores: float
    gradients: float  # 0 if the job needs none
    plain: float


@dataclass(frozen=True)
class Estimate:
    device: str
    speeds: dict[str, Speed]
    seconds: dict[str, float]  # by stage, if every attack uses its whole budget
    disk_bytes: int


def estimate(study: Study, plan: Plan, device: str) -> Estimate:
    """Times each model that has work left on a device, such as "cpu" or "cuda:1", and scales that to the work."""
    missing, attacks, parts = plan.missing, plan.attacks, plan.probes.missing
    speeds = _Speeds(study, where := torch.device(device))
    seconds, disk = dict.fromkeys(("training", "attacks", "judging", "probes"), 0.0), len(missing) * _ROW_BYTES
    for training in plan.trainings:
        speed, defense = speeds.of(training.model.name), training.defense
        gradients = _TRAINING_COST + (defense.steps if defense and defense.form == "madry" else 0)
        seconds["training"] += training.settings.epochs * training.image_count * gradients * speed.gradients
        seconds["training"] += training.query_bound * speed.scores
        disk += 4 * training.model.card.parameters
    is_random = [each.defense.is_random for each in study.job.defenses]
    for name, number, through, count in attacks.group_by("model", "attack_index", "through_index").len().iter_rows():
        choice, speed = study.job.attacks[number], speeds.of(name)
        draws = getattr(choice.settings, "eot", EOT_DRAWS) if is_random[through] else 1
        each = draws * speed.gradients if choice.attack.feedback is Feedback.GRADIENTS else speed.scores
        seconds["attacks"] += count * choice.settings.query_bound * each
        for surrogate in study.axes.surrogates[name, number] if choice.transfers else ():
            seconds["attacks"] += (
                count * draws * (choice.settings.step_limit or 1) * speeds.of(surrogate.name).gradients
            )
        disk += count * (math.prod(study.models[name].card.shape) + _TRACE_BYTES)
    passes = pl.len() + pl.col("prediction_id").n_unique()
    for name, defense, count in missing.group_by("model", "defense_index").agg(passes).iter_rows():
        seconds["judging"] += count * (VOTES if is_random[defense] else 1) * speeds.of(name).plain
    for name, count in attacks.unique("clean_id").group_by("model").len().iter_rows():
        disk += count * math.prod(study.models[name].card.shape)
    for number, count in parts.group_by("setup").agg(pl.sum("passes")).iter_rows():
        setup = study.probes[number]
        seconds["probes"] += count * speeds.of(setup.observer.name).scores
        disk += count * (_VIEW_BYTES if setup.probe.reads == "logits" else _UNITS_BYTES)
    name = torch.cuda.get_device_name(where) if where.type == "cuda" else f"{torch.get_num_threads()} CPU cores"
    return Estimate(name, speeds.known, {stage: each for stage, each in seconds.items() if each}, disk)


class _Speeds:
    def __init__(self, study: Study, device: torch.device) -> None:
        self._study, self._device = study, device
        self.known: dict[str, Speed] = {}

    def of(self, name: str) -> Speed:
        if name not in self.known:
            with torch.accelerator.device_index(self._device.index), no_spinning_when_busy():
                self.known[name] = self._timed(self._study.models[name])
        return self.known[name]

    def _timed(self, model: Model) -> Speed:
        model = untrained(model)
        shape = model.card.shape
        name = model.key()
        (runner,) = ModelCache(self._device).get([name], {name: model.pickled(shape, "logits")}, shape)
        white_box = (each for each in self._study.job.attacks if each.attack.feedback is Feedback.GRADIENTS)
        trained = (each.name for each in self._study.trainings)
        crafting = (name for each in self._study.job.attacks if each.transfers for name in each.settings.helpers)
        needs_gradients = model.name in (*trained, *crafting) or any(model.name in each.models for each in white_box)
        gradients = runner.backend("gradients", "auto").seconds_per_image if needs_gradients else 0
        return Speed(runner.scores.seconds_per_image, gradients, _plain_seconds(runner))


def _plain_seconds(runner: Runner) -> float:
    images = torch.rand((runner.plain_batch_size, *runner.shape), device=runner.device)
    runner.plain(images).cpu()
    start = time.perf_counter()
    runner.plain(images).cpu()
    return (time.perf_counter() - start) / len(images)
