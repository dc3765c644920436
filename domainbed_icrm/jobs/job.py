"""Running one job in its folder, from which it resumes exactly after a kill at any moment."""

import copy
import json
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, fields
from itertools import count
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from domainbed_icrm import __version__, notices
from domainbed_icrm.core import records, registry, state
from domainbed_icrm.core.devices import Resources, choose_device
from domainbed_icrm.core.files import PARTIAL_SUFFIX, write_error, write_text
from domainbed_icrm.core.process import StopSignal, keep_freed_memory, logging_to, starting_up
from domainbed_icrm.core.records import Record
from domainbed_icrm.core.registry import for_checkout
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.folder import DIVERGED, JobFolder, State
from domainbed_icrm.jobs.same_job import (
    rebuilt,
    refuse_other_arguments,
    refuse_other_data,
    stored_table_reader,
    warn_of_other_code,
)
from domainbed_icrm.settings import Hparams
from domainbed_icrm.storage import checkpoints
from domainbed_icrm.storage.model_file import described
from domainbed_icrm.train import budget
from domainbed_icrm.train.experiment import Experiment
from domainbed_icrm.train.loop import Loop, Progress, StoppedError
from domainbed_icrm.train.recording import summary
from domainbed_icrm.train.trainers import Group
from domainbed_icrm.train.training import Training

#: A larger resume point is kept only on request: a sweep has thousands.
SMALL_BYTES = 2**26

Files = dict[Path, dict[str, Any]]


class FolderStore:
    def __init__(self, folder: JobFolder, args: JobArgs) -> None:
        self.folder, self.args = folder, args
        #: The checkpoint that is being written, and what to do once it is.
        self._writing: tuple[Future[None], Callable[[], None]] | None = None

    def began_with(self) -> Hparams:
        """The hyperparameters of the resume point, if there is one."""
        return self._resume_point().get("setting", {})

    def began_reading_with(self) -> list[Reader] | None:
        point = self._resume_point()
        return stored_table_reader(self.folder, point) if point else None

    def begin(self, training: Training) -> Progress:
        # Read again: another launch may have trained on until this one claimed the folder.
        if not (saved := self._resume_point()):
            return Progress()
        now = _setting(training)
        if changed := [k for k, value in saved["setting"].items() if now.get(k, value) != value]:
            changes = (f"{k} changed from {saved['setting'][k]} to {now[k]}" for k in changed)
            raise UserError(
                f"Cannot resume {self.folder.path}: {', '.join(changes)} since it began. "
                "Undo the change, or move that folder away to start again."
            )
        state.restore(training.algorithm, saved["algorithm"])
        state.set_random_state(saved["random"])
        known = saved["progress"].keys() & {field.name for field in fields(Progress)}
        progress = Progress(**{name: saved["progress"][name] for name in known})
        if training.group.is_main:
            if progress.record:
                weights = checkpoints.on_cpu(training.algorithm.state_dict())
                self._write(self._models(training, progress, weights), progress.record)
                warn_of_other_code(self.folder, progress.record, training.origin)
            notices.status(f"Resuming after {progress.steps_done} steps.")
        return progress

    def save_checkpoint(self, training: Training, progress: Progress, seconds_left: float) -> None:
        """Copies what it needs, and leaves the writing to a thread."""
        self.settle(wait=True)
        record, point = progress.record, _resume_point_of(training, progress)
        assert record
        # The resume point goes first: from it alone, the rest can be written again after a crash.
        files = {self.folder.resume_point: point}
        files |= self._models(training, progress, point["algorithm"]["weights"])
        left = f"  {tqdm.format_interval(seconds_left)} left" if seconds_left else ""
        hook = registry.plugins().hook.domainbed_checkpoint

        def announce() -> None:
            notices.status(f"step {record['step']}/{training.n_steps - 1}  {summary(record)}{left}")
            with state.leaving_no_trace():
                hook(job_dir=self.folder.path, record=record, algorithm=training.algorithm)

        writer = ThreadPoolExecutor(1)
        self._writing = writer.submit(self._write, files, record), announce
        writer.shutdown(wait=False)
        # A hook that takes the algorithm must meet this step's weights.
        if any("algorithm" in plugin.argnames for plugin in hook.get_hookimpls()):
            self.settle(wait=True)

    def settle(self, wait: bool) -> None:
        if self._writing and (wait or self._writing[0].done()):
            (written, announce), self._writing = self._writing, None
            written.result()
            announce()

    def save_pause(self, training: Training, progress: Progress) -> None:
        self.settle(wait=True)
        checkpoints.save(self.folder.resume_point, _resume_point_of(training, progress))

    def save_end(self, training: Training, progress: Progress) -> None:
        assert progress.record
        if not self.args.skip_model_save:
            contents = training.contents(progress.record)
            checkpoints.save(self.folder.last_model, checkpoints.on_cpu(contents))
        write_text(self.folder.done, "done")
        point, keep = self.folder.resume_point, training.settings.keep_optimizer
        with suppress(FileNotFoundError):  # Another launch may have tidied up.
            if keep is None:
                keep = not self.args.skip_model_save and point.stat().st_size <= SMALL_BYTES
            if keep and training.settings.lr_schedule == "constant":
                point.replace(self.folder.end_point)
        point.unlink(missing_ok=True)

    def _resume_point(self) -> dict[str, Any]:
        path = self.folder.resume_point
        return checkpoints.load(path) if path.exists() else {}

    def _models(self, training: Training, progress: Progress, weights: object) -> Files:
        """The latest record's model files, while the weights are still that step's."""
        record, args = progress.record, self.args
        if not record or record["step"] != progress.steps_done - 1 or args.skip_model_save:
            return {}
        paths = [self.folder.selected_model] * (record["step"] == progress.best_step)
        if args.save_model_every_checkpoint:
            paths.append(self.folder.path / f"model_step{record['step']}.pkl")
        contents = training.contents(record)
        return dict.fromkeys(paths, contents | {"model_dict": weights})

    def _write(self, files: Files, record: Record) -> None:
        for path, contents in files.items():
            checkpoints.save(path, contents)
        path = self.folder.results
        try:
            lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        except OSError as error:
            raise write_error(path, error) from error
        if lines and not _is_whole(lines[-1]):  # DomainBed's reader would stop at it.
            lines.pop()
        # After a crash the record may be there already, or some before it may have been lost.
        earlier = [line for line in lines if not records.is_of_step(line, record["step"])]
        write_text(path, "".join([*(f"{line}\n" for line in earlier), records.to_line(record)]))


def _is_whole(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _resume_point_of(training: Training, progress: Progress) -> dict[str, Any]:
    """It shares nothing that later steps change."""
    readers = training.original.dataset.readers
    return {
        records.KEY: {"format": checkpoints.FORMAT, "readers": described(readers)},
        "setting": copy.deepcopy(_setting(training)),
        "progress": asdict(progress),
        "algorithm": checkpoints.on_cpu(state.capture(training.algorithm)),
        "random": state.random_state(),
    }


def _setting(training: Training) -> dict[str, Any]:
    data = {"the data": training.data.fingerprint, "the data's content": training.original.content}
    data["the image files"] = training.original.files
    return {
        **dict(training.hparams),
        **data,
        "the test environments": training.data.indices("test"),
    }


def print_banner(training: Training) -> None:
    data, host, say = training.original, registry.host(), notices.status
    source = training.experiment.source
    counts = ", ".join(f"{len(data.indices(role))} {role}" for role in ("train", "val", "test"))
    say(f"{training.entry.name} on {source.name} ({counts} environments; data {data.fingerprint})")
    checkout = host.commit + " with uncommitted edits" * host.edited if host else "absent"
    say(
        f"domainbed-icrm {__version__}, DomainBed {checkout}, code {training.origin['code']}, "
        f"torch {torch.__version__} on {training.device} x {training.group.size}, "
        f"{torch.get_num_threads()} threads"
    )
    say(f"hparams: {json.dumps(for_checkout(training.hparams), sort_keys=True)}")
    say(f"budget: {budget.summary(training.budget)}")
    if data.dataset.fixed_split and source.test_envs not in (None, training.args["test_envs"]):
        say(f"note: {source.name} fixes its own test environments, so --test_envs is not used.")
    if not data.parts("train", "out"):
        say("note: the training environments are used whole; nothing of them is held out.")


def run_job(args: JobArgs, resources: Resources, in_sweep: bool = False) -> int:
    """As a command, which has the process to itself. Gives the exit status."""
    # tqdm's default lock starts a helper process, which a killed job would leave complaining.
    tqdm.set_lock(threading.RLock())
    if resources.threads:
        torch.set_num_threads(resources.threads)
    stop = StopSignal()
    try:
        train_in_folder(args.checked().experiment(), resources, in_sweep, stop)
    except StoppedError:
        return 128 + (stop.number or 15)
    except DivergedError as error:
        print(_divergence(error), file=sys.stderr)
        return DIVERGED
    return 0


def train_in_folder(
    experiment: Experiment,
    resources: Resources,
    in_sweep: bool = False,
    stop: StopSignal | None = None,
) -> None:
    """Bad input leaves no folder, except in a sweep, which must show the cause.

    Without `stop`, the process is a caller's: its signals, memory and peers are left alone.
    """
    args, group = JobArgs.from_mapping(experiment.described()), Group(alone=stop is None)
    folder = JobFolder(Path(args.output_dir))
    store = FolderStore(folder, args)
    building = starting_up if stop else nullcontext
    refuse_other_arguments(folder, args)
    if folder.is_done():
        if group.is_main:
            with building():
                _confirm_done(folder, experiment)
        return
    with ExitStack() as stack:
        claimed_early = in_sweep and group.is_main
        if claimed_early:
            stack.enter_context(_own(folder, args))
        device = choose_device(resources.device)
        if stop and device.type == "cpu":
            keep_freed_memory()
        with building():
            workers = resources.workers_for(device)
            began = (store.began_with(), store.began_reading_with())
            training = Training(experiment, device, group, workers, None, *began)
        if group.is_main and not claimed_early:
            stack.enter_context(_own(folder, args))
        stack.enter_context(group.joined(device))
        if group.anyone(folder.is_done()):  # Another launch finished it meanwhile.
            return
        if group.is_main:
            print_banner(training)
            training.warn(of_unused=not in_sweep)  # A sweep knows if another algorithm uses them.
        with stop or nullcontext():
            loop = Loop(training, store, stop.received if stop else bool, resources.eval_batch_size)
            loop.run(resources.progress)


def _divergence(error: DivergedError) -> str:
    return f"error: the job diverged: {error}. Try a lower lr."


def _confirm_done(folder: JobFolder, experiment: Experiment) -> None:
    record = folder.last_record()
    if records.KEY in record and (training := rebuilt(experiment, folder)):
        refuse_other_data(folder, record, training.original, "Choose another --output_dir.")
        warn_of_other_code(folder, record, training.origin)
    folder.restore_done()
    notices.status(f"{folder.path} is done already.")


@contextmanager
def _own(folder: JobFolder, args: JobArgs) -> Iterator[None]:
    """Hold the folder, log into it, and record any failure there."""
    with ExitStack() as stack:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder.claim())
            log = logging_to if notices.are_printed() else notices.copied_to
            stack.enter_context(log(folder.out_log, folder.err_log))
            _tidy(folder)
        except OSError as error:
            raise write_error(folder.path, error) from error
        folder.write_status(args.to_dict())
        try:
            yield
        except StoppedError:
            notices.status("Stopped and saved. The same command continues from here.")
            raise
        except Exception as error:
            with suppress(OSError, UserError):
                _record_failure(folder, args, error)
            raise


def _record_failure(folder: JobFolder, args: JobArgs, error: Exception) -> None:
    state, cause, logged = State.FAILED, str(error), f"error: {error}\n"
    if isinstance(error, DivergedError):
        state, logged = State.DIVERGED, f"{_divergence(error)}\n"
    elif not isinstance(error, UserError):
        cause, logged = f"{type(error).__name__}: {error}", traceback.format_exc()
    folder.write_status(args.to_dict(), state, cause)
    with folder.err_log.open("a", encoding="utf-8") as log:
        log.write(logged)


def _tidy(folder: JobFolder) -> None:
    for leftover in folder.path.glob(f".*{PARTIAL_SUFFIX}"):
        leftover.unlink()
    # Records that no resume point continues, such as those of a host job that was killed.
    if folder.results.exists() and not folder.resume_point.exists() and not folder.is_done():
        names = (f"results.jsonl.old{n or ''}" for n in count())
        aside = next(path for name in names if not (path := folder.path / name).exists())
        folder.results.replace(aside)
        notices.warn(
            f"No resume point continues the records in {folder.path}, so the job starts again. "
            f"They are kept in {aside.name}."
        )
