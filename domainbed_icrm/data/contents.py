"""Telling examples apart by what they hold, whatever their names."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from tqdm import tqdm

from domainbed_icrm.data.environment import Environment
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.hashing import fingerprint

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
    keys = np.empty(len(rows), np.int64)
    count = max(1, 2**18 // max(1, rows[:1].size))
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
    keys = _file_keys([os.path.abspath(p) for own in files for p in own or ()])  # noqa: PTH100
    return np.split(keys, np.cumsum([len(env) for env in environments[:-1]]))


def _file_keys(paths: Sequence[str]) -> np.ndarray:
    """Each file is read once, and again after any of them changes."""
    from domainbed_icrm.data.cache import cached_arrays  # Data in memory needs neither.
    from domainbed_icrm.data.folders import stamp

    def build() -> dict[str, np.ndarray]:
        shown = tqdm(paths, "Reading files", delay=5, disable=None, leave=False)
        digests = b"".join(hashlib.sha256(_read(path)).digest()[:8] for path in shown)
        return {"keys": np.frombuffer(digests, ">i8").astype(np.int64), "stamps": stamps}

    stamps = np.array(list(map(stamp, paths)))
    found = cached_arrays(
        "contents", paths, build, lambda old: np.array_equal(old["stamps"], stamps)
    )
    return np.array(found["keys"])


def _read(path: str | Path, n_bytes: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs more than the read)
            return file.read(n_bytes)
    except OSError as error:
        raise UserError(f"Cannot read the image {path}: {error.strerror}.") from error


def sample_of_files(paths: Sequence[str] | np.ndarray, root: Path = Path()) -> list[str]:
    positions = np.linspace(0, len(paths) - 1, min(SAMPLED_FILES, len(paths)), dtype=int)
    starts = (_read(root / os.fsdecode(paths[at]), SAMPLED_BYTES) for at in positions)
    return [fingerprint(np.frombuffer(start, np.uint8)) for start in starts]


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
