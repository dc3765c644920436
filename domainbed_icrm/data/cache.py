"""Arrays that are computed once and then memory-mapped."""

import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from filelock import FileLock

from domainbed_icrm.data.base import fingerprint
from domainbed_icrm.data.scan import stamp
from domainbed_icrm.files import atomic_write, cache_root, write_error, write_text

FORMAT = 2

Arrays = Mapping[str, np.ndarray]


def file_stamps(paths: Iterable[Path]) -> list[tuple[str, tuple[int, ...]]]:
    """A cache key that changes when any of the files or folders does."""
    return [(str(path.resolve()), stamp(path)) for path in paths]


def cached_arrays(
    name: str,
    key: object,
    build: Callable[[], Arrays],
    is_current: Callable[[Arrays], bool] = lambda arrays: True,
) -> Arrays:
    """The arrays that `build` gives, stored under `key`. Of parallel jobs, only one builds.

    A stored entry that `is_current` rejects is replaced.
    """
    folder = cache_root() / f"{name}-v{FORMAT}-{fingerprint(key)}"
    if (arrays := _read(folder)) and is_current(arrays):
        return arrays
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{folder}.lock").acquire()
    except OSError as error:
        failure = write_error(folder, error)
        failure.args = (f"{failure} DOMAINBED_ICRM_CACHE chooses another cache folder.",)
        raise failure from error
    with lock:
        if (arrays := _read(folder)) and is_current(arrays):
            return arrays
        arrays = build()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for label, array in arrays.items():
            with atomic_write(folder / f"{label}.npy") as file:
                np.save(file, array, allow_pickle=False)
        checksums = {label: _checksum(folder / f"{label}.npy") for label in arrays}
        write_text(folder / "contents", json.dumps(checksums))
        return _read(folder)


def _read(folder: Path) -> Arrays:
    """Empty if the entry is missing or damaged, so that it is built again."""
    try:
        checksums = dict(json.loads((folder / "contents").read_text()))
        paths = {label: folder / f"{label}.npy" for label in checksums}
        if any(_checksum(path) != checksums[label] for label, path in paths.items()):
            return {}
        return {label: np.load(path, mmap_mode="r") for label, path in paths.items()}
    except (OSError, ValueError, TypeError, EOFError):
        return {}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while part := file.read(2**20):
            checksum = zlib.crc32(part, checksum)
    return checksum
