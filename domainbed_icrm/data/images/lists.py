"""Files of `path label` lines, one for each domain, or for each of its splits."""

import os
import posixpath
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from domainbed_icrm.data.images.folders import Found
from domainbed_icrm.data.images.manifest import Row, as_path, real_file, relocated
from domainbed_icrm.data.layout import composed, is_stray, tidy
from domainbed_icrm.data.scan import EXTENSIONS, MAX_FILES, Scan
from domainbed_icrm.data.tables.names import in_order
from domainbed_icrm.data.tables.text import read_text
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import ROLE_SPELLINGS, Role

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
    """Those of the first folder that has any."""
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
