"""An attack of another library, as a function from a model, images and labels to adversarial images.

The function calls the model itself, so it has a batcher of its own: `sweep.engine.outside`.
"""

import inspect
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from sweep.attacks.base import AttackKind, Feedback
from sweep.attacks.settings import AttackSettings, check_bound
from sweep.attacks.threat import Threat
from sweep.errors import InputError, unknown

_USUAL_QUERIES = 1000


@dataclass(frozen=True)
class OutsideSettings(AttackSettings):
    """The bound, if there is one, and the function's other keyword arguments."""

    eps: float | None = None
    norm: Literal["linf", "l2"] | None = None  # by default L∞ for a bound, and else L2
    options: tuple[tuple[str, str], ...] = ()  # each value as JSON, so that the settings can be hashed

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fill("norm", self.norm or ("l2" if self.eps is None else "linf"))
        if self.eps is not None:
            check_bound(self, str(self.norm))

    @cached_property
    def threat(self) -> Threat:
        return Threat(self.norm, math.inf if self.eps is None else self.eps)

    @property
    def keywords(self) -> dict[str, Any]:
        return {key: json.loads(text) for key, text in self.options}

    def canonical(self) -> str:
        return json.dumps(self.keywords | {"eps": self.eps, "norm": self.norm}, sort_keys=True, separators=(",", ":"))

    @property
    def query_limit(self) -> None:
        return None

    @property
    def step_limit(self) -> None:
        return None

    @property
    def query_bound(self) -> int:
        """Nothing caps the function, so this is a guess, which only estimates use."""
        return _USUAL_QUERIES


class Outside(AttackKind):
    """The attack that a user's function makes."""

    settings = OutsideSettings
    feedback = Feedback.GRADIENTS
    function: ClassVar[Callable[..., Any]]

    @classmethod
    def check_keys(cls, keys: Iterable[str], *, targeted: bool, others: Iterable[str]) -> dict[str, Any]:
        """Refuses a job's keys unless the function can be called with them. Gives its own defaults."""
        signature, name = inspect.signature(cls.function), cls.__name__
        if targeted and "targets" not in signature.parameters:
            raise InputError(f"target: {name} needs a parameter `targets`, for the classes to aim at")
        for key in keys:
            if key == "targets" or not (cls._takes(key) or key in ("eps", "norm")):
                raise unknown("key", key, {*list(signature.parameters)[3:], "eps", "norm", *others} - {"targets"})
        try:
            signature.bind(*"mil", **dict.fromkeys(filter(cls._takes, {*keys, "norm", *["targets"] * targeted})))
        except TypeError as error:
            raise InputError(f"{name}(model, images, labels, **settings) cannot be called: {error}") from None
        return {key: each.default for key, each in signature.parameters.items() if each.default is not each.empty}

    @classmethod
    def call(cls, settings: OutsideSettings, *arguments: Any, **keywords: Any) -> Any:
        """The function is told the bound that 8-bit images can really use, so that rounding takes nothing off."""
        if settings.eps is not None and cls._takes("eps"):
            keywords["eps"] = float(settings.threat.radius[0]) / 255
        # A function that passes its settings on must not take an L2 bound for one in L∞.
        is_ball = settings.eps is not None and settings.norm == "l2"
        if "norm" in inspect.signature(cls.function).parameters or (is_ball and cls._takes("norm")):
            keywords["norm"] = settings.norm
        return cls.function(*arguments, **settings.keywords, **keywords)

    @classmethod
    def _takes(cls, key: str) -> bool:
        parameters = inspect.signature(cls.function).parameters
        return key in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
