"""Which of a sweep's jobs Slurm holds already, so that none is submitted twice."""

import getpass
import json
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from domainbed_icrm.errors import UserError
from domainbed_icrm.files import write_text

FORMAT = 1


def job_of(command: str) -> str:
    """The name of its folder, which flags such as --workers do not change."""
    words = shlex.split(command)
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, _, attached = word.partition("=")
        if flag == "--output_dir":
            return Path(attached or following).name
    return command


def in_queue() -> set[str]:
    """The ids of this user's waiting and running jobs."""
    asking = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    try:
        return set(
            subprocess.run(asking, capture_output=True, text=True, check=True).stdout.split()
        )
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip()
        raise UserError(f"Cannot ask squeue which jobs are in the queue: {cause}") from error


class Submitted:
    """Each job's latest id, in a file among Slurm's logs."""

    def __init__(self, logs: Path) -> None:
        self.path = logs / "submitted.json"
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format"] > FORMAT:
                raise LookupError("it is from a newer domainbed-icrm")
            self.ids: dict[str, str] = dict(stored["ids"])
        except FileNotFoundError:
            self.ids = {}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"Cannot read {self.path}: {error}. Delete it once none of its jobs is queued."
            ) from error

    def still_queued(self) -> dict[str, str]:
        queued = in_queue() if self.ids else set()
        return {job: number for job, number in self.ids.items() if number in queued}

    def add(self, ids: Mapping[str, str]) -> None:
        self.ids |= ids
        write_text(self.path, json.dumps({"format": FORMAT, "ids": self.ids}))
