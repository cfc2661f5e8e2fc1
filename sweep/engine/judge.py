"""Verdicts on 8-bit images, from the plain float32 model and outside any attack.

`settle` chooses the image that an ended cell stores, and `judge` gives that image's verdict under each defense.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sweep.attacks.goals import Goals
from sweep.defenses.base import Defense, NoDefense
from sweep.engine.messages import NOT_FINITE, AttackRun, AttackTask, Failure, JudgeTask, Verdict
from sweep.engine.oracle import Oracle
from sweep.engine.votes import voted_logits
from sweep.errors import describe
from sweep.kernels.distances import WINDOW, Similarity
from sweep.kernels.errors import CannotRun
from sweep.kernels.execution import Disagreement, Runner
from sweep.kernels.margins import same_logits
from sweep.kernels.memory import is_out_of_memory
from sweep.kernels.tensors import take
from sweep.paper2 import SSIM_NORMALISATION, SSIM_RANGE

Noise = dict[str, float | None]
_SCORE, _MET = 1, 2  # columns of a trace, which l2 and linf follow
_DENIED = (
    "its success did not hold when the stored image was classified again; "
    "the model must give the same answer each time, and an attack must ask about 8-bit images within its bound"
)


@dataclass
class Ended:
    """A cell that has made its last query."""

    task: AttackTask
    run: AttackRun | Failure
    spares: list[np.ndarray]  # the images to try in turn, if the run's own is no success

    @property
    def best_score(self) -> float:
        """The highest score that the attack was told."""
        return self.run.trace[-1, _SCORE] if isinstance(self.run, AttackRun) and len(self.run.trace) else np.nan


def settle(ended: Sequence[Ended], oracle: Oracle, runner: Runner) -> list[tuple[AttackTask, AttackRun | Failure]]:
    """Gives each cell's result with its logits. Raises Disagreement if the attack was told something else."""
    results = {each.task.key: each.run for each in ended}
    trying = [(each, each.run.adversarial) for each in ended if isinstance(each.run, AttackRun)]
    while trying:
        batch, trying = trying[: runner.plain_batch_size], trying[runner.plain_batch_size :]
        goals = Goals.of([each.task.goal for each, _ in batch])
        images = (torch.from_numpy(np.stack([image for _, image in batch])) / 255).to(runner.device)
        clean, best_scores = [each.task.clean for each, _ in batch], np.array([each.best_score for each, _ in batch])
        logits = oracle.verdict_logits(images, clean, goals, best_scores)
        for (each, image), own, won in zip(batch, logits.float().cpu().numpy(), goals.are_reached(logits), strict=True):
            assert isinstance(each.run, AttackRun)
            if won or image is each.run.adversarial:
                run = replace(each.run, adversarial=image, logits=own)
                results[each.task.key] = _ending_at(run, each.task, won)
            if not won and each.spares:
                trying.append((each, each.spares.pop(0)))
            elif not won and each.run.trace[-1:, _MET].any() and not oracle.defense_is_random:
                oracle.doubt_precision()
                runner.run_images_alone()
                results[each.task.key] = Failure(each.task.key, _DENIED)
    return [(each.task, results[each.task.key]) for each in ended]


def _ending_at(run: AttackRun, task: AttackTask, won: bool) -> AttackRun:
    """Makes the trace end at the result, which for an attack such as PGD is an image that it never asked about."""
    noise, trace = run.adversarial.astype(np.int32) - task.clean, run.trace.copy()
    sizes = np.sqrt(np.square(noise).sum()) / 255, np.abs(noise).max() / 255
    trace[-1:, _MET:] = won or trace[-1:, _MET].any(), *sizes
    return replace(run, trace=trace)


def judge(
    runner: Runner, tasks: Sequence[JudgeTask], checked: set[Defense] | None = None
) -> list[tuple[list[Verdict | Failure], Noise]]:
    """Gives each task's verdicts, in the order of its defenses, and its noise. All or none of the tasks have a goal.

    One clean image is classified twice under each defense that is not yet among the `checked`.
    """
    clean = _to_input([task.clean for task in tasks], runner)
    images, noise = clean, [Noise() for _ in tasks]
    if tasks[0].adversarial is not None:
        images = _to_input([task.adversarial for task in tasks if task.adversarial is not None], runner)
        noise = _measure_noise(clean, images)

    verdicts: dict[tuple[int, Defense], Verdict | Failure] = {}
    for defense in dict.fromkeys(defense for task in tasks for defense in task.defenses):
        rows = [row for row, task in enumerate(tasks) if defense in task.defenses]
        try:
            defended = defense.apply(images[rows])
            if defended.shape != (len(rows), *images.shape[1:]):
                raise ValueError(f"{defense.name} must keep the images' shape")
            logits, won = _classify(runner, images[rows], defended, [tasks[row] for row in rows], defense)
        except Exception as error:  # One defense's failure must not lose the attack or the other verdicts.
            if is_out_of_memory(error) or isinstance(error, CannotRun):
                raise
            if len(tasks) > 1:
                return [each for task in tasks for each in judge(runner, [task], checked)]
            verdicts |= {(row, defense): Failure(tasks[row].key, describe(error)) for row in rows}
            continue
        rates = [noise[row].get("noise_rate") for row in rows]
        if rates[0] is not None and not isinstance(defense, NoDefense):
            rates = _noise_rates(Similarity(clean[rows], defended).ssim(1.0))
        for row, own, success, rate in zip(rows, logits, won, rates, strict=True):
            verdicts[row, defense] = _verdict(own, tasks[row], bool(success), rate)
        first = verdicts[rows[0], defense]
        if checked is not None and defense not in checked and tasks[0].goal is None and isinstance(first, Verdict):
            checked.add(defense)
            once = runner.plain(defended[:1]).cpu() if defense.is_random else logits[:1]
            again = runner.plain(defense.apply(images[rows[:1]])).cpu()
            verdicts[rows[0], defense] = replace(first, repeatable=same_logits(again, once))
    return [([verdicts[row, defense] for defense in task.defenses], noise[row]) for row, task in enumerate(tasks)]


def _to_input(images: list[np.ndarray], runner: Runner) -> torch.Tensor:
    return (torch.from_numpy(np.stack(images)) / 255).to(runner.device)


def _classify(
    runner: Runner, images: torch.Tensor, defended: torch.Tensor, tasks: list[JudgeTask], defense: Defense
) -> tuple[torch.Tensor, np.ndarray]:
    """Gives the logits of images behind a defense, and which are successes. A random defense is drawn afresh."""
    known = [task.logits for task in tasks if task.logits is not None and task.defenses[0] == defense]
    is_one_pass = len(known) < len(tasks) and not defense.is_random
    goals = Goals.of([task.goal for task in tasks if task.goal]) if tasks[0].goal else None
    if is_one_pass:
        logits = runner.plain(defended).float().cpu()
    elif len(known) == len(tasks):
        logits = torch.from_numpy(np.stack(known))
    else:
        logits = voted_logits(runner, defense, images, [task.clean for task in tasks], goals).cpu()
    if goals is None:
        return logits, np.zeros(len(tasks), dtype=bool)
    won = goals.are_reached(logits)
    try:
        if is_one_pass:
            runner.confirm(take(defended, np.flatnonzero(won)), logits[won].to(runner.device))
    except Disagreement:
        return _classify(runner, images, defended, tasks, defense)
    return logits, won


def _verdict(logits: torch.Tensor, task: JudgeTask, success: bool, noise_rate: float | None) -> Verdict | Failure:
    if not logits.isfinite().all():
        return Failure(task.key, NOT_FINITE)
    goal, probability = task.goal, logits.double().softmax(dim=0).numpy()
    top5 = np.argsort(-logits.numpy(), kind="stable")[:5].tolist()
    predicted, confidence = top5[0], float(probability[top5[0]])
    if goal is None:
        return Verdict(predicted, confidence, top5)
    p_target = None if goal.target is None else float(probability[goal.target])
    return Verdict(predicted, confidence, top5, success, float(probability[goal.label]), p_target, noise_rate)


def _measure_noise(clean: torch.Tensor, adversarial: torch.Tensor) -> list[Noise]:
    levels = ((adversarial - clean) * 255).round().flatten(1)
    columns = {
        "l2": [total**0.5 / 255 for total in levels.square().sum(dim=1, dtype=torch.float64).tolist()],
        "linf": [largest / 255 for largest in levels.abs().amax(dim=1).tolist()],
    }
    if min(clean.shape[2:]) >= WINDOW:
        similarity = Similarity(clean, adversarial)
        columns["noise_rate"] = _noise_rates(similarity.ssim(1.0))
        in_papers_units = similarity.ssim(SSIM_RANGE, *SSIM_NORMALISATION.get(tuple(clean.shape[1:]), ()))
        columns["noise_rate_paper"] = _noise_rates(in_papers_units)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _noise_rates(ssim: torch.Tensor) -> list[float | None]:
    # Rounding hides the order of summation, which varies with the batch and the thread count.
    return [round(1 - value, 9) for value in ssim.tolist()]
