"""Running one command on a cluster's node, as it would have run where the sweep was launched."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_icrm.jobs.launchers.local import argv_of

_PR_SET_PDEATHSIG = 1
_TOOLS = re.compile(
    r"PYTHONPATH|HOME|DOMAINBED_ICRM.*|(HF|HUGGINGFACE|TRANSFORMERS|TOKENIZERS|TORCH|WANDB|XDG)_.*"
)
#: A list of what is safe, since a list of secrets would miss the next one.
_PUBLIC = re.compile(
    r".*(PATH|HOME|CACHE|DIR|MODE|ENTITY|PROJECT|GROUP|TAGS|NOTES|JOB_TYPE|VERBOSITY|ENDPOINT|URL)"
)
_SWITCH_OR_AMOUNT = re.compile(r"(?i)true|false|yes|no|on|off|\d{1,5}(\.\d+)?")
_URL_WITH_CREDENTIALS = re.compile(r"://.*[@?]")


def _settings() -> dict[str, str]:
    """Our tools' variables that are no secret. Slurm's launcher writes them to a file."""
    return {
        name: value
        for name, value in os.environ.items()
        if _TOOLS.fullmatch(name)
        and (_PUBLIC.fullmatch(name) or _SWITCH_OR_AMOUNT.fullmatch(value))
        and not _URL_WITH_CREDENTIALS.search(value)
    }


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
