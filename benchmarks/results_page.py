"""Run the commands of docs/results.md, and fill its tables and figures from what they give.

    python benchmarks/results_page.py --work_dir WORK [--check]

WORK holds the folder `data`, and DomainBed is on PYTHONPATH. Jobs that have finished in WORK are
not run again. The sentences and the papers' columns are left as they are. Needs bash.
"""

import argparse
import csv
import difflib
import io
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "results.md"
TRIALS = 3
#: A block of commands, then a table of methods with no other block or table between them.
EXPERIMENT = re.compile(
    r"^```console\n([^`]*)```\n(?:(?!```|\|).*\n)*(\| Method \|.*\n(?:\|.*\n)+)", re.M
)
#: A row of the CSV that becomes a column of its method's row.
IN_SCENARIO = re.compile(r"(.*) \((\w+)(?::[^)]*)?\)( \[.*\])?")
#: The column of each of the CSV's metrics. The last three exist at one context only.
HEADINGS = {
    "avg": "Average at {context}",
    "worst": "Worst at {context}",
    "env": "{test_env} at {context}",
    "iid": "IID",
    "ood": "OOD",
    "hm": "Harmonic mean",
}

#: method -> column heading -> the cell's text
Measured = Mapping[str, Mapping[str, str]]


def run(commands: str, work_dir: Path) -> str:
    """What the last line prints. One thread a job makes the digits repeat."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
    earlier, _, last = commands.strip().rpartition("\n")
    script = f"{{ :\n{earlier}\n}} >&2\n{last}"
    done = subprocess.run(
        ["bash", "-ec", script], cwd=work_dir, env=env, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(f"One of these commands failed, so the page is unchanged:\n{commands}")
    return done.stdout


def measured(collected: str) -> Measured:
    """The cells that the CSV of `collect` can fill."""
    cells: dict[str, dict[str, str]] = {}
    lines = list(csv.DictReader(io.StringIO(collected)))
    overall = {line["metric"] for line in lines if not line["test_env"]}
    for line in lines:
        if line["metric"] not in HEADINGS or (line["test_env"] and line["metric"] in overall):
            continue
        method, heading = line["algorithm"], HEADINGS[line["metric"]].format_map(line)
        if line["metric"] == "avg" and (named := IN_SCENARIO.fullmatch(method)):
            method, heading = named[1] + (named[3] or ""), f"`{named[2]}` at {line['context']}"
        elif IN_SCENARIO.fullmatch(method):
            continue
        if int(line["n_trials"]) != TRIALS:
            sys.exit(f"{method} has {line['n_trials']} trials; the page promises {TRIALS}.")
        if heading in cells.setdefault(method, {}):
            sys.exit(f"{method} has several values of {heading!r}: collect one dataset and rule.")
        cells[method][heading] = f"{float(line['mean']):.1f} ± {float(line['stderr']):.1f}"
    return cells


def filled(table: str, cells: Measured) -> str:
    """The rows must be exactly the methods that ran, so that none is left out or left stale."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    headings, _, *rows = lines
    if unmatched := {row[0] for row in rows} ^ cells.keys():
        sys.exit(f"The table and the results do not both have: {', '.join(sorted(unmatched))}.")
    for row in rows:
        for column, heading in enumerate(headings[1:], 1):
            if heading in cells[row[0]]:
                row[column] = cells[row[0]][heading]
            elif not heading.startswith("Paper"):
                sys.exit(f"The results of {row[0]} have no {heading!r}.")
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def regenerated(page: str, work_dir: Path) -> str:
    def with_new_table(match: re.Match[str]) -> str:
        commands, table = match.groups()
        return match[0].removesuffix(table) + filled(table, measured(run(commands, work_dir)))

    return EXPERIMENT.sub(with_new_table, page)


def figures(page: str, work_dir: Path) -> list[Path]:
    """The reports' own copies of the page's figures."""
    found = []
    for name in re.findall(r"!\[[^\]]*\]\(([^)]*)\)", page):
        if name == "labels.png":  # few_labels.py draws it.
            continue
        if len(copies := list(work_dir.glob(f"*/report/{name}"))) != 1:
            sys.exit(f"{len(copies)} reports in {work_dir} have {name}; exactly one should.")
        found += copies
    return found


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work_dir", type=Path, required=True)
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument("--check", action="store_true", help="only fail if a table would change")
    args = parser.parse_args(argv)
    if not args.work_dir.is_dir():
        parser.error(f"--work_dir {args.work_dir} is not a folder")
    old = args.page.read_text(encoding="utf-8")
    if not EXPERIMENT.search(old):
        sys.exit(f"{args.page} has no block of commands with a table after it.")
    new = regenerated(old, args.work_dir)
    changes = difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm="")
    print("\n".join(changes) or "Every table is as the commands give it.")
    if args.check:
        return int(new != old)
    for figure in figures(new, args.work_dir):
        shutil.copy(figure, args.page.parent)
    args.page.write_text(new, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
