"""The folder in which `prepare --generate` stores a variant of a dataset."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from domainbed_icrm.data.base import fingerprint
from domainbed_icrm.data.cache import cached_arrays, file_stamps
from domainbed_icrm.data.pictures import MappedRows
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import Role

FORMAT = 1
ABOUT, IMAGES, LABELS = "generated.json", "images.uint8", "labels.npy"


class Made(NamedTuple):
    role: Role
    name: str
    #: uint8 [n, ...]
    images: np.ndarray
    labels: np.ndarray


class Stored(NamedTuple):
    role: Role
    name: str
    rows: MappedRows
    labels: np.ndarray


@dataclass(frozen=True)
class Generated:
    environments: list[Stored]
    classes: list[str]
    fingerprint: str


def write_about(folder: Path, about: Mapping[str, Any]) -> None:
    (folder / ABOUT).write_text(json.dumps({"format": FORMAT, **about}, indent=1))


def read_about(folder: Path) -> dict[str, Any]:
    try:
        about = json.loads((folder / ABOUT).read_bytes())
        version = about["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder / ABOUT, error) from error
    if version != FORMAT:
        raise UserError(
            f"{folder} is in format {version}, and this version reads format {FORMAT}. "
            "Upgrade domainbed-icrm."
        )
    return dict(about)


def write_generated(
    folder: Path, environments: Iterable[Made], classes: Sequence[str], **how: Any
) -> None:
    """Holds one environment in memory at a time. `how` is kept for the record."""
    pixels, listed, labels = hashlib.sha256(), [], []
    with (folder / IMAGES).open("wb") as file:
        for made in environments:
            raw = made.images.tobytes()
            file.write(raw)
            pixels.update(raw)
            listed.append([made.role, made.name, list(made.images.shape)])
            labels.append(made.labels)
    all_labels = np.concatenate(labels).astype("<i8")
    np.save(folder / LABELS, all_labels)
    about = {"classes": list(classes), "environments": listed, "sha256": pixels.hexdigest()}
    write_about(folder, how | about)


def read_generated(folder: Path) -> Generated:
    about, path = read_about(folder), folder.resolve() / IMAGES
    labels = load_array(folder / LABELS)
    environments, row, offset = [], 0, 0
    try:
        for role, name, shape in about["environments"]:
            rows = MappedRows(path, offset, tuple(shape))
            environments.append(Stored(role, name, rows, labels[row : row + shape[0]]))
            row, offset = row + shape[0], offset + math.prod(shape)
        digest = fingerprint(about["environments"], about["classes"], about["sha256"], labels)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise _damaged(folder / ABOUT, error) from error
    if labels.shape != (row,):
        raise _damaged(folder / LABELS, f"expected {row:,} labels, found {labels.shape}")
    if (size := path.stat().st_size if path.is_file() else 0) != offset:
        raise _damaged(path, f"expected {offset:,} bytes, found {size:,}")
    found = cached_arrays("sha256", file_stamps([path]), lambda: {"digest": _sha256(path)})
    if found["digest"].tobytes().hex() != about["sha256"]:
        raise _damaged(path, "its SHA-256 has changed")
    return Generated(environments, about["classes"], digest)


def _sha256(path: Path) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(np.memmap(path, np.uint8, "r").data).digest(), np.uint8)


def load_array(path: Path) -> np.memmap:
    """A `.npy` file, memory-mapped."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"{path} is truncated or not a .npy array ({error}). Restore it, or move its folder "
            "away and run `domainbed-icrm prepare` again."
        ) from error


def _damaged(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is damaged ({cause}). Move its folder away and run "
        "`domainbed-icrm prepare` with --generate again."
    )
