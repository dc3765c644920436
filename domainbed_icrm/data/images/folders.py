"""A user's images in folders, with or without a level for splits."""

from dataclasses import dataclass, field
from pathlib import Path

from domainbed_icrm.data.images.manifest import Row
from domainbed_icrm.data.layout import composed, found_near
from domainbed_icrm.data.scan import LayoutError, Scan
from domainbed_icrm.records import ROLE_SPELLINGS, Role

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
