"""A table's columns as numbers, gaps or categories, however its file or frame spells them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm.core.task import as_name
from domainbed_icrm.data.folders import tidy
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


#: What surveys, instruments and statistics packages write in place of a measurement.
USUAL_MISSING = np.array(
    [sign * int(digit * n) for sign in (1, -1) for digit in "789" for n in range(2, 8)]
    + [sign * (10**n - less) for sign in (1, -1) for n in range(2, 7) for less in (0.01, 0.1, 2, 3)]
    + [-1, -7, -8, -9, -32768, 32767, 65535],
    np.float32,
)
#: A smaller code is also a usual measurement, so it takes more evidence.
LARGE_CODE = 777


def missing_codes(values: np.ndarray) -> list[float]:
    """The usual codes that lie where this column's other values cannot."""
    ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)], np.float32)
    if not (ends[:, None] == USUAL_MISSING).any():
        return []
    is_code = np.isin(values.astype(np.float32), USUAL_MISSING)
    others = values[~is_code & ~np.isnan(values)]
    if not len(others) or (low := others.min()) == (high := others.max()):
        return []
    found = []
    for code, count in zip(*np.unique(values[is_code], return_counts=True), strict=True):
        far = not low - (high - low) <= code <= high + (high - low)
        # A column that is never negative: -1 could still be the next step below 0.
        wrong_sign = code < 0 and low >= (2 if code == -1 else 0)
        common = abs(code) >= LARGE_CODE or count >= max(2, len(values) / 200)
        if common and (wrong_sign or (far and code != -1)):
            found.append(float(str(code)))
    return found


def category_names(texts: Sequence[str], version: int) -> list[str]:
    """Each text's plain spelling, unless two texts share that: then they are two codes."""
    if version == 1:
        return list(map(_by_value, texts))
    plain = list(map(_plain, texts))
    counts = Counter(plain)
    return [name if counts[name] == 1 else text for text, name in zip(texts, plain, strict=True)]


def category_places(
    texts: Sequence[str], known: Sequence[str], version: int, of_numbers: bool, where: str
) -> np.ndarray:
    """Each text's place among the `known` categories, or -1."""
    place = {name: position for position, name in enumerate(known)}
    if version == 1:
        return np.array([place.get(_by_value(text), -1) for text in texts], int)
    loosely, alike = _by_value if of_numbers else str.casefold, {}  # type: ignore[var-annotated]
    for name in known:
        alike.setdefault(loosely(name), []).append(name)
    found = []
    for text in texts:
        twins = alike.get(loosely(text), [])
        if of_numbers and text and len(twins) > 1:
            raise UserError(
                f"{where} holds the number {text}, which may be the category {twins[0]!r} or "
                f"{twins[1]!r}. Read that column as text, as with pandas' dtype=str."
            )
        spellings = [text, _plain(text), *twins * (len(twins) == 1)]
        found.append(next((place[name] for name in spellings if name in place), -1))
    return np.array(found, int)


def is_listed(values: np.ndarray, codes: Collection[float] | np.ndarray) -> np.ndarray:
    """In single precision, so that 999.9 is found in an array of either type."""
    return np.isin(values.astype(np.float32), np.array(codes, np.float32))


def _plain(text: str) -> str:
    """Without what saving a frame adds: a missing value's name, a decimal point, or midnight."""
    if text.casefold() in ("true", "false"):
        return text.casefold()
    return "" if MISSING.fullmatch(text) else re.sub(r"^(-?\d+)\.0$| 00:00:00$", r"\1", text)


def _by_value(text: str) -> str:
    """One name for all spellings of a number, which is how readers of version 1 have them."""
    if MISSING.fullmatch(text):
        return ""
    if re.fullmatch(r"-?\d+(\.0*)?", text, re.ASCII):  # Long codes would round as floats.
        return str(int(text.partition(".")[0]))
    return text if np.isnan(number := as_number(text)) else f"{number:.15g}"
