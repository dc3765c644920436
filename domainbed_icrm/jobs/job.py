"""Running one job in its folder, from which it resumes exactly after a kill at any moment."""

import json
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from tqdm import tqdm

from domainbed_icrm import __version__, notices, registry
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.jobs import budget, same_job
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.checkpointing import SaveToFolder
from domainbed_icrm.jobs.folder import DIVERGED, JobFolder, State
from domainbed_icrm.registry import for_checkout, for_plugins
from domainbed_icrm.runtime.devices import Resources, choose_device
from domainbed_icrm.runtime.files import PARTIAL_SUFFIX, writing
from domainbed_icrm.runtime.process import StopSignal, keep_freed_memory, logging_to, starting_up
from domainbed_icrm.storage import migrate
from domainbed_icrm.train.experiment import Experiment
from domainbed_icrm.train.loop import Loop, StoppedError
from domainbed_icrm.train.trainers import Group
from domainbed_icrm.train.training import Training
from domainbed_icrm.train.unused import unused_hparams, warn_of_unused


def print_banner(training: Training, provenance: Record) -> None:
    data, host, say = training.original, registry.host(), notices.status
    source = training.experiment.source
    counts = ", ".join(f"{len(data.indices(role))} {role}" for role in ("train", "val", "test"))
    say(f"{training.entry.name} on {source.name} ({counts} environments; data {data.fingerprint})")
    checkout = host.commit if host else "absent"
    if host and host.edited:
        checkout += " with uncommitted edits"
    say(
        f"domainbed-icrm {__version__}, DomainBed {checkout}, code {provenance['origin']['code']}, "
        f"torch {torch.__version__} on {training.device} x {training.group.size}, "
        f"{torch.get_num_threads()} threads"
    )
    say(f"hparams: {json.dumps(for_checkout(training.hparams), sort_keys=True)}")
    say(f"budget: {budget.summary(provenance['budget'])}")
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


def fit_in_folder(experiment: Experiment, output_dir: Path, resources: Resources) -> None:
    """For `fit`, whose job gets the arguments that a command would have given it."""
    began = JobFolder(output_dir).last_record()
    if began and migrate.is_of_first_rules(for_plugins(began.get("hparams", {}))):
        source = experiment.source.as_in_a_command()
        options = experiment.source.options.items()
        own = {name: v for name, v in experiment.chosen.items() if (name, v) not in options}
        experiment = replace(experiment, source=source, chosen=source.options | own)
    args = JobArgs.from_mapping(experiment.described() | {"output_dir": str(output_dir)})
    train_in_folder(replace(experiment, command=args.to_dict()), resources)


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
    building = starting_up if stop else nullcontext
    same_job.refuse_other_arguments(folder, args)
    if folder.resume_point.exists() or folder.is_done():  # Its own command goes on serving it.
        experiment = replace(experiment, chosen=migrate.without_retired(experiment.chosen))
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
            setup = same_job.setup_to_resume(experiment, folder)
            training = Training(experiment, device, group, resources.workers_for(device), setup)
        if group.is_main and not claimed_early:
            stack.enter_context(_own(folder, args))
        stack.enter_context(group.joined(device))
        if group.anyone(folder.is_done()):  # Another launch finished it meanwhile.
            return
        saving = SaveToFolder(training, folder, args, stop)
        if group.is_main:
            print_banner(training, saving.provenance)
            training.warn()
            if not in_sweep:  # A sweep knows if another algorithm uses them.
                warn_of_unused(unused_hparams(training), f"{args.algorithm} on {args.dataset}")
        stack.enter_context(stop or nullcontext())
        stack.callback(saving.finish_writing)
        Loop(training, saving, resources.eval_batch_size).run(resources.progress)


def _divergence(error: DivergedError) -> str:
    return f"error: the job diverged: {error}. Try a lower lr."


def _confirm_done(folder: JobFolder, experiment: Experiment) -> None:
    record = folder.last_record()
    training = same_job.rebuilt(experiment, folder) if records.KEY in record else None
    if training:
        same_job.refuse_other_data(folder, record, training.original)
        same_job.warn_of_other_code(folder, record, training)
    folder.restore_done()
    notices.status(f"{folder.path} is done already.")


@contextmanager
def _own(folder: JobFolder, args: JobArgs) -> Iterator[None]:
    """Hold the folder, log into it, and record any failure there."""
    with ExitStack() as stack:
        with writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder.claim())
            log = logging_to if notices.are_printed() else notices.copied_to
            stack.enter_context(log(folder.out_log, folder.err_log))
            _tidy(folder)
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
