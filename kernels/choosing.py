"""Chooses a network's back end: the fastest form that is faithful to the plain module. Choices are remembered."""

import contextlib
import hashlib
import io
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch.nn import functional

from sweep.kernels.backends import AUTO, FLOAT32, OPENVINO, PLAIN, Backend, Forms, Use
from sweep.kernels.errors import CannotRun, first_line
from sweep.kernels.kept_files import keep
from sweep.kernels.margins import logit_margin, same_gradients, same_logits, sign_agreement
from sweep.kernels.memory import is_out_of_memory

_REVISION = 4  # Raise it when the rules below change, so that remembered choices are made again.
# The values that differ are for a CPU and for a GPU.
_CLEAR_WIN = 1.3, 1.05  # Timings are noisy, and a choice that flips would change the last bits of results.
_NEGLIGIBLE_SECONDS = 5e-5, 1e-6  # for an image. Below it, the engine's own work is what counts
_BETTER_BATCH = 0.95, 1.03  # On a CPU a tie goes to the larger batch, which spreads the cost of the calls around it.
_CALL_SECONDS = {"scores": 1e-4, "gradients": 5e-4}  # the engine's own, for each batch on a CPU
_GOOD_ENOUGH = 1.5  # times the plain module's speed on a CPU, which is about the most that folding gains
_WORTH_REDUCING = 1.25
_LEAST_AGREEMENT = 0.8  # see `sign_agreement`
_LARGEST_ERROR = 0.15  # of the spread of an image's logits
_TUNING_SECONDS = 0.03
_LARGE_NETWORK_SECONDS = 0.05  # for an image in the plain module
_LONG_BATCH_SECONDS = {OPENVINO: 0.1}  # A larger batch has nothing left to spread; for the other forms it is 0.8 s.
_FIELDS = "name", "precision", "batch_size", "seconds_per_image", "error"

log = logging.getLogger(__name__)


class Chooser:
    """Tries the forms of one network on made-up images. `exported` names the files that its choices are kept in."""

    def __init__(self, forms: Forms, example: torch.Tensor, largest_batch: int, exported: Path | None) -> None:
        self._forms, self._example, self._largest_batch, self._exported = forms, example, largest_batch, exported
        self._is_gpu, self._chosen = example.is_cuda, dict[tuple[Use, str], Backend | None]()

    def backend(self, use: Use, precision: str, *, may_trace: bool) -> Backend | None:
        """Gives the back end for a precision. For "auto" that is a reduced one, or None if none is worth using."""
        if not may_trace:
            return None if precision == AUTO else self._choose(use, precision, [])
        if (use, precision) not in self._chosen:
            self._chosen[use, precision] = self._remembered(use, precision)
        return self._chosen[use, precision]

    def _remembered(self, use: Use, precision: str) -> Backend | None:
        file = self._file(use, precision)
        with contextlib.suppress(Exception):  # There is none, or it is damaged.
            return self._recalled(file, use)
        chosen = self._choose_reduced(use) if precision == AUTO else self._choose(use, precision)
        if file:
            known = chosen and {name: getattr(chosen, name) for name in _FIELDS}
            # Workers that choose at the same time all follow the first, so that their results agree.
            keep(json.dumps(known).encode(), file, replace=False)
            with contextlib.suppress(Exception):
                return self._recalled(file, use)
            keep(json.dumps(known).encode(), file)
        return chosen

    def forget(self) -> None:
        """Has the next run choose afresh."""
        with contextlib.suppress(OSError):
            for file in self._exported.parent.glob(f"{self._exported.stem}-*.json") if self._exported else ():
                file.unlink()

    def _file(self, use: Use, precision: str) -> Path | None:
        device = torch.cuda.get_device_name(self._example.device) if self._is_gpu else torch.cpu.get_capabilities()
        facts = _REVISION, use, precision, device, self._largest_batch
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        return self._exported and self._exported.with_name(f"{self._exported.stem}-{digest}.json")

    def _recalled(self, file: Path | None, use: Use) -> Backend | None:
        assert file
        known = json.loads(file.read_bytes())
        return known and Backend(forward=self._forms.get(known["name"], known["precision"], use), **known)

    def _choose(self, use: Use, precision: str, names: list[str] | None = None) -> Backend:
        """Times the faithful forms in turn, and last the plain module. Each must clearly beat those before it."""
        best: Backend | None = None
        faults = []
        for name in self._forms.names(precision) if names is None else names:
            if isinstance(tried := self._tried(name, precision, use), str):
                faults += [f"{name} {tried}"] if tried else []
            elif best is None or self._beats(tried, best):
                best = tried
            if best and (self._is_negligible(best) or self._is_good_enough(best, use)):
                break
        else:
            plain = Backend(PLAIN, precision, self._forms.get(PLAIN, precision, use))
            if precision != FLOAT32 and isinstance(plain := self._tried(PLAIN, precision, use), str):  # type: ignore[assignment]
                if best is None:
                    raise CannotRun(f'it cannot run in {precision}; use precision = "auto"')
            elif self._beats(plain := self._tuned(plain, use), best):
                best = plain
        assert best
        if faults and precision == FLOAT32:
            log.warning("%s, so %s is used", faults[0], best.name)
        return best

    def _choose_reduced(self, use: Use) -> Backend | None:
        exact = self.backend(use, FLOAT32, may_trace=True)
        assert exact
        if use == "gradients" and self._forms.native_precisions():
            # It may never be needed again, and a large network's would take gigabytes beside the next one.
            getattr(exact.forward, "unload", lambda: None)()
        # Scores need float16's finer steps. Gradients need bfloat16's range, or small ones would become zero.
        precisions = sorted(self._forms.native_precisions(), reverse=use == "scores")
        for precision in [] if self._is_negligible(exact) else precisions:
            with contextlib.suppress(CannotRun):
                found = self._choose(use, precision)
                if exact.seconds_per_image > _WORTH_REDUCING * found.seconds_per_image and self._is_near(found, use):
                    if use == "scores":  # Few attacks turn out to screen with it.
                        getattr(found.forward, "unload", lambda: None)()
                    return found
        return None

    def _tried(self, name: str, precision: str, use: Use) -> Backend | str:
        """Gives a form with its speed or, if it is of no use, any reason that the user should hear."""
        try:
            # torch.fx prints a traceback of its own for an error inside a graph.
            with contextlib.redirect_stderr(io.StringIO()):
                backend = Backend(name, precision, self._forms.get(name, precision, use))
                if precision != FLOAT32:
                    # Reduced precision is too rough to show that a form is another function, so float32 must.
                    is_known = name == PLAIN or name == getattr(self.backend(use, FLOAT32, may_trace=True), "name", "")
                    if not (is_known or self._agrees(Backend(name, FLOAT32, self._forms.get(name, FLOAT32, use)), use)):
                        return ""
                    logits, expected = self._answers(backend, use)[0], self._exact(use)[0]
                    errors = (logits - expected).abs().amax(dim=1) / logit_margin(expected)
                    backend = replace(backend, error=errors.median().item())
                    if not errors.isfinite().all():
                        return "gives values that are not finite"
                elif not self._agrees(backend, use):
                    return "disagrees with the plain model"
                return backend if name == PLAIN else self._tuned(backend, use)
        except NotImplementedError as error:  # It is a known limit, and nothing that the user could mend.
            log.info("%s is not used: %s", name, error)
            return ""
        except Exception as error:  # Exporters and tracers raise whatever the user's module does.
            if is_out_of_memory(error):
                raise
            return f"cannot run it ({first_line(error)})"

    def _agrees(self, backend: Backend, use: Use) -> bool:
        expected, slopes = self._exact(use)
        # Two batch sizes, neither the one traced, expose a graph that fixed its batch.
        for count in (1, len(expected)):
            logits, gradient = self._answers(backend, use, count)
            if not same_logits(logits, expected[:count]):
                return False
        # Rounding switches a ReLU in one image now and then, but a wrong backward pass shows in all.
        closest = any(same_gradients(gradient[at : at + 1], slopes[at : at + 1], 0.01) for at in range(len(slopes)))
        return use == "scores" or (closest and same_gradients(gradient, slopes))

    def _is_near(self, backend: Backend, use: Use) -> bool:
        """Says whether a reduced back end's errors are small enough for a search to be led by it."""
        expected, slopes = self._exact(use)
        errors = backend.error * logit_margin(expected) / expected.std(dim=1)
        return errors.median().item() < _LARGEST_ERROR and (
            use == "scores" or sign_agreement(self._answers(backend, use)[1], slopes).mean().item() > _LEAST_AGREEMENT
        )

    @torch.no_grad()
    def _answers(self, backend: Backend, use: Use, count: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the made-up images' logits and gradients. A large network gets them singly, to spare it a graph."""
        is_large = backend.name == OPENVINO and self._plain_seconds > _LARGE_NETWORK_SECONDS
        batches = self._images[:count].split(1 if is_large else self._largest_batch)
        logits, gradients = zip(*(self._call(backend, use)(each.clone()) for each in batches), strict=True)
        return torch.cat(logits), torch.cat(gradients)

    @cached_property
    def _exact(self) -> Callable[[Use], tuple[torch.Tensor, torch.Tensor]]:
        known: dict[Use, tuple[torch.Tensor, torch.Tensor]] = {}
        plain = Backend(PLAIN, FLOAT32, self._forms.get(PLAIN, FLOAT32, "scores"))
        return lambda use: known[use] if use in known else known.setdefault(use, self._answers(plain, use))

    @cached_property
    def _plain_seconds(self) -> float:
        return self._seconds(Backend(PLAIN, FLOAT32, self._forms.get(PLAIN, FLOAT32, "scores")), "scores", 1)

    @cached_property
    def _images(self) -> torch.Tensor:
        """Has detail at every scale, as photos do. Without the finest, rounding would decide ties in max pooling."""
        (channels, *extent), draws = self._example.shape, torch.Generator().manual_seed(0)
        layers = [(side, side, weight) for side, weight in ((2, 0.6), (4, 0.5), (12, 0.3))] + [(*extent, 0.1)]
        noise = [(torch.rand((3, channels, *sides), generator=draws) - 0.5) * weight for *sides, weight in layers]
        images = torch.stack([functional.interpolate(each, extent, mode="bilinear") for each in noise]).sum(dim=0)
        return images.add_(0.5).clamp_(0, 1).to(self._example.device)

    @staticmethod
    def _call(backend: Backend, use: Use) -> Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
        if use == "scores":
            return lambda images: (backend.forward(images), images[:, :0])
        return lambda images: backend.differentiate(images, lambda logits, _: logits[:, 0] - logits[:, -1])

    def _beats(self, backend: Backend, other: Backend | None) -> bool:
        return other is None or backend.seconds_per_image * _CLEAR_WIN[self._is_gpu] < other.seconds_per_image

    def _is_negligible(self, backend: Backend) -> bool:
        return backend.seconds_per_image < _NEGLIGIBLE_SECONDS[self._is_gpu]

    def _is_good_enough(self, backend: Backend, use: Use) -> bool:
        plain = self._plain_seconds * (2.5 if use == "gradients" else 1)
        return not self._is_gpu and backend.seconds_per_image * _GOOD_ENOUGH < plain

    def _tuned(self, backend: Backend, use: Use) -> Backend:
        """Finds the best batch size, by raising it until a fourfold batch gains nothing."""
        best, step = replace(backend, seconds_per_image=self._seconds(backend, use, 1)), 4
        size = step = step if backend.name == OPENVINO else 2
        longest, call = _LONG_BATCH_SECONDS.get(backend.name, 0.8), 0 if self._is_gpu else _CALL_SECONDS[use]
        while size <= min(self._largest_batch, 4 * best.batch_size, longest / best.seconds_per_image):
            try:
                seconds = self._seconds(backend, use, size)
            except Exception as error:
                if is_out_of_memory(error):
                    break
                raise
            if (seconds + call / size) * _BETTER_BATCH[self._is_gpu] < best.seconds_per_image + call / best.batch_size:
                best = replace(best, batch_size=size, seconds_per_image=min(seconds, best.seconds_per_image))
            size *= step
        return best

    @torch.no_grad()
    def _seconds(self, backend: Backend, use: Use, size: int) -> float:
        images, call = self._example.repeat(size, 1, 1, 1), self._call(backend, use)
        # On a CPU this thread's own time is taken, or other programs' work would make a large batch look slow.
        clock = time.perf_counter if self._is_gpu else time.thread_time
        times: list[float] = []
        warm_at = math.inf
        while len(times) < 2 or time.perf_counter() < warm_at + _TUNING_SECONDS:
            start = clock()
            call(images)[0].cpu()
            times.append(clock() - start)
            warm_at = min(warm_at, time.perf_counter())
        return max(min(times), 1e-6) / size
