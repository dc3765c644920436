"""Running one job in its folder: claim it, train or resume, and leave an honest state."""

import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from domainbed_icrm import registry
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.files import PARTIAL_SUFFIX, write_error, write_text
from domainbed_icrm.hparam_owners import for_checkout
from domainbed_icrm.job_folder import DIVERGED, JobFolder, State
from domainbed_icrm.run.devices import choose_device, default_workers
from domainbed_icrm.run.distributed import Group
from domainbed_icrm.run.job_args import JobArgs
from domainbed_icrm.run.loop import Loop, StoppedError
from domainbed_icrm.run.process import StopSignal, keep_freed_memory, logging_to, starting_up
from domainbed_icrm.run.training import Training
from domainbed_icrm.version import __version__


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
    _refuse_another_jobs_folder(folder, args)
    if folder.done.exists():
        print(f"{folder.path} is done already.")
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
            training = Training(args, device, group, workers)
        if group.is_main and not claimed_early:
            stack.enter_context(_own(folder, args))
        stack.enter_context(training.loader)
        stack.enter_context(group.joined(device))
        if group.anyone(folder.done.exists()):  # Another launch finished it meanwhile.
            return 0
        if group.is_main:
            _introduce(training, args)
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


def _refuse_another_jobs_folder(folder: JobFolder, args: JobArgs) -> None:
    stored = folder.stored_args()
    has_work = folder.results.exists() or folder.resume_point.exists()
    if not stored or not has_work:
        return
    differing = args.differences(stored)
    if registry.dataset(args.dataset).fixed_split:
        differing = [name for name in differing if name != "test_envs"]
    if differing:
        raise UserError(
            f"{folder.path} holds a job with another {' and '.join(differing)}. "
            "Choose another --output_dir."
        )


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
    if folder.results.exists() and not folder.resume_point.exists() and not folder.done.exists():
        folder.results.replace(folder.path / "results.jsonl.old")


def _introduce(training: Training, asked: JobArgs) -> None:
    args, data, host = training.args, training.data, registry.host()
    counts = ", ".join(f"{len(data.indices(role))} {role}" for role in ("train", "val", "test"))
    print(f"{args.algorithm} on {args.dataset} ({counts} environments; data {data.fingerprint})")
    print(
        f"domainbed-icrm {__version__}, DomainBed {host.commit if host else 'absent'}, "
        f"torch {torch.__version__} on {training.device} x {training.group.size}, "
        f"{torch.get_num_threads()} threads"
    )
    print("hparams:", json.dumps(for_checkout(training.hparams), sort_keys=True))
    if data.dataset.fixed_split and asked.test_envs not in (None, args.test_envs):
        print(f"note: {args.dataset} fixes its own test environments, so --test_envs is not used.")
    if not data.parts("train", "out"):
        print("note: the training environments are used whole; nothing of them is held out.")
