"""What CIFAR10C and TinyImageNetC share: their environments, and making them from clean images."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.folders import Scan
from domainbed_icrm.data.pictures import MappedEnvironment, Pipeline, open_image
from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.reading.csv_files import read_text, rows
from domainbed_icrm.runtime.hashing import seed_hash
from domainbed_icrm.sources.recipe import Made, read_generated, write_generated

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


def init_generated(dataset: EnvironmentDataset, folder: Path, pipeline: Pipeline) -> None:
    """Make `dataset` the variant that `prepare --generate` left in `folder`."""
    stored = read_generated(folder)
    EnvironmentDataset.__init__(
        dataset,
        [
            MappedEnvironment(e.name, e.role, e.labels, pipeline, e.rows)
            for e in stored.environments
        ],
        pipeline.input_shape,
        stored.classes,
        stored.fingerprint,
        pipeline.preprocessing,
        variant="generated",
    )


CIFAR_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
TINY_SIZE = (64, 64)


@dataclass(frozen=True)
class Pool:
    labels: np.ndarray
    #: An index -> uint8 [height, width, 3]
    image: Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Clean:
    train: Pool
    test: Pool
    classes: Sequence[str]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10 is published as pickles, which could otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in (
            "_codecs.encode",
            "numpy._core.multiarray._reconstruct",
            "numpy._core.numeric._frombuffer",
            "numpy.dtype",
            "numpy.ndarray",
        ):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        core = np.ndarray(0).__reduce__()[0].__module__.rpartition(".")[0]  # This numpy's name.
        return super().find_class(module.replace("numpy._core", core), name)


def read_cifar(folder: Path) -> Clean:
    def pool(paths: list[Path]) -> Pool:
        images, labels = (np.concatenate(p) for p in zip(*map(_cifar_batch, paths), strict=True))
        return Pool(labels, images.__getitem__)

    train = pool(sorted(folder.glob("data_batch_[1-5]")))
    return Clean(train, pool([folder / "test_batch"]), CIFAR_CLASSES)


def _cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = _ArraysOnly(file, encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in loaded.items()}
        labels = np.array(batch["labels"], np.int64)
        images = batch["data"].reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        if images.dtype != np.uint8 or not 0 <= labels.min() <= labels.max() <= 9:
            raise ValueError("it needs uint8 pixels and labels from 0 to 9")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is truncated or not a CIFAR-10 batch: {error}.") from error
    return images, labels


def read_tiny(folder: Path) -> Clean:
    """Labels follow `wnids.txt`. The test set has no labels, so the validation set stands in."""
    classes = sorted(set(read_text(folder / "wnids.txt").split()))
    label_of = {wnid: label for label, wnid in enumerate(classes)}
    scan = Scan(folder)
    train = [
        (path, label)
        for wnid, label in label_of.items()
        for place in (f"train/{wnid}", f"train/{wnid}/images")
        if (folder / place).is_dir()
        for path in scan.entries(place)[1]
    ]
    annotations = folder / "val" / "val_annotations.txt"
    wnid_of = {c[0]: c[1] for _, c in rows(annotations, read_text(annotations), "\t") if c[1:]}
    test = []
    for path in scan.entries("val/images")[1]:
        if (label := label_of.get(wnid_of.get(Path(path).name, ""), -1)) < 0:
            raise UserError(f"{annotations} gives {path} no class of wnids.txt. Restore both.")
        test.append((path, label))

    def pool(files: list[tuple[str, int]]) -> Pool:
        def image(index: int) -> np.ndarray:
            return np.asarray(open_image(folder / files[index][0]).resize(TINY_SIZE))

        return Pool(np.array([label for _, label in files], np.int64), image)

    return Clean(pool(train), pool(test), classes)


SEED = 0
#: The share of the clean training images that only validation environments draw from.
VALIDATION_SHARE = 0.2
#: These take a seed of their own; the others draw from numpy's global generator.
OWN_GENERATOR = ("glass_blur", "impulse_noise")


def make_cifar(folder: Path, examples: int | None, clean: Path) -> None:
    _make(folder, examples, read_cifar(clean), CIFAR_SPLIT, published_size=1000)


def make_tiny(folder: Path, examples: int | None, clean: Path) -> None:
    _make(folder, examples, read_tiny(clean), TINY_SPLIT, published_size=2000)


def _make(
    folder: Path,
    examples: int | None,
    clean: Clean,
    split: Sequence[Corrupted],
    published_size: int,
) -> None:
    library = import_extra("imagecorruptions", "corruptions")
    rng = np.random.RandomState(SEED)
    n_train, n_test = len(clean.train.labels), len(clean.test.labels)
    val, train = np.split(rng.permutation(n_train), [int(n_train * VALIDATION_SHARE)])
    if not len(val) or not n_test:
        raise UserError(
            f"Found {n_train} clean training and {n_test} test images; at least 5 and 1 are needed."
        )
    test = rng.permutation(n_test)[:examples]
    size = min(published_size, examples or published_size)

    def environments() -> Iterator[Made]:
        for env in tqdm(split, "Corrupting", unit=" environments", disable=None):
            pool = clean.test if env.role == "test" else clean.train
            own = {"train": train, "val": val}.get(env.role)
            rows = test if own is None else rng.permutation(own)[:size]
            images = [corrupt(library, pool.image(row), env, row) for row in rows.tolist()]
            yield Made(env.role, env.name, np.stack(images), pool.labels[rows])

    made_with = f"imagecorruptions-imaug {version('imagecorruptions-imaug')}"
    write_generated(
        folder, environments(), clean.classes, seed=SEED, examples=examples, made_with=made_with
    )


def corrupt(library: Any, image: np.ndarray, env: Corrupted, row: int) -> np.ndarray:
    """The same for the same arguments, and leaves the global generator as it was."""
    seed = seed_hash(SEED, env.name, row)
    own = {"seed": seed} if env.corruption in OWN_GENERATOR else {}
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        return library.corrupt(np.ascontiguousarray(image), env.severity, env.corruption, **own)
    finally:
        np.random.set_state(state)  # noqa: NPY002
