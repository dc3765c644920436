"""A table's columns as numbers or as categories, however its file or frame spells them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from domainbed_icrm.data.layout import tidy
from domainbed_icrm.errors import UserError

#: All that pandas reads as missing, so that a file and its frame agree; and spreadsheets' errors.
MISSING = re.compile(r"|#?n/?a|-?nan|nat|null|none|<na>|\?|#[a-z/0]+[!?]", re.IGNORECASE)
_NO_NUMBER = re.compile(r"n\.a\.|missing|unknown|\\n|\?+|-+|\.", re.IGNORECASE)
_TRUTH = {"false": 0.0, "true": 1.0}
#: From this share of numbers, the other values of a column are more likely slips than categories.
MOSTLY_NUMBERS = 0.8
#: decimal sign -> what may stand between thousands, and a number that is written so
_GAPS = {".": r"[,'\s]", ",": r"[.'\s]"}
_NUMBERS = {
    sign: re.compile(
        rf"[-+]?(?=[.,]?\d)(\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+)?([{sign}]\d+)?([eE][-+]?\d+)?"
    )
    for sign, gap in _GAPS.items()
}


@dataclass(frozen=True)
class Cells:
    """A table as one matrix. NaN is a missing number, and a category is its place in `levels`."""

    names: list[str]
    #: [rows, columns]
    values: np.ndarray
    #: The different texts of each column of categories. "" is an empty cell.
    levels: dict[str, list[str]] = field(default_factory=dict)
    #: The columns of categories that came as numbers, and so may have lost zeros.
    numeric: Collection[str] = ()

    @staticmethod
    def of(frame: pd.DataFrame, categorical: Collection[str], source: str) -> "Cells":
        names = list(frame.columns)
        if not categorical and all(map(is_numeric, set(frame.dtypes))):
            kind = np.float32 if set(frame.dtypes) == {np.dtype("f4")} else float
            values = np.array(frame.to_numpy(kind, na_value=np.nan), order="F")
            if not np.isinf(values).any():
                return Cells(names, values)
        values, levels, numeric = np.empty(frame.shape, order="F"), {}, set()
        for place, (name, column) in enumerate(frame.items()):
            if name not in categorical:
                values[:, place] = numbers(column, source)
                continue
            codes, distinct = _factorized(column)
            texts = [tidy(as_name(value)) for value in distinct] + [""] * bool((codes < 0).any())
            places, merged = pd.factorize(np.array(texts, object))
            values[:, place], levels[name] = places[codes], list(merged)
            numeric |= {name} if column.dtype.kind in "iuf" else set()
        return Cells(names, values, levels, numeric)

    def columns(self) -> Iterator[tuple[str, np.ndarray]]:
        return zip(self.names, self.values.T, strict=True)

    def without(self, names: Collection[str]) -> "Cells":
        kept = [place for place, name in enumerate(self.names) if name not in names]
        if len(kept) == len(self.names):
            return self
        return replace(self, names=[self.names[p] for p in kept], values=self.values.T[kept].T)


def as_name(value: Any) -> str:
    """3 and 3.0 are one name, since a column turns to floats so easily."""
    if isinstance(value, Tensor):
        value = value.item()
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)


def is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biuf"


def of_categories(frame: pd.DataFrame) -> set[str]:
    """The columns that hold too many texts to be numbers."""
    others = (name for name, dtype in frame.dtypes.items() if not is_numeric(dtype))
    return {name for name in others if not holds_numbers(frame[name])}


def numbers_and_misfits(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """float64, with NaN for what is missing or no number; and which rows are the latter."""
    if is_numeric(column.dtype):
        return column.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
    codes, distinct = _factorized(column)
    texts = np.array([str(value) for value in distinct], object)
    values = np.append(np.asarray(pd.to_numeric(texts, errors="coerce"), float), np.nan)
    misfits = np.zeros(len(values), bool)
    for position in np.flatnonzero(np.isnan(values[:-1])):
        text = texts[position].strip().replace("\N{MINUS SIGN}", "-")
        values[position] = as_number(text)
        absent = MISSING.fullmatch(text) or _NO_NUMBER.fullmatch(text)
        misfits[position] = np.isnan(values[position]) and not absent
    return values[codes], misfits[codes]


def numbers(column: pd.Series, source: str) -> np.ndarray:
    values, misfits = numbers_and_misfits(column)
    if (odd := misfits | np.isinf(values)).any():
        raise UserError(
            f"{cell(column, int(odd.argmax()), source)}, which is no finite number. Correct it or "
            "leave it empty. If the column holds categories, list it in categorical_columns."
        )
    return values


def holds_numbers(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    values, misfits = numbers_and_misfits(column)
    return np.count_nonzero(~np.isnan(values)) * (1 / MOSTLY_NUMBERS - 1) >= misfits.sum()


def as_number(text: str) -> float:
    try:
        return np.nan if "_" in text else float(text)
    except ValueError:
        return _TRUTH.get(text.casefold(), np.nan)


def with_numbers(
    frame: pd.DataFrame, categorical: Collection[str], decimal: str | None, source: str
) -> pd.DataFrame:
    """Columns such as 0,5 or 1,234.5 as numbers. 1,234 is read as the table's other numbers are."""
    filled, fitting = {}, {}
    for name, dtype in frame.dtypes.items():
        if name in categorical or is_numeric(dtype) or isinstance(dtype, pd.CategoricalDtype):
            continue
        values, misfits = numbers_and_misfits(column := frame[name])
        present = misfits | pd.notna(values)
        codes, distinct = pd.factorize(column[present])
        texts = [str(value).strip() for value in distinct]
        if all(text.lstrip("-").isdecimal() for text in texts):
            continue
        filled[name] = np.flatnonzero(present), codes, texts
        fitting[name] = [s for s in decimal or ".," if all(map(_NUMBERS[s].fullmatch, texts))]
        if decimal == "," and not fitting[name] and holds_numbers(column):
            odd = next(text for text in texts if not _NUMBERS[","].fullmatch(text))
            raise UserError(f"{source}: {odd!r} in {name!r} is no number with a decimal comma.")
    seen, changed = {signs[0] for signs in fitting.values() if len(signs) == 1}, {}
    for name, signs in fitting.items():
        rows, codes, texts = filled[name]
        marked = [place for place, text in enumerate(texts) if "." in text or "," in text]
        if len(signs) > 1 and len(seen) != 1 and marked:
            raise UserError(
                f"{cell(frame[name], rows[np.argmax(codes == marked[0])], source)}, which may be a "
                'fraction or thousands. Name the decimal sign, as in "decimal": ",".'
            )
        if signs:
            sign = min(seen) if len(signs) > 1 and len(seen) == 1 else signs[0]
            plain = [re.sub(_GAPS[sign], "", text).replace(sign, ".") for text in texts]
            changed[name] = np.full(len(frame), np.nan)
            changed[name][rows] = np.array(plain, float)[codes]
    if not changed:
        return frame
    columns = {name: changed.get(name, column.array) for name, column in frame.items()}
    return pd.DataFrame(columns, frame.index)


def cell(column: pd.Series, position: int, source: str) -> str:
    row, value = column.index[position], str(column.iloc[position])
    return f"{source}, row {row}: the column {column.name!r} holds {value[:40]!r}"


def _factorized(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    try:
        codes, distinct = pd.factorize(column)
    except TypeError as error:
        raise UserError(
            f"The column {column.name!r} must hold numbers or texts: {error}."
        ) from error
    # As an object, the float32 250.1 would be spelt 250.10000610351562.
    return codes, np.asarray(distinct, column.dtype if column.dtype == "f4" else object)
