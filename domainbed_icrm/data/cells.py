"""A table's column as numbers or as categories, however its file or frame spells them."""

import re
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm.data.layout import tidy
from domainbed_icrm.errors import UserError

#: All that pandas reads as missing, so that a file and its frame agree; and spreadsheets' errors.
_MISSING = re.compile(r"|#?n/?a|-?nan|nat|null|none|<na>|\?|#[a-z/0]+[!?]", re.IGNORECASE)
_NO_NUMBER = re.compile(r"n\.a\.|missing|unknown|\\n|\?+|-+|\.", re.IGNORECASE)
_TRUTH = {"false": 0.0, "true": 1.0}
#: From this share of numbers, the other values of a column are more likely slips than categories.
MOSTLY_NUMBERS = 0.8


def numbers_and_misfits(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """float64, with NaN for what is missing or no number; and which rows are the latter."""
    if pd.api.types.is_numeric_dtype(column) and column.dtype.kind != "c":
        return column.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
    codes, distinct = _factorized(column)
    values = np.append(_parsed(distinct), np.nan)
    misfits = np.zeros(len(values), bool)
    for position in np.flatnonzero(np.isnan(values[:-1])):
        text = str(distinct[position]).strip().replace("\N{MINUS SIGN}", "-")
        values[position] = _number(text)
        absent = _MISSING.fullmatch(text) or _NO_NUMBER.fullmatch(text)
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


def categories(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the sorted names. "" stands for a missing value."""
    codes, distinct = _factorized(column)
    names = [*map(_category, distinct), *[""] * bool((codes < 0).any())]
    positions, merged = pd.factorize(np.array(names, object), sort=True)
    return positions[codes], list(merged)


def holds_numbers(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    values, misfits = numbers_and_misfits(column)
    return np.count_nonzero(~np.isnan(values)) * (1 / MOSTLY_NUMBERS - 1) >= misfits.sum()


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
    return codes, np.asarray(distinct.astype(object))


def _parsed(values: np.ndarray) -> np.ndarray:
    texts = np.array([str(value) for value in values], object)
    return np.asarray(pd.to_numeric(texts, errors="coerce"), float)


def _number(text: str) -> float:
    try:
        return np.nan if "_" in text else float(text)
    except ValueError:
        return _TRUTH.get(text.casefold(), np.nan)


def _category(value: Any) -> str:
    text = tidy(str(value))
    if _MISSING.fullmatch(text):
        return ""
    if re.fullmatch(r"-?\d+(\.0*)?", text, re.ASCII):  # Long codes would round as floats.
        return str(int(text.partition(".")[0]))
    return text if np.isnan(number := _number(text)) else f"{number:.15g}"
