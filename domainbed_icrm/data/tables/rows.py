"""Datasets with a row for each example: tables, arrays and texts."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.core.hashing import fingerprint
from domainbed_icrm.core.records import Role
from domainbed_icrm.data import leaks, texts
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.contents import row_keys
from domainbed_icrm.data.environment import ArrayEnvironment, Environment
from domainbed_icrm.data.readers import Pixels, Reader, Scaling
from domainbed_icrm.data.tables.cells import Cells, is_listed, numbers
from domainbed_icrm.data.tables.columns import Columns
from domainbed_icrm.data.tables.groups import Groups
from domainbed_icrm.errors import UserError, listing

if TYPE_CHECKING:
    from domainbed_icrm.data.tables.reading import Given

#: The environments, and the shape of an input.
Read = tuple[Sequence[Environment], tuple[int, ...]]


class RowDataset(EnvironmentDataset, ABC):
    #: What it holds, in words, and the readers that it can take.
    holds: str
    takes: tuple[type, ...]
    #: The columns that it was read from.
    given: "Given"
    #: Positions in the user's table, if some of its rows were left out.
    kept_rows: np.ndarray | None = None

    def __init__(self, groups: Groups, raw: Any, reader: Reader | None, *contents: object) -> None:
        self.groups, self.raw, self.contents = groups, raw, contents
        self._read(reader, fingerprint(*groups.contents(), *contents))

    def read_as(self, readers: Sequence[Reader]) -> EnvironmentDataset:
        """A model without a reader of its own gets the values as they were given."""
        kinds = (Columns, Scaling, Pixels, texts.Tokens)
        reader = readers[0] if readers and isinstance(readers[0], kinds) else None
        if not isinstance(reader, self.takes):
            raise UserError(f"The data holds {self.holds}, which the model was not trained on.")
        dataset = copy.copy(self)
        if self.readers != [reader] * bool(reader):
            with notices.collecting() as dataset.notes:
                dataset._read(reader, self.fingerprint)
            for new, old in zip(dataset.datasets, self.datasets, strict=True):
                new.role = old.role
        return dataset

    def through(
        self, function: Callable[[Any], np.ndarray], columns: Any, beside: Reader | None = None
    ) -> "RowDataset":
        """With what `function` makes of the raw rows as its inputs. It may want other `columns`.

        What the reader `beside` makes of them follows.
        """
        raw, dataset = self.raw, copy.copy(self)
        if isinstance(raw, np.ndarray):
            raw = raw.reshape(len(raw), -1)
        elif isinstance(self, TableRows) and not (len(columns) and self.first_reader.named):
            raw = raw[self.offered].to_numpy()
        elif missing := [name for name in columns if name not in raw]:
            raise UserError(f"The data lacks the columns {listing(missing)}.")
        environments, dataset.input_shape = self._of_inputs(function(raw))
        for new, old in zip(
            environments, (self.read_as([beside]) if beside else self).datasets, strict=True
        ):
            new.role, new.ordered, new.labels = old.role, old.ordered, old.labels
            if beside and isinstance(new, ArrayEnvironment):
                new.rows = np.hstack([new.rows, old.load(np.arange(len(old))).flatten(1)])
                dataset.input_shape = new.rows.shape[1:]
        dataset.datasets, dataset.readers = list(environments), []
        return dataset

    def fingerprint_with(self, roles: Mapping[str, Role], fixed: bool) -> str | None:
        """What it would be with the domains in the order of `roles`, and with those if `fixed`."""
        rows = {name: own for name, _, own in self.groups.members}
        if rows.keys() != roles.keys():
            return None
        members = [(name, role if fixed else None, rows[name]) for name, role in roles.items()]
        return fingerprint(*replace(self.groups, members=members).contents(), *self.contents)

    def _read(self, reader: Reader | None, digest: str) -> None:
        self.keys = None
        environments, shape = self._environments(reader)
        for env in environments:
            env.ordered = self.groups.ordered
        self.readers = [reader] if reader else []
        EnvironmentDataset.__init__(self, environments, shape, self.groups.task, digest)

    @abstractmethod
    def _environments(self, reader: Any) -> Read: ...

    def _of_inputs(self, inputs: np.ndarray) -> Read:
        return [
            ArrayEnvironment(name, role, inputs[rows], self.groups.labels[rows])
            for name, role, rows in self.groups.members
        ], inputs.shape[1:]

    def _by_environment(self, values: np.ndarray) -> list[np.ndarray]:
        return [values[rows] for *_, rows in self.groups.members]


class ArrayRows(RowDataset):
    """Signals and images."""

    holds, takes = "arrays", (Scaling, Pixels, type(None))

    def __init__(
        self, groups: Groups, x: np.ndarray, reader: Scaling | None, *more: object
    ) -> None:
        super().__init__(groups, x, reader, x.shape, x, *more)

    def _environments(self, reader: Any) -> Read:
        return self._of_inputs(reader(self.raw, "data").numpy() if reader else self.raw)


class TableRows(RowDataset):
    """`frame` has every column that a model might ask for, and `offered` names the features."""

    holds, takes = "a table", (Columns, type(None))
    #: Reads a file again, with the columns that it is given as text.
    reopen: Callable[[set[str]], pd.DataFrame] | None = None

    def __init__(
        self,
        groups: Groups,
        frame: pd.DataFrame,
        offered: list[str],
        source: str,
        reader: Columns,
        cells: Cells,
        contents: Sequence[object],
    ) -> None:
        self.offered, self.source, self.first_reader = offered, source, reader
        self._cells: Cells | None = cells
        super().__init__(groups, frame, reader, *contents)

    def _environments(self, reader: Any) -> Read:
        cells, self._cells = self._cells, None  # The first reader's were at hand.
        if reader is None:
            return self._as_given()
        cells = cells or self._cells_for(reader)
        values = reader.values(cells, self.source)
        keys = row_keys(values)
        self.keys = self._by_environment(keys)
        self.by_chance = self._by_environment(leaks.by_chance(keys, self.groups.labels, values))
        self.feature_names = list(reader.columns) if reader.named else None
        return self._of_inputs(reader.inputs(values, self.source))

    def _cells_for(self, reader: Columns) -> Cells:
        """For a model's reader, which may not know this data's codes for a missing value."""
        frame = self.reopen(reader.categorical) if self.reopen and reader.categorical else self.raw
        own = self.first_reader
        if reader.finds_missing or not own.finds_missing:
            frame = frame.copy(deep=False)
            for name, about in own.columns.items():
                if "missing" in about and name not in reader.categorical:
                    values = numbers(frame[name], self.source)
                    frame[name] = np.where(is_listed(values, about["missing"]), np.nan, values)
        if own.named and reader.named:
            return reader.cells(frame, self.source)
        return reader.cells(frame[self.offered].to_numpy(), self.source)

    def _as_given(self) -> Read:
        values = Cells.of(self.raw[self.offered], (), self.source).values.astype(np.float32, "C")
        if (gaps := np.isnan(values).any(1)).any():
            raise UserError(
                f"{self.source} has gaps, first in row {self.raw.index[gaps.argmax()]}, and this "
                "model was not trained on a table, so nothing says how to fill them."
            )
        self.by_chance = None
        return self._of_inputs(values)


class TextRows(RowDataset):
    holds, takes = "texts", (texts.Tokens,)

    def __init__(self, groups: Groups, raw: list[str], tokens: texts.Tokens) -> None:
        digests = texts.digests(raw)
        super().__init__(groups, raw, tokens, digests)
        # Many people write "Great product!".
        phrases = [bool(re.fullmatch(r"\D{0,24}", text)) and text.count(" ") < 3 for text in raw]
        self.by_chance = self._by_environment(np.array(phrases))

    def _environments(self, reader: Any) -> Read:
        raw, labels = self.raw, self.groups.labels
        return [
            texts.TextEnvironment(name, role, [raw[row] for row in rows], labels[rows], reader)
            for name, role, rows in self.groups.members
        ], (reader.max_tokens,)
