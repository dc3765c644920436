"""`sweep`: launch, inspect or clean a sweep."""

import argparse
import inspect
import json
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE, FLAGSHIP
from domainbed_icrm.cli.arguments import (
    add_continue_flag,
    add_experiment_flags,
    add_resource_flags,
    gpu_count,
    whole_number,
)
from domainbed_icrm.entries import LauncherEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.continuing import earlier_jobs
from domainbed_icrm.jobs.folder import (
    JobBusyError,
    State,
    add_to_plan,
    counts,
    show_folder,
    show_jobs,
)
from domainbed_icrm.jobs.launchers.local import LaunchOptions
from domainbed_icrm.jobs.sweep import Job, Sweep, in_their_earlier_folders, one_of_each, points_of
from domainbed_icrm.registry import Kind, hparams
from domainbed_icrm.runtime.files import make_folder, share_compiled_code, writing
from domainbed_icrm.runtime.process import starting_up

TO_RUN = (State.WAITING, State.INTERRUPTED, State.FAILED)
Plan = Sequence[tuple[Job, State]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", choices=["launch", "status", "delete_incomplete"])
    parser.add_argument("--datasets", nargs="+", help="default: DomainBed's, or RotatedDigits")
    parser.add_argument(
        "--algorithms", nargs="+", help=f"default: DomainBed's, or {BASELINE} and {FLAGSHIP}"
    )
    add_experiment_flags(parser)
    parser.add_argument("--grid", help="""JSON, such as '{"lr": [0.001, 0.01]}': a row for each""")
    parser.add_argument("--config", type=Path, help="a TOML file whose keys are these flags")
    add_continue_flag(parser)
    parser.add_argument("--n_hparams_from", type=whole_number(0), default=0)
    parser.add_argument("--n_hparams", type=whole_number(1), help="default: 20; with --grid, 1")
    parser.add_argument("--n_trials", type=whole_number(1), default=3)
    parser.add_argument("--output_dir", type=Path, default=Path("sweep_output"))
    parser.add_argument("--seed", type=int, default=0, help="unused, as in DomainBed")
    parser.add_argument("--command_launcher", default="local")
    parser.add_argument("--single_test_envs", action="store_true")
    parser.add_argument("--skip_confirmation", action="store_true")
    parser.add_argument(
        "--dry_run",
        action="store_true",
        help="print the plan and each job's memory; change nothing",
    )
    parser.add_argument("--max_parallel", type=whole_number(1), help="the most jobs at once")
    parser.add_argument("--threads_per_job", type=whole_number(1, 4096))
    parser.add_argument(
        "--gpus_per_job",
        type=gpu_count,
        help="above 1: through torchrun; 0.25: four jobs to a card",
    )
    parser.add_argument("--ray_address", help="default: RAY_ADDRESS, or a new local cluster")
    parser.add_argument("--slurm_options", help="""JSON, such as '{"partition": "gpu"}'""")
    parser.add_argument(
        "--slurm_array_size",
        type=whole_number(1),
        default=LaunchOptions.slurm_array_size,
        help="the most jobs in one array; keep it below your cluster's MaxArraySize",
    )
    add_resource_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.command == "status" and not (args.datasets or args.algorithms):
        return show_folder(args.output_dir)
    if hparams.parse(args.hparams).get("compile"):
        share_compiled_code()
    launcher, options = _launcher(args), _launch_options(args)
    jobs = _plan(args).jobs()
    for job in one_of_each(jobs):
        job.args.checked().resolve_hparams()
    jobs = in_their_earlier_folders(jobs, args.output_dir)
    plan = [(job, job.folder.state()) for job in jobs]
    if args.dry_run and args.command == "launch":
        _print_with_memory(plan)
    else:
        for job, state in plan:
            print(f"{state}: {job}")
        if args.command == "status":
            return show_jobs([job.folder for job in jobs])
        print(counts(state for _, state in plan))
    if args.command == "launch":
        return _launch(plan, launcher, options, args)
    return _delete_incomplete(plan, args)


def _plan(args: argparse.Namespace) -> Sweep:
    text, datasets, algorithms = args.hparams, args.datasets, args.algorithms
    is_bare = args.data_dir is None and datasets is None
    # Random draws would hide what a grid changes.
    n_hparams = args.n_hparams or (args.n_hparams_from + 1 if args.grid or is_bare else 20)
    if is_bare:
        chosen = hparams.parse(text)
        text = text if "preset" in chosen else json.dumps({"preset": "quick"} | chosen)
        datasets, algorithms = ["RotatedDigits"], algorithms or [BASELINE, FLAGSHIP]
        print(f"No --data_dir, so this is a small sweep on RotatedDigits with --hparams '{text}'.")
    if args.n_hparams_from >= n_hparams:
        raise UserError(f"--n_hparams_from must be below --n_hparams ({n_hparams}).")
    datasets = _names("dataset", datasets)
    for name in datasets:
        if args.data_dir is None and registry.dataset(name).needs_data_dir:
            raise UserError(f"{name} needs --data_dir.")
    return Sweep(
        datasets=datasets,
        algorithms=_names("algorithm", algorithms),
        output_dir=args.output_dir,
        shared=JobArgs.from_mapping(vars(args) | {"hparams": text, "output_dir": ""}),
        draws=range(args.n_hparams_from, n_hparams),
        n_trials=args.n_trials,
        single_test_envs=args.single_test_envs,
        points=points_of(args.grid, hparams.parse(text)),
    )


def _names(kind: Kind, given: Sequence[str] | None) -> list[str]:
    """Aliases become names, so that each job has one folder."""
    if given is None:
        host = registry.host()
        if host is None:
            raise UserError(f"Name the --{kind}s; `domainbed-icrm list` shows them.")
        given = host.default_sweep(kind)
    return list(dict.fromkeys(registry.find(kind, name).name for name in given))


def _launcher(args: argparse.Namespace) -> LauncherEntry:
    """Our `local` even beside the host's, which cannot stop its job gently."""
    own = {entry.name: entry for _, entry in registry.owned_entries("launcher") if entry.stand_in}
    launcher = own.get(args.command_launcher)
    if not isinstance(launcher, LauncherEntry):
        launcher = registry.find("launcher", args.command_launcher)
    if 0 < (args.gpus_per_job or 0) < 1 and not launcher.shares_gpus:
        raise UserError(
            f"The launcher {launcher.name} cannot give a job part of a GPU; parallel and ray can. "
            """Under Slurm, ask for what your cluster offers, as in '{"gres": "shard:1"}'."""
        )
    return launcher


def _launch_options(args: argparse.Namespace) -> LaunchOptions:
    return LaunchOptions(
        args.output_dir,
        args.max_parallel,
        args.threads_per_job,
        args.gpus_per_job,
        args.ray_address,
        hparams.parse(args.slurm_options, "--slurm_options"),
        args.slurm_array_size,
    )


def _print_with_memory(plan: Plan) -> None:
    with starting_up():
        from domainbed_icrm.jobs.memory import memory_by_job

        estimates = list(zip(plan, memory_by_job([job for job, _ in plan]), strict=True))
    for (job, state), estimate in estimates:
        print(f"{state}: {job}, {estimate or 'memory unknown'}")
    print(counts(state for _, state in plan))
    if known := [(job, estimate) for (job, _), estimate in estimates if estimate]:
        job, estimate = max(known, key=lambda pair: pair[1].n_bytes)
        print(f"The largest job, {job.args.algorithm} on {job.args.dataset}, needs {estimate}.")


def _confirmed(verb: str, n_jobs: int, args: argparse.Namespace) -> bool:
    print(f"{'Would' if args.dry_run else 'About to'} {verb} {n_jobs} jobs.")
    if args.dry_run or args.skip_confirmation or not n_jobs:
        return not args.dry_run
    try:
        answer = input("Are you sure? (y/n) ")
    except EOFError:
        raise UserError("There is no terminal to ask on. Add --skip_confirmation.") from None
    if answer.strip().lower().startswith("y"):
        return True
    print("Nevermind!")
    return False


def _launch(
    plan: Plan, launcher: LauncherEntry, options: LaunchOptions, args: argparse.Namespace
) -> int:
    to_run = [job for job, state in plan if state in TO_RUN]
    done = [job for job, state in plan if state is State.DONE]
    commands = _commands(to_run, args)
    if not _confirmed("launch", len(to_run), args):
        return 0
    with starting_up():
        from domainbed_icrm.jobs.preflight import preflight
    preflight(to_run, done, launcher.waits)  # Any other launcher may send jobs where the data is.
    for job in done:
        job.folder.restore_done()
    with nullcontext() if to_run else suppress(UserError):  # A finished sweep may be read-only.
        add_to_plan(args.output_dir, [job.folder.path.name for job, _ in plan])
    for job in to_run:  # As in the host, whose launchers may write into them.
        make_folder(job.folder.path)
    if to_run:
        launch = launcher.load()
        sys.stdout.flush()
        if "options" in inspect.signature(launch).parameters:
            launch(commands, options=options)
        else:
            launch(commands)
    if not launcher.waits:
        print(f"Handed {len(to_run)} jobs to the launcher {launcher.name}.")
        return 0
    status = show_jobs([job.folder for job, _ in plan], all_should_have_run=True)
    print(f"Tables: domainbed-icrm collect --input_dir {shlex.quote(str(args.output_dir))}")
    return status


def _commands(jobs: Sequence[Job], args: argparse.Namespace) -> list[str]:
    passed_on = {
        "device": None if args.device == "auto" else args.device,
        "workers": args.workers,
        "eval_batch_size": args.eval_batch_size,
        "threads": args.threads_per_job,
    }
    shared = [f"--{name}={value}" for name, value in passed_on.items() if value is not None]
    flags = [shared] * len(jobs)
    if args.continue_from:
        earlier = earlier_jobs([job.args for job in jobs], args.continue_from)
        flags = [[*shared, f"--continue_from={folder.path}"] for folder in earlier]
    n_processes = max(1, int(args.gpus_per_job or 1))
    return [job.command(own, n_processes) for job, own in zip(jobs, flags, strict=True)]


def _delete_incomplete(plan: Plan, args: argparse.Namespace) -> int:
    incomplete = [job.folder for job, state in plan if state in (*TO_RUN, State.DIVERGED)]
    folders = [folder for folder in incomplete if folder.path.is_dir()]
    if not _confirmed("delete", len(folders), args):
        return 0
    deleted = 0
    for folder in folders:
        try:
            # It may have started, or finished, since the listing.
            with writing(folder.path), folder.claim():
                if not folder.is_done():
                    shutil.rmtree(folder.path)
                    deleted += 1
        except JobBusyError:
            print(f"Spared {folder.path}: it is running.")
    print(f"Deleted {deleted} jobs.")
    return 0
