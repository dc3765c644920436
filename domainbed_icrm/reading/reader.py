"""The one reader: the columns of a file, a frame or arrays become a dataset."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.data.readers import Reader, Scaling
from domainbed_icrm.data.texts import Tokens, as_texts
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading import names
from domainbed_icrm.reading.cells import Cells
from domainbed_icrm.reading.columns import Columns
from domainbed_icrm.reading.features import KEEP, Table
from domainbed_icrm.reading.frames import headings_of
from domainbed_icrm.reading.groups import Groups, Origin, RawData, read_groups
from domainbed_icrm.reading.rows import ArrayRows, RowDataset, TableRows, TextRows
from domainbed_icrm.registry.backbones import encoder_of
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules

#: A feature whose class means follow the labels this closely shows that those are scores.
TREND = 0.9


def read(
    raw: RawData, options: Hparams, unseen: Collection[int] = (), stored: Sequence[Reader] = ()
) -> RowDataset:
    """`unseen` are the environments that do not train, where the data gives them no role.

    With a model's `stored` readers, nothing is decided about a table's columns again.
    """
    screens = StoredRules(options).screens_data
    with notices.collecting() as notes:
        groups, kept = read_groups(raw.source, raw.keys, options)
        groups, x = _with_users_classes(raw, groups, kept), raw.x
        if kept is not None:
            x = x[kept] if isinstance(x, np.ndarray) else x.iloc[kept]
        if isinstance(x, pd.Series):
            dataset: RowDataset = _texts(raw.source, groups, x, options)
        elif isinstance(x, np.ndarray) or (raw.is_array and not screens):
            dataset = _arrays(raw.source, groups, x, options, groups.training(unseen))
        elif stored and isinstance(stored[0], Columns):
            dataset = TableRows(Table(raw, x, groups, options), stored[0])
        else:
            dataset = _table(Table(raw, x, groups, options), groups.training(unseen))
    dataset.is_users, dataset.notes, dataset.kept_rows = True, notes, kept
    dataset.raw_data = raw
    dataset.headings = {k: headings_of(raw.keys[k]) for k in ("domain", "order") if k in raw.keys}
    if screens:  # Only a model with no hashes of its examples needs these.
        dataset.contents = ()
    return dataset


def _texts(source: Origin, groups: Groups, column: pd.Series, options: Hparams) -> TextRows:
    if (empty := column.isna() | column.eq("")).any():
        notices.caveat(f"{empty.sum():,} texts are empty, the first in row {empty.idxmax()}.")
    where = f"{source}: the column {column.name!r}" if isinstance(source, Path) else source
    texts = as_texts(column.astype(object).where(~empty, ""), where)
    return TextRows(groups, texts, Tokens.of(options, column.name))


def _arrays(
    source: Origin, groups: Groups, given: np.ndarray, options: Hparams, rows: np.ndarray
) -> ArrayRows:
    x = np.ascontiguousarray(given, np.float32)
    settings = ReaderSettings(options)
    scaled = not encoder_of(options) and settings.standardize  # An encoder has its own scale.
    if not StoredRules(options).screens_data:
        return ArrayRows(groups, x, Scaling.fit(x, rows) if scaled else None)
    last = settings.channels_last
    doubtful = x.shape[1] > x.shape[2] if x.ndim == 3 else x.shape[-1] <= 4 < x.shape[1]
    if last is None and doubtful:
        raise UserError(
            f"{source}: x has the shape {x.shape}, which may mean {x.shape[1]} channels or "
            f"{x.shape[-1]}. Set channels_last to false for the first, or to true for the second."
        )
    reader = Scaling.fit(x, rows, scaled, bool(last), notes_scale=True)
    return ArrayRows(groups, x, reader, *(["channels last"] if last else []))


def _table(table: Table, rows: np.ndarray) -> TableRows:
    reader, cells = table.fit(rows)
    groups = table.groups
    if groups.may_be_scores and names.are_many_numbers(groups.classes):
        names.check_classes(table.source, groups.classes, _has_trend(cells, groups))
    dataset = TableRows(table, reader, cells)
    if unusable := sorted(reader.columns.keys() & reader.left_out.keys()):
        dataset.untrainable = (
            f"{table.source} has no feature: {unusable[0]!r} {reader.left_out[unusable[0]]}. "
            f"To use it, name it in {KEEP}."
        )
    return dataset


def _has_trend(cells: Cells, groups: Groups) -> bool:
    """True if a feature's mean in each class follows the class's number in a line."""
    scores, counts = np.array(groups.classes, float), np.bincount(groups.labels)
    numbers = (np.nan_to_num(own) for name, own in cells.columns() if name not in cells.levels)
    means = (np.bincount(groups.labels, own) / counts for own in numbers)
    spreads = (np.cov(own, scores, aweights=counts) for own in means)
    return any(cov[0, 1] ** 2 > TREND**2 * cov[0, 0] * cov[1, 1] > 0 for cov in spreads)


def _with_users_classes(raw: RawData, groups: Groups, kept: np.ndarray | None) -> Groups:
    """With the names that an .npz gives the classes, or else with the user's own values."""
    known, classes = raw.class_names, groups.classes
    if known and classes and all(name.lstrip("-").isdigit() for name in classes):
        if not all(0 <= int(name) < len(known) for name in classes):
            raise UserError(
                f"{raw.source} has {len(known)} class_names, so its labels must be from 0 to "
                f"{len(known) - 1}, not {listing(classes)}."
            )
        return replace(groups, classes=[known[int(name)] for name in classes])
    if not classes or raw.is_text:
        return groups
    first_rows = np.unique(groups.labels, return_index=True)[1]
    values = raw.keys["label"].iloc[first_rows if kept is None else kept[first_rows]]
    return replace(groups, class_values=values.tolist())
