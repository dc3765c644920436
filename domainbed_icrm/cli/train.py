"""`train`: one job."""

import argparse
import sys

from domainbed_icrm.cli.arguments import (
    add_continue_flag,
    add_experiment_flags,
    add_resource_flags,
    whole_number,
)
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.continuing import begin_from
from domainbed_icrm.jobs.folder import BUSY, JobBusyError
from domainbed_icrm.registry import hparams
from domainbed_icrm.runtime.files import share_compiled_code
from domainbed_icrm.runtime.process import starting_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", default=JobArgs.dataset)
    parser.add_argument("--algorithm", default=JobArgs.algorithm)
    add_experiment_flags(parser)
    parser.add_argument("--hparams_seed", type=int, default=0, help="0 gives the defaults")
    parser.add_argument("--trial_seed", type=int, default=0, help="seeds splits and contexts")
    parser.add_argument("--seed", type=int, default=0, help="seeds everything else")
    parser.add_argument("--checkpoint_freq", type=int)
    parser.add_argument("--test_envs", type=int, nargs="+", help="default: the dataset's own, or 0")
    parser.add_argument("--output_dir", default=JobArgs.output_dir)
    parser.add_argument("--uda_holdout_fraction", type=float, default=0)
    parser.add_argument("--skip_model_save", action="store_true")
    parser.add_argument("--save_model_every_checkpoint", action="store_true")
    add_resource_flags(parser)
    add_continue_flag(parser)
    parser.add_argument("--threads", type=whole_number(1, 4096), help="CPU threads for torch")
    parser.add_argument(
        "--in_sweep", action="store_true", help="record bad input as a failure in the job's folder"
    )


def run(args: argparse.Namespace) -> int:
    job = JobArgs.from_mapping(vars(args)).checked()
    if hparams.parse(job.hparams).get("compile"):
        share_compiled_code()
    with starting_up():
        from domainbed_icrm.jobs.job import run_job
        from domainbed_icrm.runtime.devices import Resources

    resources = Resources(args.device, args.threads, args.workers, args.eval_batch_size)
    try:
        if args.continue_from:
            begin_from(args.continue_from, job)
        return run_job(job, resources, args.in_sweep)
    except JobBusyError as error:
        print(f"error: {error}", file=sys.stderr)
        return BUSY
