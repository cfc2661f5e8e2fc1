"""What a model behind a random defense makes of an image, over many draws."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from sweep.attacks.goals import Goals
from sweep.defenses.base import Defense
from sweep.kernels.draws import Draws
from sweep.kernels.execution import Runner

VOTES = 25
# A vote in which no class gets this many goes on, since chance would decide it.
_CLEAR, _MORE_VOTES = 21, 176


def draw_keys(seeds: np.ndarray, use: str, count: int = VOTES) -> np.ndarray:
    """Gives [count, images] keys for a random defense. Those of different uses are independent."""
    return Draws(seeds, np.zeros(len(seeds))).bits(use, count).T.copy()


def logits_of_draws(runner: Runner, defense: Defense, images: torch.Tensor, keys: np.ndarray) -> torch.Tensor:
    """Gives the plain model's [draws, images, classes] logits."""
    together = max(1, runner.plain_batch_size // len(images))
    batches = (keys[at : at + together] for at in range(0, len(keys), together))
    found = [runner.plain(defense.drawn(own.ravel()).apply(images.repeat(len(own), 1, 1, 1))) for own in batches]
    return torch.cat(found).float().unflatten(0, keys.shape)


def voted_logits(
    runner: Runner, defense: Defense, images: torch.Tensor, clean: Sequence[np.ndarray], goals: Goals | None
) -> torch.Tensor:
    """Gives, for each image, the logits of a draw that stands for the vote.

    No attack sees these draws. They depend only on the clean image, so an image that an attack left unchanged gets the
    votes that it got when clean.
    """
    seeds = np.array([zlib.crc32(image.tobytes()) for image in clean], dtype=np.uint64)
    logits = logits_of_draws(runner, defense, images, draw_keys(seeds, "verdict")).cpu()
    verdicts = []
    for row, draws in enumerate(logits.unbind(1)):
        if draws.argmax(dim=1).bincount().max() < _CLEAR:
            keys = draw_keys(seeds[row : row + 1], "close verdict", _MORE_VOTES)
            draws = torch.cat([draws, logits_of_draws(runner, defense, images[row : row + 1], keys)[:, 0].cpu()])
        label = None if goals is None or goals.targeted[row] else int(goals.own_class[row])
        verdicts.append(_deciding_draw(draws, label))
    return torch.stack(verdicts).to(images.device)


def _deciding_draw(draws: torch.Tensor, label: int | None) -> torch.Tensor:
    """Chooses a draw of the commonest class: the least confident that a majority still needs.

    Where any wrong class will do, the `label` loses unless it has a majority, however the other votes are split.
    """
    if not draws.isfinite().all():
        return torch.full_like(draws[0], torch.nan)
    (confidence, choice), majority = draws.double().log_softmax(dim=1).max(dim=1), len(draws) // 2 + 1
    votes = choice.bincount(minlength=draws.shape[1])
    if label is not None and votes[label] < majority:
        votes[label] = 0
    voters = (choice == votes.argmax()).nonzero()[:, 0]
    return draws[voters[confidence[voters].argsort(descending=True, stable=True)[:majority][-1]]]
