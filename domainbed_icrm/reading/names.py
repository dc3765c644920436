"""The values of a user's label, domain and order columns, and the mistakes that hide in them."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.data.base import MAX_CLASSES, MAX_DOMAINS
from domainbed_icrm.data.texts import check_text, tidy
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading import dates, screening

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


#: From so many numbers on, labels may be scores. From the second, they must count from 0.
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


def joined(parts: Sequence[str]) -> str:
    """The name of a domain that several columns make. It is missing if a part is."""
    spelt = [plain(part) for part in parts]
    if len(spelt) == 1 or not all(spelt):
        return spelt[0] if all(spelt) else ""
    return " / ".join(repr(part) if "/" in part else part for part in spelt)


def in_order(names: Collection[str]) -> list[str]:
    """By value if all are numbers, so that the labels 0 to 11 stay what they are."""
    return sorted(sorted(names), key=Decimal if all(map(_is_number, names)) else str)


def check_limits(source: object, classes: Sequence[str], domains: Sequence[str]) -> None:
    for kind, names, most in (("classes", classes, MAX_CLASSES), ("domains", domains, MAX_DOMAINS)):
        if len(names) > most:
            raise UserError(
                f"{source} has {len(names):,} {kind}; the limit is {most:,}: {listing([*names])}."
                + (' For numeric targets, set task to "regression".' if names is classes else "")
            )
        for name in names:
            check_text(name, f"{source}: one of the {kind}")


def are_many_numbers(classes: Sequence[str]) -> bool:
    return len(classes) >= MANY_NUMBERS and all(map(_is_number, classes))


#: A number with thousands separators, a currency or a percent sign.
WITH_SIGNS = re.compile(r"[-+]?[^\w\s]?\s?\d[\d.,'\s]*[^\w\s]?")


def may_be_targets(classes: Sequence[str], has_trend: bool = False) -> bool:
    """`classes` are in order."""
    if not classes or not all(_is_number(name.replace(",", ".")) for name in classes):
        return len(classes) >= MANY_MORE_NUMBERS and all(map(WITH_SIGNS.fullmatch, classes))
    fractions = not all(name.lstrip("-").isdigit() for name in classes)
    return fractions or has_trend or (len(classes) >= MANY_MORE_NUMBERS and bool(int(classes[0])))


def check_classes(source: object, classes: Sequence[str], has_trend: bool = False) -> None:
    if may_be_targets(classes, has_trend):
        raise UserError(
            f"{source}: the label has {len(classes):,} different numbers ({listing(classes, 3)}"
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
        notes.append(f"Classes that some domains lack: {listing(partial)}.")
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

    numbers = {float(name): name for name in domains_of if _is_number(name)}
    codes = [numbers.get(code) for code in screening.missing_codes(np.array([np.nan, *numbers]))]
    found = [
        ("label", name)
        for name in sorted(domains_of)
        if looks_missing(name, domains_of) or marks_unlabelled(name) or name in codes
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


def order_keys(texts: Sequence[str], place: dates.Place, date_order: str | None) -> list[Any]:
    """Numbers or dates; never a mixture, nor a spelling with two readings."""

    def holding(position: int) -> str:
        return f"{place(position)}: the order holds {texts[position]!r}"

    def refuse_mixture(is_first_kind: np.ndarray, kinds: str) -> None:
        if (differs := is_first_kind != is_first_kind[0]).any():
            raise UserError(f"{holding(differs.argmax())}, which makes a mixture of {kinds}.")

    is_number = np.array([bool(_NUMBER.fullmatch(text)) for text in texts])
    refuse_mixture(is_number, "numbers and other values")
    if not is_number.all():
        seconds, zones = dates.read(texts, date_order, holding)
        refuse_mixture(np.isnan(zones), "times with and without a zone")
        return (seconds - np.nan_to_num(zones)).tolist()
    marked = [position for position, text in enumerate(texts) if "." in text or "," in text]
    if 0 < len(marked) < len(texts) and all(_LIKE_THOUSANDS.fullmatch(texts[i]) for i in marked):
        raise UserError(
            f"{holding(marked[0])}, which may be a fraction or thousands. Leave out thousands "
            "separators, or give every number its decimals."
        )
    return [Decimal(text.replace(",", ".")) for text in texts]
