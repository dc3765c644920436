"""Tiny ImageNet under 90 corruptions and severities (Hendrycks and Dietterich 2019)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.folders import Scan, missing_data
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.errors import listing
from domainbed_icrm.reading.images.dataset import FileDataset, Listing, Members
from domainbed_icrm.sources.archives import DRIVE, Archive
from domainbed_icrm.sources.clean_images import read_tiny
from domainbed_icrm.sources.corrupted_sets import REMADE, TINY_SPLIT, Corrupted, CorruptedSet, make
from domainbed_icrm.sources.recipe import Ingredient, PrepareOptions, Recipe, Variant

N_CLASSES = 200
TRAIN_FOLDER, GENERATED = "Tiny-ImageNet-C-new", "Tiny-ImageNet-C-generated"
#: Where ARM's code and ICRM's code keep the test set.
TEST_FOLDERS = ("Tiny-ImageNet-C", f"{TRAIN_FOLDER}/test")

_TRAIN = Archive(
    "Tiny-ImageNet-C-new.tar.gz",
    f"{DRIVE}13hd39InVa5WqPUpuoJtl9kSSwyDFyFNc",
    (TRAIN_FOLDER,),
    ("train/gaussian_noise/1", "val/speckle_noise/1"),
    aliases=("tinyimagenet-c.zip",),
)
_TEST = Archive(
    "Tiny-ImageNet-C.tar",
    "https://zenodo.org/record/2536630/files/Tiny-ImageNet-C.tar",
    TEST_FOLDERS,
    ("impulse_noise/1", "fog/1"),
)
_CLEAN = Archive(
    "tiny-imagenet-200.zip",
    "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    ("tiny-imagenet-200",),
    ("wnids.txt", "train", "val/val_annotations.txt"),
    "md5:90528d7ca1a48142e341f4ef8d21d0de",
)


def _make(folder: Path, options: PrepareOptions, clean: Path) -> None:
    make(folder, options.examples, read_tiny(clean), TinyImageNetC.missing(options.data_dir), 2000)


class TinyImageNetC(CorruptedSet):
    RECIPE = Recipe(
        (_TRAIN, _TEST),
        Variant(GENERATED, (Ingredient.of("Tiny ImageNet", _CLEAN),), _make, REMADE),
    )
    SPLIT = TINY_SPLIT
    ENVIRONMENTS = tuple(env.name for env in SPLIT)

    @staticmethod
    def published(
        data_dir: Path, environments: Sequence[Corrupted], pipeline: Pipeline
    ) -> EnvironmentDataset:
        test = next((name for name in TEST_FOLDERS if (data_dir / name).is_dir()), TEST_FOLDERS[0])
        folders = {env: _folder(data_dir, env, test) for env in environments}
        key = "TinyImageNetC", list(folders.values())
        return FileDataset(data_dir, lambda scan: _list(scan, folders), pipeline, key)


def _folder(data_dir: Path, env: Corrupted, test: str) -> str:
    top = test if env.role == "test" else f"{TRAIN_FOLDER}/{env.role}"
    folder = f"{top}/{env.corruption}/{env.severity}"
    if not (data_dir / folder).is_dir():
        raise missing_data("TinyImageNetC", data_dir, f"{folder}/<wnid>/<image>")
    return folder


def _list(scan: Scan, folders: Mapping[Corrupted, str]) -> Listing:
    found = {env: scan.classes(folder) for env, folder in folders.items()}
    # One list for all: the classes that most environments of some role have. The published frost
    # folder is reported to hold all of ImageNet's 1,000.
    per_role = Counter(env.role for env in found)
    votes = Counter((env.role, wnid) for env, images in found.items() for wnid in images)
    classes = sorted({wnid for (role, wnid), n in votes.items() if 2 * n > per_role[role]})
    if len(classes) != N_CLASSES:
        scan.notes.append(f"Found {len(classes)} classes; the published data has {N_CLASSES}.")
    members: Members = {}
    for env, images in found.items():
        members[env.role, env.name] = [
            (path, label) for label, wnid in enumerate(classes) for path in images.get(wnid, ())
        ]
        if extra := sorted(images.keys() - set(classes)):
            scan.notes.append(f"Left out of {folders[env]}, as other classes: {listing(extra)}.")
    return Listing(members, classes)
