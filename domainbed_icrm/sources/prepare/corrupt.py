"""The corruption sets, made from clean images with `imagecorruptions-imaug`."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.seeding import seed_hash
from domainbed_icrm.sources.corruptions import CIFAR_SPLIT, TINY_SPLIT, Corrupted
from domainbed_icrm.sources.generated import Made, write_generated
from domainbed_icrm.sources.prepare.clean import Clean, read_cifar, read_tiny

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
