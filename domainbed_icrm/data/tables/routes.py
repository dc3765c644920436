"""The routes to the reader: a file of a table, arrays or texts; and the same given in Python."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from domainbed_icrm.core.task import as_name
from domainbed_icrm.data.base import UsersFile
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.data.tables import files
from domainbed_icrm.data.tables.columns import Columns
from domainbed_icrm.data.tables.csv_files import COMMON, OPTIONAL, ColumnFinder, folded, option_of
from domainbed_icrm.data.tables.frames import (
    as_frame,
    as_pandas,
    column_of,
    inputs_of,
    with_one_domain,
)
from domainbed_icrm.data.tables.groups import Origin, RawData, as_names
from domainbed_icrm.data.tables.reading import read
from domainbed_icrm.data.tables.rows import RowDataset
from domainbed_icrm.data.texts import as_texts
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules

TEXT_HEADINGS = ("text", "sentence", "review", "comment", "content", "x")
ARRAY_NAMES = ("x", "inputs", "features", "signals", "images", "data")


class TableDomains(UsersFile):
    @staticmethod
    def open(
        root: str | None, test_envs: Sequence[int], hparams: Hparams, stored: Sequence[Reader]
    ) -> RowDataset:
        path = files.the_file(root, "TableDomains", hparams, files.TABLES)
        as_text = as_names(ReaderSettings(hparams).categorical_columns)
        if stored and isinstance(stored[0], Columns):
            as_text += stored[0].categorical
        raw = _of_columns(
            path, *files.read_frame(path, ColumnFinder(COMMON, hparams), hparams, as_text)
        )
        return _read_file(raw, hparams, test_envs, stored)


class TextDomains(UsersFile):
    @staticmethod
    def open(
        root: str | None, test_envs: Sequence[int], hparams: Hparams, stored: Sequence[Reader]
    ) -> RowDataset:
        path = files.the_file(root, "TextDomains", hparams, files.TABLES)
        finder = ColumnFinder({"text": TEXT_HEADINGS, **COMMON}, hparams)
        raw = _of_columns(path, *files.read_frame(path, finder, hparams))
        return _read_file(replace(raw, x=raw.keys["text"]), hparams, test_envs, stored)


class ArrayDomains(UsersFile):
    @staticmethod
    def open(
        root: str | None, test_envs: Sequence[int], hparams: Hparams, stored: Sequence[Reader]
    ) -> RowDataset:
        path = files.the_file(root, "ArrayDomains", hparams, (".npz",))
        arrays, class_names = files.read_npz(
            path, ColumnFinder({"x": ARRAY_NAMES, **COMMON}, hparams)
        )
        try:
            x = inputs_of(arrays.pop("x")[1], "x")
            keys = {
                meaning: column_of(values, name, x) for meaning, (name, values) in arrays.items()
            }
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        raw = RawData(path, with_one_domain(keys), x, named=False, is_array=True)
        if class_names is not None:
            raw = replace(raw, class_names=list(map(as_name, class_names.ravel())))
            hparams = hparams | {"task": "classification"}
        return _read_file(raw, hparams, test_envs, stored)


def copy_of(given: Any) -> pd.DataFrame:
    if not isinstance(frame := as_pandas(given), pd.DataFrame):
        raise UserError(
            f"frame must be a DataFrame of pandas or polars, or an Arrow table, not "
            f"{type(given).__name__}."
        )
    if frame.empty:
        raise UserError("frame needs rows, and at least one column of features.")
    return frame.copy()


def of_frame(frame: pd.DataFrame, options: Hparams) -> RawData:
    """As in a file, a column may be the split or the order by its heading alone."""
    settings = ReaderSettings(options)
    listed = set(map(folded, as_names(settings.feature_columns)))
    has_roles = settings.test_domains is not None or settings.val_domains is not None
    screens = StoredRules(options).screens_data
    for meaning in OPTIONAL:
        is_off = meaning in listed or not screens or (meaning == "split" and has_roles)
        if is_off and options[option_of(meaning)] is None:
            options = options | {option_of(meaning): False}
    table = as_frame(frame)
    found = ColumnFinder(COMMON, options).locate("frame", list(table.columns))
    return _of_columns("frame", table, found, [str(name) for name in frame.index.names if name])


def of_arrays(given: Any, keys: Mapping[str, Any]) -> RawData:
    x = as_pandas(given)
    inputs = inputs_of(x, "x")
    columns = _columns(keys, x if isinstance(x, pd.DataFrame | pd.Series) else range(len(inputs)))
    return RawData("data", columns, inputs, named=isinstance(x, pd.DataFrame), is_array=True)


def of_texts(given: Any, keys: Mapping[str, Any]) -> RawData:
    texts = as_pandas(given)
    if not (raw := as_texts(texts, "texts")):
        raise UserError("texts is empty.")
    column = pd.Series(raw, dtype=object, name=texts.name if isinstance(texts, pd.Series) else None)
    return RawData("texts", _columns(keys, texts), column)


def _columns(keys: Mapping[str, Any], x: Any) -> dict[str, pd.Series]:
    return {
        meaning: column_of(values, "y" if meaning == "label" else meaning, x)
        for meaning, values in keys.items()
        if meaning in ("label", "domain") or not (values is None or values is False)
    }


def _of_columns(
    source: Origin, frame: pd.DataFrame, found: Mapping[str, int], index: Collection[str]
) -> RawData:
    keys = with_one_domain(
        {meaning: frame.iloc[:, position] for meaning, position in found.items()}
    )
    others = frame.iloc[:, [i for i in range(frame.shape[1]) if i != found["label"]]]
    is_text = isinstance(source, Path) and source.suffix.lower() not in files.PARQUET
    return RawData(source, keys, others, index=index, is_text=is_text)


def _read_file(
    raw: RawData, hparams: Hparams, test_envs: Sequence[int], stored: Sequence[Reader]
) -> RowDataset:
    dataset = read(raw, hparams, test_envs, stored)
    columns = ", ".join(f"{meaning} from {key.name!r}" for meaning, key in raw.keys.items())
    dataset.layout = f"{Path(raw.source).name}, with {columns}"
    return dataset
