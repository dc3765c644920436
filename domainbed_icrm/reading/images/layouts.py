"""The layouts of a user's images: a CSV manifest, folders, or files of `path label` lines."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.core.records import ROLE_SPELLINGS, Role
from domainbed_icrm.data.folders import EXTENSIONS, LayoutError, Scan, found_near, is_stray
from domainbed_icrm.data.texts import composed, tidy
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading.csv_files import COMMON, ColumnFinder, read_text
from domainbed_icrm.reading.files import read_table
from domainbed_icrm.reading.names import TIED, in_order, order_keys, plain
from domainbed_icrm.settings import Hparams, StoredRules

PATHS = ("path", "filepath", "imagepath", "filename", "file", "image", "imgfilename", "imgpath")
#: Office-31's level between a domain and its classes, and VLCS's copy of all its splits.
WRAPPER, ALL_SPLITS = "images", "full"
PLAIN, TABLE = "<domain>/<class>/<image>", "the table "
#: Where Dassl and the Transfer Learning Library keep the lists, and PACS its images.
LIST_FOLDERS, IMAGE_FOLDERS = ("", "splits", "image_list"), ("", "images", "kfold")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_ENDINGS = "|".join(map(re.escape, EXTENSIONS))
_LINE = re.compile(rf"(.+(?:{_ENDINGS}))[ \t]+(\S+)", re.IGNORECASE)
_NAME = re.compile(
    rf"(.+?)(?:[-_.]({'|'.join(ROLE_SPELLINGS)}))?(?:[-_](?:kfold|list))?\.txt", re.IGNORECASE
)


@dataclass(frozen=True)
class Found:
    #: How it was read, in words.
    layout: str
    #: The path, label and domain of each image, and maybe its split and order.
    table: pd.DataFrame
    #: path -> the official splits of its domain that hold it
    splits: Mapping[str, set[Role]] = field(default_factory=dict)
    #: Where the labels have an order of their own.
    classes: Sequence[str] = ()
    #: Folders and lists have none, and hold classes by their nature.
    label_heading: str | None = None


def read_manifest(path: Path, options: Hparams) -> Found:
    """In the order of the `order` column if there is one, and of the paths otherwise."""
    keys = read_table(path, ColumnFinder({"path": PATHS, **COMMON}, options), options).keys
    table = pd.DataFrame({meaning: column.map(_trimmed) for meaning, column in keys.items()})
    for meaning, column in table.items():
        if (odd := column.str.contains("^$|[\r\n]" if meaning == "path" else "[\r\n]")).any():
            raise UserError(
                f"{path}, row {odd.idxmax()}: the {meaning} is empty, or runs over several lines. "
                "Is a quote left open?"
            )
    for meaning in ("label", "domain"):
        table[meaning] = table[meaning].map(plain if StoredRules(options).screens_data else tidy)
    table["path"] = [_relocated(path.parent, _as_path(listed)) for listed in table.path]
    _check_once(path.parent, table.path.rename(lambda row: f"{path}, row {row}"))
    table = _by_path(table)
    if "order" in table:
        rows = table.index
        table["order"] = order_keys(list(table.order), lambda i: f"{path}, row {rows[i]}", None)
        # Files and their names are often sorted by class, so a tie must follow neither.
        table = table.sample(frac=1, random_state=0).sort_values("order", kind="stable")
        if n_tied := table.drop(columns=["path", "label"]).duplicated(keep=False).sum():
            notices.caveat(f"{n_tied:,} {TIED}")
    columns = ", ".join(f"{meaning} from {column.name!r}" for meaning, column in keys.items())
    return Found(f"{TABLE}{path.name}, with {columns}", table, label_heading=keys["label"].name)


def _trimmed(cell: object) -> str:
    return "" if pd.isna(cell) else str(cell).strip().strip("\ufeff\u200b")


def _by_path(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("path", key=lambda paths: paths.map(composed), kind="stable")


def _as_path(listed: str) -> str:
    return posixpath.normpath(listed.replace("\\", "/"))


def _relocated(root: Path, listed: str, bases: Sequence[str] = ("",)) -> str:
    """An absolute path of another machine, as the longest end of it that lies under a base."""
    if not _ABSOLUTE.match(listed) or os.path.isfile(listed):  # noqa: PTH113
        return listed
    parts = listed.split("/")
    # A file's bare name might be that of another class's or domain's image.
    ends = (posixpath.join(b, *parts[i:]) for i in range(1, max(2, len(parts) - 1)) for b in bases)
    return next((_as_path(end) for end in ends if os.path.isfile(root / end)), listed)  # noqa: PTH113


def _check_once(root: Path, paths: pd.Series) -> None:
    """Refuses a file that is listed twice, however it is spelt or linked to."""
    real_folder, places = cache(os.path.realpath), dict[str, str]()
    for place, path in paths.items():
        folder, name = posixpath.split(posixpath.join(root, path))
        file = posixpath.join(real_folder(folder), name)
        file = composed(os.path.realpath(file) if os.path.islink(file) else file)  # noqa: PTH114
        if (first := places.setdefault(file, place)) != place:
            raise UserError(f"{place}: {path} is also in {first}. List it once.")


def wrong_layout(source: Path) -> LayoutError:
    return LayoutError(
        f"ImageDomains: expected {source}/<domain>/<class>/<image>, found {found_near(source)}. "
        "Point --data_dir at such a folder, at list files, or at a CSV file with path, label and "
        "domain columns."
    )


def plain_folders(scan: Scan) -> Found:
    return Found(PLAIN, _in_folders(scan, {top: top for top in scan.entries("")[0]}))


def deeper_folders(scan: Scan) -> Found:
    """Raises `LayoutError` unless the extra level is one of those that are published."""
    pairs = [(top, name) for top in scan.entries("")[0] for name in scan.entries(top)[0]]
    if all(name.casefold() == WRAPPER for _, name in pairs):
        table = _in_folders(scan, {f"{top}/{name}": top for top, name in pairs})
        return Found("<domain>/images/<class>/<image>", table)
    if all(_role(top) for top, _ in pairs):
        table = _in_folders(scan, {f"{top}/{name}": name for top, name in pairs})
        table["split"] = [path.split("/")[0] for path in table.path]
        return Found("<split>/<domain>/<class>/<image>", table)
    if not all(_role(name) or name == ALL_SPLITS for _, name in pairs):
        raise wrong_layout(scan.root)
    scan.notes += [f"{t}/{n} is left out, as it is no split." for t, n in pairs if not _role(n)]
    table = _in_folders(scan, {f"{top}/{name}": top for top, name in pairs if _role(name)})
    splits = {path: {ROLE_SPELLINGS[path.split("/")[1].casefold()]} for path in table.path}
    return Found("<domain>/<split>/<class>/<image>", table, splits)


def _role(name: str) -> Role | None:
    return ROLE_SPELLINGS.get(name.casefold())


def _in_folders(scan: Scan, domains: Mapping[str, str]) -> pd.DataFrame:
    """`domains` names the domain of each folder of classes."""
    rows = []
    for folder, domain in domains.items():
        if not (classes := scan.classes(folder)):
            scan.notes.append(f"The folder {folder} holds no images, so it is not a domain.")
        for label, paths in classes.items():
            rows += [(path, composed(label), composed(domain)) for path in paths]
    if not rows:
        raise wrong_layout(scan.root)
    return _by_path(pd.DataFrame(rows, columns=["path", "label", "domain"]))


def is_list(path: Path, encoding: str | None) -> bool:
    try:
        first = _NAME.fullmatch(path.name) and re.search(r"\S[^\r\n]*", read_text(path, encoding))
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
    named = {file: _NAME.findall(posixpath.basename(file))[0] for file in files}
    divided = {domain for domain, split in named.values() if split}
    tables, splits = [], defaultdict(set)
    for file, (domain, split) in named.items():
        if domain in divided and not split:
            scan.notes.append(f"{file} is left out, as {domain} has a list for each split.")
            continue
        role = _role(split)
        tables.append(_read_list(scan.root, file, domain, encoding).assign(tests=role == "test"))
        if role:
            for path in tables[-1].path:
                splits[path].add(role)
    lines = pd.concat(tables)
    table = _by_path(lines.drop_duplicates(["path", "label", "domain"]).drop(columns="tests"))
    # PACS's test lists hold all of a domain, and serve only where it is not trained on.
    for paths in (lines.path[~lines.tests], lines.path[lines.tests], table.path):
        _check_once(scan.root, paths)
    names = _class_names(table)
    table["label"] = table.label.map(names)
    return Found(f"{len(files)} lists of `path label`", table, splits, list(names.values()))


def _read_list(root: Path, file: str, domain: str, encoding: str | None) -> pd.DataFrame:
    """Its paths start from the nearest folder in which its first one exists."""
    lines = {}
    for number, line in enumerate(read_text(root / file, encoding).splitlines(), 1):
        place = f"{root / file}, line {number}"
        if parts := _LINE.fullmatch(line.strip()):
            lines[place] = _as_path(parts[1]), tidy(parts[2]), composed(domain)
        elif line.strip():
            raise UserError(f"{place}: expected an image's path and a label, found {line!r:.80}.")
    table = pd.DataFrame(lines.values(), list(lines), ["path", "label", "domain"])
    tops = (posixpath.dirname(file), posixpath.join(posixpath.dirname(file), ".."))
    bases = [posixpath.join(top, inner) for top in tops for inner in (*IMAGE_FOLDERS, domain)]
    first = table.path.iloc[0]
    base = next((b for b in bases if os.path.isfile(root / b / first)), tops[0])  # noqa: PTH113
    paths = (p if _ABSOLUTE.match(p) else _as_path(posixpath.join(base, p)) for p in table.path)
    table["path"] = [_relocated(root, path, bases) for path in paths]
    return table


def _class_names(table: pd.DataFrame) -> dict[str, str]:
    """In the labels' order: each one's folder, if each has one of its own; else the labels."""
    parents = (composed(posixpath.basename(posixpath.dirname(path))) for path in table.path)
    pairs = set(zip(table.label, parents, strict=True))
    folders = dict(pairs)
    one_to_one = len(pairs) == len(folders) == len(set(folders.values()))
    named = one_to_one and all(label.isdecimal() for label in folders)
    return {label: folders[label] if named else label for label in in_order(folders)}
