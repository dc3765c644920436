"""Warnings, notes and progress: through `warnings` and `logging`, or printed by a command."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

logger = logging.getLogger("domainbed_icrm")


class IcrmWarning(UserWarning):
    """A result may not mean what was intended."""


class Caveat(IcrmWarning):
    """The reader of a table needs to know this too, so records and `evaluate`'s notes keep it."""


class Notice(NamedTuple):
    kind: Literal["warning", "caveat", "note", "status"]
    text: str
    #: A command, or a call from Python, says only the first notice about each subject.
    subject: str = ""

    def __str__(self) -> str:
        start = {"warning": "warning: ", "status": ""}.get(self.kind, "note: ")
        return start + self.text


def _through_python(notice: Notice) -> None:
    if notice.kind in ("note", "status"):
        return logger.log(logging.INFO if notice.kind == "status" else logging.WARNING, notice.text)
    # A warning names the user's own line.
    frame, level = sys._getframe(), 1
    inside = ("domainbed_icrm", "contextlib", "functools", "torch")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in inside:
        frame, level = frame.f_back, level + 1
    warnings.warn(notice.text, Caveat if notice.kind == "caveat" else IcrmWarning, level)


def _print(notice: Notice) -> None:
    if notice.kind == "status":
        from tqdm import tqdm

        return tqdm.write(notice.text)
    print(notice, file=sys.stderr)


_told: dict[str, str] = {}
#: Stacks, whose last item is in force.
_shows: list[Callable[[Notice], None]] = [_through_python]
_progress: list[bool | None] = [None]
_caveats: list[list[str]] = []
_held: list[list[Notice]] = []


def tell(notice: Notice) -> None:
    subject = notice.subject or notice.text
    if notice.kind == "caveat" and _caveats and notice.text not in _caveats[-1]:
        _caveats[-1].append(notice.text)
    if _held:
        _held[-1].append(notice)
    elif notice.kind == "status":
        _shows[-1](notice)
    elif subject not in _told:
        _told[subject] = notice.text
        _shows[-1](notice)


def warn(text: str, about: str = "") -> None:
    tell(Notice("warning", text, about))


def caveat(text: str) -> None:
    """Its text goes into records, so it must name no folder."""
    tell(Notice("caveat", text))


def note(text: str, about: str = "") -> None:
    tell(Notice("note", text, about))


def status(text: str) -> None:
    """A line of a job's log."""
    tell(Notice("status", text))


def told(about: str) -> str | None:
    return _told.get(about)


def forget() -> None:
    """A command or a call has ended, so the next one gives its own notices."""
    _told.clear()


@contextmanager
def _pushed(stack: list[Any], item: Any) -> Iterator[Any]:
    stack.append(item)
    try:
        yield item
    finally:
        stack.pop()


def collecting() -> AbstractContextManager[list[str]]:
    """Gives the caveats that are met inside, whether or not they have been shown before."""
    return _pushed(_caveats, [])


def held() -> AbstractContextManager[list[Notice]]:
    """Gives the notices that are met inside, and shows none, as a worker does for its job."""
    return _pushed(_held, [])


def printed() -> AbstractContextManager[None]:
    """Prints the notices that are met inside, as a command does."""
    return _pushed(_shows, _print)


def are_printed() -> bool:
    return _shows[-1] is _print


def print_from_now_on() -> None:
    """For a benchmark's own script, which has the process to itself."""
    _shows[-1] = _print


def copied_to(out: Path, err: Path) -> AbstractContextManager[None]:
    """Gives a job that runs in Python the logs that a command's would have."""
    outer = _shows[-1]

    def show(notice: Notice) -> None:
        path = out if notice.kind == "status" else err
        with suppress(OSError), path.open("a", encoding="utf-8") as log:
            log.write(f"{notice}\n")
        outer(notice)

    return _pushed(_shows, show)


def with_progress(show: bool | None) -> AbstractContextManager[object]:
    """For the bars inside that are told nothing themselves."""
    return _pushed(_progress, show)


def progress_bar(
    title: str, total: int | None, done: int = 0, show: bool | None = None, unit: str = " steps"
) -> Any:
    """By default it shows in a terminal or a notebook, and stays out of files and pipes."""
    from tqdm import tqdm

    # Jupyter's streams are no terminal, but redraw a line; tqdm's widget would need ipywidgets.
    in_notebook = "ipykernel.iostream" in sys.modules
    if (show := _progress[-1] if show is None else show) is None:
        show = in_notebook or sys.stderr.isatty()
    stream = sys.stdout if in_notebook else sys.stderr
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        disable=not show,
        unit=unit,
        leave=in_notebook,
        file=stream,
    )
