"""Running one command on a cluster's node, as it would have run where the sweep was launched."""

import ctypes
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_icrm.jobs.launchers.local import argv_of

_PR_SET_PDEATHSIG = 1


def _settings() -> dict[str, str]:
    """The variables that say where the host and the caches are."""
    wanted = ("PYTHONPATH", "HOME", "DOMAINBED_ICRM", "HF_", "TORCH_HOME", "XDG_CACHE_HOME")
    return {name: value for name, value in os.environ.items() if name.startswith(wanted)}


@dataclass
class RemoteCommand:
    """Nodes must see the same files and the same Python as the launching machine."""

    command: str
    cwd: Path = field(default_factory=Path.cwd)
    settings: dict[str, str] = field(default_factory=_settings)

    def start(self, threads: int | None) -> "subprocess.Popen[bytes]":
        limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        return subprocess.Popen(
            argv_of(self.command),
            cwd=self.cwd,
            env=os.environ | self.settings | limit,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # The job keeps its own out.txt.
            preexec_fn=_stop_with_parent if sys.platform == "linux" else None,
        )


def _stop_with_parent() -> None:
    """An orphan would keep the job's lock from the retry. SIGTERM lets it save first."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
