"""Saying truthfully how far a sweep has come."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from domainbed_icrm.errors import UserError
from domainbed_icrm.files import subfolders
from domainbed_icrm.jobs import sweep_plan
from domainbed_icrm.jobs.folder import JobFolder, State

MAX_SHOWN = 20
_CAUSES = {
    State.INTERRUPTED: "it was stopped or killed part-way; launch again to continue it",
    State.WAITING: "it never started; see the launcher's output",
}


def counts(states: Iterable[State]) -> str:
    tally = Counter(states)
    return f"{tally.total()} jobs: " + ", ".join(f"{tally[s]} {s}" for s in State) + "."


def show_folder(output_dir: Path) -> int:
    if not output_dir.is_dir():
        raise UserError(f"There is no folder {output_dir}. Name the sweep's --output_dir.")
    found = [JobFolder(path) for path in subfolders(output_dir)]
    names = {f.path.name for f in found if f.status_file.exists() or f.out_log.exists()}
    return show(
        [JobFolder(output_dir / name) for name in sorted({*names, *sweep_plan.planned(output_dir)})]
    )


def show(folders: Sequence[JobFolder], all_should_have_run: bool = False) -> int:
    """Print the counts, and each bad job's cause and log. Gives 1 if a job failed."""
    states = [folder.state() for folder in folders]
    print(counts(states), flush=True)
    failures = {State.FAILED, *(_CAUSES if all_should_have_run else ())}
    bad = [(f, s) for f, s in zip(folders, states, strict=True) if s in {*failures, State.DIVERGED}]
    for folder, state in bad[:MAX_SHOWN]:
        status = folder.status()
        args = status.get("args", {})
        job = f"{args['algorithm']} on {args['dataset']}" if args else folder.path.name
        print(f"{state}: {job}: {status.get('cause') or _CAUSES[state]}", file=sys.stderr)
        if folder.err_log.exists():
            print(f"  log: {folder.err_log}", file=sys.stderr)
    if len(bad) > MAX_SHOWN:
        print(f"... and {len(bad) - MAX_SHOWN} more", file=sys.stderr)
    return int(not failures.isdisjoint(states))
