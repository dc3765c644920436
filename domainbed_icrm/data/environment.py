"""An environment: labelled examples that load by index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.data.preprocessing import Preprocessing
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import Role

#: The subject of the warning, by which a job that diverges finds its cause.
NON_FINITE = "inputs that are not finite"

#: Rows on any device, and `load`'s seeds -> inputs. Environments with equal ones load together.
Finish = Callable[[Tensor, np.ndarray | None], Tensor]


@dataclass(frozen=True)
class Table:
    """An environment's `load` in two halves, of which the second can run on a device."""

    read: Callable[[np.ndarray], np.ndarray]
    finish: Finish


@dataclass(frozen=True)
class Converting:
    convert: Callable[[Tensor], Tensor]

    def __call__(self, rows: Tensor, seeds: np.ndarray | None) -> Tensor:
        return self.convert(rows)


class Environment(ABC):
    """Also a torch dataset of (x, y), as DomainBed expects.

    `role` is None where `--test_envs` decides it. An environment that is not `in_memory` is
    pickled to the worker processes, so it should hold paths rather than open files.
    """

    in_memory = True
    #: True if the examples are in natural order: context is then what came before.
    ordered = False
    #: The indices of each split, where the data comes with splits inside a domain.
    official: Mapping[Role, np.ndarray] = {}

    def __init__(self, name: str, role: Role | None, labels: np.ndarray) -> None:
        self.name = name
        self.role = role
        given = np.asarray(labels)
        if given.dtype.kind == "f" and not (np.isfinite(given) & (given == given.round())).all():
            raise UserError(f"The environment {name} has labels that are not whole numbers.")
        self.labels = given.astype(np.int64)

    @abstractmethod
    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """Inputs [len(indices), *input_shape].

        Training passes one seed per example for its augmentation; evaluation passes none. The
        result depends on the arguments alone, and no global random state changes.
        """

    def stored(self, indices: np.ndarray) -> np.ndarray:
        """The examples in their cheapest form, for checks that read a whole `in_memory` one."""
        return self.load(indices).numpy()

    def table(self) -> Table | None:
        """With one, the examples can live on a GPU. It must give what `load` gives."""
        return None

    def files(self) -> list[str] | None:
        """Each example's file, if it has one."""
        return None

    def original(self) -> "Environment":
        """The one whose examples these are, before a backbone's reading of them."""
        return self

    def work_on(self, device: torch.device | None, workers: int) -> None:
        """Tells one that computes its inputs what it may use."""
        return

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

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return self.rows[indices] if type(self) is ArrayEnvironment else super().stored(indices)

    def table(self) -> Table | None:
        normalizes = getattr(self.convert, "__func__", None) is Preprocessing.normalize
        runs_anywhere = normalizes or self.convert in (Tensor.float, Tensor.contiguous)
        plain = type(self) is ArrayEnvironment and runs_anywhere
        return Table(self.rows.__getitem__, Converting(self.convert)) if plain else None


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
        x = torch.stack(items)
        if x.is_floating_point() and not x.sum().isfinite():
            row = int(x.flatten(1).isfinite().all(1).byte().argmin())
            notices.warn(non_finite(self, int(indices[row])), about=NON_FINITE)
        return x


def non_finite(env: Environment, index: int) -> str:
    return (
        f"Example {index} of the environment {env.name} holds NaN or infinity. "
        "Fill in or remove such values."
    )
