"""A table's rows as vectors: standardised numbers and dates, marks for gaps, and categories."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading import categories
from domainbed_icrm.reading.cells import Cells
from domainbed_icrm.reading.frames import as_frame, as_pandas
from domainbed_icrm.reading.screening import is_listed

#: Rows times inputs: 8 GiB of them.
MAX_VALUES = 2**31
VALUES_AT_ONCE = 2**18
#: The squares of larger inputs would soon overflow single precision.
MAX_INPUT = 1e15

#: One input: its column's heading, a function of that column, and the function's parameters.
Input = tuple[str, Callable[..., Tensor], tuple[float, ...]]


@dataclass
class Columns(Reader):
    #: heading -> what training showed of it. docs/formats.md has the keys.
    columns: dict[str, dict[str, Any]]
    #: The headings in the order of their inputs. By default they are sorted.
    input_order: list[str] | None = None
    #: All the columns of an array, where some of them are no features.
    headings: list[str] | None = None
    #: False for an array, whose columns have only their positions.
    named: bool = True
    #: heading -> why it is no feature
    left_out: dict[str, str] = field(default_factory=dict)

    @cached_property
    def categorical(self) -> list[str]:
        return [name for name, about in self.columns.items() if "categories" in about]

    @cached_property
    def dated(self) -> dict[str, str | None]:
        return {name: a["date_order"] for name, a in self.columns.items() if "cycles" in a}

    @property
    def date_order(self) -> str | None:
        return next(filter(None, self.dated.values()), None)

    @property
    def measured(self) -> list[bool]:
        """Which inputs are measurements, not dates or marks of a category or a gap."""
        return [function is _standardised for _, function, _ in self._inputs]

    def measures(self) -> dict[str, tuple[int, float, float]]:
        return {
            heading: (position, *parameters)  # type: ignore[misc]
            for position, (heading, function, parameters) in enumerate(self._inputs)
            if function is _standardised
        }

    def is_one(self, x: Any) -> bool:
        one_dict = isinstance(x, Mapping) and not any(map(np.ndim, x.values()))
        return one_dict or isinstance(x, pd.Series) or (np.ndim(x) == 1 and not _are_dicts(x))

    def __call__(self, x: Any, name: str) -> Tensor:
        values = self.values(self.cells(x, name), name)
        takes_gaps = self.named or any(a.get("has_gaps") for a in self.columns.values())
        if not takes_gaps and np.isnan(values).any():
            raise UserError(
                f"{name} holds NaN, first in row {np.isnan(values).any(1).argmax()}, and the model "
                "was trained on an array without gaps. Fill them in."
            )
        return torch.from_numpy(self.inputs(values, name))

    def cells(self, x: Any, name: str) -> Cells:
        """Columns are found by name. An array has them in order."""
        is_plain = type(x) is np.ndarray and x.dtype.kind == "f" and not np.isinf(x).any()
        if (
            is_plain
            and x.shape[1:] == (len(self.columns),)
            and not (self.categorical or self.dated)
        ):
            # A frame would take as long to make as a small model takes to answer.
            return Cells(list(self.columns), x.astype(float))
        frame = self._frame(as_pandas(x), name)
        if list(frame.columns) != list(self.columns):
            if missing := [heading for heading in self.columns if heading not in frame]:
                raise UserError(f"{name} lacks the columns {listing(missing)}.")
            if twice := self.columns.keys() & set(frame.columns[frame.columns.duplicated()]):
                raise UserError(f"{name} has two columns {min(twice)!r}.")
            frame = frame[list(self.columns)]
        return Cells.of(frame, self.categorical, self.dated, name)

    def values(self, cells: Cells, name: str) -> np.ndarray:
        """Overwrites the cells: NaN for missing numbers, and the places of categories or -1."""
        for place, (heading, about) in enumerate(self.columns.items()):
            if "missing" in about:
                cells.values[is_listed(cells.values[:, place], about["missing"]), place] = np.nan
            elif "categories" in about:
                texts, where = cells.levels[heading], f"{name}: the column {heading!r}"
                places = categories.find(texts, about, heading in cells.numeric, where)
                cells.values[:, place] = places[cells.values[:, place].astype(int)]
                others = [repr(t[:40]) for t, at in zip(texts, places, strict=True) if at < 0]
                if others and about["categories"]:
                    notices.caveat(
                        f"Values of {heading!r} that training lacks, or has too rarely, count as "
                        f"none of its categories: {listing(sorted(others), 3)}."
                    )
        return cells.values

    def inputs(self, values: np.ndarray, name: str) -> np.ndarray:
        if not (width := len(self._inputs)):
            raise UserError(f"{name} has no column of numbers, and none of categories that repeat.")
        if len(values) * width > MAX_VALUES:
            raise UserError(
                f"{name} makes {len(values):,} rows of {width:,} inputs, and the limit is "
                f"{MAX_VALUES:,} values. Use fewer rows or columns."
            )
        inputs, count = np.empty((len(values), width), np.float32), max(1, VALUES_AT_ONCE // width)
        for first in range(0, len(values), count):
            rows = slice(first, first + count)
            inputs[rows] = self._encoder(torch.from_numpy(values[rows]).double())
        if inputs.size and not -MAX_INPUT < inputs.min() <= inputs.max() < MAX_INPUT:
            row, position = np.argwhere(np.abs(inputs) >= MAX_INPUT)[0]
            heading = self._inputs[position][0]
            value = values[row, list(self.columns).index(heading)]
            raise UserError(
                f"{name}, row {row}: the column {heading!r} holds {value:g}, which is too large."
            )
        return inputs

    @cached_property
    def codes(self) -> dict[str, dict[str, float]]:
        """The number that stands for each category in an export: itself, or else its place."""
        found = {}
        for heading in self.categorical:
            names = self.columns[heading]["categories"]
            are_whole = all(re.fullmatch(r"|0|-?[1-9][0-9]{0,14}", name) for name in names)
            found[heading] = {
                name: (int(name) if name else 0.5) if are_whole else place
                for place, name in enumerate(names)
            }
        return found

    def traceable(self) -> Callable[[Tensor], Tensor]:
        listed = [about.get("missing", []) for about in self.columns.values()]
        missing = torch.full((len(listed), max(1, *map(len, listed))), math.nan)
        for row, codes in zip(missing, listed, strict=True):
            row[: len(codes)] = torch.tensor(codes)
        exported = {heading: list(own.values()) for heading, own in self.codes.items()}
        gaps = [self.codes.get(heading, {}).get("", math.nan) for heading in self.columns]
        of_gaps = torch.tensor(gaps, dtype=torch.float64)
        encoder = Encoder(list(self.columns), list(self._describe(exported)))

        def read(x: Tensor) -> Tensor:
            is_code = (x.float()[..., None] == missing).any(-1)
            return encoder(torch.where(is_code | x.isnan(), of_gaps, x))

        return read

    @cached_property
    def _inputs(self) -> list[Input]:
        places = {name: range(len(self.columns[name]["categories"])) for name in self.categorical}
        return list(self._describe(places))

    @cached_property
    def _encoder(self) -> "Encoder":
        return Encoder(list(self.columns), self._inputs)

    def _describe(self, codes: Mapping[str, Sequence[float]]) -> Iterator[Input]:
        """Inputs follow the names, so that the order of a table's columns changes no result."""
        for heading in self.input_order or sorted(self.columns, key=_with_numbers_by_value):
            about = self.columns[heading]
            if "range" in about:
                yield heading, _elapsed, (about["mean"], about["std"], *about["range"])
            elif "mean" in about:
                yield heading, _standardised, (about["mean"], about["std"])
            if about.get("has_gaps"):
                yield heading, _equals, (math.nan,)
            for cycle in about.get("cycles", ()):
                yield from (
                    (heading, _wave, (math.tau / cycle, phase)) for phase in (0, math.pi / 2)
                )
            yield from ((heading, _equals, (code,)) for code in codes.get(heading, ()))

    def _frame(self, x: Any, name: str) -> pd.DataFrame:
        try:
            frame = as_frame(x)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} must be a DataFrame, or an array of rows: {error}.") from error
        has_names = isinstance(x, pd.DataFrame | Mapping) or _are_dicts(x)
        if has_names and (self.named or self.columns.keys() <= set(frame.columns)):
            return frame
        if not len(frame):
            return pd.DataFrame(np.empty((0, len(self.columns))), columns=list(self.columns))
        for headings in (self.headings or [], list(self.columns)):
            if len(headings) == frame.shape[1]:
                return frame.set_axis(headings, axis=1)
        wanted = f": {listing(self.columns)}" if self.named else ""
        raise UserError(
            f"{name} has {frame.shape[1]:,} columns, but the model takes "
            f"{len(self.headings or self.columns):,}{wanted}."
        )


class Encoder:
    """From float64 [rows, columns] to the inputs. The model and its export share it."""

    def __init__(self, headings: Sequence[str], inputs: Sequence[Input]) -> None:
        place = {heading: position for position, heading in enumerate(headings)}
        rows = defaultdict(list)
        for position, (heading, function, parameters) in enumerate(inputs):
            rows[function].append((position, place[heading], *parameters))
        tables = {f: torch.tensor(own, dtype=torch.float64).T for f, own in rows.items()}
        self.steps = [(f, own[1].long(), own[2:].unbind()) for f, own in tables.items()]
        self.order = torch.cat([own[0] for own in tables.values()]).argsort()

    def __call__(self, x: Tensor) -> Tensor:
        parts = [f(x[:, places], *parameters).float() for f, places, parameters in self.steps]
        return torch.cat(parts, 1)[:, self.order]


def _standardised(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return ((x - mean) / std).masked_fill(x.isnan(), 0)


def _elapsed(x: Tensor, mean: Tensor, std: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Held to the training range, since a trend says little about the time beyond it."""
    return _standardised(torch.where(x < first, first, torch.where(x > last, last, x)), mean, std)


def _wave(x: Tensor, frequency: Tensor, phase: Tensor) -> Tensor:
    """Rounded, so that every runtime's sine gives the same number, on which a tree may split."""
    return (((x * frequency + phase).sin() * 4096).round() / 4096).masked_fill(x.isnan(), 0)


def _equals(x: Tensor, code: Tensor) -> Tensor:
    return (x == code) | (x.isnan() & code.isnan())


def _are_dicts(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and isinstance(x[0], Mapping | pd.Series)


def _with_numbers_by_value(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name
