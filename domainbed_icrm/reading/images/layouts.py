"""The layouts of a user's images: a CSV manifest, folders, or files of `path label` lines."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from domainbed_icrm.core.records import ROLE_SPELLINGS, Role
from domainbed_icrm.data.folders import (
    EXTENSIONS,
    MAX_FILES,
    LayoutError,
    Scan,
    found_near,
    is_stray,
)
from domainbed_icrm.data.texts import composed, tidy
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading.csv_files import (
    COMMON,
    ColumnFinder,
    find_header,
    read_text,
    roles_of,
)
from domainbed_icrm.reading.names import NO_VALUE, in_order, joined, order_keys, plain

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
    header = find_header(path, read_text(path, encoding), ColumnFinder(HEADINGS, options or {}))
    found: list[Row] = []
    orders: list[str] = []
    splits: list[str] = []
    lines: dict[str, int] = {}
    real_folder = cache(os.path.realpath)
    spelling = plain if (options or {}).get("screens_data", True) else tidy
    # The listing deals with missing labels and domains, where the user has said what they are.
    optional = ("label", "domain") if (options or {}).get("missing_labels") else ()
    for line, cells in header.body:
        if cells == header.cells:  # Files that were joined repeat it.
            continue
        where = f"{path}, line {line}"
        values = _values(where, cells, len(header.cells), header.columns, optional)
        listed = relocated(path.parent, as_path(values["path"]))
        parts = [value for meaning, value in values.items() if meaning.startswith("domain")]
        domain = joined(parts) if len(parts) > 1 else spelling(parts[0])
        row = Row(listed, spelling(values["label"]), domain)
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
        keys = order_keys(orders, lambda i: f"{path}, line {in_file[i]}", None)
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


#: Office-31's level between a domain and its classes, and VLCS's copy of all its splits.
WRAPPER, ALL_SPLITS = "images", "full"
PLAIN = "<domain>/<class>/<image>"


@dataclass(frozen=True)
class Found:
    #: How it was read, in words.
    layout: str
    rows: list[Row]
    #: path -> the official splits of its domain that hold it
    splits: dict[str, set[Role]] = field(default_factory=dict)
    #: Where the labels have an order of their own.
    classes: list[str] | None = None
    ordered: bool = False
    lines: list[int] = field(default_factory=list)


def wrong_layout(source: Path) -> LayoutError:
    return LayoutError(
        f"ImageDomains: expected {source}/<domain>/<class>/<image>, found {found_near(source)}. "
        "Point --data_dir at such a folder, at list files, or at a CSV file with path, label and "
        "domain columns."
    )


def plain_folders(scan: Scan) -> Found:
    rows = [row for folder in scan.entries("")[0] for row in _rows(scan, folder, folder)]
    return _found(scan, PLAIN, rows)


def deeper_folders(scan: Scan) -> Found:
    """Raises `LayoutError` unless the extra level is one of those that are published."""
    levels = {top: scan.entries(top)[0] for top in scan.entries("")[0]}
    levels = {top: inner for top, inner in levels.items() if inner}
    inner_names = {name for inner in levels.values() for name in inner}
    outer_splits = bool(levels) and all(map(_role, levels))
    if {name.casefold() for name in inner_names} == {WRAPPER}:
        rows = [r for top, [name] in levels.items() for r in _rows(scan, f"{top}/{name}", top)]
        return _found(scan, "<domain>/images/<class>/<image>", rows)
    if outer_splits:
        rows = [
            row._replace(role=_role(top))
            for top, inner in levels.items()
            for name in inner
            for row in _rows(scan, f"{top}/{name}", name)
        ]
        return _found(scan, "<split>/<domain>/<class>/<image>", rows)
    if not all(map(_role, inner_names - {ALL_SPLITS})):
        raise wrong_layout(scan.root)
    rows = []
    splits: dict[str, set[Role]] = {}
    for top, inner in levels.items():
        for name in inner:
            if role := _role(name):
                rows += (own := _rows(scan, f"{top}/{name}", top))
                splits |= {row.path: {role} for row in own}
            else:
                scan.notes.append(f"{top}/{name} is left out, as it is no split.")
    return _found(scan, "<domain>/<split>/<class>/<image>", rows, splits)


def _role(name: str) -> Role | None:
    return ROLE_SPELLINGS.get(name.casefold())


def _rows(scan: Scan, folder: str, domain: str) -> list[Row]:
    classes = scan.classes(folder)
    if not classes:
        scan.notes.append(f"The folder {folder} holds no images, so it is not a domain.")
    domain, labels = composed(domain), map(composed, classes)
    return [
        Row(path, label, domain)
        for label, paths in zip(labels, classes.values(), strict=True)
        for path in paths
    ]


def _found(
    scan: Scan, layout: str, rows: list[Row], splits: dict[str, set[Role]] | None = None
) -> Found:
    if not rows:
        raise wrong_layout(scan.root)
    return Found(layout, sorted(rows, key=lambda row: composed(row.path)), splits or {})


#: Where Dassl and the Transfer Learning Library keep the lists, and PACS its images.
LIST_FOLDERS, IMAGE_FOLDERS = ("", "splits", "image_list"), ("", "images", "kfold")
_ENDINGS = "|".join(map(re.escape, EXTENSIONS))
_LINE = re.compile(rf"(.+(?:{_ENDINGS}))[ \t]+(\S+)", re.IGNORECASE)
_NAME = re.compile(
    rf"(.+?)(?:[-_.]({'|'.join(ROLE_SPELLINGS)}))?(?:[-_](?:kfold|list))?\.txt", re.IGNORECASE
)


def is_list(path: Path, encoding: str | None) -> bool:
    if not (_NAME.fullmatch(path.name) and path.is_file()):
        return False
    try:
        first = re.search(r"\S[^\r\n]*", read_text(path, encoding))
    except UserError:  # Such as a licence in another encoding.
        return False
    return bool(first and _LINE.fullmatch(first[0].strip()))


def lists_in(scan: Scan, folders: tuple[str, ...], encoding: str | None) -> list[str]:
    """The list files of the first folder that has any."""
    for folder in folders:
        scan.watch(folder)
        names = sorted(p.name for p in (scan.root / folder).glob("*") if not is_stray(p.name))
        paths = [posixpath.join(folder, name) for name in names]
        for path in filter(_NAME.fullmatch, paths):
            scan.watch(path)
        if found := [path for path in paths if is_list(scan.root / path, encoding)]:
            return found
    return []


def read_lists(scan: Scan, files: list[str], encoding: str | None) -> Found:
    rows: dict[str, tuple[Row, str]] = {}
    splits: dict[str, set[Role]] = defaultdict(set)
    real_folder = cache(os.path.realpath)
    named = {file: _NAME.findall(posixpath.basename(file))[0] for file in files}
    divided = {domain for domain, split in named.values() if split}
    for file, (domain, split) in named.items():
        if domain in divided and not split:
            scan.notes.append(f"{file} is left out, as {domain} has a list for each split.")
            continue
        role, base, seen = ROLE_SPELLINGS.get(split.casefold()), None, set()
        for number, line in enumerate(read_text(scan.root / file, encoding).splitlines(), 1):
            where = f"{scan.root / file}, line {number}"
            if not line.strip():
                continue
            if not (parts := _LINE.fullmatch(line.strip())):
                raise UserError(
                    f"{where}: expected an image's path and a label, found {line!r:.80}."
                )
            listed = as_path(parts[1])
            base = _base(scan, file, domain, listed) if base is None else base
            path = relocated(scan.root, listed, _bases(file, domain))
            path = as_path(posixpath.join(base, listed)) if path == listed else path
            row = Row(path, tidy(parts[2]), composed(domain))
            real = real_file(scan.root, row.path, real_folder)
            first, place = rows.setdefault(real, (row, where))
            if role:
                splits[first.path].add(role)
            # PACS's test lists hold all of a domain, and serve only where it is not trained on.
            if (
                real in seen
                or first[1:] != row[1:]
                or {"train", "val"} <= splits.get(first.path, set())
            ):
                raise UserError(f"{where}: {listed} is also in {place}. List it once.")
            seen.add(real)
            if len(rows) > MAX_FILES:
                raise UserError(f"{scan.root} lists over {MAX_FILES:,} images, which is the limit.")
    found = sorted((row for row, _ in rows.values()), key=lambda row: composed(row.path))
    names = _class_names(found)
    found = [row._replace(label=names[row.label]) for row in found]
    return Found(f"{len(files)} lists of `path label`", found, dict(splits), list(names.values()))


def _base(scan: Scan, file: str, domain: str, listed: str) -> str:
    """The folder that a list's paths start from: the nearest in which its first one exists."""
    found = (b for b in _bases(file, domain) if os.path.isfile(scan.root / b / listed))  # noqa: PTH113
    return next(found, posixpath.dirname(file))


@cache
def _bases(file: str, domain: str) -> list[str]:
    tops = (posixpath.dirname(file), posixpath.join(posixpath.dirname(file), ".."))
    return [posixpath.join(top, inner) for top in tops for inner in (*IMAGE_FOLDERS, domain)]


def _class_names(rows: list[Row]) -> dict[str, str]:
    """In the labels' order: each one's folder, if each has one of its own; else the labels."""
    pairs = {(row.label, composed(posixpath.basename(posixpath.dirname(row.path)))) for row in rows}
    folders = dict(pairs)
    one_to_one = len(pairs) == len(folders) == len(set(folders.values()))
    named = one_to_one and all(label.isdecimal() for label in folders)
    return {label: folders[label] if named else label for label in in_order(folders)}
