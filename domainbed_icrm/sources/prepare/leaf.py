"""LEAF's files, and FEMNIST from LEAF's own output, whose two folders hold the same writers."""

import json
import string
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from domainbed_icrm.errors import UserError
from domainbed_icrm.records import Role
from domainbed_icrm.sources.generated import Made, write_generated

CLASSES = string.digits + string.ascii_uppercase + string.ascii_lowercase
ROLES: tuple[Role, ...] = ("train", "val", "test")
SEED = 0
#: The published numbers of training, validation and test writers.
PROPORTIONS = (262, 50, 35)


def split_by_writer(folder: Path, examples: int | None, leaf: Path) -> None:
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
                kept = np.sort(rng.permutation(len(labels))[:examples])
                yield Made(role, writer, images[kept], labels[kept])

    write_generated(folder, environments(), CLASSES, seed=SEED, examples=examples)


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
