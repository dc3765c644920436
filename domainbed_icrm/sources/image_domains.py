"""A user's own images: `domain/class/image` folders, or a CSV manifest."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from domainbed_icrm.data.base import MAX_CLASSES, MAX_DOMAINS, data_folder
from domainbed_icrm.data.file_dataset import FileDataset, Listing, Members
from domainbed_icrm.data.layout import found_near, some
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.data.scan import Scan
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.manifest import Row, composed, read_manifest

PLACEHOLDER = re.compile(
    r"n\.?/?a\.?|nan|nat|none|null|nil|missing|unknown|unlabell?ed|undefined|\\n|\?+|-+|\.|-9{2,}",
    re.IGNORECASE,
)


class ImageDomains(FileDataset):
    CHECKPOINT_FREQ = 300

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        source = data_folder(root, "ImageDomains") / (hparams["images"] or "")
        pipeline = Pipeline.of(hparams)
        if source.is_dir():
            super().__init__(source, _list_folders, pipeline)
        elif source.is_file():
            key = source.name, hparams.get("encoding")
            super().__init__(source.parent, lambda s: _list_manifest(s, *key), pipeline, key=key)
        else:
            raise _wrong_layout(source)


def _wrong_layout(source: Path) -> UserError:
    return UserError(
        f"ImageDomains: expected {source}/<domain>/<class>/<image>, found {found_near(source)}. "
        "Point --data_dir at such a folder, or at a CSV file with path, label and domain columns."
    )


def _list_folders(scan: Scan) -> Listing:
    rows: list[Row] = []
    for folder in scan.entries("")[0]:
        classes = scan.classes(folder)
        if not classes:
            scan.notes.append(f"The folder {folder} holds no images, so it is not a domain.")
        domain = composed(folder)
        for name, paths in classes.items():
            label = composed(name)
            rows += [Row(path, label, domain) for path in paths]
    if not rows:
        raise _wrong_layout(scan.root)
    return _listing(scan, scan.root, sorted(rows, key=lambda row: composed(row.path)))


def _list_manifest(scan: Scan, name: str, encoding: str | None) -> Listing:
    scan.watch(name)
    manifest = read_manifest(scan.root / name, encoding)
    if manifest.unused_columns:
        scan.notes.append(f"Columns that are not read: {some(manifest.unused_columns)}.")
    if manifest.n_tied:
        scan.warnings.append(
            f"{manifest.n_tied:,} rows have a tied order within their environment. Ties are broken "
            "by a seeded shuffle, since the file's order might give away the labels."
        )
    rows = [row if row.path.isascii() else _as_on_disk(scan, row) for row in manifest.rows]
    return _listing(scan, scan.root / name, rows, manifest.ordered, manifest.lines)


def _as_on_disk(scan: Scan, row: Row) -> Row:
    spellings = [row.path, composed(row.path), unicodedata.normalize("NFD", row.path)]
    there = (path for path in spellings if os.path.lexists(scan.root / path))
    return row._replace(path=next(there, row.path))


def _listing(
    scan: Scan, source: Path, rows: list[Row], ordered: bool = False, lines: Sequence[int] = ()
) -> Listing:
    """One list of classes serves all domains, whichever of them each has."""
    domains_of: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        domains_of[row.label].add(row.domain)
    classes, domains = _sorted(domains_of), _sorted({row.domain for row in rows})
    roles = {row.role for row in rows}
    _check_counts(source, classes, domains, roles)
    _check_spellings(scan, source, domains, domains_of)
    _check_placeholders(scan, source, rows, lines, classes, domains)
    if partial := [name for name in classes if len(domains_of[name]) < len(domains)]:
        scan.notes.append(f"Classes that some domains lack: {some(partial)}.")
    label_of = {name: label for label, name in enumerate(classes)}
    members: Members = {
        (role, domain): [] for role in (None, "train", "val", "test") for domain in domains
    }
    for row in rows:
        members[row.role, row.domain].append((row.path, label_of[row.label]))
    return Listing({key: found for key, found in members.items() if found}, classes, ordered)


def _check_counts(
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


def _check_spellings(
    scan: Scan, source: Path, domains: list[str], domains_of: dict[str, set[str]]
) -> None:
    """`Dog` in one domain and `dog` in another would pass for two classes. `A` and `a` may be."""
    for first, second in _lookalikes(domains):
        raise UserError(f"{source} has the domains {first!r} and {second!r}. Use one spelling.")
    for first, second in _lookalikes(sorted(domains_of)):
        if len(domains_of[first] & domains_of[second]) < min(2, len(domains)):
            raise UserError(f"{source} has the classes {first!r} and {second!r}. Use one spelling.")
        scan.notes.append(f"{first!r} and {second!r} count as two classes.")


def _check_placeholders(
    scan: Scan,
    source: Path,
    rows: list[Row],
    lines: Sequence[int],
    classes: list[str],
    domains: list[str],
) -> None:
    """These may be real names, as NA is of North America, so they are not refused."""
    unlabelled = ["-1"] * ({"-1", "0", "1"} <= set(classes) and "-2" not in classes)
    for column, names, also in (("label", classes, unlabelled), ("domain", domains, [])):
        places = []
        for name in [name for name in names if PLACEHOLDER.fullmatch(name) or name in also]:
            own = [i for i, row in enumerate(rows) if getattr(row, column) == name]
            where = f"line {min(lines[i] for i in own)}" if lines else rows[own[0]].path
            places.append(f"{name!r} ({where}{f' and {len(own) - 1:,} more' * (len(own) > 1)})")
        if places:
            scan.warnings.append(
                f"{source}: these look like missing values, but each counts as a {column} of its "
                f"own: {', '.join(places)}. If they are missing, remove those examples."
            )


def _lookalikes(names: Iterable[str]) -> list[tuple[str, str]]:
    first_seen: dict[object, str] = {}
    pairs = []
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        folded = Decimal(plain) if _is_number(plain) else re.sub(r"[\s_]", "", plain)
        pairs.append((first_seen.setdefault(folded, name), name))
    return [(first, second) for first, second in pairs if first != second]


def _sorted(names: Collection[str]) -> list[str]:
    """By value if all are numbers, so that the labels 0 to 11 stay what they are."""
    return sorted(sorted(names), key=Decimal if all(map(_is_number, names)) else str)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]\d\d)?", text, re.ASCII))
