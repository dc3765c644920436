"""FEMNIST: handwritten characters, with one environment per writer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_icrm.data.base import EnvironmentDataset, data_folder, fingerprint
from domainbed_icrm.data.cache import Arrays, cached_arrays, file_stamps
from domainbed_icrm.data.environment import ArrayEnvironment
from domainbed_icrm.data.layout import found_near, prepare_command
from domainbed_icrm.data.preprocessing import greyscale
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import Role
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.generated import read_generated
from domainbed_icrm.sources.prepare.archives import Archive
from domainbed_icrm.sources.prepare.download import DRIVE
from domainbed_icrm.sources.prepare.leaf import CLASSES, ROLES, read_leaf, split_by_writer
from domainbed_icrm.sources.prepare.recipe import Ingredient, Recipe, Variant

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
            self._init_from_leaf(data_dir / FROM_LEAF)
            return
        shards = _find_shards(data_dir)
        stamps = file_stamps(path for paths in shards.values() for path in paths)
        arrays = cached_arrays("femnist", stamps, lambda: _parse(shards))
        ends = np.cumsum(arrays["counts"])
        environments = [
            ArrayEnvironment(
                str(writer),
                ROLES[role],
                arrays["images"][end - count : end],
                arrays["labels"][end - count : end],
                PREPROCESSING.normalize,
            )
            for writer, role, count, end in zip(
                arrays["writers"], arrays["roles"], arrays["counts"], ends, strict=True
            )
        ]
        digest = str(arrays["fingerprint"][0])
        super().__init__(environments, (1, 28, 28), CLASSES, digest, PREPROCESSING)

    def _init_from_leaf(self, folder: Path) -> None:
        stored = read_generated(folder)
        environments = [
            ArrayEnvironment(
                env.name, env.role, env.rows.read(slice(None)), env.labels, PREPROCESSING.normalize
            )
            for env in stored.environments
        ]
        digest = stored.fingerprint
        super().__init__(environments, (1, 28, 28), CLASSES, digest, PREPROCESSING, "leaf")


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
