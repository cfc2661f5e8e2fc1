"""Settings of attacks and defenses. They are plain frozen dataclasses, so that a worker needs no pydantic."""

import dataclasses
import json
import math
from decimal import Decimal
from typing import Any

from sweep.errors import InputError

LARGEST_COUNT = 10**12


def setting(default: Any, help: str, *, low: float | None = None, high: float | None = None, added: Any = False) -> Any:
    """Makes a field with its help text and its inclusive limits.

    A setting that is `added` to a released method stays out of the ids while it has its default, so that no cell runs
    again. If it is another value that gives the released results, `added` is that value.
    """
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "added": added})


def fraction(text: str) -> float:
    top, slash, bottom = text.partition("/")
    try:
        return float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f'must be a number or a fraction such as "8/255", not {text!r}') from None


def meant_level(distance: float) -> float:
    """Gives 8/255 for 0.031: a decimal of three or more places that is a whole level, rounded, means that level."""
    if not 0 < distance < 1:
        return distance
    places, level = -int(Decimal(str(distance)).as_tuple().exponent), round(distance * 255) / 255
    return level if places >= 3 and round(level, places) == distance else distance


def whole_levels(distance: float) -> int:
    """The most 8-bit levels that a pixel can move while staying within `distance` on the [0, 1] scale."""
    nearest = round(distance * 255)
    return nearest if nearest / 255 <= distance else nearest - 1


def check_pixel_distance(key: str, value: float, *, whole_level: bool) -> None:
    if value > 1:
        raise InputError(f'{key}: {value:g} is above 1, and pixels are in [0, 1]; did you mean "{value:g}/255"?')
    if value <= 0 or (whole_level and whole_levels(value) < 1):
        raise InputError(f'{key}: {value:g} is too small to change an 8-bit image; the least is "1/255"')


@dataclasses.dataclass(frozen=True)
class Settings:
    """Subclasses check and complete themselves in `__post_init__`, raising InputError("key: reason")."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, low, high = getattr(self, field.name), field.metadata.get("low"), field.metadata.get("high")
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{field.name}: must be a finite number")
            if value is not None and low is not None and value < low:
                raise InputError(f"{field.name}: must be at least {low}, not {value}")
            if value is not None and high is not None and value > high:
                raise InputError(f"{field.name}: must be at most {high}, not {value}")

    def fill(self, key: str, value: Any) -> None:
        """Sets a default that follows from other settings."""
        object.__setattr__(self, key, value)

    def fill_level(self, key: str) -> None:
        """Checks a bound, and raises it to the level that it stands for, as 0.031 does for 8/255.

        One that already allows that level stays as it was written, so that its cells keep their ids.
        """
        self.fill(key, max(getattr(self, key), meant_level(getattr(self, key))))
        check_pixel_distance(key, getattr(self, key), whole_level=True)

    def canonical(self) -> str:
        values = dataclasses.asdict(self)
        for field in dataclasses.fields(self):
            added = field.metadata.get("added")
            if added and values[field.name] == (field.default if added is True else added):
                del values[field.name]
        return json.dumps(values, sort_keys=True, separators=(",", ":"))
