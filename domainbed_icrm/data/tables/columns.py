"""A table's rows as vectors: standardised numbers, marks for gaps, and one-hot categories."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.data.readers import Reader, spread
from domainbed_icrm.data.tables.cells import (
    LARGE_CODE,
    USUAL_MISSING,
    Cells,
    category_names,
    category_places,
    is_listed,
    is_numeric,
)
from domainbed_icrm.errors import UserError, listing

MAX_CATEGORIES = 100
#: Rows times inputs: 8 GiB of them.
MAX_VALUES = 2**31
VALUES_AT_ONCE = 2**18
#: A large code is missing in any column where it lies this many deviations out.
FAR_OUT = 10


@dataclass
class Columns(Reader):
    #: heading -> {"mean", "std", "has_gaps", maybe "missing"} or {"categories"}
    columns: dict[str, dict[str, Any]]
    #: 1 merges the spellings of a number among categories, and puts x10 before x2.
    version: int = 1
    #: All the columns of an array, where some of them are no features.
    headings: list[str] | None = None
    #: False for an array, whose columns have only their positions.
    named: bool = True
    #: True if codes such as -9999 are missing also in columns where training had none.
    finds_missing: bool = False

    @staticmethod
    def statistics(
        cells: Cells, rows: np.ndarray, standardize: bool, version: int
    ) -> dict[str, dict[str, Any]]:
        """The value of `columns`, from the training `rows` alone."""
        return {
            name: _of_categories(values[rows], category_names(cells.levels[name], version))
            if name in cells.levels
            else _of_numbers(values[rows].astype(float), standardize)
            for name, values in cells.columns()
        }

    @cached_property
    def starts(self) -> dict[str, int]:
        """Each column's first input. They follow the names, so that order changes no result."""
        names = sorted(self.columns, key=str if self.version == 1 else _with_numbers_by_value)
        widths = [_width(self.columns[name]) for name in names]
        return dict(zip(names, np.cumsum([0, *widths[:-1]]).tolist(), strict=True))

    @cached_property
    def width(self) -> int:
        return sum(map(_width, self.columns.values()))

    @cached_property
    def categorical(self) -> set[str]:
        return {name for name, about in self.columns.items() if about.get("categories")}

    @property
    def measured(self) -> list[bool]:
        """Which inputs are numbers, not marks of a category or a gap."""
        return np.isin(np.arange(self.width), self._numbers[1]).tolist()

    def measures(self) -> dict[str, tuple[int, float, float]]:
        own = ((name, about) for name, about in self.columns.items() if "mean" in about)
        return {name: (self.starts[name], about["mean"], about["std"]) for name, about in own}

    def is_one(self, x: Any) -> bool:
        one_dict = isinstance(x, Mapping) and not any(map(np.ndim, x.values()))
        return one_dict or isinstance(x, pd.Series) or (np.ndim(x) == 1 and not _are_dicts(x))

    def __call__(self, x: Any, name: str) -> Tensor:
        values = self.values(self.cells(x, name), name)
        if not (self.named or self._numbers[2].any()) and np.isnan(values).any():
            raise UserError(
                f"{name} holds NaN, first in row {np.isnan(values).any(1).argmax()}, and the model "
                "was trained on an array without gaps. Fill them in."
            )
        return torch.from_numpy(self.inputs(values, name))

    def cells(self, x: Any, name: str) -> Cells:
        """Columns are found by name. An array has them in order."""
        is_plain = type(x) is np.ndarray and x.dtype.kind == "f" and not self._without_numbers
        if is_plain and x.shape[1:] == (len(self.columns),) and not np.isinf(x).any():
            # A frame would take as long to make as a small model takes to answer.
            return Cells(list(self.columns), x.astype("f4" if x.dtype == "f4" else float))
        frame = self._frame(x, name)
        if list(frame.columns) != list(self.columns):
            if missing := [heading for heading in self.columns if heading not in frame]:
                raise UserError(f"{name} lacks the columns {listing(missing)}.")
            if twice := self.columns.keys() & set(frame.columns[frame.columns.duplicated()]):
                raise UserError(f"{name} has two columns {min(twice)!r}.")
            frame = frame[list(self.columns)]
        return Cells.of(frame, self._without_numbers, name)

    def values(self, cells: Cells, name: str) -> np.ndarray:
        """Overwrites the cells: NaN for missing numbers, and the places of categories or -1."""
        for heading in self._coded:
            about, own = self.columns[heading], cells.values[:, self._places[heading]]
            if "missing" in about:
                own[is_listed(own, about["missing"])] = np.nan
            elif not about["categories"]:
                own[:] = -1
            else:
                texts, where = cells.levels[heading], f"{name}: the column {heading!r}"
                places = category_places(
                    texts, about["categories"], self.version, heading in cells.numeric, where
                )
                own[:] = places[own.astype(int)]
                if others := [repr(t[:40]) for t, at in zip(texts, places, strict=True) if at < 0]:
                    notices.caveat(
                        f"Values of {heading!r} that training lacks, or has too rarely, count as "
                        f"none of its categories: {listing(sorted(others), 3)}."
                    )
        return cells.values

    def inputs(self, values: np.ndarray, name: str) -> np.ndarray:
        if not self.width:
            raise UserError(f"{name} has no column of numbers, and none of categories that repeat.")
        if len(values) * self.width > MAX_VALUES:
            raise UserError(
                f"{name} makes {len(values):,} rows of {self.width:,} inputs, and the limit is "
                f"{MAX_VALUES:,} values. Use fewer rows or columns."
            )
        inputs = np.zeros((len(values), self.width), np.float32)
        places, starts, marked, mean, std = self._numbers
        count = max(1, VALUES_AT_ONCE // values.shape[1])
        for first in range(0, len(values), count):
            given, out = values[first : first + count, places], inputs[first : first + count]
            scaled = (given - mean) / std
            if self.finds_missing and (far := np.abs(scaled) > FAR_OUT).any():
                far[far] = is_listed(given[far], USUAL_MISSING)
                scaled[far & (np.abs(given) >= LARGE_CODE)] = np.nan
            gaps = np.isnan(scaled)
            with np.errstate(over="ignore"):
                out[:, starts] = np.where(gaps, 0, scaled)
            out[:, starts[marked] + 1] = gaps[:, marked]
            if not (finite := np.isfinite(out).all(1)).all():
                raise UserError(f"{name}, row {first + finite.argmin()}: a number is too large.")
        for heading in self.categorical:
            own = values[:, self._places[heading]].astype(int)
            inputs[own >= 0, self.starts[heading] + own[own >= 0]] = 1
        return inputs

    @property
    def codes(self) -> dict[str, dict[str, float]]:
        """The number that stands for each category in an export: itself, or else its place."""
        found = {}
        for heading in filter(self.categorical.__contains__, self.columns):
            names = self.columns[heading]["categories"]
            own = [name for name in names if re.fullmatch(r"|0|-?[1-9][0-9]{0,6}", name)]
            codes = [float(name or "nan") for name in own] if own == names else range(len(names))
            found[heading] = dict(zip(names, codes, strict=True))
        return found

    def traceable(self) -> Callable[[Tensor], Tensor]:
        places, starts, marked, mean, std = map(torch.from_numpy, self._numbers)
        listed = [about.get("missing", []) for about in self.columns.values() if "mean" in about]
        large = [code for code in USUAL_MISSING if abs(code) >= LARGE_CODE and self.finds_missing]
        missing = np.full((len(listed), len(large) + max([1, *map(len, listed)])), np.nan)
        for row, own, centre, scale in zip(missing, listed, *self._numbers[3:], strict=True):
            own = [*own, *(code for code in large if abs(code - centre) > FAR_OUT * scale)]
            row[: len(own)] = own
        categories = [
            (self._places[heading], self.starts[heading] + number, code)
            for heading, own in self.codes.items()
            for number, code in enumerate(own.values())
        ]
        sources, targets, codes = torch.tensor(categories, dtype=torch.float64).view(-1, 3).T
        order = torch.cat([starts, starts + 1, targets.long()]).argsort(stable=True)
        is_used = torch.cat([marked | True, marked, targets >= 0])
        order, gaps_of = order[is_used[order]], torch.from_numpy(missing).float()
        sources, codes = sources.long(), codes.float()

        def read(x: Tensor) -> Tensor:
            given = x[:, places]
            gaps = given.isnan() | (given[..., None] == gaps_of).any(-1)
            parts = [((given.double() - mean) / std).float().masked_fill(gaps, 0), gaps.float()]
            if categories:
                given = x[:, sources]
                parts.append(((given == codes) | (given.isnan() & codes.isnan())).float())
            return torch.cat(parts, 1)[:, order]

        return read

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.columns)}

    @cached_property
    def _without_numbers(self) -> set[str]:
        return {name for name, about in self.columns.items() if "categories" in about}

    @cached_property
    def _coded(self) -> list[str]:
        return [n for n, about in self.columns.items() if about.keys() & {"categories", "missing"}]

    @cached_property
    def _numbers(self) -> tuple[np.ndarray, ...]:
        """For each numeric column: place, first input, whether gaps are marked, mean and std."""
        own = {name: about for name, about in self.columns.items() if "mean" in about}
        places = (np.array([of[name] for name in own], int) for of in (self._places, self.starts))
        kinds = {"has_gaps": bool, "mean": float, "std": float}
        return *places, *(np.array([a[k] for a in own.values()], kinds[k]) for k in kinds)

    def _frame(self, x: Any, name: str) -> pd.DataFrame:
        try:
            has_names = isinstance(x, pd.DataFrame | Mapping) or _are_dicts(x)
            frame = as_frame(x.detach().cpu().double().numpy() if isinstance(x, Tensor) else x)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} must be a DataFrame, or an array of rows: {error}.") from error
        if has_names and (self.named or self.columns.keys() <= set(frame.columns)):
            return frame
        if not len(frame):
            return pd.DataFrame(np.empty((0, len(self.columns))), columns=list(self.columns))
        for headings in (self.headings or [], list(self.columns)):
            if len(headings) == frame.shape[1]:
                frame.columns = headings
                return frame
        wanted = f": {listing(self.columns)}" * self.named
        raise UserError(
            f"{name} has {frame.shape[1]:,} columns, but the model takes "
            f"{len(self.headings or self.columns):,}{wanted}."
        )


def as_frame(x: Any) -> pd.DataFrame:
    """With texts as headings, and with an index that has a name among the columns."""
    if isinstance(x, np.ndarray) and is_numeric(x.dtype) and x.dtype not in (np.float32, float):
        x = x.astype(float)  # pandas lacks float16, and the other order of bytes.
    frame = pd.DataFrame(x)
    if levels := [name for name in frame.index.names if name and name not in frame]:
        frame = frame.reset_index(levels)
    frame = frame.copy(deep=False)
    frame.columns = [str(heading).strip() for heading in frame.columns]
    return frame


def _are_dicts(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and isinstance(x[0], Mapping | pd.Series)


def _with_numbers_by_value(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def _width(about: Mapping[str, Any]) -> int:
    return len(about["categories"]) if "categories" in about else 1 + about["has_gaps"]


def _of_numbers(values: np.ndarray, standardize: bool) -> dict[str, Any]:
    known = values[~np.isnan(values)]
    if not len(known):
        return {"categories": []}
    mean, std = (known.mean(), spread(known.mean(), known.std())) if standardize else (0, 1)
    return {"mean": float(mean), "std": float(std), "has_gaps": len(known) < len(values)}


def _of_categories(values: np.ndarray, names: list[str]) -> dict[str, Any]:
    """One that training sees once could only be learnt by heart."""
    places, merged = pd.factorize(np.array(names, object), sort=True)
    counts = np.bincount(places[values.astype(int)], minlength=len(merged))
    kept = sorted(c for c in np.argsort(-counts, kind="stable")[:MAX_CATEGORIES] if counts[c] > 1)
    return {"categories": [merged[place] for place in kept]}
