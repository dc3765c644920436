"""The one reader: a file, a frame or arrays become columns, and those become a dataset."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.core.backbones import encoder_of
from domainbed_icrm.data.folders import some
from domainbed_icrm.data.readers import Scaling
from domainbed_icrm.data.tables import cells, names
from domainbed_icrm.data.tables.cells import Cells
from domainbed_icrm.data.tables.columns import MAX_CATEGORIES, Columns
from domainbed_icrm.data.tables.csv_files import OPTIONAL, folded
from domainbed_icrm.data.tables.groups import Groups, Source, as_names, read_groups
from domainbed_icrm.data.tables.rows import ArrayRows, RowDataset, TableRows, TextRows
from domainbed_icrm.data.tables.screening import KEEP, leaking_columns
from domainbed_icrm.data.texts import Tokens, as_texts
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.settings import Hparams, ReaderSettings

#: A feature whose class means follow the labels this closely shows that those are amounts.
TREND = 0.9


@dataclass(frozen=True)
class Given:
    """What a route hands to `read`."""

    source: Source
    #: meaning -> its column: the label and the domain, and maybe the split and the order
    keys: Mapping[str, pd.Series]
    #: A table's other columns; signals or images; or texts.
    x: pd.DataFrame | np.ndarray | pd.Series
    #: False for the columns of an array.
    named: bool = True
    #: True if the vectors came as an array, or in its place.
    is_array: bool = False
    #: The columns that were a frame's index.
    index: Collection[str] = ()
    class_names: Sequence[str] | None = None


def read(given: Given, options: Hparams, unseen: Collection[int] = ()) -> RowDataset:
    """`unseen` are the environments that do not train, where the data gives them no role."""
    settings = ReaderSettings(options)
    with notices.collecting() as notes:
        groups, kept = read_groups(given.source, given.keys, options)
        groups, x = _with_class_names(given, groups), given.x
        if isinstance(x, pd.DataFrame) and not given.is_array:
            listed = as_names(settings.feature_columns)
            for meaning, key in given.keys.items():
                x = x.assign(**{key.name: key}) if meaning != "label" and key.name in listed else x
        if kept is not None:
            x = x[kept] if isinstance(x, np.ndarray) else x.iloc[kept]
        if isinstance(x, pd.Series):
            dataset: RowDataset = _texts(given.source, groups, x, options)
        elif isinstance(x, np.ndarray) or (given.is_array and settings.job_format == 1):
            dataset = _arrays(given.source, groups, x, options, groups.training(unseen))
        else:
            dataset = _table(replace(given, x=x), groups, options, groups.training(unseen))
    dataset.is_users, dataset.notes, dataset.kept_rows = True, notes, kept
    dataset.given = given
    dataset.headings = {k: str(given.keys[k].name) for k in ("domain", "order") if k in given.keys}
    if settings.job_format > 1:  # Only a model of format 1 needs them to know its data again.
        dataset.contents = ()
    return dataset


def _texts(source: Source, groups: Groups, column: pd.Series, options: Hparams) -> TextRows:
    if (empty := column.isna() | column.eq("")).any():
        notices.caveat(f"{empty.sum():,} texts are empty, the first in row {empty.idxmax()}.")
    where = f"{source}: the column {column.name!r}" if isinstance(source, Path) else source
    texts = as_texts(column.astype(object).where(~empty, ""), where)
    return TextRows(groups, texts, Tokens.of(options, column.name))


def _arrays(
    source: Source, groups: Groups, x: Any, options: Hparams, rows: np.ndarray
) -> ArrayRows:
    x = np.ascontiguousarray(x, np.float32)
    settings = ReaderSettings(options)
    scaled = not encoder_of(options) and settings.standardize  # An encoder has its own scale.
    if settings.job_format == 1:
        return ArrayRows(groups, x, Scaling.fit(x, rows) if scaled else None)
    last = settings.channels_last
    doubtful = x.shape[1] > x.shape[2] if x.ndim == 3 else x.shape[-1] <= 4 < x.shape[1]
    if last is None and doubtful:
        raise UserError(
            f"{source}: x has the shape {x.shape}, which may mean {x.shape[1]} channels or "
            f"{x.shape[-1]}. Set channels_last to false for the first, or to true for the second."
        )
    reader = Scaling.fit(x, rows, scaled, bool(last), notes_scale=True)
    return ArrayRows(groups, x, reader, *["channels last"] * bool(last))


def _table(given: Given, groups: Groups, options: Hparams, rows: np.ndarray) -> TableRows:
    settings = ReaderSettings(options)
    source, frame, version = str(given.source), given.x, min(settings.job_format, 2)
    assert isinstance(frame, pd.DataFrame)
    listed = named_columns(source, frame.columns, options, "feature_columns")
    offered = listed or _offered(given, version)
    if twice := set(offered) & set(frame.columns[frame.columns.duplicated()]):
        raise UserError(f"{source} has two columns {min(twice)!r}. Remove or rename one.")
    if not offered:
        raise UserError(f"{source} has no column of features.")
    declared = named_columns(source, frame.columns, options, "categorical_columns")
    declared = [name for name in declared if name in offered]
    features = frame if offered == list(frame.columns) else frame[offered]
    if version > 1 or isinstance(given.source, Path):
        features = cells.with_numbers(features, declared, settings.decimal, source)
    if len(offered) < frame.shape[1]:  # A model that was trained with others finds them too.
        others = frame.loc[:, ~frame.columns.isin(offered) & ~frame.columns.duplicated()]
        frame = pd.concat([features, others.set_axis(features.index)], axis=1)
    else:
        frame = features
    table = Cells.of(features, {*declared, *cells.of_categories(features)}, source)
    missing, left_out, untrainable = {}, {}, None
    if version > 1:
        missing = _mark_missing(table, settings.missing_values)
        domains = [own for *_, own in groups.members]
        left_out = leaking_columns(table, groups.labels, domains, {*listed, *declared}, source)
        if len(left_out) == len(table.names):  # A model of one's own may still be scored on them.
            name, reason = next(iter(left_out.items()))
            untrainable = f"{source} has no feature: {name!r} {reason}. To use it, {KEEP}."
            left_out = {}
        for name, reason in left_out.items():
            notices.caveat(f"The column {name!r} {reason}, so it is left out. To keep it, {KEEP}.")
        table = table.without(left_out)
        if groups.may_be_scores and names.are_many_numbers(groups.classes):
            names.check_classes(given.source, groups.classes, _has_trend(table, groups))
    standardize = version == 1 or settings.standardize
    columns = Columns.statistics(table, rows, standardize, version)
    for name, about in columns.items():
        if name in missing and "mean" in about:
            about["missing"] = missing[name]
        if name in table.levels:
            _check_categories(features[name], table, about["categories"], rows, source, version)
    finds_missing = version > 1 and standardize and settings.missing_values is None
    reader = Columns(columns, version, offered if left_out else None, given.named, finds_missing)
    if not given.named and not (left_out or table.levels):  # As for any other array.
        contents = [table.values.shape, np.nan_to_num(table.values, nan=np.inf).astype("<f4")]
    else:
        contents = list(_contents(table, columns, version))
    dataset = TableRows(groups, frame, offered, source, reader, table, contents)
    dataset.untrainable = untrainable
    return dataset


def named_columns(
    source: object, headings: Collection[str], options: Hparams, option: str
) -> list[str]:
    """The columns that an option lists. Case and punctuation make no difference."""
    if not (wanted := as_names(options.get(option))):
        return []
    known, found = {folded(name): name for name in headings} | {n: n for n in headings}, []
    for name in map(str.strip, wanted):
        if (heading := known.get(name, known.get(folded(name)))) is None:
            raise UserError(
                f"{option} names {name!r}, which is none of the features of {source}: "
                f"{some(list(headings), 12)}.{nearest(name, headings)}"
            )
        found.append(heading)
    return list(dict.fromkeys(found))


def _offered(given: Given, version: int) -> list[str]:
    """The columns that are features unless the user lists others."""
    offered, in_file = [], isinstance(given.source, Path)
    for name, column in given.x.items():  # type: ignore[union-attr]
        reason = None
        if re.fullmatch(r"|Unnamed: [\d.]+", name) and (version > 1 or in_file):
            reason = "has no name, as a saved index has none"
        elif name in given.index and (version > 1 or not in_file):
            reason = "is the index"
        elif version > 1 and given.named and folded(name) in OPTIONAL:
            reason = f"is headed as the {folded(name)}"
        if not reason:
            offered.append(name)
        elif column.notna().any():
            notices.caveat(f"The column {name!r} {reason}, so it is left out. To keep it, {KEEP}.")
    return offered


def _mark_missing(table: Cells, chosen: Any) -> dict[str, list[float]]:
    """Turns codes for a missing number into NaN, and gives those of each column."""
    found, met = {}, []
    for name, values in table.columns():
        if name in table.levels:
            continue
        own = cells.missing_codes(values) if chosen is None else np.ravel(chosen).tolist()
        if own:
            found[name], gaps = own, cells.is_listed(values, own)
            values[gaps] = np.nan
            met.append(f"{', '.join(f'{c:.10g}' for c in own)} in {name!r} ({gaps.sum():,} rows)")
    if found and chosen is None:
        notices.caveat(
            f"Read as missing: {some(met)}. missing_values lists such codes, and [] means none."
        )
    return found


def _has_trend(table: Cells, groups: Groups) -> bool:
    amounts, counts = np.array(groups.classes, float), np.bincount(groups.labels)
    for name, values in table.columns():
        if name not in table.levels:
            means = np.bincount(groups.labels, np.nan_to_num(values)) / counts
            (of_means, both), (_, of_amounts) = np.cov(means, amounts, aweights=counts)
            if both**2 > TREND**2 * of_means * of_amounts > 0:
                return True
    return False


def _check_categories(
    column: pd.Series, table: Cells, known: list[str], rows: np.ndarray, source: str, version: int
) -> None:
    texts = table.levels[column.name]
    is_known = np.isin(np.array(cells.category_names(texts, version), object), known)
    if is_known[table.values[rows, table.names.index(column.name)].astype(int)].mean() >= 0.5:
        return
    if not cells.holds_numbers(column) and all(
        map(names.WITH_SIGNS.fullmatch, sorted(texts)[-20:])
    ):
        first = int(cells.numbers_and_misfits(column)[1].argmax())
        raise UserError(
            f"{cells.cell(column, first, source)}, a number with signs that cannot be read. "
            "Leave out units and thousands separators."
        )
    notices.caveat(
        f"Most values of the column {column.name!r}, such as {max(texts)[:40]!r}, are rare. It is "
        f"read as categories, of which at most {MAX_CATEGORIES} count, so it adds little. Turn "
        "dates into numbers, and leave out names and free text."
    )


def _contents(table: Cells, columns: Mapping[str, Any], version: int) -> Iterator[object]:
    """For a fingerprint, which neither the file's format nor the choice of test domains moves."""
    for name, values in sorted(table.columns(), key=lambda column: column[0]):
        yield name
        if name in table.levels:
            spelt = cells.category_names(table.levels[name], version)
        elif "categories" in columns[name]:  # Training has none of its numbers.
            distinct, values = np.unique(values, return_inverse=True)
            spelt = cells.category_names(list(map(cells.as_name, distinct)), 1)
        else:
            yield np.where(np.isnan(values), np.inf, values + 0.0).astype("<f4")
            continue
        places, merged = pd.factorize(np.array(spelt, object), sort=True)
        yield from (places[values.astype(int)], list(merged))


def _with_class_names(given: Given, groups: Groups) -> Groups:
    known = given.class_names
    if (
        known is None
        or not groups.classes
        or not all(name.lstrip("-").isdigit() for name in groups.classes)
    ):
        return groups
    if not all(0 <= int(name) < len(known) for name in groups.classes):
        raise UserError(
            f"{given.source} has {len(known)} class_names, so its labels must be from 0 to "
            f"{len(known) - 1}, not {some(groups.classes)}."
        )
    return replace(groups, classes=[known[int(name)] for name in groups.classes])
