"""Arrays that are computed once and then memory-mapped."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from filelock import FileLock

from domainbed_icrm.data.base import fingerprint
from domainbed_icrm.files import atomic_write, cache_root, write_error, write_text

FORMAT = 1

Arrays = Mapping[str, np.ndarray]


def file_stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """A cache key that changes when any of the files or folders does."""
    stats = ((path, path.stat()) for path in paths)
    return [(str(path.resolve()), stat.st_size, stat.st_mtime_ns) for path, stat in stats]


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
        write_text(folder / "contents", "\n".join(arrays))
        return _read(folder)


def _read(folder: Path) -> Arrays:
    """Empty if the entry is missing or damaged, so that it is built again."""
    try:
        labels = (folder / "contents").read_text().splitlines()
        return {label: np.load(folder / f"{label}.npy", mmap_mode="r") for label in labels}
    except (OSError, ValueError, EOFError):
        return {}
