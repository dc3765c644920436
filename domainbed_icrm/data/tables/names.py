"""The values of a user's label, domain and order columns, and the mistakes that hide in them."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from dateutil.parser import isoparse

from domainbed_icrm import notices
from domainbed_icrm.data.base import MAX_CLASSES, MAX_DOMAINS
from domainbed_icrm.data.folders import check_text, some, tidy
from domainbed_icrm.errors import UserError

#: What spreadsheets, databases and pandas write for a missing value.
NO_VALUE = re.compile(r"|#?n/a|nan|null|<na>|#[a-z/0]+[!?]", re.IGNORECASE)
PLACEHOLDER = re.compile(
    r"n\.?/?a\.?|nan|nat|none|null|nil|missing|unknown|unlabell?ed|undefined|\\n|\?+|-+|\.|-9{2,}",
    re.IGNORECASE,
)
TIED = (
    "rows have a tied order within their environment. Ties are broken by a seeded shuffle, since "
    "the file's order might give away the labels."
)


#: From so many numbers on, labels may be amounts. From the second, they must count from 0.
MANY_NUMBERS, MANY_MORE_NUMBERS = 21, 31

#: From a column's meaning and a name in it, to the name's first place and its count.
Find = Callable[[str, str], tuple[str, int]]


def tidied(name: str) -> str:
    """A column with a gap turns 3 into 3.0."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", tidy(name))


def plain(name: str) -> str:
    """Spreadsheets also turn 8 into 8.00 and 8.00E+00, and True into TRUE."""
    name = tidied(name)
    if re.fullmatch(r"-?\d+[.,]00|-?\d([.,]\d+)?[eE]\+\d\d", name, re.ASCII):
        value = Decimal(name.replace(",", "."))
        return str(int(value)) if value == value.to_integral_value() else name
    return name


def in_order(names: Collection[str]) -> list[str]:
    """By value if all are numbers, so that the labels 0 to 11 stay what they are."""
    return sorted(sorted(names), key=Decimal if all(map(_is_number, names)) else str)


def check_limits(source: object, classes: Sequence[str], domains: Sequence[str]) -> None:
    for kind, names, most in (("classes", classes, MAX_CLASSES), ("domains", domains, MAX_DOMAINS)):
        if len(names) > most:
            raise UserError(
                f"{source} has {len(names):,} {kind}; the limit is {most:,}: {some([*names])}."
                + ' For amounts, set task to "regression".' * (names is classes)
            )
        for name in names:
            check_text(name, f"{source}: one of the {kind}")


def are_many_numbers(classes: Sequence[str]) -> bool:
    return len(classes) >= MANY_NUMBERS and all(map(_is_number, classes))


#: A number with thousands separators, a currency or a percent sign.
WITH_SIGNS = re.compile(r"[-+]?[^\w\s]?\s?\d[\d.,'\s]*[^\w\s]?")


def may_be_amounts(classes: Sequence[str], has_trend: bool = False) -> bool:
    """`classes` are in order."""
    if not classes or not all(_is_number(name.replace(",", ".")) for name in classes):
        return len(classes) >= MANY_MORE_NUMBERS and all(map(WITH_SIGNS.fullmatch, classes))
    fractions = not all(name.lstrip("-").isdigit() for name in classes)
    return fractions or has_trend or (len(classes) >= MANY_MORE_NUMBERS and bool(int(classes[0])))


def check_classes(source: object, classes: Sequence[str], has_trend: bool = False) -> None:
    if may_be_amounts(classes, has_trend):
        raise UserError(
            f"{source}: the label has {len(classes):,} different numbers ({some(list(classes), 3)}"
            '). If they are measurements or scores, set task to "regression". If they are '
            'classes, set task to "classification".'
        )


def check_spellings(
    source: object, domains: list[str], domains_of: Mapping[str, set[str]]
) -> list[str]:
    """`Dog` in one domain and `dog` in another would pass for two classes. `A` and `a` may be.

    Gives notes. `domains_of` has the domains in which each class occurs.
    """
    for first, second in _lookalikes(domains):
        raise UserError(f"{source} has the domains {first!r} and {second!r}. Use one spelling.")
    notes = []
    for first, second in _lookalikes(sorted(domains_of)):
        if len(domains_of[first] & domains_of[second]) < min(2, len(domains)):
            raise UserError(f"{source} has the classes {first!r} and {second!r}. Use one spelling.")
        notes.append(f"{first!r} and {second!r} count as two classes.")
    if partial := [name for name in in_order(domains_of) if len(domains_of[name]) < len(domains)]:
        notes.append(f"Classes that some domains lack: {some(partial)}.")
    return notes


def missing_names(
    source: object,
    domains_of: Mapping[str, set[str]],
    domains: Sequence[str],
    trained: Collection[str] | None,
    find: Find,
    choice: str | None,
) -> list[tuple[str, str]]:
    """The labels and domains whose rows are left out, each after its column's meaning.

    NA may be North America, so `choice` must say. `trained` are the training rows' classes, unless
    any domain may come to be the test.
    """

    def marks_unlabelled(name: str) -> bool:
        if not re.fullmatch(r"-1(00)?", name):
            return False
        if trained is None:
            return len(domains_of[name]) == 1 < len(domains) and len(domains_of) > 2
        return bool(trained) and name not in trained

    def looks_missing(name: str, among: Collection[str]) -> bool:
        is_sign = name == "-" and "+" in among
        return bool(NO_VALUE.fullmatch(name) or PLACEHOLDER.fullmatch(name)) and not is_sign

    found = [
        ("label", n)
        for n in sorted(domains_of)
        if looks_missing(n, domains_of) or marks_unlabelled(n)
    ]
    found += [("domain", name) for name in domains if looks_missing(name, domains)]
    if choice == "drop":
        for meaning, name in found:
            count = find(meaning, name)[1]
            notices.caveat(
                f"{count:,} rows are left out, as their {meaning} is missing ({name!r})."
            )
        return found
    drop = 'set missing_labels to "drop" to leave such rows out'
    for meaning, name in found:
        if not name or not choice:
            place, count = find(meaning, name)
            raise UserError(
                f"{source}, {place}: the {meaning} is missing, as in {count:,} rows in all. Fill "
                f"it in, or {drop}."
                if not name
                else f"{source}, {place}: the {meaning} is missing, or else is really called "
                f'{name!r}, as in {count:,} rows in all. Either {drop}, or set it to "keep" to '
                f"count {name!r} as a {meaning} of its own."
            )
    return []


def _lookalikes(names: Iterable[str]) -> list[tuple[str, str]]:
    first_seen: dict[object, str] = {}
    pairs = []
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        folded = Decimal(plain) if _is_number(plain) else re.sub(r"[\s_]", "", plain)
        pairs.append((first_seen.setdefault(folded, name), name))
    return [(first, second) for first, second in pairs if first != second]


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]\d\d)?", text, re.ASCII))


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
