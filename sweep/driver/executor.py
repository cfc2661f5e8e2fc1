"""A run's workers, started only once there is something for them to do."""

import functools
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, Any, Self

from sweep.driver.options import WorkerOptions
from sweep.driver.pool import InProcess, Pool
from sweep.driver.progress import Progress
from sweep.driver.queues import Queue
from sweep.driver.scheduler import Scheduler
from sweep.engine.messages import Reply
from sweep.errors import located
from sweep.kernels.spinning import no_spinning_when_busy
from sweep.planning.study import Study
from sweep.store.writer import Writer

_MODELS_SHARED = 8


class Executor(ExitStack):
    def __init__(self, study: Study, writer: Writer, progress: Progress, options: WorkerOptions) -> None:
        super().__init__()
        self._study, self._progress, self._options = study, progress, options
        self._pool: Pool | None = None
        self._scheduler: Scheduler | None = None
        self._pickles: dict[str, IO[bytes]] = {}
        self._names: dict[str | None, str] = {}
        self._expected_tasks = 1
        self._shared = functools.lru_cache(_MODELS_SHARED)(self._share)
        self._writer = writer

    def __enter__(self) -> Self:
        # The driver runs models too: all of them with `workers=0`, and a few passes of each as it plans.
        self.enter_context(no_spinning_when_busy())
        return self

    def expect(self, tasks: int) -> None:
        """No more workers are started than could be kept busy."""
        self._expected_tasks = max(self._expected_tasks, tasks)

    def run(self, stage: str, queues: list[Queue], *, tasks: int | None = None, prepares: bool = False) -> None:
        """`tasks` sizes the pool for this stage alone: one model trains on all cores.

        A stage that `prepares` for the attacks starts their workers too.
        """
        if not any(queues):
            return
        self.expect(len(queues))
        later_tasks = self._expected_tasks if prepares else 0
        # Ray and its workers start while the models are being built.
        with ThreadPoolExecutor(1) as aside:
            first_models = aside.submit(self._freeze_models, queues[0].lane.models)
            if self._pool is None:
                self._progress.begin("starting workers")
                self._pool = self._start_pool()
            if self._pool.fit(tasks or self._expected_tasks) or self._scheduler is None:
                self._scheduler = Scheduler(self._pool, self, self._options.patience)
            self._pool.want(max(later_tasks, sum(map(len, queues))))
        first_models.result()
        self._freeze_models(name for queue in queues for name in queue.lane.models)
        self._progress.begin(stage, queues)
        self._scheduler.run(queues, later_tasks)
        self._progress.end()

    def model(self, name: str) -> Any:
        return self._shared(name)

    def save_snapshot(self, key: str, snapshot: bytes) -> None:
        self._writer.save_snapshot(key, snapshot)

    def saved_snapshot(self, key: str) -> bytes | None:
        return self._writer.saved_snapshot(key)

    def replied(self, queue: Queue, reply: Reply, workers: int) -> None:
        for note in reply.notes:
            self.note(f"{self._names.get(queue.lane.model, 'training')}: {note}")
        for note in reply.machine_notes:
            self.note(note)
        self._progress.count(queue, reply, workers)

    def note(self, text: str) -> None:
        self._progress.note(text)

    def _share(self, name: str) -> Any:
        assert self._pool is not None
        self._pickles[name].seek(0)
        return self._pool.share(self._pickles[name].read())

    def _start_pool(self) -> Pool:
        if self._options.workers == 0:
            return InProcess(self._options.torch_device())
        from sweep.driver.ray_pool import ray_pool

        pool = self.enter_context(ray_pool(self._options))
        self.callback(self._shared.cache_clear)
        return pool

    def _freeze_models(self, names: Iterable[str]) -> None:
        """On disk, so that many models take no memory, and a checkpoint overwritten during the run changes nothing."""
        study = self._study
        residents = {
            subject.resident_name(target, reads): (subject, target.model.card.shape, reads)
            for subject in (*study.judges, *study.models.values())
            for target in study.subjects
            for reads in {"logits", *(viewing.probe.reads for viewing in study.viewings if viewing.observer is subject)}
        }
        for name in names:
            if name not in self._pickles:
                subject, shown, reads = residents[name]
                self._names[name] = subject.name
                self._pickles[name] = file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                with located(f"{study.job.origin}: {subject.name}"):
                    file.write(subject.model.pickled(shown, reads))
