"""Reading a sweep folder, however damaged or mixed."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.args import INCIDENTAL
from domainbed_icrm.jobs.folder import JobFolder, State, planned_jobs
from domainbed_icrm.report.runs import Run, checkpoint_of, chosen_hparams, run_of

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
#: What any record of a run says of these holds for the run.
_OF_ANY_RECORD = ("repeated_context", "short_context", "cost", "adaptation", "search", "caveats")


@dataclass
class Reading:
    #: The metrics and curves to keep beside accuracy.
    kept: Sequence[str]
    runs: list[Run] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def read_job(self, job: JobFolder) -> None:
        status = job.status()
        try:
            state = job.state()
        except ValueError:  # A stranger's job.json.
            state = State.INTERRUPTED
        cause = str(status["cause"]) if status.get("cause") else None
        if runs := self._read_results(job, state, cause):
            self.runs += runs
            self._read_evaluations(job, runs[-1])
            return
        try:
            args = status["args"] | {"test_envs": status["args"]["test_envs"] or [0]}
            msgspec.convert(args, records.Args)
            chosen_hparams(args)
        except _NOT_A_RECORD:
            if job.err_log.is_file():
                self.warnings.append(f"{job.path} holds a job with no record; see its err.txt.")
            return
        if state is State.DONE:
            state, cause = State.FAILED, "its records are missing"
        self.runs.append(Run(job.path, args, state, cause))

    def _read_results(self, job: JobFolder, state: State, cause: str | None) -> list[Run]:
        # The host appends whatever is run into a folder, so one file may hold several runs.
        runs: list[Run] = []

        def add(record: Record) -> None:
            known = next((run for run in runs if _belongs(record, run)), None)
            run = known or run_of(record, job.path, state, cause)
            run.checkpoints.append(checkpoint_of(record, run, self.kept))
            details = record.get(records.KEY, {})
            run.details |= {key: details[key] for key in _OF_ANY_RECORD if details.get(key)}
            if "origin" in details and details["origin"] not in run.origins:
                run.origins.append(details["origin"])
            if not known:
                runs.append(run)

        self._for_each_record(job.results, add)
        for run in runs:
            by_step = {checkpoint.step: checkpoint for checkpoint in run.checkpoints}
            if repeats := len(run.checkpoints) - len(by_step):
                self.warnings.append(
                    f"{job.results} repeats {repeats} record(s); the later of each counts, once."
                )
            run.checkpoints = [by_step[step] for step in sorted(by_step)]
            _correct_state(run)
            if lost := _count_lost_checkpoints(run):
                self.warnings.append(
                    f"{job.path} lacks the records of {lost} checkpoint(s), which cannot be chosen."
                )
        return runs

    def _read_evaluations(self, job: JobFolder, trained: Run) -> None:
        def add(record: Record) -> None:
            run = run_of(record, job.path, trained.state, trained.cause)
            if not run.evaluation:
                raise TypeError("not an evaluation")
            run.trained, run.checkpoints = trained, [checkpoint_of(record, run, self.kept)]
            self.runs.append(run)

        self._for_each_record(job.evaluations, add)

    def _for_each_record(self, path: Path, add: Callable[[Record], None]) -> None:
        """Skips, with a warning, each line that is no record or that `add` cannot take."""
        try:
            lines = path.read_bytes().split(b"\n")
        except FileNotFoundError:
            return
        except OSError as error:
            self.warnings.append(f"Cannot read {path}: {error.strerror}. It is left out.")
            return
        skipped = []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    add(_parse(line, path))
            except UserError:
                raise
            except _NOT_A_RECORD:
                skipped.append(number)
        if skipped:
            more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
            self.warnings.append(
                f"{path}: skipped line {skipped[0]}{more} (truncated, or not a record)."
            )


def _parse(line: bytes, path: Path) -> Record:
    """Parsing is most of the time that a large sweep takes. Only `json` reads the host's NaN."""
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, ValueError):
        record = json.loads(line)
    if records.KEY in record and record[records.KEY]["format"] > records.FORMAT:
        raise UserError(
            f"{path} is in record format {record[records.KEY]['format']}, from a newer "
            f"domainbed-icrm; this one reads format {records.FORMAT}. Upgrade it."
        )
    msgspec.convert(record, records.Schema)
    return record


def _belongs(record: Record, run: Run) -> bool:
    if (records.KEY in record) != bool(run.details):
        return False
    if record["args"] == run.args:
        return True
    # A job of ours may have been resumed after a move, or under another spelling.
    same_data = records.KEY in record and record[records.KEY]["fingerprint"] == run.data.fingerprint
    return same_data and _content(record["args"]) == _content(run.args)


def _content(args: dict[str, Any]) -> dict[str, Any]:
    essential = {name: value for name, value in args.items() if name not in INCIDENTAL}
    return essential | {"hparams": chosen_hparams(args)}


def _count_lost_checkpoints(run: Run) -> int:
    every = run.hparams.get("checkpoint_freq")
    if not run.details or type(every) is not int or every < 1:
        return 0
    skips_step_0 = "pilot" in run.details or run.hparams.get("select_last")
    due = range(every if skips_step_0 else 0, run.checkpoints[-1].step, every)
    return len(due) - sum(checkpoint.step in due for checkpoint in run.checkpoints)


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


def read_folder(folder: Path, kept: Sequence[str]) -> Reading:
    """The jobs one level below `folder`, and `folder` itself if it is a job."""
    remedy = "Give --input_dir the --output_dir of a sweep or of a job."
    try:
        paths = [folder, *sorted(folder.iterdir())]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}. {remedy}") from error
    reading, planned = Reading(kept), set(planned_jobs(folder))
    waiting = set(planned)
    for path in paths:
        try:
            if JobFolder(path).has_started():
                waiting.discard(path.name)
                reading.read_job(JobFolder(path))
        except OSError as error:
            waiting.discard(path.name)
            reading.warnings.append(f"Cannot read {path}: {error.strerror}. It is left out.")
    if waiting:  # Such a job has no files, so no cell can be marked for it.
        share = f"{len(waiting)} of the sweep's {len(planned)} jobs"
        reading.warnings.insert(0, f"{share} have not started: it is incomplete.")
    if not reading.runs:
        refusal = f"No results in {folder}, nor in the folders directly inside it. {remedy}"
        raise UserError("\n".join([refusal, *reading.warnings[:5]]))
    return reading
