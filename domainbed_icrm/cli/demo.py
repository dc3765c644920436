"""`demo`: two methods on rotated digits, through the ordinary commands."""

import argparse
import shlex
from pathlib import Path

from domainbed_icrm.algorithms import BASELINE, FLAGSHIP
from domainbed_icrm.cli.arguments import whole_number
from domainbed_icrm.cli.main import main


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=Path, default=Path("demo_output"))
    parser.add_argument("--n_trials", type=whole_number(1), default=1)
    parser.add_argument("--steps", type=whole_number(1), help="default: the quick preset's")


def run(args: argparse.Namespace) -> int:
    folder = str(args.output_dir)
    sweep = ["launch", "--algorithms", FLAGSHIP, BASELINE, "--datasets", "RotatedDigits"]
    sweep += ["--hparams", '{"preset":"quick"}', "--n_hparams", "1"]
    sweep += ["--n_trials", str(args.n_trials)]
    sweep += ["--steps", str(args.steps)] if args.steps else []
    sweep += ["--output_dir", folder, "--command_launcher", "parallel"]
    print(
        f"Training {BASELINE} and {FLAGSHIP} on real digits turned to 12 angles: a few minutes.\n"
    )
    status = main(["sweep", *sweep, "--skip_confirmation"])
    status = status or main(["collect", "--input_dir", folder])
    if status:
        return status
    print("\nThe same through DomainBed's commands:")
    print("  python -m domainbed.scripts.sweep", shlex.join(sweep))
    print("  python -m domainbed.scripts.collect_results --input_dir", shlex.quote(folder))
    print(f"\nThe plot: {args.output_dir / 'report' / 'context_RotatedDigits.png'}", flush=True)
    return main(["report", "--input_dir", folder])
