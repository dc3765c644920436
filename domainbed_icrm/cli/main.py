"""`domainbed-icrm`: finds the command and turns bad input into a message.

Each command is a module here with `add_arguments(parser)` and `run(args) -> exit status`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from domainbed_icrm import __version__, notices
from domainbed_icrm.algorithms import BASELINE, FLAGSHIP
from domainbed_icrm.errors import SignalledError, UserError, nearest
from domainbed_icrm.host.domainbed.flags import expand_abbreviations, fork_flags_among, refusal

COMMANDS = {
    "demo": f"{BASELINE} against {FLAGSHIP} on rotated digits, in a few minutes",
    "compare": "say whether context helps on your data, and with which method",
    "train": "run one job (DomainBed's train)",
    "sweep": "launch, inspect or clean a sweep (DomainBed's sweep)",
    "collect": "print the result tables (DomainBed's collect_results)",
    "evaluate": "score finished jobs again: other context sizes, methods or scenarios",
    "prepare": "download or build a dataset, and check it",
    "report": "write an HTML report with figures",
    "list": "show the algorithms, datasets, scenarios and every other name",
    "doctor": "check the hook, the DomainBed checkout, the plugins and the device",
}
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with notices.printed():
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print("Interrupted.", file=sys.stderr)
        return 128 + stop.number if isinstance(stop, SignalledError) else INTERRUPTED
    except BrokenPipeError:  # `| head`: keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        notices.forget()


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        overview = argparse.ArgumentParser(
            prog="domainbed-icrm",
            usage="%(prog)s COMMAND [options]",
            description="commands:\n" + "\n".join(f"  {n:9} {s}" for n, s in COMMANDS.items()),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        overview.add_argument("--version", action="version", version=__version__)
        overview.parse_args(argv)
        overview.print_help()
        return 2
    name, *rest = argv
    if name not in COMMANDS:
        raise UserError(f"Unknown command {name!r}.{nearest(name, COMMANDS)} See --help.")
    parser = parser_of(name)
    rest = expand_abbreviations(name, rest)
    args, unknown = parser.parse_known_args(rest)
    if vars(args).get("config"):  # The command line has the last word.
        from domainbed_icrm.cli.arguments import flags_in

        file = [*flags_in(args.config, parser), f"--config={args.config}"]
        args, unknown = parser.parse_known_args([*file, *rest])
    if unknown:
        if own := fork_flags_among(name, unknown):
            raise UserError(refusal(name, own[0]))
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return int(_module(name).run(args))


def parser_of(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"domainbed-icrm {name}", description=COMMANDS[name])
    _module(name).add_arguments(parser)
    return parser


def flags_of(name: str) -> set[str]:
    actions = parser_of(name)._actions
    return {flag[2:] for action in actions for flag in action.option_strings if flag[:2] == "--"}


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"domainbed_icrm.cli.{name}")
