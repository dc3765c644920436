"""A user's own images: folders, list files or a CSV manifest."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.folders import LayoutError, Scan, is_stray
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.data.texts import composed
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading.csv_files import ColumnFinder, find_header, read_text
from domainbed_icrm.reading.groups import read_groups
from domainbed_icrm.reading.images import layouts
from domainbed_icrm.reading.images.dataset import FileDataset, Listing
from domainbed_icrm.reading.images.layouts import PLAIN, TABLE, Found
from domainbed_icrm.registry.presets import COLUMNS
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules

#: What a folder may hold, with the option that chooses it -> how to read that
Readings = dict[str, Callable[[], Found]]


class ImageDomains(FileDataset):
    CHECKPOINT_FREQ = 300
    is_users = True

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        source = data_folder(root, "ImageDomains") / (ReaderSettings(hparams).images or "")
        if not (source.is_dir() or source.is_file()):
            raise layouts.wrong_layout(source)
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
        for key in [*used, *(COLUMNS if self.layout.startswith(TABLE) else ())]:
            hparams.get(key)


def _in_file(scan: Scan, options: Hparams, name: str) -> Found:
    scan.watch(name)
    encoding = options["encoding"]
    if not layouts.is_list(scan.root / name, encoding):
        return layouts.read_manifest(scan.root / name, options)
    files = layouts.lists_in(scan, ("",), encoding)
    scan.notes.append(f"A list is one domain, so all beside it are read: {listing(files)}.")
    return layouts.read_lists(scan, files, encoding)


def _in_folder(scan: Scan, options: Hparams) -> Found:
    """Plain folders of domains and classes come first. Among other readings the user decides."""
    layout, readings = options["layout"], _in_files(scan, options)
    refusal: UserError = UserError(f'{scan.root} holds nothing that "layout": "{layout}" can read.')
    if layout in (None, "folders"):
        try:
            found = layouts.plain_folders(scan)
        except LayoutError as error:
            refusal = error
        else:
            if readings:
                scan.notes.append(f"Read as folders. It could also be {' or '.join(readings)}.")
            return found
        with suppress(LayoutError):
            deeper = layouts.deeper_folders(scan).layout
            readings[f'{deeper} ("layout": "folders")'] = partial(layouts.deeper_folders, scan)
        scan.notes, scan.not_images = [], set()  # They were about readings that were only tried.
    if len(readings) > 1:
        choices = " or as ".join(readings)
        raise UserError(f"{scan.root} can be read as {choices}. Choose one by its hyperparameter.")
    if not readings:
        raise refusal
    return readings.popitem()[1]()


def _in_files(scan: Scan, options: Hparams) -> Readings:
    readings: Readings = {}
    layout, encoding = options["layout"], options["encoding"]
    files = layouts.lists_in(scan, layouts.LIST_FOLDERS, encoding)
    if files and layout in (None, "lists"):
        read = partial(layouts.read_lists, scan, files, encoding)
        readings[f'the lists {listing(files, 3)} ("layout": "lists")'] = read
    for path in sorted(scan.root.glob("*.[cCtT][sS][vV]")):
        scan.watch(path.name)
        is_table = layout == "table" or (not layout and _has_paths(path, options))
        if is_table and not is_stray(path.name):
            read = partial(layouts.read_manifest, path, options)
            readings[f'{TABLE}{path.name} ("images": "{path.name}")'] = read
    return readings


def _has_paths(path: Path, options: Hparams) -> bool:
    """A table needs only this column to count: whatever else it lacks is then named."""
    with suppress(UserError):
        wanted = ColumnFinder({"path": layouts.PATHS}, options)
        return bool(find_header(path, read_text(path, options["encoding"]), wanted))
    return False


def _as_on_disk(root: Path, path: str) -> str:
    spellings = [] if path.isascii() else [path, composed(path), unicodedata.normalize("NFD", path)]
    return next((path for path in spellings if os.path.lexists(root / path)), path)


def _listing(scan: Scan, source: Path, found: Found, options: Hparams) -> Listing:
    """Labels, domains and splits are read as a table's are."""
    table = found.table
    if not found.label_heading:
        if options["task"] == "regression":
            raise UserError(
                f"{source} holds classes. Regression needs a CSV file of paths and targets."
            )
        options = options | {"task": "classification"}
        table = table.set_axis(table.path.to_numpy())  # An error names a row by its index.
    keys = {meaning: table[meaning] for meaning in ("domain", "split") if meaning in table}
    keys["label"] = table.label.rename(found.label_heading)
    groups, kept = read_groups(source, keys, options, spelling=str)
    classes, labels = groups.classes, groups.labels
    if found.classes:
        classes = sorted(classes, key=found.classes.index)
        labels = np.array([classes.index(name) for name in groups.classes])[labels]
    listed = table.path if kept is None else table.path.iloc[kept]
    paths = {path: _as_on_disk(scan.root, path) for path in listed}
    examples = list(zip(paths.values(), labels.tolist(), strict=True))
    members = {(role, name): [examples[i] for i in rows] for name, role, rows in groups.members}
    splits = {paths[path]: roles for path, roles in found.splits.items() if path in paths}
    return Listing(members, classes, "order" in table, splits, found.layout)
