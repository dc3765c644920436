"""Errors that the user can act on, and the wording that they share."""

import difflib
import importlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class UserError(ValueError):
    """Bad input. Commands print the message, which gives cause and remedy, without a traceback."""


class NoDataError(UserError):
    """The data is not there at all, as opposed to there and wrong."""


class UnreadableDataError(UserError):
    """A user's own data is there, and is refused."""


class DivergedError(ArithmeticError):
    """A loss or a prediction is not finite."""


class SignalledError(KeyboardInterrupt):
    """A signal ended the command, whose jobs have saved."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name closest to `name`, or "" if none is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[matches[0]]!r}?" if matches else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {module!r}, which failed to import ({error}). "
            f"Install it with: pip install 'domainbed-icrm[{extra}]'"
        ) from error


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def decimals_for(values: Iterable[float]) -> int:
    """As many as give the least of `values` four digits."""
    least = min((abs(value) for value in values if value), default=1)
    return max(0, 3 - math.floor(math.log10(least)))


def listing(names: Iterable[str], limit: int = 6) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - limit:,} more" if len(unique) > limit else ""
    return ", ".join(unique[:limit]) + more


def one_line(error: object) -> str:
    """Another library's message, short enough to quote."""
    return " ".join(str(error).split())[:300]


@contextmanager
def out_of_memory_means(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only CUDA's has a class of its own.
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory")):
            raise
        cause = ". ".join(str(error).split(". ")[:2])[:300].rstrip(".")
        raise UserError(f"The device ran out of memory ({cause}). {remedy}") from error
