"""A table's columns as numbers, dates or categories, however its file or frame spells them."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm.core.task import as_name
from domainbed_icrm.data.texts import tidy
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading import dates

#: All that pandas reads as missing, so that a file and its frame agree; and spreadsheets' errors.
MISSING = re.compile(r"|#?n/?a|-?nan|nat|null|none|<na>|\?|#[a-z/0]+[!?]", re.IGNORECASE)
_NO_VALUE = re.compile(rf"{MISSING.pattern}|n\.a\.|missing|unknown|\\n|[-?.*]+", re.IGNORECASE)
_TRUTH = {"false": 0.0, "true": 1.0}
#: A number with a bound, a currency or a unit: <5, $1,200, 12% or 70 kg.
_WITH_SIGNS = re.compile(r"[^\w\s]{0,2}\s?\d[\d.,'\s]*([^\w\s]|\s[^\s\d]+)?")
#: A column holds numbers, or dates, if this share of its different values do.
MOSTLY = 0.8
#: A few such values, as in "1", "2", "3+", are more likely the names of categories.
MANY_VALUES = 20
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
    """A table as one matrix: NaN for a gap, seconds for a date, and a place in `levels`."""

    names: list[str]
    #: [rows, columns]
    values: np.ndarray
    #: The different texts of each column of categories. "" is an empty cell.
    levels: dict[str, list[str]] = field(default_factory=dict)
    #: The columns of categories that came as numbers, and so may have lost zeros.
    numeric: Collection[str] = ()

    @staticmethod
    def of(
        frame: pd.DataFrame,
        categorical: Collection[str],
        dated: Mapping[str, str | None],
        source: str,
    ) -> "Cells":
        """`dated` has the columns of dates, each with any order of its day, month and year."""
        names = list(frame.columns)
        if not categorical and not dated and all(map(is_numeric, set(frame.dtypes))):
            kind = np.float32 if set(frame.dtypes) == {np.dtype("f4")} else float
            values = np.array(frame.to_numpy(kind, na_value=np.nan), order="F")
            if not np.isinf(values).any():
                return Cells(names, values)
        values, levels, numeric = np.empty(frame.shape, order="F"), {}, set()
        for place, (name, column) in enumerate(frame.items()):
            if name in dated:
                values[:, place] = seconds(column, dated[name], source)
            elif name in categorical:
                codes, texts = _factorized(column)
                texts += [""] if (codes < 0).any() else []
                places, merged = pd.factorize(np.array(list(map(tidy, texts)), object))
                values[:, place], levels[name] = places[codes], list(merged)
                numeric |= {name} if column.dtype.kind in "iuf" else set()
            else:
                values[:, place] = numbers(column, source)
        return Cells(names, values, levels, numeric)

    def columns(self) -> Iterator[tuple[str, np.ndarray]]:
        return zip(self.names, self.values.T, strict=True)

    def without(self, names: Collection[str]) -> "Cells":
        kept = [place for place, name in enumerate(self.names) if name not in names]
        if len(kept) == len(self.names):
            return self
        return replace(self, names=[self.names[p] for p in kept], values=self.values.T[kept].T)


def is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biuf"


def holds_numbers(column: pd.Series) -> bool:
    """True also where some values, such as <5, are no numbers: reading then names one."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if column.dtype.kind in "biufm":
        return True
    texts = _present(column)[1]
    is_number = ~np.isnan(_as_numbers(texts))
    if len(texts) > min(MANY_VALUES, len(column) / 2):
        is_number[~is_number] = [bool(_WITH_SIGNS.fullmatch(t)) for t in texts[~is_number]]
    return is_number.sum() >= MOSTLY * len(texts)


def holds_dates(column: pd.Series) -> bool:
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype.kind == "M"
    texts = _present(column)[1]
    return bool(len(texts)) and dates.are_dates(texts).mean() >= MOSTLY


def date_order(column: pd.Series, source: str) -> str | None:
    if column.dtype.kind == "M":
        return None
    codes, texts = _present(column)
    return dates.order_of(texts, lambda i: cell(column, int((codes == i).argmax()), source))


def seconds(column: pd.Series, order: str | None, source: str) -> np.ndarray:
    if column.dtype.kind == "M":
        on_its_clock = column.dt.tz_localize(None).to_numpy().astype("M8[us]")
        return (on_its_clock - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    codes, texts = _present(column)
    found, _ = dates.read(texts, order, lambda i: cell(column, int((codes == i).argmax()), source))
    return np.append(found, np.nan)[codes]


def numbers_and_misfits(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """float64, with NaN for what is missing or no number; and which rows are the latter."""
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if is_numeric(column.dtype):
        return column.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
    codes, texts = _present(column)
    values = np.append(_as_numbers(texts), np.nan)[codes]
    return values, np.isnan(values) & (codes >= 0)


def numbers(column: pd.Series, source: str) -> np.ndarray:
    values, misfits = numbers_and_misfits(column)
    if (odd := misfits | np.isinf(values)).any():
        raise UserError(
            f"{cell(column, int(odd.argmax()), source)}, which is no finite number. Leave out "
            "units and bounds, or leave the cell empty. If the column holds categories, list it in "
            "categorical_columns."
        )
    return values


def as_number(text: str) -> float:
    try:
        return np.nan if "_" in text else float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _TRUTH.get(text.casefold(), np.nan)


def with_numbers(
    frame: pd.DataFrame, categorical: Collection[str], decimal: str | None, source: str
) -> pd.DataFrame:
    """Columns such as 0,5 or 1,234.5 as numbers. 1,234 is read as the table's other numbers are."""
    written, fitting = {}, {}
    for name, dtype in frame.dtypes.items():
        if name in categorical or dtype.kind != "O" or isinstance(dtype, pd.CategoricalDtype):
            continue
        codes, texts = _present(frame[name])
        if all(text.lstrip("-").isdecimal() for text in texts):
            continue
        written[name] = codes, texts
        fitting[name] = [s for s in decimal or ".," if all(map(_NUMBERS[s].fullmatch, texts))]
        if decimal == "," and not fitting[name] and holds_numbers(frame[name]):
            odd = next(text for text in texts if not _NUMBERS[","].fullmatch(text))
            raise UserError(f"{source}: {odd!r} in {name!r} is no number with a decimal comma.")
    shown = {signs[0] for signs in fitting.values() if len(signs) == 1}
    changed = {}
    for name, signs in fitting.items():
        codes, texts = written[name]
        if len(signs) > 1 and len(shown) == 1:
            signs = list(shown)
        marked = [place for place, text in enumerate(texts) if "." in text or "," in text]
        if len(signs) > 1 and marked:
            raise UserError(
                f"{cell(frame[name], int(np.argmax(codes == marked[0])), source)}, which may be a "
                'fraction or thousands. Name the decimal sign, as in "decimal": ",".'
            )
        if signs:
            plain = [re.sub(_GAPS[signs[0]], "", text).replace(signs[0], ".") for text in texts]
            changed[name] = np.array([*plain, "nan"], float)[codes]
    if not changed:
        return frame
    columns = {name: changed.get(name, column.array) for name, column in frame.items()}
    return pd.DataFrame(columns, frame.index)


def cell(column: pd.Series, position: int, source: str) -> str:
    row, value = column.index[position], as_name(column.iloc[position])
    return f"{source}, row {row}: the column {column.name!r} holds {value[:40]!r}"


def _as_numbers(texts: np.ndarray) -> np.ndarray:
    values = np.array(pd.to_numeric(texts, errors="coerce"), float)
    others = np.isnan(values)
    values[others] = list(map(as_number, texts[others]))
    return values


def _present(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place among the different texts, or -1 if it has no value; and those texts."""
    codes, distinct = _factorized(column)
    texts = np.array([text.strip() for text in distinct], object)
    has_value = np.array([not _NO_VALUE.fullmatch(text) for text in texts], bool)
    places = np.where(has_value, has_value.cumsum() - 1, -1)
    return np.append(places, -1)[codes], texts[has_value]


def _factorized(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    try:
        codes, distinct = pd.factorize(column)
    except TypeError as error:
        raise UserError(
            f"The column {column.name!r} must hold numbers or texts: {error}."
        ) from error
    # As an object, the float32 250.1 would be spelt 250.10000610351562.
    values = np.asarray(distinct, column.dtype if column.dtype == "f4" else object)
    return codes, list(map(as_name, values))
