"""Notes and warnings, each said once in a command however often its cause is met."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: What it is about, and its text.
Notice = tuple[str, str]

_told: dict[str, str] = {}
_held: list[Notice] | None = None


def tell(about: str, text: str) -> None:
    if _held is not None:
        _held.append((about, text))
    elif about not in _told:
        _told[about] = text
        print(text, file=sys.stderr)


def note(text: str, about: str = "") -> None:
    tell(about or text, f"note: {text}")


def warn(text: str, about: str = "") -> None:
    tell(about or text, f"warning: {text}")


def told(about: str) -> str | None:
    """What was said of it, without its "note:" or "warning:"."""
    return _told[about].partition(": ")[2] if about in _told else None


def forget() -> None:
    """A command has ended, and the next in this process says its own."""
    _told.clear()


@contextmanager
def held() -> Iterator[list[Notice]]:
    """Collect instead of printing, as a worker does for its job."""
    global _held
    outer, _held = _held, []
    try:
        yield _held
    finally:
        _held = outer
