"""Reading a sweep folder, however damaged or mixed."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.args import INCIDENTAL
from domainbed_icrm.jobs.folder import JobFolder, State, planned_jobs
from domainbed_icrm.report.runs import (
    Checkpoint,
    CheckpointReader,
    Data,
    Run,
    check_args,
    chosen_hparams,
    run_of,
)

#: Python's own errors come of values that do not fit each other.
_NOT_A_RECORD = (
    msgspec.DecodeError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
)
#: A record of hundreds of environments is longer than the default buffer.
_BUFFER_BYTES = 2**16


@dataclass
class Reading:
    #: To keep beside accuracy. All of them would not fit in memory for a large sweep.
    metrics: Sequence[str] = ()
    #: Whether to keep what only the report draws.
    curves: bool = False
    runs: list[Run] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    n_records: int = 0
    #: One copy of each list of environments: a sweep repeats it in thousands of jobs.
    _shared: dict[Data | None, Data | None] = field(default_factory=dict)

    def read_job(self, job: JobFolder) -> None:
        status = job.status()
        try:
            state = job.state()
        except ValueError:  # A stranger's job.json.
            state = State.INTERRUPTED
        cause = str(status["cause"]) if status.get("cause") else None
        runs = self._read_results(job, state, cause)
        if runs:
            self.runs += [*runs, *self._read_evaluations(job, runs[-1])]
            return
        try:
            args = status["args"] | {"test_envs": status["args"]["test_envs"] or [0]}
            check_args(args)
        except _NOT_A_RECORD:
            if job.err_log.is_file():
                self.warnings.append(f"{job.path} holds a job with no record; see its err.txt.")
            return
        if state is State.DONE:
            state, cause = State.FAILED, "its records are missing"
        self.runs.append(Run(job.path, args, state, cause))

    def _read_results(self, job: JobFolder, state: State, cause: str | None) -> list[Run]:
        # The host appends whatever is run into a folder, so one file may hold several runs.
        found: list[tuple[CheckpointReader, dict[int, Checkpoint]]] = []
        repeats = 0
        skipped: list[int] = []
        for number, record in self._lines(job.results, skipped):
            try:
                known = next((f for f in found if _belongs(record, f[0].run)), None)
                read, by_step = known or (
                    CheckpointReader(self._run(record, job, state), self.metrics, self.curves),
                    {},
                )
                checkpoint = read(record)
            except _NOT_A_RECORD:
                skipped.append(number)
                continue
            if not known:
                found.append((read, by_step))
            repeats += checkpoint.step in by_step
            by_step[checkpoint.step] = checkpoint
            if read.run.details:
                _merge(read.run, record[records.KEY])
        self._warn_of(job.results, skipped)
        if repeats:
            self.warnings.append(
                f"{job.results} repeats {repeats} record(s); the later of each counts, once."
            )
        for read, by_step in found:
            read.run.checkpoints = [by_step[step] for step in sorted(by_step)]
            read.run.cause = cause
            _correct_state(read.run)
            self._warn_of_gaps(read.run)
            self.n_records += len(by_step)
        return [read.run for read, _ in found]

    def _read_evaluations(self, job: JobFolder, trained: Run) -> list[Run]:
        runs = []
        skipped: list[int] = []
        for number, record in self._lines(job.evaluations, skipped):
            try:
                run = self._run(record, job, trained.state)
                run.trained, run.cause = trained, trained.cause
                if not run.evaluation:
                    raise TypeError("not an evaluation")
                run.checkpoints = [CheckpointReader(run, self.metrics, self.curves)(record)]
                runs.append(run)
            except _NOT_A_RECORD:
                skipped.append(number)
        self._warn_of(job.evaluations, skipped)
        self.n_records += len(runs)
        return runs

    def _run(self, record: Record, job: JobFolder, state: State) -> Run:
        run = run_of(record, job.path, state, None)
        run.data = self._shared.setdefault(run.data, run.data)
        return run

    def _lines(self, path: Path, skipped: list[int]) -> Iterator[tuple[int, Record]]:
        try:
            with path.open("rb", buffering=_BUFFER_BYTES) as file:
                for number, line in enumerate(file, 1):
                    try:
                        record = _parse(line)
                        newer = records.KEY in record and (
                            record[records.KEY]["format"] > records.FORMAT
                        )
                        if not newer:
                            msgspec.convert(record, records.Schema)
                    except _NOT_A_RECORD:
                        skipped += [number] if line.strip() else []
                        continue
                    if newer:
                        raise UserError(
                            f"{path} is in record format {record[records.KEY]['format']}, from a "
                            f"newer domainbed-icrm; this one reads format {records.FORMAT}. "
                            "Upgrade it."
                        )
                    yield number, record
        except FileNotFoundError:
            return
        except OSError as error:
            self.warnings.append(f"Cannot read {path}: {error.strerror}. It is left out.")

    def _warn_of_gaps(self, run: Run) -> None:
        every = run.hparams.get("checkpoint_freq") if run.details else None
        steps = {checkpoint.step for checkpoint in run.checkpoints}
        if type(every) is not int or every < 1:
            return
        # A job that stops where its pilot did has no checkpoint at step 0.
        first = every if "pilot" in run.details else 0
        due = range(first, max(steps), every)
        if lost := len(due) - sum(step in due for step in steps):
            self.warnings.append(
                f"{run.folder} lacks the records of {lost} checkpoint(s), which cannot be chosen."
            )

    def _warn_of(self, path: Path, skipped: list[int]) -> None:
        if skipped:
            more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
            self.warnings.append(
                f"{path}: skipped line {skipped[0]}{more} (truncated, or not a record)."
            )


def _parse(line: bytes) -> Record:
    """Parsing is most of the time that a large sweep takes. Only `json` reads the host's NaN."""
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, ValueError):
        return json.loads(line)


def _belongs(record: Record, run: Run) -> bool:
    if (records.KEY in record) != bool(run.details):
        return False
    if record["args"] == run.args:
        return True
    # A job of ours may have been resumed after a move, or under another spelling.
    same_data = run.data and record.get(records.KEY, {}).get("fingerprint") == run.data.fingerprint
    return bool(run.details and same_data and _content(record["args"]) == _content(run.args))


def _content(args: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in args.items() if k not in INCIDENTAL} | {
        "hparams": chosen_hparams(args)
    }


def _merge(run: Run, details: dict[str, Any]) -> None:
    """What any of a run's records says holds for the run."""
    for flag in ("repeated_context", "short_context"):
        if details.get(flag):
            run.details[flag] = True
    run.details |= {
        key: details[key] for key in ("cost", "adaptation", "search", "caveats") if key in details
    }
    if (origin := details.get("origin")) and origin not in run.origins:
        run.origins.append(origin)


def _correct_state(run: Run) -> None:
    """The records know better than a `done` file that was not copied, or that an older run left."""
    n_steps = run.details.get("n_steps") or run.args.get("steps")
    if isinstance(n_steps, int) and run.state in (State.DONE, State.INTERRUPTED):
        run.state = State.DONE if run.checkpoints[-1].step >= n_steps - 1 else State.INTERRUPTED
    # The host trains on through a non-finite loss.
    for checkpoint in run.checkpoints:
        if checkpoint.loss is not None and not math.isfinite(checkpoint.loss):
            run.state = State.DIVERGED
            run.cause = run.cause or f"the loss is {checkpoint.loss} at step {checkpoint.step}"


def _not_started(folder: Path) -> list[str]:
    """A job that is still waiting has no files, so no cell can be marked for it."""
    planned = planned_jobs(folder)
    try:
        waiting = sum(not JobFolder(folder / name).has_started() for name in planned)
    except OSError:
        return []
    warning = f"{waiting} of the sweep's {len(planned)} jobs have not started: it is incomplete."
    return [warning] if waiting else []


def read_folder(folder: Path, metrics: Sequence[str] = (), curves: bool = False) -> Reading:
    """The jobs one level below `folder`, and `folder` itself if it is a job."""
    reading = Reading(metrics, curves, warnings=_not_started(folder))
    try:
        paths = [folder, *sorted(folder.iterdir())]
    except OSError as error:
        raise UserError(
            f"Cannot read the folder {folder}: {error.strerror}. "
            "Give --input_dir the --output_dir of a sweep or of a job."
        ) from error
    for path in paths:
        try:
            if path.is_dir():
                reading.read_job(JobFolder(path))
        except OSError as error:
            reading.warnings.append(f"Cannot read {path}: {error.strerror}. It is left out.")
    if not reading.runs:
        raise UserError(
            f"No results in {folder}, nor in the folders directly inside it. Give --input_dir the "
            "--output_dir of a sweep or of a job." + "".join(f"\n{w}" for w in reading.warnings[:5])
        )
    return reading
