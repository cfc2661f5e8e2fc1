"""What a model behind a random defense makes of an image, over many draws."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from sweep.defenses.base import Defense
from sweep.kernels.draws import Draws
from sweep.kernels.execution import Runner

VOTES = 25


def draw_keys(seeds: np.ndarray, use: str, count: int = VOTES) -> np.ndarray:
    """Gives [count, images] keys for a random defense. Those of different uses are independent."""
    return Draws(seeds, np.zeros(len(seeds))).bits(use, count).T.copy()


def logits_of_draws(runner: Runner, defense: Defense, images: torch.Tensor, keys: np.ndarray) -> torch.Tensor:
    """Gives the plain model's [draws, images, classes] logits."""
    together = max(1, runner.plain_batch_size // len(images))
    batches = (keys[at : at + together] for at in range(0, len(keys), together))
    found = [runner.plain(defense.drawn(own.ravel()).apply(images.repeat(len(own), 1, 1, 1))) for own in batches]
    return torch.cat(found).float().unflatten(0, keys.shape)


def voted_logits(runner: Runner, defense: Defense, images: torch.Tensor, clean: Sequence[np.ndarray]) -> torch.Tensor:
    """Gives the logits of a draw that stands for the verdict: it has the class that most draws give.

    Of those draws, it is the least confident that a majority still needs. No attack sees these draws. They depend only
    on the clean image, so an image that an attack left unchanged keeps its clean verdict.
    """
    seeds = np.array([zlib.crc32(image.tobytes()) for image in clean], dtype=np.uint64)
    logits = logits_of_draws(runner, defense, images, draw_keys(seeds, "verdict"))
    probability, choice = logits.double().log_softmax(dim=2), logits.argmax(dim=2)
    votes = torch.zeros_like(probability).scatter_(2, choice[..., None], 1).sum(dim=0)
    # The mean probability is below 1, so it only breaks ties.
    winner = (votes + probability.exp().mean(dim=0) / 2).argmax(dim=1)
    is_voter = choice == winner
    order = probability.amax(dim=2).masked_fill(~is_voter, -torch.inf).argsort(dim=0, descending=True, stable=True)
    chosen = order.gather(0, is_voter.sum(dim=0, keepdim=True).clamp(1, VOTES // 2 + 1) - 1)
    verdict = logits.gather(0, chosen[..., None].expand(-1, -1, logits.shape[2]))[0]
    return verdict.masked_fill(~logits.isfinite().all(dim=0), torch.nan)
