"""The one seam through which models run: the plain module, and fast back ends for as long as they agree with it."""

import io
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sweep.kernels.backends import PLAIN, Backend, Builders, Forward, gradient_builders, score_builders, tuned
from sweep.kernels.errors import CannotRun
from sweep.kernels.hazards import find_hazards, is_library_code
from sweep.kernels.margins import same_gradients, same_logits
from sweep.kernels.memory import is_out_of_memory

PRECISION = "float32"
_MAX_BATCH = {"cpu": 64, "cuda": 4096}
# A gradient on the CPU costs milliseconds before its first image, which a very small model needs more images to hide.
_MAX_GRADIENT_BATCH, _BRIEF_SECONDS = 256, 0.08
_MAX_BATCH_VALUES = {"cpu": 2**21, "cuda": 2**25}
_CHECKING_SHARE = 0.01  # of the time goes to comparing real queries with the plain module
_CLOSELY_WATCHED = 32  # images of a user's own network that are checked whatever it costs
_MOST_REPEATS = 8
_RANDOM = (
    "the model answers the same image differently in eval mode; look for dropout or noise in forward(), and move any "
    "that is meant to defend it into a random defense"
)

log = logging.getLogger(__name__)


class Disagreement(Exception):
    """Earlier answers were not the model's own. The runner has already fallen back, so work can start again."""


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Gives torch so many threads for a while. Every batch of gradients comes here, usually with nothing to change."""
    if (before := torch.get_num_threads()) == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Runner:
    """A model that is loaded on a worker. Its back ends are built, checked and tuned when they are first needed."""

    def __init__(
        self, network: nn.Module, example: torch.Tensor, fast: bool = True, exported: Path | None = None
    ) -> None:
        """`example` is one [0, 1] image, on the device to run on. `exported` is where its ONNX graph may be kept."""
        self.device, self.shape = example.device, example.shape
        self.network = network.to(self.device).eval().requires_grad_(False)
        noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        # The first is for gradients, and has noise because rounding decides a smooth image's ties in max pooling.
        self._sample = torch.stack([(example + (noise - 0.5) / 8).clamp(0, 1), example, noise])
        # The libraries' own layers draw no random numbers in eval mode, and treat each image by itself.
        self._is_own_code = not is_library_code(self.network)
        self._hazards = find_hazards(self.network, example, try_batches=self._is_own_code)
        self._alone = self._hazards.uses_batch_mates
        self._fast, self._exported = fast, exported
        self.has_fallen_back = self._is_random = False
        self._next_check, self._queries_checked, self._verdicts_repeated = 0.0, 0, 0
        self._checked: set[str] = set()  # of "scores" and "gradients"
        self.limit_memory(1.0)

    def limit_memory(self, share: float) -> None:
        """Keeps batches and attacks' state to a share of their usual size. Back ends are let go, with their buffers."""
        usual = min(_MAX_BATCH[self.device.type], _MAX_BATCH_VALUES[self.device.type] // self.shape.numel())
        self.memory_share, self.largest_batch = share, 1 if self._alone else max(1, int(usual * share))
        self.plain_batch_size = max(1, self.largest_batch // 3)
        for name in ("scores", "gradients"):
            vars(self).pop(name, None)

    @torch.no_grad()
    def plain(self, images: torch.Tensor) -> torch.Tensor:
        """Gives the logits of the module as it was given. Every verdict comes from here."""
        if self._is_random:
            raise CannotRun(_RANDOM)
        return torch.cat([self.differentiable(batch) for batch in images.split(self.plain_batch_size)])

    def differentiable(self, images: torch.Tensor) -> torch.Tensor:
        """Gives the plain module's logits with autograd. A copy goes in, since a module may edit its input."""
        return self.network(images.clone())

    def confirm(self, images: torch.Tensor, logits: torch.Tensor) -> None:
        """Classifies images again, so that no verdict rests on chance or on the other images of a batch."""
        if not self._is_own_code or not len(images):
            return
        for _ in range(min(_MOST_REPEATS, math.ceil(_CLOSELY_WATCHED / len(images)))):
            is_early = self._verdicts_repeated < _CLOSELY_WATCHED
            again = torch.cat([self.plain(some) for some in images.split(1 if is_early else len(images))])
            if not same_logits(again, logits):
                self.run_images_alone()
                self._is_random = True
                raise CannotRun(_RANDOM)
            self._verdicts_repeated += len(images)
            if self._verdicts_repeated >= _CLOSELY_WATCHED:
                return

    def run_images_alone(self) -> None:
        """Falls back to batches of one, unless it is known that the other images of a batch change nothing."""
        if self._is_own_code and not self._alone:
            self._alone = True
            self._fall_back("an image got another answer in another batch, so each image now runs alone")

    @cached_property
    def scores(self) -> Backend:
        """The back end that `score` uses."""
        builders = score_builders(self.network, self._sample, self._exported) if self._can_trace else {}
        expected = self.plain(self._sample) if builders else self._sample

        def agrees(forward: Forward, count: int) -> bool:
            return same_logits(forward(self._sample[:count].clone()), expected[:count])

        name, forward = self._first_faithful(builders, agrees)
        return tuned(name, forward, forward, self._sample[0], self.largest_batch)

    @cached_property
    def gradients(self) -> Backend:
        """The back end that `input_gradient` uses."""
        if self._hazards.hides_gradient:
            raise CannotRun(
                "the model gives no gradient for its input, as when it is quantised or calls detach() or no_grad(); "
                "use a black-box attack such as square"
            )
        can_trace = self._can_trace and not self._hazards.own_backward
        builders = gradient_builders(self.network, self._sample) if can_trace else {}
        # Real images follow, so one plain gradient is enough here.
        expected = self._plain_gradient(self._sample[:1], _first_logit) if builders else (self._sample, self._sample)

        def agrees(forward: Forward, count: int) -> bool:
            logits, gradient = _differentiate(forward, self._sample[:count], _first_logit)
            return same_logits(logits[:1], expected[0]) and same_gradients(gradient[:1], expected[1])

        name, forward = self._first_faithful(builders, agrees)

        def timed(images: torch.Tensor) -> torch.Tensor:
            return _differentiate(forward, images, _first_logit)[0]

        backend = tuned(name, forward, timed, self._sample[0], self.largest_batch)
        if self.device.type == "cpu" and backend.batch_size > 1 and self.largest_batch == _MAX_BATCH["cpu"]:
            brief = min(
                _MAX_GRADIENT_BATCH,
                _MAX_BATCH_VALUES["cpu"] // self.shape.numel(),
                _BRIEF_SECONDS / backend.seconds_per_image,
            )
            return replace(backend, batch_size=max(backend.batch_size, 2 ** int(math.log2(max(1, brief)))))
        return backend

    def check_next_query(self) -> None:
        """Has the next batch of each back end compared with the plain module, whatever that costs."""
        self._checked.clear()

    def score(self, images: torch.Tensor) -> torch.Tensor:
        """Gives logits from the fastest back end. Now and then, some are compared with `plain`."""
        backend = self.scores
        logits = self._guarded(backend, backend.forward, images)
        if rows := self._rows_to_check(backend, len(images), "scores"):
            with self._checking():
                self.require(backend, same_logits(logits[rows], self.plain(images[rows])))
        return logits

    def input_gradient(self, images: torch.Tensor, objective: Forward) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives logits, and each image's gradient of `objective(logits)`. They are checked as `score`'s are."""
        backend = self.gradients
        logits, gradient = self._guarded(backend, _differentiate, backend.forward, images, objective)
        if rows := self._rows_to_check(backend, len(images), "gradients"):

            def of_rows(own: torch.Tensor) -> torch.Tensor:
                return objective(logits.index_put((torch.tensor(rows, device=self.device),), own))

            with self._checking():
                expected, slopes = self._plain_gradient(images[rows], of_rows)
                self.require(backend, same_logits(logits[rows], expected) and same_gradients(gradient[rows], slopes))
        return logits, gradient

    def fast_backends(self) -> list[Backend]:
        """Lists those that have been built."""
        built = [vars(self)[name] for name in ("scores", "gradients") if name in vars(self)]
        return [backend for backend in built if backend.name != PLAIN]

    def require(self, backend: Backend, agrees: bool) -> None:
        """Falls back unless the back end agreed with the plain module."""
        if not agrees:
            self._fall_back(f"{backend.name} is no longer used: it disagreed with the plain model")

    def _fall_back(self, reason: str) -> None:
        """Gives up every fast back end, and raises Disagreement."""
        log.warning("%s", reason)
        self.has_fallen_back = True
        self.limit_memory(self.memory_share)
        raise Disagreement(reason)

    @property
    def _can_trace(self) -> bool:
        return self._fast and not (self.has_fallen_back or self._hazards.branches)

    def _first_faithful(self, builders: Builders, agrees: Callable[[Forward, int], bool]) -> tuple[str, Forward]:
        reasons: list[str] = []
        chosen: tuple[str, Forward] = PLAIN, self.differentiable
        for name, build in builders.items():
            try:
                # torch.fx prints a traceback of its own for an error inside a graph.
                with redirect_stderr(io.StringIO()):
                    forward = build()
                    # Two batch sizes, neither the one traced, expose a graph that fixed its batch.
                    if all(agrees(forward, count) for count in {1, min(3, self.largest_batch)}):
                        chosen = name, forward
                        break
                reasons.append(f"{name} disagrees with the plain model")
            except Exception as error:  # Exporters and tracers raise whatever the user's module does.
                if is_out_of_memory(error):
                    raise
                reasons.append(f"{name} cannot run it ({_first_line(error)})")
        if reasons:
            log.warning("%s, so %s is used", reasons[0], chosen[0])
        return chosen

    def _plain_gradient(self, images: torch.Tensor, objective: Forward) -> tuple[torch.Tensor, torch.Tensor]:
        return _differentiate(self.differentiable, images, objective)

    def _guarded(self, backend: Backend, function: Callable[..., Any], *arguments: Any) -> Any:
        """An error in a fast back end need not be the model's."""
        try:
            return function(*arguments)
        except Exception as error:
            if backend.name == PLAIN or is_out_of_memory(error):
                raise
            self._fall_back(f"{backend.name} is no longer used: {_first_line(error)}")

    def _rows_to_check(self, backend: Backend, count: int, use: str) -> list[int]:
        """Gives the rows of a batch that are to be compared with the plain module now, which is usually none."""
        is_early = self._is_own_code and self._queries_checked < _CLOSELY_WATCHED
        if backend.name == PLAIN or not (
            use not in self._checked or is_early or time.perf_counter() > self._next_check
        ):
            return []
        rows = list(range(min(count, _MOST_REPEATS))) if is_early else [self._queries_checked % count]
        self._queries_checked += len(rows)
        self._checked.add(use)
        return rows

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """Puts the next check off for as long as keeps checking to its share of the time."""
        start = time.perf_counter()
        yield
        self._next_check = start + (time.perf_counter() - start) / _CHECKING_SHARE


@torch.enable_grad()
def _differentiate(forward: Forward, images: torch.Tensor, objective: Forward) -> tuple[torch.Tensor, torch.Tensor]:
    images = images.detach().requires_grad_()
    logits = forward(images)
    if not logits.requires_grad:
        return logits, torch.zeros_like(images)
    return logits.detach(), torch.autograd.grad(objective(logits).sum(), images)[0]


def _first_logit(logits: torch.Tensor) -> torch.Tensor:
    return logits[:, 0]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:160] or type(error).__name__
