"""An environment: labelled examples that load by index. A split is a part of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.core.records import Role

if TYPE_CHECKING:
    from domainbed_icrm.data.pictures import Pipeline

#: The subject of the warning, by which a job that diverges finds its cause.
NON_FINITE = "inputs that are not finite"

#: Rows on any device, and `load`'s seeds -> inputs. Environments with equal ones load together.
Finish = Callable[[Tensor, np.ndarray | None], Tensor]


@dataclass(frozen=True)
class Table:
    """An environment's `load` in two halves, of which the second can run on a device."""

    read: Callable[[np.ndarray], np.ndarray]
    finish: Finish

    @cached_property
    def first_row(self) -> np.ndarray:
        return self.read(np.arange(1))[0]

    @cached_property
    def kind(self) -> Hashable:
        """Equal for tables whose rows can be stacked and finished together."""
        return self.finish, self.first_row.shape, self.first_row.dtype


@dataclass(frozen=True)
class Converting:
    convert: Callable[[Tensor], Tensor]

    def __call__(self, rows: Tensor, seeds: np.ndarray | None) -> Tensor:
        return self.convert(rows)


class Environment(ABC):
    """It is also a torch dataset of (x, y), as DomainBed expects.

    `role` is None where `--test_envs` decides it. An environment that is not `in_memory` is
    pickled to the worker processes, so it should hold paths rather than open files.
    """

    in_memory = True
    #: True if `stored` is cheap although it is not `in_memory`.
    is_mapped = False
    #: True if the examples are in natural order: context is then what came before.
    ordered = False
    #: The indices of each split, where the data comes with splits inside a domain.
    official: Mapping[Role, np.ndarray] = {}
    #: For pictures: what loads a batch of them from the cache, and finishes it on a device.
    pipeline: Pipeline | None = None

    def __init__(self, name: str, role: Role | None, labels: np.ndarray) -> None:
        self.name = name
        self.role = role
        given = np.asarray(labels)
        whole = given.dtype.kind != "f" or ((abs(given) < 2.0**53) & (given == given.round())).all()
        self.labels: np.ndarray = given.astype(np.int64 if whole else np.float32)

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
        """With a table, the examples can live on a GPU. It must give what `load` gives."""
        return None

    def files(self) -> list[str] | None:
        """Each example's file, if it has one."""
        return None

    def original(self) -> Environment:
        """The environment whose examples these are, before a backbone's reading of them."""
        return self

    def work_on(self, device: torch.device | None, workers: int) -> None:
        """Sets the device and the workers with which any features are computed."""
        return

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = self.labels[index].item()  # Its IndexError ends a loop over the examples.
        return self.load(np.array([index]))[0], label


class ArrayEnvironment(Environment):
    """Rows of a possibly memory-mapped array. `convert` makes inputs of them, on any device."""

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
        if type(self) is not ArrayEnvironment:  # A subclass may load in another way.
            return None
        return Table(self.rows.__getitem__, Converting(self.convert))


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


@dataclass(frozen=True, eq=False)
class Split:
    env: Environment
    #: "in", "out" or "uda", as in DomainBed's records.
    part: str
    indices: np.ndarray

    @staticmethod
    def whole(env: Environment) -> Split:
        return Split(env, "in", np.arange(len(env)))

    @property
    def labels(self) -> np.ndarray:
        return self.env.labels[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def divide(self, count: int, seed: int, part: str) -> tuple[Split, Split]:
        """`count` examples named `part`, and the rest: the division that DomainBed makes."""
        order = np.random.RandomState(seed).permutation(len(self))
        taken, rest = (self.indices[rows] for rows in np.split(order, [count]))
        if self.env.ordered:
            taken, rest = np.sort(taken), np.sort(rest)
        return Split(self.env, part, taken), replace(self, indices=rest)

    def divide_in_time(self, count: int, part: str, gap: int = 0) -> tuple[Split, Split]:
        """The last `count` examples named `part`, and those that end `gap` examples before them."""
        start = len(self) - count
        earlier = replace(self, indices=self.indices[: max(1, start - gap)])
        return Split(self.env, part, self.indices[start:]), earlier

    def sample(self, limit: int) -> Split:
        """A fixed sample of at most `limit` examples."""
        if self.env.ordered:
            return replace(self, indices=self.indices[:limit])
        return self if len(self) <= limit else self.divide(limit, 0, self.part)[0]


def official_parts(env: Environment, trains: bool) -> tuple[Split, Split | None]:
    """What is trained on or scored, and what is held out, by the splits that came with it.

    As in Dassl: a training domain validates on its `val` split, or else on its `test` split, and
    any other domain is scored on its `test` split, or else whole.
    """
    whole, own = np.arange(len(env)), env.official
    if not trains:
        return Split(env, "in", own.get("test", whole)), None
    kept = own.get("train", np.setdiff1d(whole, own.get("val", [])))
    held = np.setdiff1d(own.get("val", own.get("test", whole[:0])), kept)
    return Split(env, "in", kept), Split(env, "out", held) if len(held) else None


class Derived(Environment):
    """Another environment's examples, read in another way."""

    def __init__(self, source: Environment) -> None:
        super().__init__(source.name, source.role, source.labels)
        self.labels = source.labels  # Whole regression targets must stay floats.
        self.source, self.ordered, self.official = source, source.ordered, source.official

    def original(self) -> Environment:
        return self.source.original()
