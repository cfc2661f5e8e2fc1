"""The one seam through which models run: the plain module, and fast back ends for as long as they agree with it."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sweep.kernels.backends import AUTO, FLOAT32, OPENVINO, PLAIN, Backend, Forms, Objective, Use
from sweep.kernels.choosing import Chooser
from sweep.kernels.errors import CannotRun, first_line
from sweep.kernels.hazards import find_hazards, is_library_code
from sweep.kernels.margins import same_gradients, same_logits, sign_agreement
from sweep.kernels.memory import is_out_of_memory
from sweep.kernels.tensors import as_input

_MAX_BATCH = {"cpu": 64, "cuda": 4096}
_MAX_BATCH_VALUES = {"cpu": 2**21, "cuda": 2**25}
_CHECKING_SHARE = 0.01  # of the time goes to comparing real queries with the plain module
_CLOSELY_WATCHED = 32  # images of a user's own network that are checked whatever it costs
_MOST_REPEATS, _FEW_PARAMETERS = 8, 2**22
# Reduced precision is given up when a real query is this much worse than the made-up images that it was chosen on.
_TOLERATED_ERRORS, _LEAST_AGREEMENT = 10, 0.4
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
    """A model that is loaded on a worker. Its back ends are chosen and built when they are first needed."""

    def __init__(
        self, network: nn.Module, example: torch.Tensor, fast: bool = True, exported: Path | None = None
    ) -> None:
        """`example` is one [0, 1] image, on the device to run on. `exported` is where its ONNX graph may be kept."""
        self.device, self.shape, self._example = example.device, example.shape, example
        self.network = network.to(self.device).eval().requires_grad_(False)
        # The libraries' own layers draw no random numbers in eval mode, and treat each image by itself.
        self._is_own_code = not is_library_code(self.network)
        self._hazards = find_hazards(self.network, example, try_batches=self._is_own_code)
        self._alone = self._hazards.uses_batch_mates
        self._fast, self._exported, self._threads = fast, exported, torch.get_num_threads()
        self.fallen_back = 0  # 1 once reduced precision is given up, and 2 once every fast back end is
        self._is_random, self._is_small = False, sum(map(torch.numel, network.parameters())) < _FEW_PARAMETERS
        self._next_check, self._queries_checked, self._verdicts_repeated = 0.0, 0, 0
        self._checked: set[tuple[Any, ...]] = set()
        self.limit_memory(1.0)

    def limit_memory(self, share: float) -> None:
        """Keeps batches and attacks' state to a share of their usual size. Back ends are let go, with their buffers."""
        kind = "cpu" if self.device.type == "cpu" else "cuda"
        usual = min(_MAX_BATCH[kind], _MAX_BATCH_VALUES[kind] // self.shape.numel())
        self.memory_share, self.largest_batch = share, 1 if self._alone else max(1, int(usual * share))
        self.plain_batch_size = max(1, self.largest_batch // 3)
        self.backends: dict[tuple[Use, str], Backend | None] = {}  # by use, and by the precision that was asked for
        with torch_threads(self._threads):
            self._forms = Forms(self.network, self.differentiable, self._example.repeat(2, 1, 1, 1), self._exported)
            self._chooser = Chooser(self._forms, self._example, self.largest_batch, self._exported)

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

    @property
    def scores(self) -> Backend:
        """The back end for logits alone, in float32."""
        return self.backend("scores")

    @property
    def gradients(self) -> Backend:
        """The back end for input gradients, in float32."""
        return self.backend("gradients")

    def backend(self, use: Use, precision: str = FLOAT32) -> Backend:
        """Gives a back end. With "auto" it is a reduced one where that is clearly faster and near enough."""
        if (use, precision) not in self.backends:
            if use == "gradients" and self._hazards.hides_gradient:
                raise CannotRun(
                    "the model gives no gradient for its input, as when it is quantised or calls detach() or "
                    "no_grad(); use a black-box attack such as square"
                )
            hazards = self._hazards
            is_hidden = hazards.branches or (use == "gradients" and (hazards.own_backward or hazards.cuts_gradient))
            may_trace = self._fast and not is_hidden and self.fallen_back < (1 if precision == AUTO else 2)
            with torch_threads(self._threads):
                chosen = self._chooser.backend(use, precision, may_trace=may_trace)
            self.backends[use, precision] = chosen
            self._forms.keep_only([each for each in self.backends.values() if each])
        return self.backends[use, precision] or self.backend(use)

    def load(self, use: Use, precision: str) -> None:
        """Compiles a back end's main graph now, so that this is not charged to the first cells."""
        backend = self.backend(use, precision)
        if hasattr(backend.forward, "load") and not (use == "scores" and self._is_small):
            with suppress(Exception):  # The first query will meet it again, and fall back.
                backend.forward.load((backend.batch_size, *self.shape), False, use == "gradients")

    def threads_for(self, backend: Backend) -> int:
        """Beside OpenVINO, torch gets one: its idle threads would spin, and its sums would depend on them."""
        return 1 if backend.name == OPENVINO else self._threads

    def check_next_query(self) -> None:
        """Has the next batch of each back end compared with the plain module, whatever that costs."""
        self._checked.clear()

    def score(self, images: torch.Tensor, precision: str = FLOAT32) -> torch.Tensor:
        """Gives logits from a fast back end, for floats or uint8. Now and then, some are compared with `plain`."""
        backend = self.backend("scores", precision)
        # OpenVINO needs a graph for each type, with its own copy of the weights.
        if images.dtype is torch.uint8 and not (backend.name == OPENVINO and self._is_small):
            images = as_input(images)
        logits = self._guarded(backend, backend.forward, images)
        if rows := self._rows_to_check(backend, len(images), "scores"):
            with self._checking():
                shown = as_input(images[rows]) if images.dtype is torch.uint8 else images[rows]
                self.require_logits(backend, logits[rows], self.plain(shown))
        return logits

    def input_gradient(
        self, images: torch.Tensor, objective: Objective, precision: str = FLOAT32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives logits, and each image's gradient of the objective. They are checked as `score`'s are."""
        backend = self.backend("gradients", precision)
        logits, gradient = self._guarded(backend, backend.differentiate, images, objective)
        if rows := self._rows_to_check(backend, len(images), "gradients"):

            def of_rows(own: torch.Tensor, _: slice) -> torch.Tensor:
                # At the back end's logits, since reduced ones may have another class in second place.
                return objective(own - own.detach() + logits[rows], rows)

            with self._checking():
                expected, slopes = Backend(PLAIN, FLOAT32, self.differentiable).differentiate(images[rows], of_rows)
                self.require_logits(backend, logits[rows], expected)
                if backend.precision == FLOAT32:
                    self.require(backend, same_gradients(gradient[rows], slopes))
                else:
                    self.require(backend, not sign_agreement(gradient[rows], slopes).mean() < _LEAST_AGREEMENT)
        return logits, gradient

    def require_logits(self, backend: Backend, logits: torch.Tensor, expected: torch.Tensor) -> None:
        """Falls back unless a back end's logits are the plain module's, within what its precision explains."""
        self.require(backend, same_logits(logits, expected, _TOLERATED_ERRORS * backend.error))

    def require(self, backend: Backend, agrees: bool) -> None:
        """Falls back unless the back end agreed with the plain module. A precision that the job names is obeyed."""
        if not agrees and self._is_optional(backend):
            self._give_up(backend, "it disagreed with the plain model")

    def _is_optional(self, backend: Backend) -> bool:
        if backend.precision == FLOAT32:
            return backend.name != PLAIN
        return any(each is backend for (_, asked), each in self.backends.items() if asked == AUTO)

    def _give_up(self, backend: Backend, reason: str) -> None:
        if backend.precision == FLOAT32:
            self._fall_back(f"{backend.name} is no longer used: {reason}")
        self._fall_back(f"{backend.precision} is no longer used: {reason}", only_reduced=True)

    def _fall_back(self, reason: str, *, only_reduced: bool = False) -> None:
        """Gives up every fast back end, or those in reduced precision, and raises Disagreement."""
        log.warning("%s", reason)
        self.fallen_back = 1 if only_reduced else 2
        self._chooser.forget()
        self.limit_memory(self.memory_share)
        raise Disagreement(reason)

    def _guarded(self, backend: Backend, function: Callable[..., Any], *arguments: Any) -> Any:
        """An error in a fast back end need not be the model's."""
        try:
            with torch_threads(self.threads_for(backend)):
                return function(*arguments)
        except Exception as error:
            if is_out_of_memory(error) or not self._is_optional(backend):
                raise
            self._give_up(backend, first_line(error))

    def _rows_to_check(self, backend: Backend, count: int, use: Use) -> slice | None:
        """Gives the rows of a batch that are to be compared with the plain module now, which is usually none."""
        is_early = self._is_own_code and self._queries_checked < _CLOSELY_WATCHED
        # Batches of another size may run as another graph.
        graph = use, backend.precision, (count - 1).bit_length() // 2
        is_due = graph not in self._checked or is_early or time.perf_counter() > self._next_check
        if not is_due or not self._is_optional(backend):
            return None
        first = 0 if is_early else self._queries_checked % count
        rows = slice(first, min(count, first + (_MOST_REPEATS if is_early else 1)))
        self._queries_checked += rows.stop - rows.start
        self._checked.add(graph)
        return rows

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """Puts the next check off for as long as keeps checking to its share of the time."""
        start = time.perf_counter()
        yield
        self._next_check = start + (time.perf_counter() - start) / _CHECKING_SHARE
