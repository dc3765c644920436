"""A table's rows as vectors: standardised numbers, marks for gaps, and one-hot categories."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.data import cells
from domainbed_icrm.data.readers import Reader, spread
from domainbed_icrm.errors import UserError, listing

MAX_CATEGORIES = 100
#: Rows times inputs: 4 GiB of them.
MAX_VALUES = 2**30
_WITH_UNITS = re.compile(r"[-+]?[^\w\s]?\s?\d[\d.,'\s]*[^\w\s]?")


@dataclass
class Columns(Reader):
    #: heading -> {"mean", "std", "has_gaps"} or {"categories"}, in the table's order
    columns: dict[str, dict[str, Any]]

    @staticmethod
    def fit(
        frame: pd.DataFrame, rows: np.ndarray, categorical: Collection[str], source: str
    ) -> "Columns":
        """The whole column decides its kind, and only `rows` its statistics and categories."""
        columns = {}
        for name, column in frame.items():
            if name in categorical or not cells.holds_numbers(column):
                columns[name] = _of_categories(column, rows, source)
            else:
                columns[name] = _of_numbers(cells.numbers(column, source)[rows])
        return Columns(columns)

    @property
    def width(self) -> int:
        return sum(map(_width, self.columns.values()))

    @property
    def measured(self) -> list[bool]:
        """Which inputs are numbers, not marks of a category or a gap."""
        in_order = (about for _, about in sorted(self.columns.items()))
        return ["mean" in about and not i for about in in_order for i in range(_width(about))]

    def is_one(self, x: Any) -> bool:
        one_dict = isinstance(x, Mapping) and not any(map(np.ndim, x.values()))
        return one_dict or isinstance(x, pd.Series) or (np.ndim(x) == 1 and not _are_dicts(x))

    def __call__(self, x: Any, name: str) -> Tensor:
        frame = self._frame(x, name)
        if not self.width:
            raise UserError(f"{name} has no column of numbers, and none of categories that repeat.")
        if len(frame) * self.width > MAX_VALUES:
            raise UserError(
                f"{name} makes {len(frame):,} rows of {self.width:,} inputs, and the limit is "
                f"{MAX_VALUES:,} values. Use fewer rows or columns."
            )
        inputs, start = np.zeros((len(frame), self.width), np.float32), 0
        for heading, about in sorted(self.columns.items()):  # Their order changes no result.
            fill = _one_hot if "categories" in about else _standardised
            fill(inputs[:, start : start + _width(about)], frame[heading], about, name)
            start += _width(about)
        return torch.from_numpy(inputs)

    def _frame(self, x: Any, name: str) -> pd.DataFrame:
        """Columns are found by name. An array has them in order."""
        try:
            if not (isinstance(x, pd.DataFrame | Mapping) or _are_dicts(x)):
                rows = x.cpu().numpy() if isinstance(x, Tensor) else x
                return pd.DataFrame(rows, columns=list(self.columns))
            frame = pd.DataFrame(x).rename(columns=lambda heading: str(heading).strip())
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{name} must be a DataFrame, or rows of {listing(self.columns)}: {error}."
            ) from error
        if missing := [heading for heading in self.columns if heading not in frame]:
            raise UserError(f"{name} lacks the columns {listing(missing)}.")
        if twice := self.columns.keys() & set(frame.columns[frame.columns.duplicated()]):
            raise UserError(f"{name} has two columns {min(twice)!r}.")
        return frame


def contents(frame: pd.DataFrame, reader: Columns) -> Iterator[object]:
    """For a fingerprint, which neither the file's format nor the choice of test domains moves."""
    for name, about in sorted(reader.columns.items()):
        yield name
        if "categories" in about:
            yield from cells.categories(frame[name])
        else:
            values = cells.numbers(frame[name], "")
            yield np.where(np.isnan(values), np.inf, values + 0.0).astype("<f4")


def warn_of_giveaways(frame: pd.DataFrame, labels: np.ndarray, source: str) -> None:
    remedy = "If it is no feature, name the others in feature_columns (in Python, features)."
    n_classes = len(np.unique(labels))
    for name, column in frame.items():
        if len(frame) < 20:
            return
        if column.dtype.kind in "iuf" and (column.diff().iloc[1:] == 1).all():
            notices.warn(f"{source}: the column {name!r} numbers the rows. {remedy}")
        elif column.iloc[:1000].nunique() <= n_classes:
            codes = pd.factorize(column)[0]
            if 1 < codes.max() + 1 == n_classes == len(np.unique(codes * n_classes + labels)):
                notices.warn(f"{source}: the column {name!r} gives the label away. {remedy}")


def _are_dicts(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and isinstance(x[0], Mapping | pd.Series)


def _width(about: Mapping[str, Any]) -> int:
    return len(about["categories"]) if "categories" in about else 1 + about["has_gaps"]


def _of_numbers(values: np.ndarray) -> dict[str, Any]:
    known = values[~np.isnan(values)]
    if not len(known):
        return {"categories": []}
    std = float(spread(known.mean(), known.std()))
    return {"mean": float(known.mean()), "std": std, "has_gaps": len(known) < len(values)}


def _of_categories(column: pd.Series, rows: np.ndarray, source: str) -> dict[str, Any]:
    """One that training sees once could only be learnt by heart."""
    codes, names = cells.categories(column)
    counts = np.bincount(codes[rows], minlength=len(names))
    kept = sorted(c for c in np.argsort(-counts, kind="stable")[:MAX_CATEGORIES] if counts[c] > 1)
    if counts[kept].sum() < len(rows) / 2:
        misfits = cells.numbers_and_misfits(column)[1]
        first = int(np.argmax(misfits if misfits.any() else codes == len(names) - 1))
        if not cells.holds_numbers(column) and all(map(_WITH_UNITS.fullmatch, names[-20:])):
            raise UserError(
                f"{cells.cell(column, first, source)}, a number with signs that cannot be read. "
                "Leave out units and thousands separators."
            )
        notices.warn(
            f"{cells.cell(column, first, source)}, and most of its values are as rare. It is read "
            f"as categories, of which at most {MAX_CATEGORIES} count, so it adds little. Turn "
            "dates into numbers, and leave out names and free text."
        )
    return {"categories": [names[code] for code in kept]}


def _standardised(out: np.ndarray, column: pd.Series, about: Mapping[str, Any], name: str) -> None:
    values = cells.numbers(column, name)
    gaps = np.isnan(values)
    out[:, 0] = np.where(gaps, 0, (values - about["mean"]) / about["std"])
    if about["has_gaps"]:
        out[:, 1] = gaps


def _one_hot(out: np.ndarray, column: pd.Series, about: Mapping[str, Any], name: str) -> None:
    codes, names = cells.categories(column)
    place = {category: position for position, category in enumerate(about["categories"])}
    places = np.array([place.get(category, -1) for category in names], int)[codes]
    known = np.flatnonzero(places >= 0)
    out[known, places[known]] = 1
    if place and len(known) < len(codes):
        others = listing((repr(category[:40]) for category in names if category not in place), 3)
        notices.note(
            f"Values of {column.name!r} that training lacks, or has too rarely, count as none of "
            f"its categories: {others}.",
            about=f"categories of {column.name}",
        )
