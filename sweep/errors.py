"""Mistakes in what a user gave us."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Bad input. The message says what is wrong and what to do; the command exits with status 2."""


@contextmanager
def located(where: object) -> Iterator[None]:
    """Puts a file, key or line in front of the input errors raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from error.__cause__


def unknown(kind: str, given: str, valid: Iterable[str]) -> InputError:
    options = {option.casefold(): option for option in valid}
    nearest = difflib.get_close_matches(given.casefold(), options, n=1, cutoff=0)
    message = f"unknown {kind} {given!r}"
    if nearest:
        message += f"; the nearest is {options[nearest[0]]!r}"
    if 1 < len(options) <= 16:
        message += f" (valid: {', '.join(options.values())})"
    return InputError(message)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" + "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
