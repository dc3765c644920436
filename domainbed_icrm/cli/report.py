"""`report`: an HTML page and its figures."""

import argparse
from functools import partial
from pathlib import Path

from domainbed_icrm.cli.collect import add_input_arguments, read_results, tell
from domainbed_icrm.report.runs import CURVES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--output_dir", type=Path, help="default: INPUT_DIR/report")
    parser.add_argument(
        "--data_dir", help="the data for attention and the probe (default: each job's own)"
    )
    parser.add_argument(
        "--column", action="store_true", help="draw the figures at the width of a paper's column"
    )


def run(args: argparse.Namespace) -> int:
    results = read_results(args, CURVES)
    from domainbed_icrm.report.page import write_report  # Loads matplotlib.

    folder = args.output_dir or args.input_dir / "report"
    page = write_report(results, folder, args.data_dir, partial(tell, "note"), column=args.column)
    print(f"Report: {page}")
    return 0
