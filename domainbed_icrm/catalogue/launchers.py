"""The catalogue of launchers."""

from typing import Any

from domainbed_icrm.entries import LauncherEntry
from domainbed_icrm.hooks import hookimpl

_PACKAGE = "domainbed_icrm.jobs.launchers"
_POOL: Any = {"waits": True, "shares_gpus": True}


@hookimpl
def domainbed_launchers() -> list[LauncherEntry]:
    return [
        LauncherEntry("local", f"{_PACKAGE}.local:launch", "one by one", stand_in=True, waits=True),
        LauncherEntry("dummy", f"{_PACKAGE}.local:show", "prints the commands", stand_in=True),
        LauncherEntry("parallel", f"{_PACKAGE}.parallel:launch", "a local pool", **_POOL),
        LauncherEntry("ray", f"{_PACKAGE}.on_ray:launch", "a local or remote Ray cluster", **_POOL),
        LauncherEntry("slurm", f"{_PACKAGE}.on_slurm:launch", "Slurm job arrays", waits=True),
    ]
