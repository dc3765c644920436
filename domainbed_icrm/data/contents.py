"""Telling examples apart by what they hold, whatever their names."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from domainbed_icrm.data.base import fingerprint
from domainbed_icrm.data.cache import Arrays, cached_arrays
from domainbed_icrm.data.environment import Environment
from domainbed_icrm.data.pictures import MappedEnvironment
from domainbed_icrm.data.scan import stamp
from domainbed_icrm.errors import UserError

EXAMPLES_AT_ONCE = 1024
PROBE_BYTES = 2**12
#: A fingerprint reads the start of this many files, evenly spread, at every run.
SAMPLED_FILES = 64
SAMPLED_BYTES = 2**18


def in_chunks(env: Environment) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices and stored examples, of an environment that is in memory or mapped."""
    for start in range(0, len(env), EXAMPLES_AT_ONCE):
        indices = np.arange(start, min(start + EXAMPLES_AT_ONCE, len(env)))
        yield indices, env.stored(indices)


def first_non_finite(env: Environment) -> int | None:
    """Of an environment in memory. The others are checked as they load."""
    if env.in_memory and env.stored(np.arange(1)).dtype.kind == "f":
        for indices, x in in_chunks(env):
            if not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
                return int(indices[finite.argmin()])
    return None


def content_keys(environments: Sequence[Environment]) -> list[np.ndarray] | None:
    """A number for each example, equal for equal bytes. None if they cannot be got at."""
    if all(env.in_memory or isinstance(env, MappedEnvironment) for env in environments):
        return [
            np.array([hash(row.tobytes()) for _, rows in in_chunks(env) for row in rows])
            for env in environments
        ]
    files = [env.files() for env in environments]
    if None in files:
        return None
    paths = [path for part in files for path in part or ()]
    folders = sorted({path.rpartition(os.sep)[0] for path in paths})
    key = (paths, list(map(stamp, folders)), sample_of_files(paths))
    keys = cached_arrays("contents", key, lambda: _file_keys(paths))["keys"]
    return np.split(np.asarray(keys), np.cumsum([len(env) for env in environments[:-1]]))


def _file_keys(paths: Sequence[str]) -> Arrays:
    """A file is opened only if another has its size, and read whole only if their middles agree."""
    sizes = np.array([stamp(path)[1] for path in paths], np.int64)
    keys = sizes.copy()
    for whole in (False, True):
        _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
        alike = np.flatnonzero((counts[group] > 1) & (sizes > PROBE_BYTES * whole)).tolist()
        for i in tqdm(alike, "Comparing files", delay=5, disable=None, leave=False):
            size = int(sizes[i])
            keys[i] = _key_of_middle(paths[i], size, size if whole else min(size, PROBE_BYTES))
    return {"keys": keys}


def _key_of_middle(path: str, size: int, length: int) -> int:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs more than the read)
            file.seek((size - length) // 2)
            digest = hashlib.sha256(b"%d " % size + file.read(length)).digest()
    except OSError as error:
        raise UserError(f"Cannot read the image {path}: {error.strerror}.") from error
    return int.from_bytes(digest[:8], "big", signed=True)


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
