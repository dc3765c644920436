"""What launchers share, and jobs one after another on this machine."""

import ctypes
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from domainbed_icrm.errors import SignalledError
from domainbed_icrm.runtime.process import StopSignal


@dataclass(frozen=True)
class LaunchOptions:
    """None leaves a choice to the launcher."""

    output_dir: Path = Path()
    max_parallel: int | None = None
    threads_per_job: int | None = None
    #: A whole number, or a share of one card.
    gpus_per_job: float | None = None
    ray_address: str | None = None
    #: Keyword arguments of submitit's `SlurmExecutor.update_parameters`.
    slurm_options: dict[str, Any] = field(default_factory=dict)
    #: Slurm's default MaxArraySize is 1001.
    slurm_array_size: int = 1000


DEFAULTS = LaunchOptions()


POLL_SECONDS = 0.2


def argv_of(command: str) -> list[str]:
    """Our own commands skip the shell, so that a signal reaches the job itself."""
    own = command.startswith(shlex.join([sys.executable, "-m"]))
    if own and shlex.join(words := shlex.split(command)) == command:
        return words
    return [os.environ.get("COMSPEC", "/bin/sh"), "/c" if os.name == "nt" else "-c", command]


def launch(commands: Sequence[str]) -> None:
    with StopSignal() as stop:
        for number, command in enumerate(commands, 1):
            print(f"\nJob {number} of {len(commands)}", flush=True)
            with subprocess.Popen(argv_of(command)) as job:
                while job.poll() is None and not stop.received():
                    time.sleep(POLL_SECONDS)
                if stop.received():
                    job.terminate()  # It saves, and leaving the block waits for that.
                    raise SignalledError(stop.number)


def show(commands: Sequence[str]) -> None:
    for command in commands:
        print(f"Dummy launcher: {command}")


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
