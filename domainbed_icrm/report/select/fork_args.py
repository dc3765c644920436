"""Arguments in a fork's records that DomainBed does not have, and so may mean anything."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence

from domainbed_icrm.report.read.runs import Run
from domainbed_icrm.report.select.setups import setup_of
from domainbed_icrm.train.job_args import STORED

UNDERSTOOD = frozenset({*STORED, "val_envs"})


def account_for_fork_args(runs: Sequence[Run], warn: Callable[[str], None]) -> None:
    """Warn of them. Where they are all that tells two jobs apart, they make separate rows."""
    unknown = sorted({name for run in runs for name in run.args.keys() - UNDERSTOOD})
    if not unknown:
        return
    alike = defaultdict(list)
    for run in runs:
        job = (run.trial, run.draw, *run.test_envs)
        alike[run.args["dataset"], run.data, setup_of(run), job].append(run)
    telling = [name for name in unknown if any(_varies(name, twins) for twins in alike.values())]
    for run in runs:
        run.telling_args = tuple(name for name in telling if name in run.args)
    pooled = [name for name in unknown if name not in telling and _varies(name, runs)]
    warn(
        f"The records have arguments that domainbed-icrm does not understand: {_flags(unknown)}. "
        "If they change the splits or the selection, use the fork's own collect_results."
        + f" Jobs that differ in {_flags(pooled)} are pooled."
        * bool(pooled)
    )


def _varies(name: str, runs: Sequence[Run]) -> bool:
    return len({json.dumps(run.args.get(name), sort_keys=True) for run in runs}) > 1


def _flags(names: Sequence[str]) -> str:
    return ", ".join(f"--{name}" for name in names)
