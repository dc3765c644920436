"""Codes in a table: the names of categories, and numbers that stand for a missing value."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from domainbed_icrm.data.tables.cells import MISSING, as_number
from domainbed_icrm.errors import UserError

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
