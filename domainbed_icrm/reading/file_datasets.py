"""A user's file of a table, arrays or texts, as a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from domainbed_icrm.core.task import as_name
from domainbed_icrm.data.base import UsersFile
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading import files
from domainbed_icrm.reading.columns import Columns
from domainbed_icrm.reading.csv_files import COMMON, ColumnFinder
from domainbed_icrm.reading.frames import (
    column_of,
    inputs_of,
    with_one_domain,
)
from domainbed_icrm.reading.groups import RawData, as_names
from domainbed_icrm.reading.reader import read
from domainbed_icrm.reading.routes import of_columns
from domainbed_icrm.reading.rows import RowDataset
from domainbed_icrm.settings import Hparams, ReaderSettings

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
        raw = of_columns(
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
        raw = of_columns(path, *files.read_frame(path, finder, hparams))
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


def _read_file(
    raw: RawData, hparams: Hparams, test_envs: Sequence[int], stored: Sequence[Reader]
) -> RowDataset:
    dataset = read(raw, hparams, test_envs, stored)
    columns = ", ".join(f"{meaning} from {key.name!r}" for meaning, key in raw.keys.items())
    dataset.layout = f"{Path(raw.source).name}, with {columns}"
    return dataset
