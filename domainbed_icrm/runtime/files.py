"""Writing files so that a reader never meets half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from domainbed_icrm.errors import UserError

PARTIAL_SUFFIX = ".partial"


def write_error(path: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {path}: {error.strerror or error}. "
        "What was saved before is intact; fix the cause and run the command again."
    )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def make_folder(path: Path) -> None:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write under a temporary name; `path` is replaced only once everything is on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object that has a `format`. Empty if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return {}
    if version > newest:
        raise UserError(
            f"{path} is from a newer release (format {version}). Upgrade domainbed-icrm."
        )
    return stored


def cache_root() -> Path:
    """Where parsed data and file indexes go. Data folders may be read-only, so never there."""
    if chosen := os.environ.get("DOMAINBED_ICRM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "domainbed-icrm"


def subfolders(folder: Path) -> list[Path]:
    """Sorted; none if `folder` is missing."""
    return sorted(path for path in folder.glob("*") if path.is_dir())


def share_compiled_code() -> None:
    """Between jobs and machines. torch's own place is each machine's temporary folder.

    torch reads these when it is imported.
    """
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_root().absolute() / "compiled"))
    os.environ.setdefault("TORCHINDUCTOR_FX_GRAPH_CACHE", "1")
