"""Adding a folder to a data folder, whole or not at all."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from domainbed_icrm.data.layout import found_near
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import write_error

LOCK, STAGING = ".domainbed-icrm.lock", ".domainbed-icrm.partial"


@contextmanager
def staging_area(data_dir: Path) -> Iterator[Path]:
    """An empty folder on the same disk, for one process at a time. It is removed afterwards."""
    staging = data_dir / STAGING
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        lock = FileLock(data_dir / LOCK)
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another `prepare` in {data_dir}.", file=sys.stderr)
            held = lock.acquire()
        with held:
            shutil.rmtree(staging, ignore_errors=True)  # A killed run leaves it behind.
            staging.mkdir()
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise write_error(data_dir, error) from error


def check_free(target: Path, expected: str) -> None:
    """Refuse if the user has anything at `target`."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(
            f"Expected {expected} in {target}, found {found_near(target)}. "
            "It is left as it is: complete it, or move it away and run the command again."
        )


def publish(made: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    made.rename(target)
