"""Clean images as the models see them: decoded once, ahead of need, and off the thread that schedules."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from sweep.cache import cache_folder
from sweep.models.model import Model
from sweep.planning.datasets import Dataset

_AHEAD, _MOST_LOADING = 128, 2048  # for one queue, and for all
_THREADS = 16
# The images wait in a file, so that the driver's memory does not grow with them. Past its size they are decoded again.
_MOST_BYTES, _SHARE_OF_DISK = 2**34, 0.1

T = TypeVar("T")


class CleanImages(contextlib.ExitStack):
    """Gives a run's clean images. Leaving it as a context stops its threads and frees its file."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[Hashable, int] = {}  # in the file
        self._loading: dict[Hashable, Future[np.ndarray | None]] = {}
        self._lock, self._size, self._room = threading.Lock(), 0, 0
        # In the cache, since the folder for temporary files is often in memory. Without one, nothing is kept.
        with contextlib.suppress(OSError):
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = self.enter_context(tempfile.TemporaryFile(dir=cache_folder())).fileno()  # noqa: SIM115
            self._room = min(_MOST_BYTES, int(shutil.disk_usage(cache_folder()).free * _SHARE_OF_DISK))
        self._threads = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "decoder")
        self.callback(self._threads.shutdown, cancel_futures=True)

    def get(self, dataset: Dataset, model: Model, image: int) -> np.ndarray:
        key = _key(dataset, model, image)
        unkept = loading.result() if (loading := self._loading.pop(key, None)) else None
        if unkept is None and key not in self._places:
            unkept = self._load(key, dataset, model, image)
        if unkept is not None:
            return unkept
        pixels = np.empty(model.card.shape, np.uint8)
        os.preadv(self._file, [pixels.data], self._places[key])
        return pixels

    def ahead_of(self, items: Iterable[T], dataset: Dataset, wants: Callable[[T], tuple[Model, int]]) -> Iterator[T]:
        """Yields the items, having begun to decode the images that the next ones want."""
        waiting: deque[T] = deque()
        for item in items:
            model, image = wants(item)
            key = _key(dataset, model, image)
            if key not in self._places and key not in self._loading and len(self._loading) < _MOST_LOADING:
                self._loading[key] = self._threads.submit(self._load, key, dataset, model, image)
            waiting.append(item)
            if len(waiting) > _AHEAD:
                yield waiting.popleft()
        yield from waiting

    def _load(self, key: Hashable, dataset: Dataset, model: Model, image: int) -> np.ndarray | None:
        """Decodes an image into the file or, if that has no room, gives it."""
        pixels = np.ascontiguousarray(dataset.clean_image(model, image))
        with self._lock:
            place, self._size = self._size, self._size + pixels.nbytes
        with contextlib.suppress(OSError):
            if place + pixels.nbytes <= self._room and os.pwrite(self._file, pixels.data, place) == pixels.nbytes:
                self._places[key] = place
                return None
        return pixels


def _key(dataset: Dataset, model: Model, image: int) -> Hashable:
    return dataset, image, model.card.shape, dataset.fit(model.card, dataset.contents[image].size)
