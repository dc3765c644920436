"""Datasets with a row for each example: tables, arrays and texts."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from domainbed_icrm.data import columns, texts
from domainbed_icrm.data.base import EnvironmentDataset, fingerprint
from domainbed_icrm.data.environment import ArrayEnvironment, Environment
from domainbed_icrm.data.readers import Reader, Scaling
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import ROLES, Role

#: Where more of the rows repeat within their own domain, an equal row elsewhere is no leak.
USUAL_REPEATS = 0.1


@dataclass(frozen=True)
class Groups:
    """Which rows make each environment."""

    labels: np.ndarray
    classes: list[str]
    members: list[tuple[str, Role | None, np.ndarray]]
    ordered: bool = False

    @staticmethod
    def of(
        labels: tuple[np.ndarray, list[str]],
        domains: tuple[np.ndarray, list[str]],
        roles: np.ndarray | None,
        order: np.ndarray | None,
    ) -> "Groups":
        """From each row's class and domain (with their names), place in `ROLES`, and rank."""
        places, names = domains
        rows = np.arange(len(places))
        if order is not None:  # Rows are often sorted by class, so a tie must not follow them.
            rows = np.random.RandomState(0).permutation(len(order))
            rows = rows[np.argsort(order[rows], kind="stable")]
        groups = places if roles is None else roles * len(names) + places
        rows = rows[np.argsort(groups[rows], kind="stable")]
        members = [
            (names[places[own[0]]], None if roles is None else ROLES[roles[own[0]]], own)
            for own in np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
        ]
        return Groups(*labels, members, order is not None)

    def training(self, unseen: Collection[int]) -> np.ndarray:
        """The training environments' rows. Data with none is only scored, by a model's readers."""
        own = [
            rows
            for index, (_, role, rows) in enumerate(self.members)
            if role == "train" or (role is None and index not in unseen)
        ]
        return np.sort(np.concatenate(own)) if own else np.arange(len(self.labels))

    def contents(self) -> Iterator[object]:
        yield from (self.labels.astype("<i8"), self.classes, self.ordered)
        for name, role, rows in self.members:
            yield from (name, role, rows.astype("<i8"))


class RowDataset(EnvironmentDataset, ABC):
    #: What it holds, and the class of its reader.
    KIND: ClassVar[tuple[str, type]]

    def __init__(self, groups: Groups, raw: Any, reader: Reader | None, *contents: object) -> None:
        self.groups, self.raw = groups, raw
        self._read(reader, fingerprint(*groups.contents(), *contents))

    def read_as(self, readers: Sequence[Reader]) -> EnvironmentDataset:
        what, kind = self.KIND
        reader = readers[0] if readers and isinstance(readers[0], kind) else None
        if reader is None and kind is not Scaling:
            raise UserError(f"The data holds {what}, which the model was not trained on.")
        dataset = copy.copy(self)
        dataset._read(reader, self.fingerprint)
        for new, old in zip(dataset.datasets, self.datasets, strict=True):
            new.role = old.role
        return dataset

    def _read(self, reader: Reader | None, digest: str) -> None:
        environments, shape = self._environments(reader)
        for env in environments:
            env.ordered = self.groups.ordered
        self.readers = [reader] if reader else []
        EnvironmentDataset.__init__(self, environments, shape, self.groups.classes, digest)

    @abstractmethod
    def _environments(self, reader: Any) -> tuple[Sequence[Environment], tuple[int, ...]]:
        """And the shape of an input."""

    def _of_inputs(self, inputs: np.ndarray) -> tuple[Sequence[Environment], tuple[int, ...]]:
        return [
            ArrayEnvironment(name, role, inputs[rows], self.groups.labels[rows])
            for name, role, rows in self.groups.members
        ], inputs.shape[1:]


class ArrayRows(RowDataset):
    KIND = ("arrays", Scaling)

    def __init__(self, groups: Groups, x: np.ndarray, scaled_on: np.ndarray | None = None) -> None:
        reader = None if scaled_on is None else Scaling.fit(x[scaled_on])
        super().__init__(groups, x, reader, x.shape, x)

    def _environments(self, reader: Any) -> tuple[Sequence[Environment], tuple[int, ...]]:
        return self._of_inputs(reader(self.raw, "The data").numpy() if reader else self.raw)


class TableRows(RowDataset):
    KIND = ("a table", columns.Columns)

    def __init__(
        self,
        groups: Groups,
        frame: pd.DataFrame,
        categorical: Collection[str],
        source: str,
        unseen: Collection[int] = (),
    ) -> None:
        self.source = source
        reader = columns.Columns.fit(frame, groups.training(unseen), categorical, source)
        columns.warn_of_giveaways(frame, groups.labels, source)
        super().__init__(groups, frame, reader, *columns.contents(frame, reader))
        largest = max(self.datasets, key=len)
        sample = largest.stored(np.arange(min(len(largest), 10_000)))
        self.examples_differ = len(np.unique(sample, axis=0)) >= (1 - USUAL_REPEATS) * len(sample)

    def _environments(self, reader: Any) -> tuple[Sequence[Environment], tuple[int, ...]]:
        self.feature_names = list(reader.columns)
        return self._of_inputs(reader(self.raw, self.source).numpy())


class TextRows(RowDataset):
    KIND = ("texts", texts.Tokens)

    def __init__(self, groups: Groups, raw: list[str], tokens: texts.Tokens) -> None:
        super().__init__(groups, raw, tokens, texts.digests(raw))

    def _environments(self, reader: Any) -> tuple[Sequence[Environment], tuple[int, ...]]:
        raw, labels = self.raw, self.groups.labels
        return [
            texts.TextEnvironment(name, role, [raw[row] for row in rows], labels[rows], reader)
            for name, role, rows in self.groups.members
        ], (reader.max_tokens,)
