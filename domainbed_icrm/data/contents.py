"""Telling examples apart by what they hold, whatever their names."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from tqdm import tqdm

from domainbed_icrm.core.hashing import fingerprint
from domainbed_icrm.data.cache import cached_arrays
from domainbed_icrm.data.environment import Environment
from domainbed_icrm.data.folders import stamp
from domainbed_icrm.errors import UserError

EXAMPLES_AT_ONCE = 1024
#: A fingerprint reads the start of this many files, evenly spread, at every run.
SAMPLED_FILES = 64
SAMPLED_BYTES = 2**18


def in_chunks(env: Environment) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices and stored examples, of an environment that is in memory or mapped."""
    for start in range(0, len(env), EXAMPLES_AT_ONCE):
        indices = np.arange(start, min(start + EXAMPLES_AT_ONCE, len(env)))
        yield indices, env.stored(indices)


def first_non_finite(env: Environment) -> int | None:
    """Looks only at an environment in memory. The others are checked as they load."""
    if env.in_memory and env.stored(np.arange(1)).dtype.kind == "f":
        for indices, x in in_chunks(env):
            if not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
                return int(indices[finite.argmin()])
    return None


def row_keys(rows: np.ndarray) -> np.ndarray:
    """A number for each row, equal for equal values, in every process and on every machine."""
    keys, count = np.empty(len(rows), np.int64), max(1, 2**18 // max(1, rows[:1].size))
    for start in range(0, len(rows), count):
        part = rows[start : start + count].reshape(min(count, len(rows) - start), -1)
        if part.dtype.kind == "f":  # One precision, one zero and one NaN.
            with np.errstate(over="ignore"):
                part = np.where(np.isnan(part), np.nan, part + 0.0).astype("<f4")
        octets = np.ascontiguousarray(part).view(np.uint8)
        words = np.pad(octets, ((0, 0), (0, -octets.shape[1] % 4))).view("<u4")
        mixed = (words ^ (words >> 16)).astype(np.uint64)
        keys[start : start + count] = (mixed @ _weights(words.shape[1])).view(np.int64)
    return keys


def with_labels(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    whole = (labels + 0.0).view(np.int32) if labels.dtype == np.float32 else labels
    return row_keys(np.stack([keys, whole], 1))


@lru_cache(maxsize=2)
def _weights(count: int) -> np.ndarray:
    """A sum with random weights is a hash that NumPy can take of a million rows at once."""
    return np.frombuffer(hashlib.shake_128(b"rows").digest(8 * count), "<u8") | np.uint64(1)


def content_keys(environments: Sequence[Environment]) -> list[np.ndarray] | None:
    """A number for each example, equal for equal content. None if that cannot be got at."""
    if all(env.in_memory or env.is_mapped for env in environments):
        return [np.concatenate([row_keys(x) for _, x in in_chunks(env)]) for env in environments]
    files = [env.files() for env in environments]
    if None in files:
        return None
    paths = [os.path.abspath(path) for part in files for path in part or ()]  # noqa: PTH100
    stamps = np.array(list(map(stamp, paths)))
    keys = cached_arrays(
        "contents",
        paths,
        lambda: {"keys": _file_keys(paths), "stamps": stamps},
        lambda stored: np.array_equal(stored["stamps"], stamps),
    )["keys"]
    return np.split(np.array(keys), np.cumsum([len(env) for env in environments[:-1]]))


def _file_keys(paths: Sequence[str]) -> np.ndarray:
    keys = np.empty(len(paths), np.int64)
    for place, path in enumerate(tqdm(paths, "Reading files", delay=5, disable=None, leave=False)):
        try:
            with open(path, "rb") as file:  # noqa: PTH123 (a Path costs more than the read)
                digest = hashlib.sha256(file.read()).digest()
        except OSError as error:
            raise UserError(f"Cannot read the image {path}: {error.strerror}.") from error
        keys[place] = int.from_bytes(digest[:8], "big", signed=True)
    return keys


def sample_of_files(paths: Sequence[str] | np.ndarray, root: Path = Path()) -> list[str]:
    digests = []
    for position in np.linspace(0, len(paths) - 1, min(SAMPLED_FILES, len(paths)), dtype=int):
        path = root / os.fsdecode(paths[position])
        try:
            with path.open("rb") as file:
                digests.append(fingerprint(np.frombuffer(file.read(SAMPLED_BYTES), np.uint8)))
        except OSError as error:
            raise UserError(f"Cannot read the image {path}: {error.strerror}.") from error
    return digests


def content_digest(environments: Sequence[Environment]) -> str:
    """What a fingerprint of names and sizes lacks. It may depend on the job's seed."""
    parts: list[object] = []
    for env in environments:
        parts.append(env.labels)
        if files := env.files():
            parts += sample_of_files(sorted(files))
        elif env.in_memory:  # Rounded, since another processor may compute other last digits.
            sample = env.stored(np.linspace(0, len(env) - 1, SAMPLED_FILES, dtype=int))
            parts += [f"{moment(np.abs(sample), dtype=float):.3g}" for moment in (np.mean, np.std)]
    return fingerprint(*parts)
