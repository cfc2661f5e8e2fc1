"""Several preprocessors as one defense."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sweep.defenses.base import Defense
from sweep.kernels.draws import mix64
from sweep.settings import setting


@dataclass(frozen=True)
class Chain(Defense):
    """Applies preprocessors one after another."""

    name = "chain"
    revision = 1

    of: tuple[Defense, ...] = setting((), 'in order, as in [{name = "median"}, {name = "jpeg", quality = 50}]')

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda seen, link: link.apply(seen), self.of, images)

    def apply_fast(self, images: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda seen, link: link.apply_fast(seen), self.of, images)

    def apply_with_gradient(self, images: torch.Tensor, *, fast: bool = True) -> torch.Tensor:
        return functools.reduce(lambda seen, link: link.apply_with_gradient(seen, fast=fast), self.of, images)

    @property
    def is_random(self) -> bool:
        return any(link.is_random for link in self.of)

    def drawn(self, keys: np.ndarray) -> Defense:
        return Chain(tuple(link.drawn(mix64(keys + np.uint64(at))) for at, link in enumerate(self.of)))

    def canonical(self) -> str:
        links = [{"name": link.name, **json.loads(link.canonical())} for link in self.of]
        return json.dumps({"of": links}, sort_keys=True, separators=(",", ":"))

    def identity(self) -> tuple[Any, ...]:
        return self.name, self.revision, *(link.identity() for link in self.of)
