"""What CIFAR10C and TinyImageNetC share: their split, their making, and which parts are read."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import EnvironmentDataset, data_folder
from domainbed_icrm.data.folders import prepare_command
from domainbed_icrm.data.loading import in_batches
from domainbed_icrm.data.pictures import MappedEnvironment, Pipeline
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.hashing import fingerprint, seed_hash
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.clean_images import Clean, Pool
from domainbed_icrm.sources.corruptions import corrupt, frost_photographs
from domainbed_icrm.sources.recipe import Made, Recipe, read_generated, write_generated

SEVERITIES = (1, 2, 3, 4, 5)
_TRAIN = (
    *("gaussian_noise", "shot_noise", "defocus_blur", "glass_blur", "zoom_blur"),
    *("snow", "brightness", "contrast", "pixelate"),
)
_AT_ALL_SEVERITIES: dict[Role, tuple[str, ...]] = {
    "train": _TRAIN,
    "val": ("speckle_noise", "gaussian_blur", "saturate"),
    "test": ("impulse_noise", "motion_blur", "fog", "elastic_transform"),
}


class Corrupted(NamedTuple):
    role: Role
    corruption: str
    severity: int

    @property
    def name(self) -> str:
        return f"{self.corruption}-{self.severity}"


def _split(divided: str, also_trained: tuple[str, ...] = ()) -> tuple[Corrupted, ...]:
    """The split of Zhang et al. (2021). `divided` and JPEG give severities to all three roles."""
    own: Mapping[Role, Mapping[str, tuple[int, ...]]] = {
        "train": dict.fromkeys(also_trained, SEVERITIES)
        | {divided: (1, 2, 3), "jpeg_compression": (1, 2, 3)},
        "val": {divided: (4,), "jpeg_compression": (5,)},
        "test": {divided: (5,), "jpeg_compression": (4,)},
    }
    return tuple(
        Corrupted(role, corruption, severity)
        for role, shared in _AT_ALL_SEVERITIES.items()
        for corruption, severities in {**dict.fromkeys(shared, SEVERITIES), **own[role]}.items()
        for severity in severities
    )


CIFAR_SPLIT = _split("spatter", also_trained=("frost",))
TINY_SPLIT = _split("frost")


#: The variants: all made by the published recipe, and the same with the published test set.
REMADE, REMADE_TRAINING = "remade", "remade_training"


class CorruptedSet(EnvironmentDataset):
    """The published set if it is whole; or the generated, with any published test set; or that."""

    #: Its archives are the published training set and test set.
    RECIPE: ClassVar[Recipe]
    SPLIT: ClassVar[Sequence[Corrupted]]

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        name, variant = type(self).__name__, self.RECIPE.variant
        assert variant
        data_dir, pipeline = data_folder(root, name), Pipeline.of(hparams)
        has_training, has_tests = (
            any((data_dir / place).is_dir() for place in archive.places)
            for archive in self.RECIPE.archives
        )
        tests, generated = (
            [env for env in self.SPLIT if env.role == "test"],
            data_dir / variant.folder,
        )
        if generated.is_dir() and not (has_training and has_tests):
            found = _open_generated(generated, pipeline)
            if found.variant == REMADE and (has_tests or found[-1].role != "test"):
                found = _joined(found, self.published(data_dir, tests, pipeline), generated)
        elif has_tests and not has_training:
            found = self.published(data_dir, tests, pipeline)
            found.untrainable = (
                f"{data_dir} has only the test set of {name}. Get the rest with "
                f"{prepare_command(name, data_dir)} (with --generate, to make it)."
            )
        else:
            found = self.published(data_dir, self.SPLIT, pipeline)
        vars(self).update(vars(found))

    @staticmethod
    def published(
        data_dir: Path, environments: Sequence[Corrupted], pipeline: Pipeline
    ) -> EnvironmentDataset:
        raise NotImplementedError

    @classmethod
    def missing(cls, data_dir: Path) -> list[Corrupted]:
        """The environments that `prepare --generate` has to make."""
        has_tests = cls.RECIPE.archives[1].is_in(data_dir)
        return [env for env in cls.SPLIT if env.role != "test" or not has_tests]


def _open_generated(folder: Path, pipeline: Pipeline) -> EnvironmentDataset:
    stored = read_generated(folder)
    environments = [
        MappedEnvironment(env.name, env.role, env.labels, pipeline, env.rows)
        for env in stored.environments
    ]
    shape, digest = pipeline.input_shape, stored.fingerprint
    dataset = EnvironmentDataset(
        environments, shape, stored.classes, digest, pipeline.preprocessing, stored.variant
    )
    if stored.variant != REMADE:
        dataset.notes = [
            "These corruptions have the severities for 224 pixels, and are far stronger than the "
            "published ones. `prepare --generate` in another folder follows the published recipe."
        ]
    return dataset


def _joined(
    generated: EnvironmentDataset, tests: EnvironmentDataset, folder: Path
) -> EnvironmentDataset:
    if generated.class_names != tests.class_names:
        raise UserError(
            f"{folder} has other classes than the published test set beside it. "
            "Generate it from the whole clean set, or keep the two in different folders."
        )
    return EnvironmentDataset(
        [env for env in generated.datasets if env.role != "test"] + tests.datasets,
        tests.input_shape,
        tests.class_names,
        fingerprint(generated.fingerprint, tests.fingerprint),
        tests.preprocessing,
        REMADE_TRAINING,
    )


SEED = 0
#: The share of the clean training images that only validation environments draw from.
VALIDATION_SHARE = 0.2
#: Images that are corrupted together, from one seed, whichever core does it.
IMAGES_PER_TASK = 100


def make(
    folder: Path, examples: int | None, clean: Clean, split: Sequence[Corrupted], usual_size: int
) -> None:
    """A training or validation environment has `usual_size` images, as in the published set."""
    frost_photographs(0.2)  # If they are missing, that is said before any work.
    rng = np.random.RandomState(SEED)
    n_train, n_test = len(clean.train.labels), len(clean.test.labels)
    val, train = np.split(rng.permutation(n_train), [int(n_train * VALIDATION_SHARE)])
    if not len(val) or not n_test:
        raise UserError(
            f"Found {n_train} clean training and {n_test} test images; at least 5 and 1 are needed."
        )
    test = rng.permutation(n_test)[:examples]
    size = min(usual_size, examples or usual_size)

    def environments(parallel: Parallel) -> Iterator[Made]:
        for env in tqdm(split, "Corrupting", unit=" environments", disable=None):
            if env.role == "test":
                pool, rows = clean.test, test
            else:
                pool, rows = (
                    clean.train,
                    rng.permutation(val if env.role == "val" else train)[:size],
                )
            parts = in_batches(rows, IMAGES_PER_TASK)
            images = parallel(delayed(_corrupted)(pool, part, env) for part in parts)
            yield Made(env.role, env.name, np.concatenate(images), pool.labels[rows])

    # NumPy, SciPy and Pillow release the interpreter while they work.
    with Parallel(n_jobs=-1, prefer="threads") as parallel:
        made = environments(parallel)
        write_generated(folder, made, clean.classes, variant=REMADE, seed=SEED, examples=examples)


def _corrupted(pool: Pool, rows: np.ndarray, env: Corrupted) -> np.ndarray:
    rng = np.random.default_rng(seed_hash(SEED, env.name, int(rows[0])))
    images = np.stack([pool.image(row) for row in rows.tolist()])
    return corrupt(images, env.corruption, env.severity, rng)
