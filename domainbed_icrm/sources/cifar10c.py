"""CIFAR-10 under 95 corruptions and severities (Hendrycks and Dietterich 2019)."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.cache import Arrays, cached_arrays, file_stamps
from domainbed_icrm.data.folders import missing_data
from domainbed_icrm.data.pictures import MappedEnvironment, MappedRows, Pipeline
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.sources.archives import DRIVE, Archive
from domainbed_icrm.sources.clean_images import CIFAR_CLASSES, read_cifar
from domainbed_icrm.sources.corrupted_sets import (
    CIFAR_SPLIT,
    REMADE,
    SEVERITIES,
    Corrupted,
    CorruptedSet,
    make,
)
from domainbed_icrm.sources.recipe import Ingredient, PrepareOptions, Recipe, Variant, load_array

SHAPE = (32, 32, 3)
TRAIN_FOLDER, TEST_FOLDER, GENERATED = "CIFAR-10-C-new", "CIFAR-10-C", "CIFAR-10-C-generated"

_TRAIN = Archive(
    "CIFAR-10-C-new.tar.gz",
    f"{DRIVE}1blM7LHGR62-dVJjNAScsJMlzeiQS9DX1",
    (TRAIN_FOLDER,),
    ("train/gaussian_noise.npy", "val/speckle_noise.npy"),
)
_TEST = Archive(
    "CIFAR-10-C.tar",
    "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
    (TEST_FOLDER,),
    ("labels.npy", "fog.npy"),
    "sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
)
_CLEAN = Archive(
    "cifar-10-python.tar.gz",
    "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
    ("cifar-10-batches-py",),
    ("data_batch_1", "test_batch"),
    "md5:c58f30108f718f92721af3b95e74349a",
)


def _make(folder: Path, options: PrepareOptions, clean: Path) -> None:
    make(folder, options.examples, read_cifar(clean), CIFAR10C.missing(options.data_dir), 1000)


class CIFAR10C(CorruptedSet):
    RECIPE = Recipe(
        (_TRAIN, _TEST), Variant(GENERATED, (Ingredient.of("CIFAR-10", _CLEAN),), _make, REMADE)
    )
    SPLIT = CIFAR_SPLIT
    ENVIRONMENTS = tuple(env.name for env in SPLIT)

    @staticmethod
    def published(
        data_dir: Path, environments: Sequence[Corrupted], pipeline: Pipeline
    ) -> EnvironmentDataset:
        found = [_environment(data_dir, env, pipeline) for env in environments]

        def hash_pixels() -> Arrays:
            digests = [fingerprint(env.rows.read(slice(None))) for env in found]
            return {"digests": np.array(digests, "S")}

        stamps = file_stamps(env.rows.path for env in found)
        pixels = cached_arrays("cifar10c", stamps, hash_pixels)["digests"]
        digest = fingerprint(pixels, *(env.labels for env in found))
        shape, preprocessing = pipeline.input_shape, pipeline.preprocessing
        return EnvironmentDataset(found, shape, CIFAR_CLASSES, digest, preprocessing)


def _environment(data_dir: Path, env: Corrupted, pipeline: Pipeline) -> MappedEnvironment:
    folder = Path(TEST_FOLDER) if env.role == "test" else Path(TRAIN_FOLDER, env.role)
    names = (env.corruption, "labels" if env.role == "test" else f"{env.corruption}_labels")
    files = [folder / f"{name}.npy" for name in names]
    for file in files:
        if not (data_dir / file).is_file():
            raise missing_data("CIFAR10C", data_dir, file)
    images_path, labels_path = (data_dir.resolve() / file for file in files)
    images, labels = load_array(images_path), load_array(labels_path)
    if (
        images.shape[1:] != SHAPE
        or images.dtype != np.uint8
        or not images.flags.c_contiguous
        or len(images) % len(SEVERITIES)
    ):
        raise UserError(
            f"{images_path}: expected five equal blocks of uint8 images [n, 32, 32, 3] in C order, "
            f"found {images.dtype} {list(images.shape)}."
        )
    if labels.shape != (len(images),) or not np.isin(labels, np.arange(len(CIFAR_CLASSES))).all():
        raise UserError(
            f"{labels_path}: expected {len(images):,} labels from 0 to 9, found {labels.dtype} "
            f"{list(labels.shape)} with the values {np.unique(labels)[:12].tolist()}."
        )
    count = len(images) // len(SEVERITIES)
    start = (env.severity - 1) * count
    rows = MappedRows(images_path, images.offset + start * math.prod(SHAPE), (count, *SHAPE))
    return MappedEnvironment(env.name, env.role, labels[start : start + count], pipeline, rows)
