"""Dates and times as seconds since 1970, on the clock that they were written by."""

import calendar
import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import lru_cache

import numpy as np

from domainbed_icrm.errors import UserError

DAY = 86_400
#: The year, the week and the day, in seconds.
CYCLES = (365.2425 * DAY, 7 * DAY, DAY)
#: A year of two digits is in the 1900s from here on.
FIRST_SHORT_YEAR = 40

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY_OF_MONTH = r"\d\d?(?:st|nd|rd|th|\.)?"
#: As in 01/02/2024, where only the other rows can show which number is the day.
_NUMBERS_ALONE = re.compile(
    r"\d\d?[-/]\d\d?[-/](?:\d\d)?\d\d|\d\d?\.\d\d?\.\d{4}|(?:\d\d\.){2}\d\d"
)
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"[12]\d{3}[-/]\d\d",
    _NUMBERS_ALONE.pattern,
    rf"{_DAY_OF_MONTH}[-/ ]?{_MONTH}[-/, ]*(?:\d\d)?\d\d",
    rf"{_MONTH}[-/ ]+(?:{_DAY_OF_MONTH}[-/, ]+)?\d{{4}}",
    rf"\d{{4}}[-/ ]{_MONTH}(?:[-/ ]\d\d?)?",
)
_WRITTEN = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>{'|'.join(_DAYS)})?"
    r"(?:(?(day)[ T,:]+)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?",
    re.ASCII | re.IGNORECASE,
)

Texts = Sequence[str] | np.ndarray
#: From a text's position, to the start of an error about it.
Place = Callable[[int], str]


def are_dates(texts: Texts) -> np.ndarray:
    """Which of the texts are a date or a time in some reading."""

    def is_date(text: str) -> bool:
        match = _WRITTEN.fullmatch(text)
        if not match or not _has_valid_hour(match):
            return False
        if not match["day"]:
            return bool(match["hour"])
        return any(_days_since_1970(match["day"], order) is not None for order in _orders(text))

    return np.array([is_date(text) for text in texts], bool)


def order_of(texts: Texts, place: Place) -> str | None:
    """Such as "DMY", or None where it makes no difference. Two readings are refused."""
    days = {m[0]: i for i, text in enumerate(texts) if (m := _NUMBERS_ALONE.match(text))}
    if not days:
        return None
    orders = _orders(next(iter(days)))
    readings = {order: [_days_since_1970(day, order) for day in days] for order in orders}
    fitting = [order for order in orders if None not in readings[order]]
    if not fitting:  # Reading it names a row that does not fit.
        return min(orders, key=lambda order: readings[order].count(None))
    for number, position in enumerate(days.values()):
        if len({readings[order][number] for order in fitting}) > 1:
            raise UserError(
                f"{place(position)}, whose day and month could be swapped. Write the year first, "
                f"or set date_order to one of {', '.join(fitting)}."
            )
    return fitting[0] if len(fitting) == 1 else None


def read(texts: Texts, order: str | None, place: Place) -> tuple[np.ndarray, np.ndarray]:
    """Each text's seconds, and those by which its zone is ahead of UTC, or else NaN."""
    order = order or order_of(texts, place) or "DMY"
    seconds, zones, short_years = np.empty(len(texts)), np.full(len(texts), np.nan), []
    for position, text in enumerate(texts):
        match = _WRITTEN.fullmatch(text)
        days = _days_since_1970(match["day"], order) if match and match["day"] else 0
        if not match or not text or days is None or not _has_valid_hour(match):
            raise UserError(f"{place(position)}, which is no date such as 2024-01-31 13:45.")
        seconds[position] = days * DAY + _since_midnight(match)
        if match["zone"]:
            zones[position] = _ahead_of_utc(match["zone"])
        if match["day"] and not re.search(r"\d{4}", match["day"]):
            short_years.append(position)
    if short_years and np.ptp(seconds[short_years]) > 90 * CYCLES[0]:
        latest = short_years[seconds[short_years].argmax()]
        raise UserError(f"{place(latest)}, whose century is unclear. Give years four digits.")
    return seconds, zones


def cycles_of(seconds: np.ndarray) -> list[float]:
    """Those that training has seen half of. Of less, the rest of the cycle would be a guess."""
    covered = [cycle for cycle in CYCLES if np.ptp(seconds) >= cycle / 2]
    return [c for c in covered if abs(np.exp(2j * np.pi * seconds / c).mean()) < 0.999]


def _orders(text: str) -> tuple[str, ...]:
    return ("DMY", "MDY", "YMD") if re.match(r"\d\d-\d\d-\d\d\b", text) else ("DMY", "MDY")


@lru_cache(maxsize=2**16)
def _days_since_1970(text: str, order: str) -> int | None:
    numbers = re.findall(r"\d+", text)
    month = re.search("|".join(_MONTHS), text.lower())
    if len(numbers[0]) == 4:
        order = "YD" if month else "YMD"
    elif month:
        order = "DY"
    parts = dict(zip(order, numbers, strict=False))
    year = int(parts["Y"])
    if len(parts["Y"]) <= 2:
        year += 1900 if year >= FIRST_SHORT_YEAR else 2000
    number = _MONTHS.index(month[0]) + 1 if month else int(parts["M"])
    day = int(parts.get("D", 1))
    if not (year and 1 <= number <= 12 and 1 <= day <= calendar.monthrange(year, number)[1]):
        return None
    return (date(year, number, day) - date(1970, 1, 1)).days


def _has_valid_hour(match: re.Match[str]) -> bool:
    return int(match["hour"] or 0) <= (12 if match["half"] else 24)


def _since_midnight(match: re.Match[str]) -> float:
    hour = int(match["hour"] or 0)
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].lower() == "pm" else 0)
    return 3600 * hour + 60 * int(match["minute"] or 0) + float(match["second"] or 0)


def _ahead_of_utc(zone: str) -> int:
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    seconds = 3600 * int(digits[:2]) + 60 * int(digits[2:])
    return -seconds if zone.startswith("-") else seconds
