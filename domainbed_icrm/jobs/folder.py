"""The files of a job and of a sweep, and the state that they show."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from domainbed_icrm import notices
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.files import (
    make_folder,
    read_versioned,
    subfolders,
    write_text,
    writing,
)

FORMAT = 1
PLAN = "sweep.json"
#: The exit statuses of `train`, besides 0, 2 for bad input and 128 + a signal's number.
DIVERGED, BUSY = 3, 4


class State(str, Enum):
    DONE = "done"
    RUNNING = "running"
    FAILED = "failed"
    DIVERGED = "diverged"
    #: Stopped or killed part-way; the next launch continues it.
    INTERRUPTED = "interrupted"
    WAITING = "waiting"

    def __str__(self) -> str:
        return self.value


class JobBusyError(UserError):
    """Another process holds the job."""


def _record_in(line: str | bytes) -> Record:
    """Empty for a damaged line. `collect` warns of those."""
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(line)
        if isinstance(record["args"], dict):
            return record
    return {}


def add_record(path: Path, record: Record, replaces: Callable[[str], bool]) -> None:
    """Writes the file again, with the record at its end and without the lines that it replaces."""
    with writing(path):
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    if lines and not _record_in(lines[-1]):  # DomainBed's reader would stop at it.
        lines.pop()
    kept = "".join(f"{line}\n" for line in lines if not replaces(line))
    write_text(path, kept + records.to_line(record))


class _File:
    """An attribute of a job's folder that gives the path of one of its files."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: "JobFolder", owner: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class JobFolder:
    path: Path

    status_file = _File("job.json")
    results = _File("results.jsonl")
    evaluations = _File("evaluations.jsonl")
    last_model = _File("model.pkl")
    selected_model = _File("selected.pkl")
    resume_point = _File("resume.pt")
    #: The last resume point, from which a longer job can start.
    end_point = _File("end.pt")
    out_log = _File("out.txt")
    err_log = _File("err.txt")
    done = _File("done")
    lock_file = _File(".lock")

    def status(self) -> dict[str, Any]:
        """`args`, and `state` and `cause` after a bad end. Empty for a job that the host made."""
        return read_versioned(self.status_file, FORMAT)

    def stored_args(self) -> dict[str, Any]:
        """From `job.json`, or else from the host's first record. Empty if there is neither."""
        return self.status().get("args") or next(self.history(), {}).get("args", {})

    def write_status(
        self, args: dict[str, Any], state: State | None = None, cause: str | None = None
    ) -> None:
        status = {"format": FORMAT, "args": args, "state": state, "cause": cause}
        write_text(self.status_file, json.dumps(status, sort_keys=True, indent=1))

    def history(self) -> Iterator[Record]:
        with suppress(OSError), self.results.open("rb") as lines:
            yield from filter(None, map(_record_in, lines))

    def last_record(self) -> Record:
        """Empty if there is none that can be read."""
        try:
            return _record_in(self.results.read_bytes().splitlines()[-1])
        except (OSError, IndexError):
            return {}

    def is_done(self) -> bool:
        """True also if the `done` file was lost, as when it was not copied."""
        if self.done.exists():
            return True
        if self.resume_point.exists() or not (record := self.last_record()):
            return False
        n_steps = record.get(records.KEY, {}).get("n_steps") or record["args"].get("steps")
        if n_steps is None:  # The host saves its model at the very end.
            return self.last_model.exists()
        saved = self.last_model.exists() or record["args"].get("skip_model_save")
        return bool(saved) and record.get("step") == n_steps - 1

    def restore_done(self) -> None:
        """Leave a finished job's folder as an undisturbed run does, if it can be written to."""
        with suppress(OSError, UserError):
            if not self.done.exists():
                write_text(self.done, "done")
                notices.note(f"The job in {self.path} had finished, so its done file is restored.")
            self.resume_point.unlink(missing_ok=True)

    def has_started(self) -> bool:
        return self.path.is_dir() and any(self.path.iterdir())

    def state(self) -> State:
        if self.is_done():
            return State.DONE
        if not self.has_started():
            return State.WAITING
        if self._is_locked():
            return State.RUNNING
        if self.done.exists():  # It finished between the two looks.
            return State.DONE
        return State(self.status().get("state") or State.INTERRUPTED)

    @contextmanager
    def claim(self, timeout: float = 1.0) -> Iterator[None]:
        """Hold the job. The system frees the lock when its process dies, however that happens.

        The wait only outlasts another process's look at the state.
        """
        with writing(self.lock_file):
            try:
                held = FileLock(self.lock_file).acquire(timeout)
            except Timeout:
                raise JobBusyError(f"Another process is running the job in {self.path}.") from None
        with held:
            yield

    def _is_locked(self) -> bool:
        if not self.lock_file.exists():
            return False
        try:
            with self.claim(timeout=0):
                return False
        except UserError as error:  # In a read-only copy of a sweep, nothing runs.
            return isinstance(error, JobBusyError)


def planned_jobs(output_dir: Path) -> list[str]:
    """The jobs' folder names."""
    path = output_dir / PLAN
    names = read_versioned(path, FORMAT).get("jobs")
    if isinstance(names, list):
        return list(map(str, names))
    if path.exists():
        notices.warn(
            f"{path} is damaged or unreadable, so jobs that were planned and never started are "
            "not counted. Launching the sweep again writes a new one."
        )
    return []


def add_to_plan(output_dir: Path, names: Iterable[str]) -> None:
    path, earlier = output_dir / PLAN, planned_jobs(output_dir)
    make_folder(output_dir)
    if path.exists() and not earlier:
        with writing(path):
            path.replace(f"{path}.damaged")
    write_text(path, json.dumps({"format": FORMAT, "jobs": sorted({*earlier, *names})}))


MAX_SHOWN = 20
_CAUSES = {
    State.INTERRUPTED: "it was stopped or killed part-way; launch again to continue it",
    State.WAITING: "it never started; see the launcher's output",
}


def counts(states: Iterable[State]) -> str:
    tally = Counter(states)
    return f"{tally.total()} jobs: " + ", ".join(f"{tally[s]} {s}" for s in State) + "."


def show_folder(output_dir: Path) -> int:
    if not output_dir.is_dir():
        raise UserError(f"There is no folder {output_dir}. Name the sweep's --output_dir.")
    found = [JobFolder(path) for path in subfolders(output_dir)]
    names = {f.path.name for f in found if f.status_file.exists() or f.out_log.exists()}
    return show_jobs(
        [JobFolder(output_dir / name) for name in sorted({*names, *planned_jobs(output_dir)})]
    )


def show_jobs(folders: Sequence[JobFolder], all_should_have_run: bool = False) -> int:
    """Print the counts, and each bad job's cause and log. Gives 1 if a job failed."""
    states = [folder.state() for folder in folders]
    print(counts(states), flush=True)
    failures = {State.FAILED, *(_CAUSES if all_should_have_run else ())}
    bad = [(f, s) for f, s in zip(folders, states, strict=True) if s in {*failures, State.DIVERGED}]
    for folder, state in bad[:MAX_SHOWN]:
        status = folder.status()
        args = status.get("args", {})
        job = f"{args['algorithm']} on {args['dataset']}" if args else folder.path.name
        print(f"{state}: {job}: {status.get('cause') or _CAUSES[state]}", file=sys.stderr)
        if folder.err_log.exists():
            print(f"  log: {folder.err_log}", file=sys.stderr)
    if len(bad) > MAX_SHOWN:
        print(f"... and {len(bad) - MAX_SHOWN} more", file=sys.stderr)
    return int(not failures.isdisjoint(states))
