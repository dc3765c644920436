"""Notes and warnings, each said once in a command however often its cause is met."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: What it is about, and its text.
Notice = tuple[str, str]

#: The start of what a caveat is about.
_CAVEAT = "caveat: "

_collected: list[list[str]] = []
_told: dict[str, str] = {}
_held: list[Notice] | None = None


def tell(about: str, text: str) -> None:
    if about.startswith(_CAVEAT) and _collected and about[len(_CAVEAT) :] not in _collected[-1]:
        _collected[-1].append(about[len(_CAVEAT) :])
    if _held is not None:
        _held.append((about, text))
    elif about not in _told:
        _told[about] = text
        print(text, file=sys.stderr)


def note(text: str, about: str = "") -> None:
    tell(about or text, f"note: {text}")


def warn(text: str, about: str = "") -> None:
    tell(about or text, f"warning: {text}")


def caveat(text: str) -> None:
    """A note that the reader of a table needs too, so records keep it. It names no folder."""
    note(text, _CAVEAT + text)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Gives the caveats that are met inside, whether or not they have been said before."""
    _collected.append([])
    try:
        yield _collected[-1]
    finally:
        _collected.pop()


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
