"""DomainBed's ColoredMNIST with the five test shifts of Table 4 in MAP's supplement."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import EnvironmentDataset, data_folder
from domainbed_icrm.data.environment import Environment, Table
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources import mnist
from domainbed_icrm.sources.mnist import read_mnist

LABEL_NOISE = 0.25
#: For each third of MNIST: its role, and how often colour agrees with the label.
THIRDS: tuple[tuple[Role, tuple[float, ...]], ...] = (
    ("train", (0.9,)),
    ("train", (0.8,)),
    ("test", (0.1, 0.3, 0.5, 0.7, 0.9)),
)


class ColoredDigits(Environment):
    """Each digit is drawn in one of two channels; the other stays black."""

    def __init__(
        self, name: str, role: Role, images: np.ndarray, labels: np.ndarray, colours: np.ndarray
    ) -> None:
        super().__init__(name, role, labels)
        self.images = images
        self.colours = colours.astype(np.int64)

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return _scaled(torch.from_numpy(self._coloured(indices)), seeds)

    def table(self) -> Table | None:
        return Table(self._coloured, _scaled) if type(self) is ColoredDigits else None

    def _coloured(self, indices: np.ndarray) -> np.ndarray:
        pixels = np.zeros((len(indices), 2, 28, 28), np.uint8)
        pixels[np.arange(len(indices)), self.colours[indices]] = self.images[indices]
        return pixels

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return self.images[indices]


def _scaled(pixels: Tensor, seeds: np.ndarray | None) -> Tensor:
    return pixels.float().div_(255)


class ColoredMNISTShift(EnvironmentDataset):
    """The test environments show the same digits with the same labels: only colours differ."""

    RECIPE = mnist.RECIPE
    ENVIRONMENTS = tuple(str(rate) for _, rates in THIRDS for rate in rates)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        name = "ColoredMNISTShift"
        parts = [read_mnist(data_folder(root, name), part, name) for part in ("train", "t10k")]
        images, digits = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        rng = np.random.RandomState(0)
        order = rng.permutation(len(digits))
        environments = []
        for third, (role, rates) in enumerate(THIRDS):
            rows = order[third :: len(THIRDS)]
            shown = images[rows]
            labels = (digits[rows] < 5) ^ (rng.rand(len(rows)) < LABEL_NOISE)
            environments += [
                ColoredDigits(str(rate), role, shown, labels, labels ^ (rng.rand(len(rows)) > rate))
                for rate in rates
            ]
        drawn = (array for env in environments for array in (env.labels, env.colours))
        super().__init__(environments, (2, 28, 28), ("5-9", "0-4"), fingerprint(images, *drawn))
