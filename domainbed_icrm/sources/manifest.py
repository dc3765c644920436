"""A user's CSV list of images: path, label, domain, and optionally split and order."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dateutil.parser import isoparse

from domainbed_icrm.data.layout import some
from domainbed_icrm.data.scan import MAX_FILES
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import ROLE_SPELLINGS, Role
from domainbed_icrm.sources.tables import read_text, rows

#: column -> the headings that mean it, the preferred one first
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class"),
    "domain": ("domain", "environment", "env"),
    "split": ("split",),
    "order": ("order",),
}
REQUIRED = ("path", "label", "domain")
#: What spreadsheets, databases and pandas write for a missing value.
NO_VALUE = re.compile(r"|#?n/a|nan|null|<na>|#[a-z/0]+[!?]", re.IGNORECASE)
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_LIKE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Row(NamedTuple):
    path: str
    label: str
    domain: str
    role: Role | None = None


@dataclass(frozen=True)
class Manifest:
    #: In the order of the `order` column if there is one, and of their paths otherwise.
    rows: list[Row]
    ordered: bool
    unused_columns: list[str]
    #: How many rows share their `order` with another row of their environment.
    n_tied: int
    #: The line of each of `rows`.
    lines: list[int]


def read_manifest(path: Path, encoding: str | None = None) -> Manifest:
    text = read_text(path, encoding)
    header, columns, body = _find_header(path, text)
    found: list[Row] = []
    orders: list[tuple[int, str]] = []
    lines: dict[str, int] = {}
    real_folder = cache(os.path.realpath)
    for line, cells in body:
        if cells == header:  # Files that were joined repeat it.
            continue
        where = f"{path}, line {line}"
        values = _values(where, cells, len(header), columns)
        row = _row(where, values)
        first = lines.setdefault(_real_file(path.parent, row.path, real_folder), line)
        if first != line:
            raise UserError(f"{where}: {row.path} is on line {first} too. List it once.")
        if len(found) == MAX_FILES:
            raise UserError(f"{path} lists over {MAX_FILES:,} images, which is the limit.")
        found.append(row)
        if "order" in values:
            orders.append((line, values["order"]))
    if not found:
        raise UserError(f"{path} has a header but lists no images.")
    ranks, n_tied = sorted(range(len(found)), key=lambda i: composed(found[i].path)), 0
    if orders:
        # Files and their names are often sorted by class, so a tie must follow neither.
        keys = _order_keys(path, orders)
        ranks = sorted(np.random.RandomState(0).permutation(ranks).tolist(), key=keys.__getitem__)
        moments = Counter((r.role, r.domain, key) for r, key in zip(found, keys, strict=True))
        n_tied = sum(count for count in moments.values() if count > 1)
    in_file = list(lines.values())
    unused = [name for i, name in enumerate(header) if name and i not in columns.values()]
    return Manifest(
        [found[rank] for rank in ranks],
        bool(orders),
        unused,
        n_tied,
        [in_file[rank] for rank in ranks],
    )


def _real_file(root: Path, listed: str, real_folder: Callable[[str], str]) -> str:
    """One name for a file, however it is spelt or linked to."""
    folder, name = posixpath.split(posixpath.join(root, listed))
    try:
        file = posixpath.join(real_folder(folder), name)
        return composed(os.path.realpath(file) if os.path.islink(file) else file)  # noqa: PTH114
    except ValueError:  # No file can have this name, which a later check says.
        return listed


def composed(text: str) -> str:
    """One spelling for accented letters, which macOS stores in another."""
    return unicodedata.normalize("NFC", text)


def _find_header(
    path: Path, text: str
) -> tuple[list[str], dict[str, int], Iterator[tuple[int, list[str]]]]:
    closest: tuple[dict[str, int], list[str]] = ({}, [])
    for delimiter in sorted(DELIMITERS, key=text[:10_000].count, reverse=True):
        body = rows(path, text, delimiter)
        for _, cells in islice(body, MAX_TITLE_ROWS + 1):
            headings = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
            columns = {
                column: headings.index(name)
                for column, names in HEADINGS.items()
                for name in reversed(names)
                if name in headings
            }
            if all(column in columns for column in REQUIRED):
                if twice := [c for c, i in columns.items() if headings.count(headings[i]) > 1]:
                    raise UserError(f"{path} has two {twice[0]} columns. Remove or rename one.")
                return cells, columns, body
            if len(columns) > len(closest[0]) or not closest[1]:
                closest = (columns, cells)
    missing = [column for column in REQUIRED if column not in closest[0]]
    seen = some([repr(cell[:40]) for cell in closest[1]], 8) or "an empty file"
    raise UserError(
        f"{path}: expected a header row with the columns path, label and domain, found {seen}. "
        f"Add or rename: {', '.join(missing)}."
    )


def _values(where: str, cells: list[str], width: int, columns: dict[str, int]) -> dict[str, str]:
    if any(cells[width:]):
        raise UserError(
            f"{where} has {len(cells)} cells and the header {width}. "
            "Put quotes round a value that holds the separator."
        )
    values = {column: cells[i] if i < len(cells) else "" for column, i in columns.items()}
    for column, value in values.items():
        if NO_VALUE.fullmatch(value):
            raise UserError(
                f"{where}: the {column} is missing ({value!r}). Fill it in, or remove the row."
            )
        if "\n" in value or "\r" in value:
            raise UserError(f"{where}: the {column} runs over several lines. Is a quote left open?")
    return values


def _row(where: str, values: dict[str, str]) -> Row:
    role = None
    if "split" in values and not (role := ROLE_SPELLINGS.get(values["split"].casefold())):
        raise UserError(f"{where}: the split must be train, val or test, not {values['split']!r}.")
    label, domain = (composed(" ".join(values[key].split())) for key in ("label", "domain"))
    return Row(posixpath.normpath(values["path"].replace("\\", "/")), label, domain, role)


def _order_keys(path: Path, orders: list[tuple[int, str]]) -> list[Any]:
    """Numbers, or ISO dates and times; never a mixture, nor a spelling with two readings."""
    keys: list[Any] = []
    kinds = set()
    for line, text in orders:
        where = f"{path}, line {line}: the order {text!r}"
        if _NUMBER.fullmatch(text):
            keys.append(Decimal(text.replace(",", ".")))
            kinds.add("numbers")
        else:
            try:
                keys.append(isoparse(re.sub(r" (?=[-+Z])", "", text.replace("/", "-"))))
            except ValueError:
                raise UserError(
                    f"{where} is neither a plain number nor a date such as 2024-01-31 13:45:00."
                ) from None
            kinds.add("times with a zone" if keys[-1].tzinfo else "times without a zone")
        if len(kinds) > 1:
            raise UserError(f"{where} makes a mixture of {' and '.join(sorted(kinds))}. Use one.")
    marked = [(line, text) for line, text in orders if "." in text or "," in text]
    if 0 < len(marked) < len(orders) and all(_LIKE_THOUSANDS.fullmatch(t) for _, t in marked):
        line, text = marked[0]
        raise UserError(
            f"{path}, line {line}: the order {text!r} may be a fraction or thousands. "
            "Leave out thousands separators, or give every number its decimals."
        )
    return keys
