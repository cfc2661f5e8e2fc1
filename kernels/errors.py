"""The error for a model that cannot be run. It has its own file so that catching it needs no torch."""


class CannotRun(Exception):
    """A model cannot run an attack at all, so trying its cells one by one would not help. The message says why."""


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:160] or type(error).__name__
