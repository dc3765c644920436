"""`compare`: whether context helps on a file, and with which method."""

import argparse
from pathlib import Path
from typing import Any

from domainbed_icrm import registry
from domainbed_icrm.cli.arguments import whole_number
from domainbed_icrm.errors import UserError
from domainbed_icrm.registry import hparams, presets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a table, an .npz file or a folder of images")
    for meaning in ("label", "order"):
        parser.add_argument(f"--{meaning}", metavar="COLUMN", help=f"if it is not headed {meaning}")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    parser.add_argument("--domain", **several, help="one, or several that make it together")
    parser.add_argument("--drop", **several, help="columns that are no features")
    parser.add_argument("--keep", **several, help="features, whatever the reader finds in them")
    parser.add_argument("--task", help="classification or regression; default: by the label")
    parser.add_argument("--dataset", help="its reader, such as TextDomains; default: by its name")
    parser.add_argument("--methods", nargs="+", metavar="NAME")
    parser.add_argument("--metric")
    parser.add_argument("--folds", type=whole_number(2), default=4)
    parser.add_argument("--context", type=whole_number(1), default=100, help="unlabeled examples")
    parser.add_argument(
        "--labels", type=whole_number(0), default=0, help="also, what so many labelled rows buy"
    )
    parser.add_argument("--seed", type=whole_number(0), default=0)
    parser.add_argument("--jobs", type=whole_number(1, 256), help="default: one for each core")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--hparams", help="JSON, for the reader and for the methods")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a page, with a figure"
    )


def run(args: argparse.Namespace) -> int:
    path = args.file.expanduser()
    if not path.exists():
        raise UserError(f"There is no {path}.")
    page = args.html and args.html.expanduser()
    if page and (page.suffix.lower() not in (".html", ".htm") or not page.parent.is_dir()):
        raise UserError(f"--html must name an .html file in a folder that exists, not {page}.")
    kind = "Image" if path.is_dir() else "Array" if path.suffix.lower() == ".npz" else "Table"
    chosen = hparams.parse(args.hparams)
    named = {
        f"{meaning}_column": getattr(args, meaning) for meaning in ("label", "domain", "order")
    }
    named |= {"drop_columns": args.drop, "keep_columns": args.keep, "task": args.task}
    chosen |= {name: value for name, value in named.items() if value}
    reading = {name: chosen.pop(name) for name in presets.OF_A_FILE if name in chosen}
    for name in chosen.keys() & vars(args).keys():
        raise UserError(f"Give --{name} as a flag, not in --hparams.")

    from domainbed_icrm import notices
    from domainbed_icrm.comparison.running import compare
    from domainbed_icrm.domains import Domains

    flags = {
        name: getattr(args, name)
        for name in ("context", "labels", "metric", "seed", "device", "jobs")
    }
    with notices.held():  # The comparison has them as its notes.
        data = Domains.from_name(
            args.dataset or registry.built_in(f"{kind}Domains"), path, **reading
        )
        found = compare(data, args.methods, args.folds, **flags, **chosen)
    print(found)
    if page:
        print(f"\nPage: {found.to_html(page)}")
    return 0
