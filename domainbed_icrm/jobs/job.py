"""Running one job in its folder: claim it, train or resume, and leave an honest state."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

import torch
from tqdm import tqdm

from domainbed_icrm import notices, records
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.files import PARTIAL_SUFFIX, write_error
from domainbed_icrm.jobs.folder import DIVERGED, JobFolder, State
from domainbed_icrm.jobs.folder_store import FolderStore
from domainbed_icrm.jobs.same_job import (
    rebuilt,
    refuse_other_arguments,
    refuse_other_data,
    warn_of_other_code,
)
from domainbed_icrm.train.devices import Resources, choose_device
from domainbed_icrm.train.distributed import Group
from domainbed_icrm.train.introduction import introduce
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.loop import Loop, StoppedError
from domainbed_icrm.train.process import StopSignal, keep_freed_memory, logging_to, starting_up
from domainbed_icrm.train.training import Training


def run_job(args: JobArgs, resources: Resources, in_sweep: bool = False) -> int:
    """As a command, which has the process to itself. Gives the exit status."""
    # tqdm's default lock starts a helper process, which a killed job would leave complaining.
    tqdm.set_lock(threading.RLock())
    if resources.threads:
        torch.set_num_threads(resources.threads)
    stop = StopSignal()
    try:
        train_in_folder(args, resources, in_sweep, stop)
    except StoppedError:
        return 128 + (stop.number or 15)
    except DivergedError as error:
        print(_divergence(error), file=sys.stderr)
        return DIVERGED
    return 0


def train_in_folder(
    args: JobArgs, resources: Resources, in_sweep: bool = False, stop: StopSignal | None = None
) -> None:
    """Bad input leaves no folder, except in a sweep, which must show the cause.

    Without `stop`, the process is a caller's: its signals, memory and peers are left alone.
    """
    folder, group = JobFolder(Path(args.output_dir)), Group(alone=stop is None)
    args, store = args.checked(), FolderStore(folder)
    building = starting_up if stop else nullcontext
    refuse_other_arguments(folder, args)
    if folder.is_done():
        if group.is_main:
            with building():
                _confirm_done(folder, args)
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
            training = Training(args, device, group, workers, earlier=store.began_with())
        if group.is_main and not claimed_early:
            stack.enter_context(_own(folder, args))
        stack.enter_context(group.joined(device))
        if group.anyone(folder.is_done()):  # Another launch finished it meanwhile.
            return
        if group.is_main:
            introduce(training, args, in_sweep)
        with stop or nullcontext():
            loop = Loop(training, store, stop.received if stop else bool, resources.eval_batch_size)
            loop.run(resources.progress)


def _divergence(error: DivergedError) -> str:
    return f"error: the job diverged: {error}. Try a lower lr."


def _confirm_done(folder: JobFolder, args: JobArgs) -> None:
    record = folder.last_record()
    if records.KEY in record and (training := rebuilt(args, record)):
        refuse_other_data(folder, record, training.source, "Choose another --output_dir.")
        warn_of_other_code(folder, record, training.origin)
    folder.restore_done()
    print(f"{folder.path} is done already.")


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
        except StoppedError:
            print("Stopped and saved. The same command continues from here.")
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
