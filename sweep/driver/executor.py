"""Runs each stage's queues on the workers, which it starts only once there is something for them to do."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, Any, Self

from sweep.driver.clean_images import CleanImages
from sweep.driver.head_start import MOST_TASKS, HeadStart, suits
from sweep.driver.options import WorkerOptions
from sweep.driver.pool import LocalPool, Pool
from sweep.driver.progress import Progress
from sweep.driver.queues import Queue
from sweep.driver.scheduler import Scheduler
from sweep.kernels.spinning import no_spinning_when_busy
from sweep.planning.study import Study
from sweep.store.writer import Writer

_MODELS_SHARED = 8  # that stay in Ray's object store


class Executor(ExitStack):
    """Owns a run's pool, scheduler, pickled models and clean images. Leaving it as a context stops the workers."""

    def __init__(self, study: Study, writer: Writer, progress: Progress, options: WorkerOptions) -> None:
        super().__init__()
        self._study, self._writer, self._progress, self._options = study, writer, progress, options
        self._scheduler: Scheduler | None = None
        self._is_scheduling_the_pool = False
        self._may_begin_in_driver = suits(study.job, options, writer)
        self._pickles: dict[str, IO[bytes]] = {}
        self._names = progress.model_names
        self._expected_tasks = 1
        self._shared = functools.lru_cache(_MODELS_SHARED)(self._share)

    def __enter__(self) -> Self:
        # The driver runs models too: all of them with `workers=0`, and a few passes of each as it plans.
        self.enter_context(no_spinning_when_busy())
        self.callback(self._stop_head_start)
        self.clean_images = self.enter_context(CleanImages())
        return self

    def expect(self, tasks: int) -> None:
        """Says how many tasks a later stage has, so that the cores are split between enough workers from the start."""
        self._expected_tasks = max(self._expected_tasks, tasks)

    def run(self, stage: str, queues: list[Queue], *, tasks: int | None = None, prepares: bool = False) -> None:
        """Returns when every task of the queues has its result.

        `tasks` splits the cores for this stage alone, so that a lone model trains on all of them. A stage that
        `prepares` for the attacks also starts the workers that they will need.
        """
        if not any(queues):
            return
        self.expect(len(queues))
        # Trained weights depend on the count of threads, so training does not change workers midway.
        is_small = self._expected_tasks <= MOST_TASKS
        if self._may_begin_in_driver and is_small and not tasks and self._run_in_driver(stage, queues):
            return
        self._may_begin_in_driver = False
        self._stop_head_start()
        later_tasks = self._expected_tasks if prepares else 0
        # Ray and its workers start while the models are being built.
        with ThreadPoolExecutor(1) as aside:
            first_models = aside.submit(self._freeze_models, queues[0].lane.models)
            if self._pool.split_cores(tasks or self._expected_tasks) or not self._is_scheduling_the_pool:
                self._scheduler = self._scheduler_for(self._pool, self._shared)
                self._is_scheduling_the_pool = True
            self._pool.request(max(later_tasks, sum(map(len, queues))))
        first_models.result()
        self._schedule(stage, queues, later_tasks)
        self._progress.end()

    def _run_in_driver(self, stage: str, queues: list[Queue]) -> bool:
        """Says whether the stage was finished before the head start was over."""
        self._scheduler = self._scheduler or self._scheduler_for(self._head_start, self._pickled)
        self._schedule(stage, queues, until=functools.partial(self._head_start.is_over, time.monotonic()))
        if not any(queues):
            self._progress.end()
        return not any(queues)

    @functools.cached_property
    def _head_start(self) -> HeadStart:
        return HeadStart(self._progress)

    def _stop_head_start(self) -> None:
        if head_start := vars(self).pop("_head_start", None):
            head_start.stop()

    def _scheduler_for(self, pool: Pool, model: Callable[[str], Any]) -> Scheduler:
        return Scheduler(pool, model, self._writer, self._progress, self._options.patience)

    def _schedule(self, stage: str, queues: list[Queue], later_tasks: int = 0, **limit: Any) -> None:
        assert self._scheduler is not None
        self._freeze_models(name for queue in queues for name in queue.lane.models)
        self._progress.begin(stage, queues)
        self._scheduler.run(queues, later_tasks, **limit)

    def _pickled(self, name: str) -> bytes:
        self._pickles[name].seek(0)
        return self._pickles[name].read()

    def _share(self, name: str) -> Any:
        return self._pool.share(self._pickled(name))

    @functools.cached_property
    def _pool(self) -> Pool:
        self._progress.begin("starting workers")
        if self._options.workers == 0:
            return LocalPool(self._options.torch_device())
        from sweep.driver.ray_pool import ray_pool

        pool = self.enter_context(ray_pool(self._options))
        self.callback(self._shared.cache_clear)
        return pool

    def _freeze_models(self, names: Iterable[str]) -> None:
        """On disk, so that many models take no memory, and a checkpoint overwritten during the run changes nothing."""
        for name in names:
            if name not in self._pickles:
                self._names[name], pickled = self._study.pickled_model(name)
                self._pickles[name] = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._pickles[name].write(pickled)
