"""Datasets with a row for each example: tables, arrays and texts."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.core.records import Role
from domainbed_icrm.data import leaks, texts
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.contents import row_keys
from domainbed_icrm.data.environment import ArrayEnvironment, Environment
from domainbed_icrm.data.readers import Pixels, Reader, Scaling
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading import categories, screening
from domainbed_icrm.reading.cells import Cells
from domainbed_icrm.reading.columns import Columns
from domainbed_icrm.reading.features import KEEP, Table
from domainbed_icrm.reading.groups import Groups, RawData
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.settings import Hparams

#: The environments, and the shape of an input.
Read = tuple[Sequence[Environment], tuple[int, ...]]


class RowDataset(EnvironmentDataset, ABC):
    #: What it holds, in words, and the readers that it can take.
    holds: str
    takes: tuple[type, ...]
    #: The columns that it was read from.
    raw_data: RawData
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
        elif isinstance(self, TableRows) and not (len(columns) and self.table.raw.named):
            raw = raw[self.table.offered].to_numpy()
        elif missing := [name for name in columns if name not in raw]:
            raise UserError(f"The data lacks the columns {listing(missing)}.")
        environments, dataset.input_shape = self._of_inputs(function(raw))
        before = self.read_as([beside]) if beside else self
        for new, old in zip(environments, before.datasets, strict=True):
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
    holds, takes = "a table", (Columns, type(None))

    def __init__(self, table: Table, reader: Columns, cells: Cells | None = None) -> None:
        """`cells` are those that the reader has just been fitted on."""
        if cells is None:
            wanted = [name for name in reader.columns if name in table.frame]
            by_name = reader.named and table.raw.named
            table.frame = table.with_numbers(
                wanted if by_name else table.offered, reader.categorical
            )
        self.table, self.raw, self.reader = table, table.frame, reader
        self._cells: Cells | None = cells or self.cells_for(reader)
        _note_changes(table, reader, self._cells)
        super().__init__(table.groups, table.frame, reader, *_contents(self._cells, reader))

    def decisions(self) -> Hparams:
        """Options by which a part of these rows is read as the whole was.

        In a part, row numbers have gaps, and a code or a day above 12 may be absent.
        """
        reader, columns = self.reader, self.reader.columns
        return {
            "drop_columns": list(reader.left_out),
            "keep_columns": [name for name in columns if name in self.table.offered],
            "missing_values": {name: a["missing"] for name, a in columns.items() if "missing" in a},
            "date_order": reader.date_order or self.table.settings.date_order,
        }

    def _environments(self, reader: Any) -> Read:
        cells, self._cells = self._cells, None
        if reader is None:
            return self._as_given()
        values = reader.values(cells or self.cells_for(reader), self.table.source)
        keys = row_keys(values)
        self.keys = self._by_environment(keys)
        equal = leaks.by_chance(keys, self.groups.labels, self.groups.domains, values)
        self.by_chance = self._by_environment(equal)
        self.feature_names = list(reader.columns) if reader.named else None
        return self._of_inputs(reader.inputs(values, self.table.source))

    def cells_for(self, reader: Columns) -> Cells:
        """With NaN for the codes that the model has stored, or that the user has named."""
        table, x = self.table, self.raw
        if not (table.raw.named and reader.named):
            is_whole_array = not table.raw.named and reader.headings == list(table.raw.x.columns)  # type: ignore[union-attr]
            x = x[reader.headings if is_whole_array else table.offered].to_numpy()
        cells = reader.cells(x, table.source)
        for name, values in cells.columns():
            if name not in cells.levels:
                codes = reader.columns[name].get("missing", []) + (table.declared_codes(name) or [])
                values[screening.is_listed(values, codes)] = np.nan
        return cells

    def _as_given(self) -> Read:
        source = self.table.source
        values = Cells.of(self.raw[self.table.offered], (), {}, source).values
        if (gaps := np.isnan(values).any(1)).any():
            raise UserError(
                f"{source} has gaps, first in row {self.raw.index[gaps.argmax()]}, and this "
                "model was not trained on a table, so nothing says how to fill them."
            )
        self.by_chance = None
        return self._of_inputs(values.astype(np.float32, "C"))


def _note_changes(table: Table, reader: Columns, cells: Cells) -> None:
    for name, reason in reader.left_out.items():
        if name not in table.dropped and name not in reader.columns and name in table.frame:
            notices.caveat(
                f"The column {name!r} {reason}, so it is left out of the features. To use it, "
                f"name it in {KEEP}."
            )
    if table.settings.missing_values is not None:
        return
    found: dict[str, list[str]] = {"missing": [], "numbers, as training does not repeat them": []}
    marked, unmarked = found.values()
    for name, values in cells.columns():
        marked += [f"{code:.10g} in {name!r}" for code in reader.columns[name].get("missing", ())]
        if name not in cells.levels:
            unmarked += [f"{code:.10g} in {name!r}" for code in screening.missing_codes(values)]
    for reading, codes in found.items():
        if codes:
            notices.caveat(
                f"Read as {reading}: {listing(codes)}. missing_values lists the codes for a "
                "missing value, and [] means none."
            )


def _contents(cells: Cells, reader: Columns) -> Iterator[object]:
    """For a fingerprint, which neither the file's format nor the choice of test domains moves."""
    if not (reader.named or reader.headings or cells.levels):  # As for any other array.
        yield from (cells.values.shape, np.nan_to_num(cells.values, nan=np.inf).astype("<f4"))
        return
    for name, values in sorted(cells.columns(), key=lambda column: column[0]):
        yield name
        if name in cells.levels:
            spelt = categories.names(cells.levels[name], "by_value" in reader.columns[name])
            places, merged = pd.factorize(np.array(spelt, object), sort=True)
            yield from (places[values.astype(int)], list(merged))
        else:
            yield np.where(np.isnan(values), np.inf, values + 0.0).astype("<f4")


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
