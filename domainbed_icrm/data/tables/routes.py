"""The routes to the reader: a file of a table, arrays or texts; and the same given in Python."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.tables import files
from domainbed_icrm.data.tables.arrays import column_of, inputs_of, plain_values
from domainbed_icrm.data.tables.cells import with_numbers
from domainbed_icrm.data.tables.columns import as_frame
from domainbed_icrm.data.tables.groups import Source, as_names
from domainbed_icrm.data.tables.headings import COMMON, OPTIONAL, Wanted, folded, option_of
from domainbed_icrm.data.tables.reading import Given, read
from domainbed_icrm.data.tables.rows import RowDataset, TableRows
from domainbed_icrm.data.texts import as_texts
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams

TEXT_HEADINGS = ("text", "sentence", "review", "comment", "content", "x")
ARRAY_NAMES = ("x", "inputs", "features", "signals", "images", "data")


class TableDomains(EnvironmentDataset):
    def __new__(cls, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> Any:
        path, wanted = (
            files.the_file(root, "TableDomains", hparams, files.TABLES),
            Wanted(COMMON, hparams),
        )
        declared = as_names(hparams["categorical_columns"])
        given = _of_columns(path, *files.read_frame(path, wanted, hparams, declared))
        dataset = _read_file(given, hparams, test_envs)
        assert isinstance(dataset, TableRows)

        def reopen(as_text: set[str]) -> pd.DataFrame:
            """pandas has turned 007 into 7 where only a model knows that these are categories."""
            frame = _of_columns(path, *files.read_frame(path, wanted, hparams, as_text)).x
            frame = frame.loc[:, ~frame.columns.duplicated()]  # type: ignore[union-attr]
            frame = with_numbers(frame, as_text, hparams["decimal"], str(path))
            return frame if dataset.kept_rows is None else frame.iloc[dataset.kept_rows]

        dataset.reopen = reopen
        return dataset


class TextDomains(EnvironmentDataset):
    def __new__(cls, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> Any:
        path = files.the_file(root, "TextDomains", hparams, files.TABLES)
        wanted = Wanted({"text": TEXT_HEADINGS, **COMMON}, hparams)
        frame, found, _ = files.read_frame(path, wanted, hparams)
        keys = {meaning: frame.iloc[:, position] for meaning, position in found.items()}
        return _read_file(Given(path, keys, keys["text"]), hparams, test_envs)


class ArrayDomains(EnvironmentDataset):
    def __new__(cls, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> Any:
        path = files.the_file(root, "ArrayDomains", hparams, (".npz",))
        arrays, class_names = files.read_npz(path, Wanted({"x": ARRAY_NAMES, **COMMON}, hparams))
        try:
            x = inputs_of(arrays.pop("x")[1], "x")
            keys = {
                meaning: column_of(values, name, x) for meaning, (name, values) in arrays.items()
            }
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        known = None if class_names is None else list(map(str, plain_values(class_names.ravel())))
        if known:
            hparams = hparams | {"task": "classification"}
        given = Given(path, keys, x, named=False, is_array=True, class_names=known)
        return _read_file(given, hparams, test_envs)


def copy_of(frame: Any) -> pd.DataFrame:
    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"frame must be a pandas DataFrame, not {type(frame).__name__}.")
    if frame.empty:
        raise UserError("frame needs rows, and at least one column of features.")
    return frame.copy()


def of_frame(frame: pd.DataFrame, options: Hparams) -> Given:
    """As in a file, a column may be the split or the order by its heading alone."""
    listed = set(map(folded, as_names(options["feature_columns"])))
    has_roles = options["test_domains"] is not None or options["val_domains"] is not None
    for meaning in OPTIONAL:
        is_off = (
            meaning in listed or options["job_format"] == 1 or (meaning == "split" and has_roles)
        )
        if is_off and options[option_of(meaning)] is None:
            options = options | {option_of(meaning): False}
    table = as_frame(frame)
    found = Wanted(COMMON, options).locate("frame", list(table.columns))
    return _of_columns("frame", table, found, [str(name) for name in frame.index.names if name])


def of_arrays(x: Any, keys: Mapping[str, Any]) -> Given:
    inputs = inputs_of(x, "x")
    columns = _columns(keys, x if isinstance(x, pd.DataFrame | pd.Series) else range(len(inputs)))
    return Given("data", columns, inputs, named=isinstance(x, pd.DataFrame), is_array=True)


def of_texts(texts: Any, keys: Mapping[str, Any]) -> Given:
    if not (raw := as_texts(texts, "texts")):
        raise UserError("texts is empty.")
    column = pd.Series(raw, dtype=object, name=getattr(texts, "name", None))
    return Given("texts", _columns(keys, texts), column)


def _columns(keys: Mapping[str, Any], x: Any) -> dict[str, pd.Series]:
    return {
        meaning: column_of(values, "y" if meaning == "label" else meaning, x)
        for meaning, values in keys.items()
        if meaning in ("label", "domain") or not (values is None or values is False)
    }


def _of_columns(
    source: Source, frame: pd.DataFrame, found: Mapping[str, int], index: Collection[str]
) -> Given:
    keys = {meaning: frame.iloc[:, position] for meaning, position in found.items()}
    others = frame.iloc[:, [i for i in range(frame.shape[1]) if i not in found.values()]]
    return Given(source, keys, others, index=index)


def _read_file(given: Given, hparams: Hparams, test_envs: Sequence[int]) -> RowDataset:
    dataset = read(given, hparams, test_envs)
    columns = ", ".join(f"{meaning} from {key.name!r}" for meaning, key in given.keys.items())
    dataset.layout = f"{Path(given.source).name}, with {columns}"
    return dataset
