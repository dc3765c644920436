"""The names of a user's classes and domains, and the mistakes that hide in them."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from domainbed_icrm.data.base import MAX_CLASSES, MAX_DOMAINS
from domainbed_icrm.data.layout import some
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


def in_order(names: Collection[str]) -> list[str]:
    """By value if all are numbers, so that the labels 0 to 11 stay what they are."""
    return sorted(sorted(names), key=Decimal if all(map(_is_number, names)) else str)


def check_counts(
    source: Path, classes: list[str], domains: list[str], roles: Collection[str | None]
) -> None:
    if None not in roles and (absent := [role for role in ("train", "test") if role not in roles]):
        raise UserError(
            f"{source}: no row has the split {absent[0]}. Add some, or drop the column."
        )
    for kind, names, least, most in (
        ("classes", classes, 2, MAX_CLASSES),
        ("domains", domains, 2 if None in roles else 1, MAX_DOMAINS),
    ):
        if not least <= len(names) <= most:
            raise UserError(
                f"{source}: expected {least} to {most:,} {kind}, "
                f"found {len(names):,}: {some(names)}."
            )


def check_spellings(
    source: Path, domains: list[str], domains_of: Mapping[str, set[str]]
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


def placeholder_warnings(
    source: Path,
    classes: Sequence[str],
    domains: Sequence[str],
    find: Callable[[str, str], tuple[str, int]],
) -> list[str]:
    """These may be real names, as NA is of North America, so they are not refused.

    `find(column, name)` gives its first place and its count.
    """
    unlabelled = ["-1"] * ({"-1", "0", "1"} <= set(classes) and "-2" not in classes)
    warnings = []
    for column, names, also in (("label", classes, unlabelled), ("domain", domains, [])):
        places = []
        for name in [name for name in names if PLACEHOLDER.fullmatch(name) or name in also]:
            where, count = find(column, name)
            places.append(f"{name!r} ({where}{f' and {count - 1:,} more' * (count > 1)})")
        if places:
            warnings.append(
                f"{source}: these look like missing values, but each counts as a {column} of its "
                f"own: {', '.join(places)}. If they are missing, remove those examples."
            )
    return warnings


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
