"""FEMNIST: handwritten characters, with one environment per writer."""

import json
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from domainbed_icrm.core.records import ROLES, Role
from domainbed_icrm.data.base import EnvironmentDataset, data_folder
from domainbed_icrm.data.cache import Arrays, cached_arrays, file_stamps
from domainbed_icrm.data.environment import ArrayEnvironment
from domainbed_icrm.data.folders import found_near, prepare_command
from domainbed_icrm.data.preprocessing import greyscale
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.archives import DRIVE, Archive
from domainbed_icrm.sources.recipe import (
    Ingredient,
    Made,
    PrepareOptions,
    Recipe,
    Variant,
    read_generated,
    write_generated,
)

CLASSES = string.digits + string.ascii_uppercase + string.ascii_lowercase
SEED = 0
#: The published numbers of training, validation and test writers.
PROPORTIONS = (262, 50, 35)


def split_by_writer(folder: Path, options: PrepareOptions, leaf: Path) -> None:
    parts = defaultdict(list)
    files = [path for role in ROLES for path in sorted(leaf.glob(f"{role}/[!.]*.json"))]
    for path in tqdm(files, "Reading", unit=" files", disable=None):
        for writer, images, labels in read_leaf(path):
            parts[writer].append((images, labels))
    if len(parts) < len(ROLES):
        raise UserError(f"{leaf} has {len(parts)} writers; three splits need at least 3.")
    rng = np.random.RandomState(SEED)
    shuffled = rng.permutation(sorted(parts))
    n_val, n_test = (max(1, round(len(parts) * n / sum(PROPORTIONS))) for n in PROPORTIONS[1:])
    groups = np.split(shuffled, [-n_val - n_test, -n_test])

    def environments() -> Iterator[Made]:
        for role, writers in zip(ROLES, groups, strict=True):
            for writer in sorted(writers.tolist()):
                images, labels = (np.concatenate(p) for p in zip(*parts.pop(writer), strict=True))
                kept = np.sort(rng.permutation(len(labels))[: options.examples])
                yield Made(role, writer, images[kept], labels[kept])

    write_generated(folder, environments(), CLASSES, seed=SEED, examples=options.examples)


def read_leaf(path: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each writer of a LEAF file: name, uint8 images [n, 1, 28, 28] on white, and labels."""
    try:
        leaf = json.loads(path.read_bytes())
        if not leaf["users"]:
            raise ValueError("it lists no writer")
        for name in leaf["users"]:
            x, y = (np.array(leaf["user_data"][name][key], np.float32) for key in "xy")
            if y.ndim != 1 or not len(y) or x.shape != (len(y), 784):
                raise ValueError(f"writer {name} has x of shape {x.shape} and y of {y.shape}")
            if not ((x >= 0) & (x <= 1)).all():
                raise ValueError(f"writer {name} has pixels outside 0 to 1")
            if not np.isin(y, np.arange(len(CLASSES))).all():
                raise ValueError(f"writer {name} has labels outside 0 to {len(CLASSES) - 1}")
            images = np.rint(x * 255).astype(np.uint8).reshape(-1, 1, 28, 28)
            yield str(name), images, y.astype(np.int64)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not FEMNIST in LEAF's format (rows of 784 pixels with labels): {cause}."
        ) from error


FOLDERS = ("femnist-data", "femnist")
FROM_LEAF = "femnist-leaf"
PREPROCESSING = greyscale(invert=True)

_PUBLISHED = Archive(
    "femnist-data.tar.gz",
    f"{DRIVE}1xvT13Sl3vJIsC2I7l7Mp8alHkqKQIXaa",
    FOLDERS,
    ("train/*.json", "val/*.json", "test/*.json"),
)
_LEAF = Ingredient(
    "LEAF's FEMNIST output",
    ("train/*.json", "test/*.json"),
    ("data/femnist/data", "femnist/data", "data", "femnist"),
)


class FEMNIST(EnvironmentDataset):
    RECIPE = Recipe((_PUBLISHED,), Variant(FROM_LEAF, (_LEAF,), split_by_writer))

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        data_dir = data_folder(root, "FEMNIST")
        published = any(any((data_dir / name).glob("val/*.json")) for name in FOLDERS)
        if not published and (data_dir / FROM_LEAF).is_dir():
            stored = read_generated(data_dir / FROM_LEAF)
            writers = [
                (e.name, e.role, e.rows.read(slice(None)), e.labels) for e in stored.environments
            ]
            digest, variant = stored.fingerprint, "leaf"
        else:
            shards = _find_shards(data_dir)
            stamps = file_stamps(path for paths in shards.values() for path in paths)
            arrays = cached_arrays("femnist", stamps, lambda: _parse(shards))
            starts, roles = np.cumsum(arrays["counts"])[:-1], [ROLES[n] for n in arrays["roles"]]
            images, labels = (np.split(arrays[key], starts) for key in ("images", "labels"))
            writers = list(zip(arrays["writers"].tolist(), roles, images, labels, strict=True))
            digest, variant = str(arrays["fingerprint"][0]), None
        environments = [ArrayEnvironment(*writer, PREPROCESSING.normalize) for writer in writers]
        super().__init__(environments, (1, 28, 28), CLASSES, digest, PREPROCESSING, variant)


def _find_shards(data_dir: Path) -> dict[Role, list[Path]]:
    folders = [data_dir / name for name in FOLDERS]
    for folder in folders:
        shards = {role: sorted(folder.glob(f"{role}/[!.]*.json")) for role in ROLES}
        if all(shards.values()):
            return shards
    found = found_near(next(filter(Path.is_dir, folders), data_dir))
    raise UserError(
        f"FEMNIST: expected {folders[0]}/{{train,val,test}}/*.json, found {found}. "
        f"Run: {prepare_command('FEMNIST', data_dir)} "
        "(with --generate --source FOLDER for LEAF's own output)"
    )


def _parse(shards: dict[Role, list[Path]]) -> Arrays:
    writers: dict[str, tuple[int, Path, np.ndarray, np.ndarray]] = {}
    for role, paths in shards.items():
        for path in paths:
            for name, images, labels in read_leaf(path):
                if name in writers:
                    raise UserError(
                        f"FEMNIST: the writer {name} is in both {writers[name][1]} and {path}. "
                        "Each writer must be in one file of one split."
                    )
                writers[name] = (ROLES.index(role), path, images, labels)
    names = sorted(writers, key=lambda name: (writers[name][0], name))
    arrays = {
        "writers": np.array(names),
        "roles": np.array([writers[name][0] for name in names], np.int64),
        "counts": np.array([len(writers[name][3]) for name in names], np.int64),
        "images": np.concatenate([writers[name][2] for name in names]),
        "labels": np.concatenate([writers[name][3] for name in names]),
    }
    return {**arrays, "fingerprint": np.array([fingerprint(*arrays.values())])}
