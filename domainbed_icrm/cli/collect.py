"""`collect`: the result tables of a sweep."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from domainbed_icrm.errors import UserError
from domainbed_icrm.report import formats
from domainbed_icrm.report.results import Results, load_results
from domainbed_icrm.report.selection import RULES
from domainbed_icrm.report.tables import Section, excerpt, sections, validation_sections
from domainbed_icrm.runtime.files import write_text

FORMATS = ("text", "markdown", "latex", "csv", "tabular")
#: The flags that shape tables, of which a CSV has none.
OF_TABLES = ("bold", "table", "columns", "validation")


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
    parser.add_argument("--rows", nargs="+", default=[], help="show only these, in this order")
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("ROW", "NAME"),
        help="may be repeated",
    )


def read_results(args: argparse.Namespace, curves: Iterable[str] = ()) -> Results:
    results = load_results(
        args.input_dir, args.selection, args.metrics, curves, pool_code=args.pool_code
    )
    tell("warning", *results.warnings)
    results.arrange(args.rows, dict(args.rename))
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--format", choices=FORMATS, help="default: text")
    parser.add_argument("--latex", action="store_true", help="the same as --format latex")
    parser.add_argument(
        "--table", nargs="+", default=[], metavar="WORD", help="only tables with these in the title"
    )
    parser.add_argument("--columns", nargs="+", default=[], help="only these, by their headings")
    parser.add_argument(
        "--bold", action="store_true", help="mark the best, and those that cannot be told from it"
    )
    parser.add_argument(
        "--validation", action="store_true", help="show validation scores, and no test figure"
    )
    parser.add_argument(
        "--paired", nargs=2, metavar=("A", "B"), help="only the interval of row A minus row B"
    )
    parser.add_argument("--auto_lr", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    kind = _format(args)
    results = read_results(args)
    if args.paired:
        from domainbed_icrm.report.gains import paired  # Loads scipy.

        print(*map(formats.printable, paired(results, *args.paired)), sep="\n")
    elif kind == "csv":
        sys.stdout.write(formats.as_csv(results))
        tell("note", *formats.csv_remarks(results))
    elif kind == "tabular":
        _print_first(_shaped(results, args))
    elif kind == "markdown":
        sys.stdout.write(formats.as_markdown(_shaped(results, args)))
    elif kind == "latex":
        _print_and_save(formats.as_latex(_shaped(results, args), results.n_records), "tex", args)
    else:
        _print_and_save(formats.as_text(_shaped(results, args), results.n_records), "txt", args)
    return 0


def _format(args: argparse.Namespace) -> str:
    """Refuses flags that do not go together."""
    if args.auto_lr:
        raise UserError(
            "--auto_lr reads fd_env* accuracies, which no job of this package writes. Leave it "
            "out, or run DomainBed's own collect_results with DOMAINBED_ICRM=0."
        )
    if args.latex and args.format not in (None, "latex"):
        raise UserError(f"--latex and --format {args.format} disagree. Give one of them.")
    kind = "latex" if args.latex else args.format or "text"
    shaping = next((flag for flag in OF_TABLES if vars(args)[flag]), None)
    if args.paired and (shaping or kind != "text"):
        raise UserError(f"--paired prints a sentence, so leave out --{shaping or 'format'}.")
    if shaping and kind == "csv":
        raise UserError(f"--{shaping} shapes tables, and the CSV is one list of all figures.")
    return kind


def _shaped(results: Results, args: argparse.Namespace) -> list[Section]:
    shown = validation_sections(results) if args.validation else sections(results)
    if args.table or args.columns or args.validation:
        shown = excerpt(shown, args.table, args.columns)
    if args.bold:
        from domainbed_icrm.report.gains import embolden  # Loads scipy.

        for table in (table for section in shown for table in section.tables):
            embolden(table)
    return shown


def _print_first(shown: list[Section]) -> None:
    table, *others = (table for section in shown for table in section.tables)
    sys.stdout.write(formats.as_tabular(table))
    tell("note", *table.footnotes(), *shown[0].notes)
    if others:
        tell("note", f"This is the first of {len(others) + 1} tables; --table chooses another.")


def _print_and_save(output: str, extension: str, args: argparse.Namespace) -> None:
    """As in DomainBed, the folder gets a copy; but only of the whole."""
    path = args.input_dir / f"results.{extension}"
    try:
        if not any(vars(args)[flag] for flag in (*OF_TABLES, "rows", "rename")):
            write_text(path, output)
    except (UserError, OSError):
        tell("warning", f"Cannot write {path}; the tables are only printed.")
    sys.stdout.write(output)


def tell(kind: str, *messages: str) -> None:
    for message in messages:
        print(f"{kind}: {formats.printable(message)}", file=sys.stderr)
