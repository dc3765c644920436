"""Running one job in its folder: claim it, train or resume, and leave an honest state."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from domainbed_icrm import notices, records
from domainbed_icrm.data.environment import NON_FINITE
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.files import PARTIAL_SUFFIX, write_error, write_text
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.hparam_owners import for_plugins
from domainbed_icrm.job_folder import DIVERGED, JobFolder, State
from domainbed_icrm.run import checkpoints
from domainbed_icrm.run.devices import choose_device, default_workers
from domainbed_icrm.run.distributed import Group
from domainbed_icrm.run.introduction import introduce
from domainbed_icrm.run.job_args import JobArgs
from domainbed_icrm.run.loop import Loop, StoppedError
from domainbed_icrm.run.process import StopSignal, keep_freed_memory, logging_to, starting_up
from domainbed_icrm.run.same_job import (
    refuse_other_arguments,
    refuse_other_data,
    warn_of_other_code,
)
from domainbed_icrm.run.training import Training


@dataclass(frozen=True)
class Resources:
    """How a job runs, as opposed to what it computes."""

    device: str = "auto"
    threads: int | None = None
    workers: int | None = None
    eval_batch_size: int | None = None


def run_job(args: JobArgs, resources: Resources, in_sweep: bool = False) -> int:
    """The exit status. Bad input leaves no folder, except in a sweep, which must show the cause."""
    folder, group = JobFolder(Path(args.output_dir)), Group()
    args = args.checked()
    refuse_other_arguments(folder, args)
    if folder.is_done():
        if group.is_main:
            _confirm_done(folder, args)
        return 0
    with ExitStack() as stack:
        claimed_early = in_sweep and group.is_main
        if claimed_early:
            stack.enter_context(_own(folder, args))
        if resources.threads:
            torch.set_num_threads(resources.threads)
        device = choose_device(resources.device)
        if device.type == "cpu":
            keep_freed_memory()
        workers = default_workers(device) if resources.workers is None else resources.workers
        with starting_up():
            training = Training(args, device, group, workers, earlier=_began_with(folder))
        if group.is_main and not claimed_early:
            stack.enter_context(_own(folder, args))
        stack.enter_context(training.loader)
        stack.enter_context(group.joined(device))
        if group.anyone(folder.is_done()):  # Another launch finished it meanwhile.
            return 0
        if group.is_main:
            introduce(training, args, in_sweep)
        return _train(training, folder, resources)


def _train(training: Training, folder: JobFolder, resources: Resources) -> int:
    start = _weight_sum(training)
    with StopSignal() as stop:
        try:
            Loop(training, folder, stop.received, resources.eval_batch_size).run()
        except StoppedError:
            print("Stopped and saved. The same command continues from here.")
            return 128 + (stop.number or 15)
        except DivergedError as error:
            if cause := notices.told(NON_FINITE):
                raise UserError(f"{cause} Because of them, {error}.") from error
            folder.write_status(folder.stored_args(), State.DIVERGED, str(error))
            print(f"error: the job diverged: {error}. Try a lower lr.", file=sys.stderr)
            return DIVERGED
        if training.group.is_main:
            if _weight_sum(training) == start:
                print("warning: training changed no weight; check the hparams.", file=sys.stderr)
            write_text(folder.done, "done")
            folder.resume_point.unlink(missing_ok=True)
    return 0


def _weight_sum(training: Training) -> float:
    return sum(float(p.detach().abs().sum()) for p in training.algorithm.parameters())


def _confirm_done(folder: JobFolder, args: JobArgs) -> None:
    record = folder.last_record()
    if records.KEY in record:
        training = None
        with suppress(Exception), starting_up():  # A finished job needs neither data nor code.
            training = Training(args, torch.device("cpu"), earlier=for_plugins(record["hparams"]))
        if training:
            refuse_other_data(folder, record, training.source, "Choose another --output_dir.")
            warn_of_other_code(folder, record, training.origin)
    folder.restore_done()
    print(f"{folder.path} is done already.")


def _began_with(folder: JobFolder) -> Hparams:
    return checkpoints.load(folder.resume_point)["setting"] if folder.resume_point.exists() else {}


@contextmanager
def _own(folder: JobFolder, args: JobArgs) -> Iterator[None]:
    """Hold the folder, log into it, and record any failure there."""
    with ExitStack() as stack:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder.claim())
            stack.enter_context(logging_to(folder.out_log, folder.err_log))
            _tidy(folder)
        except OSError as error:
            raise write_error(folder.path, error) from error
        folder.write_status(args.to_dict())
        try:
            yield
        except Exception as error:
            expected = isinstance(error, UserError)
            cause = str(error) if expected else f"{type(error).__name__}: {error}"
            with suppress(OSError, UserError):
                folder.write_status(args.to_dict(), State.FAILED, cause)
                with folder.err_log.open("a", encoding="utf-8") as log:
                    log.write(f"error: {cause}\n" if expected else traceback.format_exc())
            raise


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
