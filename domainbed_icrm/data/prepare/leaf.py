"""FEMNIST from LEAF's own output, whose `train` and `test` folders hold the same writers."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from domainbed_icrm.data.femnist import CLASSES, ROLES, read_leaf
from domainbed_icrm.data.generated import Made, write_generated
from domainbed_icrm.errors import UserError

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
