"""`collect`: the result tables of a sweep."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_icrm.errors import UserError
from domainbed_icrm.files import write_text
from domainbed_icrm.report.select.results import Results, load_results
from domainbed_icrm.report.select.selection import RULES
from domainbed_icrm.report.tables import formats

#: format -> its writer, and the copy that DomainBed leaves in the folder
FORMATS = {
    "text": (formats.as_text, "results.txt"),
    "markdown": (formats.as_markdown, None),
    "csv": (formats.as_csv, None),
    "latex": (formats.as_latex, "results.tex"),
}


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input_dir", type=Path, required=True, help="a sweep's folder, or one job's"
    )
    parser.add_argument(
        "--selection",
        nargs="+",
        choices=list(RULES),
        default=[],
        help="how checkpoints and hyperparameters are chosen "
        "(default: the dataset's own rule, or DomainBed's three)",
    )
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="show these beside accuracy; `list` names them"
    )
    parser.add_argument(
        "--pool_code",
        action="store_true",
        help="pool a method's jobs even if their code or DomainBed commit differs",
    )


def read_results(args: argparse.Namespace, curves: bool = False) -> Results:
    results = load_results(
        args.input_dir, args.selection, None, args.pool_code, args.metrics, curves
    )
    tell("warning", results.warnings)
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--format", choices=list(FORMATS), help="default: text")
    parser.add_argument("--latex", action="store_true", help="the same as --format latex")
    parser.add_argument("--auto_lr", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.auto_lr:
        raise UserError(
            "--auto_lr reads fd_env* accuracies, which no job of this package writes. Leave it "
            "out, or run DomainBed's own collect_results with DOMAINBED_ICRM=0."
        )
    if args.latex and args.format not in (None, "latex"):
        raise UserError(f"--latex and --format {args.format} disagree. Give one of them.")
    write, copy = FORMATS["latex" if args.latex else args.format or "text"]
    results = read_results(args)
    output = write(results)
    if copy:
        try:
            write_text(args.input_dir / copy, output)
        except (UserError, OSError):
            tell("warning", [f"Cannot write {args.input_dir / copy}; the tables are only printed."])
    sys.stdout.write(output)
    if args.format == "csv":
        tell("note", formats.csv_remarks(results))
    return 0


def tell(kind: str, messages: Sequence[str]) -> None:
    for message in messages:
        print(f"{kind}: {formats.printable(message)}", file=sys.stderr)
