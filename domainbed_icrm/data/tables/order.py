"""The values of an `order` column."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from dateutil.parser import isoparse

from domainbed_icrm.errors import UserError

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_LIKE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
#: As spreadsheets write them: 2024/3/1 6:10, and 2024/3/1 6:10:00 PM.
_SHORT = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ T]+(\d\d?)(:\S+?)(?: ?([AP])M)?)?( ?(?:Z|[-+][\d:]+))?",
    re.ASCII | re.IGNORECASE,
)


def order_keys(texts: Sequence[str], place: Callable[[int], str]) -> list[Any]:
    """Numbers, or dates with the year first; never a mixture, nor a spelling with two readings."""
    keys: list[Any] = []
    kinds = set()

    def refusal(position: int, why: str) -> UserError:
        return UserError(f"{place(position)}: the order {texts[position]!r} {why}")

    for position, text in enumerate(texts):
        if _NUMBER.fullmatch(text):
            keys.append(Decimal(text.replace(",", ".")))
            kinds.add("numbers")
        else:
            try:
                keys.append(isoparse(re.sub(r" (?=[-+Z])", "", _in_full(text).replace("/", "-"))))
            except ValueError:
                why = "is neither a plain number nor a date such as 2024-01-31 13:45:00."
                raise refusal(position, why) from None
            kinds.add("times with a zone" if keys[-1].tzinfo else "times without a zone")
        if len(kinds) > 1:
            raise refusal(position, f"makes a mixture of {' and '.join(sorted(kinds))}. Use one.")
    marked = [position for position, text in enumerate(texts) if "." in text or "," in text]
    if 0 < len(marked) < len(texts) and all(_LIKE_THOUSANDS.fullmatch(texts[i]) for i in marked):
        raise refusal(
            marked[0],
            "may be a fraction or thousands. "
            "Leave out thousands separators, or give every number its decimals.",
        )
    return keys


def _in_full(text: str) -> str:
    if not (short := _SHORT.fullmatch(text)):
        return text
    year, month, day, hour, rest, half, zone = short.groups("")
    if half and int(hour) <= 12:
        hour = str(int(hour) % 12 + 12 * (half.upper() == "P"))
    return f"{year}-{month:0>2}-{day:0>2}{f'T{hour:0>2}{rest}' if hour else ''}{zone}"
