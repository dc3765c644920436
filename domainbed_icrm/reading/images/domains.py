"""A user's own images: folders, list files or a CSV manifest."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.folders import LayoutError, Scan, is_stray
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.data.texts import composed
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading import names
from domainbed_icrm.reading.csv_files import TARGET, ColumnFinder, find_header, read_text
from domainbed_icrm.reading.images.dataset import FileDataset, Listing, Members
from domainbed_icrm.reading.images.layouts import (
    HEADINGS,
    LIST_FOLDERS,
    PLAIN,
    Found,
    deeper_folders,
    is_list,
    lists_in,
    plain_folders,
    read_lists,
    read_manifest,
    wrong_layout,
)
from domainbed_icrm.reading.targets import is_regression, read_targets
from domainbed_icrm.registry.presets import COLUMNS
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules

#: The value of `layout` or `images` that chooses it -> what it is, and how to read it
Readings = dict[str, tuple[str, Callable[[], Found]]]
_TABLE = "the table "


class ImageDomains(FileDataset):
    CHECKPOINT_FREQ = 300
    is_users = True

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        source = data_folder(root, "ImageDomains") / (ReaderSettings(hparams).images or "")
        if not (source.is_dir() or source.is_file()):
            raise wrong_layout(source)
        folder, name = (source, "") if source.is_dir() else (source.parent, source.name)
        # Past `Watched`, so that a job can still say which of them its layout has no use for.
        options = {key: dict.get(hparams, key) for key in ("layout", "encoding", *COLUMNS)}
        options |= {key: hparams.get(key) for key in ("missing_labels", "task")}
        options["screens_data"] = StoredRules(hparams).screens_data
        read = partial(_in_file, name=name) if name else _in_folder
        super().__init__(
            folder,
            lambda scan: _listing(scan, scan.root / name, read(scan, options), options),
            Pipeline.of(hparams),
            key=(name, options),
        )
        used = [] if name or self.layout == PLAIN else ["layout"]
        used += [] if self.layout.endswith("<image>") else ["encoding"]
        for key in [*used, *(COLUMNS if self.layout.startswith(_TABLE) else ())]:
            hparams.get(key)


def _in_file(scan: Scan, options: Hparams, name: str) -> Found:
    scan.watch(name)
    if is_list(scan.root / name, ReaderSettings(options).encoding):
        files = lists_in(scan, ("",), ReaderSettings(options).encoding)
        scan.notes.append(f"A list is one domain, so all beside it are read: {listing(files)}.")
        return read_lists(scan, files, ReaderSettings(options).encoding)
    manifest = read_manifest(scan.root / name, ReaderSettings(options).encoding, options)
    if manifest.unused_columns:
        scan.notes.append(f"Columns that are not read: {listing(manifest.unused_columns)}.")
    if manifest.n_tied:
        notices.caveat(f"{manifest.n_tied:,} {names.TIED}")
    columns = ", ".join(f"{meaning} from {head!r}" for meaning, head in manifest.columns.items())
    layout = f"{_TABLE}{name}, with {columns}"
    return Found(layout, manifest.rows, ordered=manifest.ordered, lines=manifest.lines)


def _in_folder(scan: Scan, options: Hparams) -> Found:
    """Plain folders of domains and classes come first. Among other readings the user decides."""
    layout, readings = ReaderSettings(options).layout, _in_files(scan, options)
    refusal: UserError = UserError(f'{scan.root} holds nothing that "layout": "{layout}" can read.')
    if layout in (None, "folders"):
        try:
            found = plain_folders(scan)
        except LayoutError as error:
            refusal = error
        else:
            if readings and not layout:
                scan.notes.append(f"Read as folders. It could also be {_choices(readings)}.")
            return found
        scan.start_again()
        with suppress(LayoutError):
            deeper = deeper_folders(scan)
            readings = {'"layout": "folders"': (deeper.layout, lambda: deeper)} | readings
    kind = {"folders": '"folders"', "lists": '"lists"', "table": '"images"'}.get(layout, "")
    readings = {option: reading for option, reading in readings.items() if kind in option}
    if not readings:
        raise refusal
    if len(readings) > 1:
        raise UserError(f"{scan.root} can be read as {_choices(readings)}. Choose one.")
    [(option, (_, read))] = readings.items()
    if '"folders"' not in option:
        scan.start_again()
    return read()


def _in_files(scan: Scan, options: Hparams) -> Readings:
    readings: Readings = {}
    encoding = ReaderSettings(options).encoding
    if files := lists_in(scan, LIST_FOLDERS, encoding):
        read = partial(read_lists, scan, files, encoding)
        readings['"layout": "lists"'] = (f"the lists {listing(files, 3)}", read)
    for path in sorted(scan.root.glob("*.[cCtT][sS][vV]")):
        scan.watch(path.name)
        if not is_stray(path.name) and (
            ReaderSettings(options).layout == "table" or _is_table(path, options)
        ):
            read = partial(_in_file, scan, options, path.name)
            readings[f'"images": "{path.name}"'] = (_TABLE + path.name, read)
    return readings


def _is_table(path: Path, options: Hparams) -> bool:
    """It needs only a column of paths: whatever else it lacks is then named."""
    with suppress(UserError):
        wanted = ColumnFinder({"path": HEADINGS["path"]}, options)
        return bool(find_header(path, read_text(path, ReaderSettings(options).encoding), wanted))
    return False


def _choices(readings: Readings) -> str:
    choices = (f"{what} (the hyperparameter {option})" for option, (what, _) in readings.items())
    return " or as ".join(choices)


def _as_on_disk(scan: Scan, path: str) -> str:
    spellings = [path, composed(path), unicodedata.normalize("NFD", path)]
    return next((path for path in spellings if os.path.lexists(scan.root / path)), path)


def _with_amounts(scan: Scan, source: Path, found: Found, options: Hparams) -> Listing:
    """The images are listed as they would be with a single class."""
    if not found.lines:
        raise UserError(
            f"{source} holds classes. Regression needs a CSV file of paths and targets."
        )
    column = pd.Series([row.label for row in found.rows], found.lines, name=TARGET)
    amounts = read_targets(source, column, options)
    kept = np.flatnonzero(~np.isnan(amounts))
    rows = [found.rows[i]._replace(label="0") for i in kept]
    found = replace(found, rows=rows, lines=[found.lines[i] for i in kept])
    whole = _listing(scan, source, found, options | {"task": "classification"})
    paths = (row.path if row.path.isascii() else _as_on_disk(scan, row.path) for row in rows)
    amount_of = dict(zip(paths, amounts[kept].tolist(), strict=True))
    members = {
        key: [(path, amount_of[path]) for path, _ in own] for key, own in whole.environments.items()
    }
    return replace(whole, environments=members, classes=[])


def _listing(scan: Scan, source: Path, found: Found, options: Hparams) -> Listing:
    """One list of classes serves all domains, whichever of them each has."""
    rows = found.rows
    heading = TARGET if f"label from {TARGET!r}" in found.layout.casefold() else "label"
    if is_regression(heading, list({row.label for row in rows}), options):
        return _with_amounts(scan, source, found, options)
    domains_of: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        domains_of[row.label].add(row.domain)
    classes = found.classes or names.in_order(domains_of)
    domains = names.in_order({row.domain for row in rows})

    def find(column: str, name: str) -> tuple[str, int]:
        own = [i for i, row in enumerate(rows) if getattr(row, column) == name]
        lines = found.lines
        return f"line {min(lines[i] for i in own)}" if lines else rows[own[0]].path, len(own)

    names.check_limits(source, classes, domains)
    if StoredRules(options).screens_data:
        trained = {row.label for row in rows if row.role == "train"} if rows[0].role else None
        choice = ReaderSettings(options).missing_labels
        if missing := names.missing_names(source, domains_of, domains, trained, find, choice):
            rest = [r for r in rows if not {("label", r.label), ("domain", r.domain)} & {*missing}]
            if not rest:
                raise UserError(f"{source}: every image lacks its label or its domain.")
            known = found.classes and [c for c in found.classes if ("label", c) not in missing]
            found = replace(found, rows=rest, classes=known, lines=[])
            return _listing(scan, source, found, options | {"missing_labels": "keep"})
        if found.lines and not ReaderSettings(options).task:
            # Folders and lists hold classes by their nature.
            names.check_classes(source, classes)
    scan.notes += names.check_spellings(source, domains, domains_of)
    label_of = {name: label for label, name in enumerate(classes)}
    members: Members = {
        (role, domain): [] for role in (None, "train", "val", "test") for domain in domains
    }
    splits = {}
    for row in rows:
        path = row.path if row.path.isascii() else _as_on_disk(scan, row.path)
        members[row.role, row.domain].append((path, label_of[row.label]))
        if row.path in found.splits:
            splits[path] = found.splits[row.path]
    members = {key: own for key, own in members.items() if own}
    return Listing(members, classes, found.ordered, splits, found.layout)
