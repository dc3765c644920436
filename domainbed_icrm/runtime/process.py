"""What a job does to its own process: its output, signals and memory."""

import ctypes
import gc
import importlib
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Tee:
    """A stream that also appends to a log. Progress bars, which redraw a line, stay out of it."""

    def __init__(self, stream: TextIO, log: Path) -> None:
        self._stream, self._log = stream, log
        log.touch()

    def write(self, text: str) -> int:
        if "\r" not in text:
            # On a full disk, the checkpoint's own error is the one to see.
            with suppress(OSError), self._log.open("a", encoding="utf-8") as file:
                file.write(text)
        written = self._stream.write(text)
        self._stream.flush()
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def logging_to(out: Path, err: Path) -> Iterator[None]:
    with redirect_stdout(Tee(sys.stdout, out)), redirect_stderr(Tee(sys.stderr, err)):
        yield


class StopSignal:
    """Notes SIGTERM and Ctrl-C, so that the job can save first. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignal":
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                n: signal.signal(n, self._note) for n in (signal.SIGTERM, signal.SIGINT)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = self.number or number

    def received(self) -> bool:
        return bool(self.number)


def keep_freed_memory() -> None:
    """Make glibc reuse freed activations. By default it returns them to the system at each step,
    and faulting the pages in again takes up to a third of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def starting_up() -> Iterator[None]:
    """Importing torch and transformers makes a million lasting objects. Left on, the garbage
    collector walks them again and again, for a seventh of the start-up."""
    with collector_paused():
        yield
        gc.freeze()
        gc.unfreeze()  # That moves them to the oldest generation, unwalked.


def import_for_good(*modules: str) -> None:
    """For a worker. Its collector then never walks their objects, also not when it exits."""
    with collector_paused():
        for name in modules:
            importlib.import_module(name)
        gc.freeze()
