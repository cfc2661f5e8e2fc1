"""Trains one model, a time slice at a time. A step's draws depend only on the seed and its number."""

import contextlib
import math
import pickle
import time

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from sweep.attacks.threat import Threat
from sweep.engine.messages import Trained, TrainTask
from sweep.kernels.augment import shifted
from sweep.kernels.draws import Draws
from sweep.kernels.tensors import to_device

_CURVE = "rate", "loss", "accuracy", "seconds"
_SNAPSHOT_SECONDS = 20.0


class Trainer:
    def __init__(self, task: TrainTask, device: torch.device) -> None:
        self.task, self._settings, self._device = task, task.settings, device
        self._images, self._labels = (torch.tensor(array, device=device) for array in (task.images, task.labels))
        self._classifier: nn.Module = pickle.loads(task.classifier).to(device)
        self._layout = self._fastest_layout()
        self._parameters = list(self._classifier.requires_grad_().parameters())
        settings = task.settings
        self._optimizer = torch.optim.SGD(
            self._parameters, settings.rate, settings.momentum, weight_decay=settings.weight_decay, foreach=True
        )
        on_gpu = device.type == "cuda"
        half = torch.float16 if on_gpu and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        self._mixed_precision = torch.autocast(device.type, half, enabled=on_gpu)
        self._scaler = torch.GradScaler(device.type, enabled=half is torch.float16)
        # Batch norm cannot train on one image, so a lone last one joins the batch before it.
        self._batches = max(1, math.ceil((len(task.labels) - 1) / settings.batch_size))
        self._step = 0
        self._totals = torch.zeros((settings.epochs, 2), dtype=torch.float64, device=device)  # loss, and right answers
        self._seconds = torch.zeros(settings.epochs, dtype=torch.float64)
        self._order: tuple[int, np.ndarray] | None = None  # an epoch, and its shuffle of the images
        if task.snapshot:
            # A damaged snapshot costs only time.
            with contextlib.suppress(safetensors.SafetensorError):
                self._restore(safetensors.torch.load(task.snapshot))
        self._saved = self._step, time.monotonic()

    @property
    def is_done(self) -> bool:
        return self._step == self._settings.epochs * self._batches

    @property
    def snapshot_is_due(self) -> bool:
        step, saved_at = self._saved
        return self._step // self._batches > step // self._batches or time.monotonic() > saved_at + _SNAPSHOT_SECONDS

    def run(self, seconds: float) -> int:
        """Trains for about so long, and gives the number of images that it trained on."""
        seen, deadline = 0, (start := time.perf_counter()) + seconds
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []), torch.enable_grad():
            while not self.is_done and start < deadline:
                epoch, batch = divmod(self._step, self._batches)
                seen += self._train_on(epoch, batch)
                self._seconds[epoch] += (end := time.perf_counter()) - start
                self._step, start = self._step + 1, end
        if not self._totals.isfinite().all():
            raise FloatingPointError(f"the loss became NaN or infinite; lower `rate`, which is {self._settings.rate:g}")
        return seen

    def snapshot(self) -> bytes:
        self._saved = self._step, time.monotonic()
        state = self._optimizer.state_dict()["state"]
        momenta = {f"momentum {at}": own["momentum_buffer"] for at, own in state.items() if "momentum_buffer" in own}
        counts = {"step": torch.tensor(self._step), "totals": self._totals, "seconds": self._seconds}
        return _serialised(self._classifier.state_dict() | momenta | counts)

    def result(self) -> Trained:
        rates = [self._settings.rate_in(epoch) for epoch in range(self._settings.epochs)]
        columns = np.column_stack([rates, self._totals.cpu().numpy() / len(self._labels), self._seconds.numpy()])
        curve = [{"epoch": at, **dict(zip(_CURVE, row, strict=True))} for at, row in enumerate(columns.tolist(), 1)]
        return Trained(self.task.key, _serialised(self._classifier.get_submodule("network").state_dict()), curve)

    def _train_on(self, epoch: int, batch: int) -> int:
        settings, rows = self._settings, self._rows_of(epoch, batch)
        draws = np.random.default_rng([settings.seed, epoch, 1 + batch])
        torch.manual_seed(int(draws.integers(2**63)))
        corners = draws.integers(2 * settings.shift + 1, size=(len(rows), 2))
        mirrored = settings.flip & (draws.random(len(rows)) < 0.5)
        levels, labels = shifted(self._images[rows], settings.shift, corners, mirrored), self._labels[rows]
        if self.task.adversary:
            levels = self._pgd(levels.contiguous(), labels, *self.task.adversary)

        self._classifier.train(not self.task.keeps_statistics)
        logits = self._logits(levels)
        loss = functional.cross_entropy(logits, labels)
        self._optimizer.param_groups[0]["lr"] = settings.rate_in(epoch)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._totals[epoch] += torch.stack([loss.detach() * len(rows), (logits.argmax(dim=1) == labels).sum()])
        return len(rows)

    def _rows_of(self, epoch: int, batch: int) -> torch.Tensor:
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self._settings.seed, epoch, 0]).permutation(len(self._labels))
        size, is_last = self._settings.batch_size, batch == self._batches - 1
        return to_device(self._images, self._order[1][batch * size : None if is_last else (batch + 1) * size])

    def _pgd(self, clean: torch.Tensor, labels: torch.Tensor, bound: int, steps: int) -> torch.Tensor:
        """Attacks a batch, in eval mode so that batch norm's statistics see only the final images."""
        self._classifier.eval()
        threat, size = Threat("linf", bound / 255), np.array([bound / min(4, steps)])
        draws = Draws(np.array([self._settings.seed], dtype=np.uint64), np.array([self._step]))
        levels = threat.random_start(clean, draws.bits("start", len(clean))[0])
        for _ in range(steps):
            loss = functional.cross_entropy(self._logits(levels.requires_grad_()), labels, reduction="sum")
            levels = threat.step(levels.detach(), torch.autograd.grad(loss, levels)[0], clean, size)
        return levels

    def _logits(self, levels: torch.Tensor) -> torch.Tensor:
        with self._mixed_precision:
            return self._classifier((levels / 255).contiguous(memory_format=self._layout)).float()

    @torch.no_grad()
    def _fastest_layout(self) -> torch.memory_format:
        try:
            example = (self._images[:2] / 255).contiguous(memory_format=torch.channels_last)
            self._classifier.to(memory_format=torch.channels_last)(example)
        except RuntimeError:  # A network that flattens with `view` cannot take channels-last.
            self._classifier.to(memory_format=torch.contiguous_format)
            return torch.contiguous_format
        return torch.channels_last

    @torch.no_grad()
    def _restore(self, saved: dict[str, torch.Tensor]) -> None:
        self._step, self._totals = int(saved["step"]), saved["totals"].to(self._device)
        self._seconds = saved["seconds"]
        for name, tensor in self._classifier.state_dict().items():
            tensor.copy_(saved[name])
        for at, parameter in enumerate(self._parameters):
            if (momentum := saved.get(f"momentum {at}")) is not None:
                self._optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(momentum)


def _serialised(tensors: dict[str, torch.Tensor]) -> bytes:
    """Saves tensors as safetensors. It copies them, since that format refuses tied weights."""
    layout = torch.contiguous_format
    return safetensors.torch.save(
        {name: each.to("cpu", copy=True, memory_format=layout) for name, each in tensors.items()}
    )
