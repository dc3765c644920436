"""What is computed once and kept on disk: arrays, and decoded pictures."""

import json
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from domainbed_icrm.data.folders import stamp
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.files import atomic_write, cache_root, write_error, write_text
from domainbed_icrm.runtime.hashing import checksum, fingerprint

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
    with path.open("rb") as file:
        return checksum(iter(lambda: file.read(2**20), b""))


PICTURES_FORMAT = 1
LIMIT_VARIABLE, DEFAULT_GB = "DOMAINBED_ICRM_PICTURES_GB", 10
#: Only what has lain unread for so long makes room for new pictures.
IDLE_SECONDS = 3600
#: A process looks at the whole cache again after writing so much, or after so long if it is full.
BYTES_PER_LOOK, SECONDS_PER_LOOK = 2**24, 60
#: The place of a picture's bytes; its rows, columns and channels; its own size; the checksum.
_ENTRY = struct.Struct("<Q6I")

_allowance, _full_until = 0, 0.0

Stamp = tuple[int, int, int]


class Decoded(NamedTuple):
    #: uint8 [rows, columns, channels]
    pixels: np.ndarray
    #: The height and width of the picture that it was made from.
    size: tuple[int, int]


class PictureCache:
    """One environment's decoded pictures: an index with a place for each, and a file of pixels.

    It takes no lock. A picture carries a checksum of itself and of its file's size and time, so
    one that is stale, half written or damaged is merely decoded again.
    """

    def __init__(self, key: object) -> None:
        self.limit = _limit()
        self.pixels = cache_root() / f"pictures-v{PICTURES_FORMAT}" / f"{fingerprint(key)}.pixels"
        self.index = self.pixels.with_suffix(".index")

    def read(self, indices: Sequence[int], stamps: Sequence[Stamp]) -> list[Decoded | None]:
        found: list[Decoded | None] = [None] * len(indices)
        if not self.limit:
            return found
        with (
            suppress(OSError),
            self.index.open("rb", 0) as index,
            self.pixels.open("rb", 0) as data,
        ):
            end = os.fstat(data.fileno()).st_size
            for place, (number, then) in enumerate(zip(indices, stamps, strict=True)):
                index.seek(number * _ENTRY.size)
                entry = index.read(_ENTRY.size).ljust(_ENTRY.size, b"\0")
                start, rows, columns, channels, height, width, crc = _ENTRY.unpack(entry)
                if 0 < (length := rows * columns * channels) <= end - start:
                    data.seek(start)
                    pixels = np.empty(length, np.uint8)
                    data.readinto(pixels.data)
                    decoded = Decoded(pixels.reshape(rows, columns, channels), (height, width))
                    found[place] = decoded if _picture_checksum(decoded, then) == crc else None
            os.utime(self.pixels)
        return found

    def write(self, number: int, stamp: Stamp, decoded: Decoded) -> None:
        """Unless there is no room, or it cannot be written: the job goes on without."""
        with suppress(OSError):
            if not _reserve(decoded.pixels.nbytes, self.pixels.parent, self.limit):
                return
            with self.pixels.open("ab", 0) as data:
                data.write(decoded.pixels.tobytes())
                start = max(0, data.tell() - decoded.pixels.nbytes)
            self.index.touch()
            with self.index.open("r+b", 0) as index:
                index.seek(number * _ENTRY.size)
                shapes = (*decoded.pixels.shape, *decoded.size)
                index.write(_ENTRY.pack(start, *shapes, _picture_checksum(decoded, stamp)))


def _picture_checksum(decoded: Decoded, stamp: Stamp) -> int:
    about = repr((stamp, decoded.pixels.shape, decoded.size)).encode()
    return checksum([about, np.ascontiguousarray(decoded.pixels).data])


def _limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_GB)
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 2**30)
    raise UserError(f"{LIMIT_VARIABLE} must be a number of GB, or 0 for no cache, not {text!r}.")


def _reserve(n_bytes: int, folder: Path, limit: int) -> bool:
    global _allowance, _full_until
    if _allowance < n_bytes and limit and time.monotonic() >= _full_until:
        _allowance = min(_room(folder, limit, n_bytes), max(n_bytes, BYTES_PER_LOOK))
        if _allowance < n_bytes:
            _full_until = time.monotonic() + SECONDS_PER_LOOK
    if not limit or _allowance < n_bytes:
        return False
    _allowance -= n_bytes
    return True


def _room(folder: Path, limit: int, wanted: int) -> int:
    """It never grows beyond the free space that it leaves."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for path in folder.glob("*.pixels"):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    used = sum(size for _, size, _ in entries)
    room = min(limit, (used + shutil.disk_usage(folder).free) // 2) - used
    for last_read, size, path in sorted(entries):
        if room < wanted and last_read < time.time() - IDLE_SECONDS:
            path.with_suffix(".index").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
            room += size
    return room
