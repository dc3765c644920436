"""An environment: labelled examples that load by index."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.records import Role


class Environment(ABC):
    """Also a torch dataset of (x, y), as DomainBed expects.

    `role` is None where `--test_envs` decides it. An environment that is not `in_memory` is
    pickled to the worker processes, so it should hold paths rather than open files.
    """

    in_memory = True
    #: True if the examples are in natural order: context is then what came before.
    ordered = False

    def __init__(self, name: str, role: Role | None, labels: np.ndarray) -> None:
        self.name = name
        self.role = role
        self.labels = np.array(labels, dtype=np.int64)

    @abstractmethod
    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """Inputs [len(indices), *input_shape].

        Training passes one seed per example for its augmentation; evaluation passes none. The
        result depends on the arguments alone, and no global random state changes.
        """

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = int(self.labels[index])
        return self.load(np.array([index]))[0], label


class ArrayEnvironment(Environment):
    """Rows of an array, which may be memory-mapped; `convert` turns a batch of them into inputs."""

    def __init__(
        self,
        name: str,
        role: Role | None,
        rows: np.ndarray,
        labels: np.ndarray,
        convert: Callable[[Tensor], Tensor] = Tensor.float,
    ) -> None:
        super().__init__(name, role, labels)
        self.rows = np.asarray(rows)  # Still mapped, without the cost of indexing a `memmap`.
        self.convert = convert

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return self.convert(torch.from_numpy(self.rows[indices]))


class ItemEnvironment(Environment):
    """Examples that load one at a time, such as image files."""

    in_memory = False

    @abstractmethod
    def item(self, index: int, augment: bool) -> Tensor:
        """One input. It may draw from torch's global generator, which `load` seeds and restores."""

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        items = []
        with torch.random.fork_rng(devices=[]):
            for index, seed in zip(indices, indices if seeds is None else seeds, strict=True):
                torch.default_generator.manual_seed(int(seed))
                items.append(self.item(int(index), augment=seeds is not None))
        return torch.stack(items)
