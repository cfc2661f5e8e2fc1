"""The settings that attacks share: budgets and bounds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sweep.settings import LARGEST_COUNT, Settings, setting, whole_levels


@dataclass(frozen=True)
class AttackSettings(Settings, ABC):
    @property
    def bound(self) -> int:
        """The most 8-bit levels that a value may move."""
        return 255

    @property
    def minimises_linf(self) -> bool:
        """Whether the nearer of two successes is told by L∞ rather than by L2."""
        return False

    @property
    def helpers(self) -> tuple[str, ...]:
        """The surrogates that it asks for gradients."""
        return ()

    def with_helpers(self, names: tuple[str, ...]) -> Self:
        return self

    @property
    @abstractmethod
    def query_limit(self) -> int | None: ...

    @property
    @abstractmethod
    def step_limit(self) -> int | None: ...

    @property
    @abstractmethod
    def query_bound(self) -> int:
        """The most queries that one run can make."""


def eps_setting(default: float) -> Any:
    return setting(default, "L∞ bound on [0, 1] pixels, in whole 8-bit levels: 0.031 is 8/255, and 0.05 is 12/255")


@dataclass(frozen=True)
class BoundedSettings(AttackSettings):
    eps: float = eps_setting(8 / 255)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fill_level("eps")

    @property
    def bound(self) -> int:
        return whole_levels(self.eps)


@dataclass(frozen=True)
class BlackBoxSettings(AttackSettings):
    default_max_queries: ClassVar[int | None] = None
    default_iterations: ClassVar[int | None] = None

    max_queries: int | None = setting(None, "query budget per image", low=1, high=LARGEST_COUNT)
    iterations: int | None = setting(None, "step budget; naming one budget lifts the other", low=1, high=LARGEST_COUNT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_queries is None and self.iterations is None:
            self.fill("max_queries", self.default_max_queries)
            self.fill("iterations", self.default_iterations)

    @property
    def query_limit(self) -> int | None:
        return self.max_queries

    @property
    def step_limit(self) -> int | None:
        return self.iterations

    @property
    def query_bound(self) -> int:
        by_steps = self.iterations and self.queries_in(self.iterations)
        return min(limit for limit in (self.max_queries, by_steps) if limit)

    @abstractmethod
    def queries_in(self, iterations: int) -> int:
        """The most queries that so many steps can make."""
