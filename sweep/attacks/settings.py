"""The settings that attacks share: the threat model, and the budgets."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from sweep.attacks.threat import Threat
from sweep.errors import InputError
from sweep.settings import LARGEST_COUNT, Settings, setting

ROUNDING_QUERIES = 12  # the most that one search for an 8-bit success makes; see `sweep.engine.rounding`
ROUNDING_SPACING = 2**0.25  # how much the queries must grow between two searches
EOT_DRAWS = 20
_LARGEST_L2 = 10_000


def with_rounding(queries: int) -> int:
    """Adds to an attack's own queries the most that the engine can spend on rounding its iterates."""
    return queries + ROUNDING_QUERIES * (2 + int(math.log(queries, ROUNDING_SPACING)))


@dataclass(frozen=True)
class AttackSettings(Settings, ABC):
    """What a job can set of an attack. By default the attack has no bound, and minimises L2."""

    @cached_property
    def threat(self) -> Threat:
        return Threat("l2", math.inf)

    @property
    def helpers(self) -> tuple[str, ...]:
        """The surrogate models that it asks for gradients."""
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


def check_bound(settings: Any, norm: str) -> None:
    """Checks the `eps` of some settings, and in L∞ raises it to the level that it stands for."""
    if norm == "linf":
        settings.fill_level("eps")
    elif not 1 / 255 <= settings.eps <= _LARGEST_L2:
        raise InputError(f"eps: in L2 it must be from 1/255, which moves one value by a level, to {_LARGEST_L2:,}")


def eot_setting() -> Any:
    return setting(EOT_DRAWS, "draws of a random defense that each gradient averages", low=1, high=10**4, added=True)


def eps_setting(default: float) -> Any:
    return setting(default, "L∞ bound on [0, 1] pixels, in whole 8-bit levels: 0.031 is 8/255, and 0.05 is 12/255")


@dataclass(frozen=True)
class BoundedSettings(AttackSettings):
    """The settings of an attack that stays within `eps` of the clean image."""

    eps: float = eps_setting(8 / 255)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_eps()

    def check_eps(self) -> None:
        self.fill_level("eps")

    @cached_property
    def threat(self) -> Threat:
        return Threat("linf", self.eps)

    @property
    def bound(self) -> int:
        """The most 8-bit levels that a value may move."""
        return int(self.threat.radius[0])


@dataclass(frozen=True)
class NormSettings(BoundedSettings):
    """The settings of an attack that can be bounded in either norm."""

    default_eps: ClassVar[float] = 8 / 255

    eps: float = setting(None, "the bound on [0, 1] pixels. In L∞ it is whole 8-bit levels; in L2 the default is 0.5")
    norm: Literal["linf", "l2"] = setting("linf", "the norm of eps", added=True)

    def __post_init__(self) -> None:
        if self.eps is None:
            self.fill("eps", self.default_eps if self.norm == "linf" else 0.5)
        super().__post_init__()

    def check_eps(self) -> None:
        check_bound(self, self.norm)

    @cached_property
    def threat(self) -> Threat:
        return Threat(self.norm, self.eps)


@dataclass(frozen=True)
class BlackBoxSettings(AttackSettings):
    """The settings of an attack that has a budget of queries or of iterations. Defaults apply if neither is set."""

    default_max_queries: ClassVar[int | None] = None
    default_iterations: ClassVar[int | None] = None

    max_queries: int | None = setting(None, "query budget per image", low=1, high=LARGEST_COUNT)
    iterations: int | None = setting(None, "iteration budget per image", low=1, high=LARGEST_COUNT)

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


@dataclass(frozen=True)
class SurrogateSettings(AttackSettings):
    """The settings of an attack that asks surrogate models for gradients. A subclass declares `surrogates`."""

    @property
    def helpers(self) -> tuple[str, ...]:
        return vars(self)["surrogates"]

    def with_helpers(self, names: tuple[str, ...]) -> Self:
        return replace(self, surrogates=names)  # type: ignore[call-arg]
