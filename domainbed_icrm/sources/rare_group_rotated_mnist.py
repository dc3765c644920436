"""MNIST at 14 angles, the larger ones rare in training (Zhang et al. 2021)."""

from collections.abc import Sequence

import numpy as np

from domainbed_icrm.data.base import data_folder
from domainbed_icrm.records import Role
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources import mnist
from domainbed_icrm.sources.mnist import read_mnist
from domainbed_icrm.sources.rotated import RotatedDataset

ANGLES = range(0, 140, 10)
#: Training examples per angle, out of 54,000.
TRAIN_SIZES = [7560] * 3 + [2160] * 3 + [648] * 3 + [324] * 3 + [108] * 2


class RareGroupRotatedMNIST(RotatedDataset):
    """No digit is in two training environments; validation and test repeat theirs at each angle."""

    RECIPE = mnist.RECIPE
    ENVIRONMENTS = tuple(str(angle) for angle in ANGLES) * 3

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        name = "RareGroupRotatedMNIST"
        train_x, train_y = read_mnist(data_folder(root, name), "train", name)
        test_x, test_y = read_mnist(data_folder(root, name), "t10k", name)
        pool, val = np.split(
            np.random.RandomState(0).permutation(len(train_y)), [len(train_y) * 9 // 10]
        )
        ends = np.cumsum([max(1, size * len(pool) // 54_000) for size in TRAIN_SIZES])
        members: dict[tuple[Role, int], np.ndarray] = {
            ("train", angle): rows
            for angle, rows in zip(ANGLES, np.split(pool, ends), strict=False)
        }
        members |= {("val", angle): val for angle in ANGLES}
        members |= {("test", angle): len(train_y) + np.arange(len(test_y)) for angle in ANGLES}
        super().__init__(
            np.concatenate([train_x, test_x]), np.concatenate([train_y, test_y]), members
        )
