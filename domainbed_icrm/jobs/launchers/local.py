"""Jobs one after another, on this machine."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence

from domainbed_icrm.errors import SignalledError
from domainbed_icrm.train.process import StopSignal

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
