"""A user's CSV list of images: path, label, domain, and optionally split and order."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from domainbed_icrm.data.layout import composed, tidy
from domainbed_icrm.data.scan import MAX_FILES
from domainbed_icrm.data.tables.headings import COMMON, Wanted, find_header, roles_of
from domainbed_icrm.data.tables.names import NO_VALUE, plain
from domainbed_icrm.data.tables.order import order_keys
from domainbed_icrm.data.tables.text import read_text
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import Role

PATHS = ("path", "filepath", "imagepath", "filename", "file", "image", "imgfilename", "imgpath")
HEADINGS = {"path": PATHS, **COMMON}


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
    #: meaning -> heading
    columns: dict[str, str] = field(default_factory=dict)


def read_manifest(
    path: Path, encoding: str | None = None, options: Mapping[str, Any] | None = None
) -> Manifest:
    header = find_header(path, read_text(path, encoding), Wanted(HEADINGS, options or {}))
    found: list[Row] = []
    orders: list[str] = []
    splits: list[str] = []
    lines: dict[str, int] = {}
    real_folder = cache(os.path.realpath)
    spelling = tidy if (options or {}).get("job_format") == 1 else plain
    # The listing deals with missing labels and domains, where the user has said what they are.
    optional = ("label", "domain") if (options or {}).get("missing_labels") else ()
    for line, cells in header.body:
        if cells == header.cells:  # Files that were joined repeat it.
            continue
        where = f"{path}, line {line}"
        values = _values(where, cells, len(header.cells), header.columns, optional)
        listed = relocated(path.parent, as_path(values["path"]))
        row = Row(listed, spelling(values["label"]), spelling(values["domain"]))
        first = lines.setdefault(real_file(path.parent, row.path, real_folder), line)
        if first != line:
            raise UserError(f"{where}: {row.path} is on line {first} too. List it once.")
        if len(found) == MAX_FILES:
            raise UserError(f"{path} lists over {MAX_FILES:,} images, which is the limit.")
        found.append(row)
        orders += [values["order"]] if "order" in values else []
        splits += [values["split"]] if "split" in values else []
    if not found:
        raise UserError(f"{path} has a header but lists no images.")
    in_file = list(lines.values())
    if splits:
        distinct = list(dict.fromkeys(splits))
        roles = roles_of(path, distinct, lambda value: f"line {in_file[splits.index(value)]}")
        found = [row._replace(role=roles[split]) for row, split in zip(found, splits, strict=True)]
    ranks, n_tied = sorted(range(len(found)), key=lambda i: composed(found[i].path)), 0
    if orders:
        # Files and their names are often sorted by class, so a tie must follow neither.
        keys = order_keys(orders, lambda i: f"{path}, line {in_file[i]}")
        ranks = sorted(np.random.RandomState(0).permutation(ranks).tolist(), key=keys.__getitem__)
        moments = Counter((r.role, r.domain, key) for r, key in zip(found, keys, strict=True))
        n_tied = sum(count for count in moments.values() if count > 1)
    return Manifest(
        [found[rank] for rank in ranks],
        bool(orders),
        [name for i, name in enumerate(header.cells) if name and i not in header.columns.values()],
        n_tied,
        [in_file[rank] for rank in ranks],
        {meaning: header.cells[i] for meaning, i in header.columns.items()},
    )


def as_path(listed: str) -> str:
    return posixpath.normpath(listed.replace("\\", "/"))


def relocated(root: Path, listed: str, bases: Sequence[str] = ("",)) -> str:
    """An absolute path of another machine, as the longest end of it that lies under a base."""
    if re.match(r"/|[A-Za-z]:/", listed) and not os.path.isfile(listed):  # noqa: PTH113
        parts = listed.split("/")
        # A file's bare name might be that of another class's or domain's image.
        for start in range(1, max(2, len(parts) - 1)):
            for base in bases:
                if os.path.isfile(root / (end := posixpath.join(base, *parts[start:]))):  # noqa: PTH113
                    return as_path(end)
    return listed


def real_file(root: Path, listed: str, real_folder: Callable[[str], str]) -> str:
    """One name for a file, however it is spelt or linked to."""
    folder, name = posixpath.split(posixpath.join(root, listed))
    try:
        file = posixpath.join(real_folder(folder), name)
        return composed(os.path.realpath(file) if os.path.islink(file) else file)  # noqa: PTH114
    except ValueError:  # No file can have this name, which a later check says.
        return listed


def _values(
    where: str, cells: list[str], width: int, columns: dict[str, int], optional: tuple[str, ...]
) -> dict[str, str]:
    if any(cells[width:]):
        raise UserError(
            f"{where} has {len(cells)} cells and the header {width}. "
            "Put quotes round a value that holds the separator."
        )
    values = {column: cells[i] if i < len(cells) else "" for column, i in columns.items()}
    for column, value in values.items():
        if NO_VALUE.fullmatch(value) and column not in optional:
            raise UserError(
                f"{where}: the {column} is missing ({value!r}). Fill it in, or remove the row."
                + ' Or set missing_labels to "drop" or "keep".' * (column in ("label", "domain"))
            )
        if "\n" in value or "\r" in value:
            raise UserError(f"{where}: the {column} runs over several lines. Is a quote left open?")
    return values
