"""The routes to the reader: a file of a table, arrays or texts; and the same given in Python."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.tables import files
from domainbed_icrm.data.tables.cells import with_numbers
from domainbed_icrm.data.tables.columns import as_frame
from domainbed_icrm.data.tables.csv_files import COMMON, OPTIONAL, Wanted, folded, option_of
from domainbed_icrm.data.tables.groups import Source, as_names
from domainbed_icrm.data.tables.reading import Given, read
from domainbed_icrm.data.tables.rows import RowDataset, TableRows
from domainbed_icrm.data.texts import as_texts
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams, ReaderSettings


def inputs_of(x: Any, name: str) -> pd.DataFrame | np.ndarray:
    """A copy: vectors as a table, and signals or images as float32."""
    if isinstance(x, pd.DataFrame):
        given = x.reset_index(drop=True)
    else:
        try:
            if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor):
                x = torch.stack(list(x))
            if isinstance(x, Tensor):
                x = x.detach().to("cpu", torch.promote_types(x.dtype, torch.float32))
            given = (
                np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else np.asarray(x)
            )
            if given.dtype.kind not in "biufO" + "U" * (given.ndim == 2):
                raise TypeError(f"it holds {given.dtype}")
            if given.ndim != 2:
                with np.errstate(over="ignore"):
                    given = given.astype(np.float32 if given.ndim > 2 else float)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{name} must be numbers, with one shape for all rows: {error}."
            ) from error
    if not given.ndim or not given.size:
        raise UserError(f"{name} must have a row for each example, but its shape is {given.shape}.")
    if given.ndim < 3:
        return as_frame(given).copy()
    if not (finite := np.isfinite(given).reshape(len(given), -1).all(1)).all():
        raise UserError(
            f"{name} holds NaN or infinity in {np.count_nonzero(~finite):,} rows, first in row "
            f"{finite.argmin()}. Fill in or remove such values."
        )
    return given


def column_of(values: Any, name: str, x: Any) -> pd.Series:
    """One value for each row of `x`."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [value.tolist() for value in values]
    values = values.detach().cpu().tolist() if isinstance(values, Tensor) else values
    if isinstance(values, pd.Series | pd.Categorical):
        column = pd.Series(values, copy=True)
    else:
        # As objects, or NumPy would turn a missing value among texts into the text "nan".
        array = np.array(values, None if isinstance(values, np.ndarray) else object)
        array = array[:, 0] if array.shape[1:] == (1,) else array
        if array.ndim != 1:
            raise UserError(
                f"{name} must have one value for each of the {len(x):,} examples, not the shape "
                f"{array.shape}."
            )
        column = pd.Series(plain_values(array)).infer_objects()
    if len(column) != len(x):
        raise UserError(f"{name} has {len(column):,} rows, but x has {len(x):,}.")
    both_indexed = isinstance(values, pd.Series) and isinstance(x, pd.DataFrame | pd.Series)
    if both_indexed and not x.index.equals(values.index) and set(x.index) == set(values.index):
        raise UserError(
            f"{name} and x have the same index in another order, so their rows may go together by "
            f"index or by position. Pass {name}.loc[x.index], or {name}.to_numpy()."
        )
    return column.reset_index(drop=True).rename(name if column.name is None else column.name)


def plain_values(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "replace")
    return values.astype(float) if values.dtype.kind == "f" else values  # pandas lacks float16.


TEXT_HEADINGS = ("text", "sentence", "review", "comment", "content", "x")
ARRAY_NAMES = ("x", "inputs", "features", "signals", "images", "data")


class TableDomains(EnvironmentDataset):
    def __new__(cls, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> Any:
        path, wanted = (
            files.the_file(root, "TableDomains", hparams, files.TABLES),
            Wanted(COMMON, hparams),
        )
        declared = as_names(ReaderSettings(hparams).categorical_columns)
        given = _of_columns(path, *files.read_frame(path, wanted, hparams, declared))
        dataset = _read_file(given, hparams, test_envs)
        assert isinstance(dataset, TableRows)

        def reopen(as_text: set[str]) -> pd.DataFrame:
            """pandas has turned 007 into 7 where only a model knows that these are categories."""
            frame = _of_columns(path, *files.read_frame(path, wanted, hparams, as_text)).x
            frame = frame.loc[:, ~frame.columns.duplicated()]  # type: ignore[union-attr]
            frame = with_numbers(frame, as_text, ReaderSettings(hparams).decimal, str(path))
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
    settings = ReaderSettings(options)
    listed = set(map(folded, as_names(settings.feature_columns)))
    has_roles = settings.test_domains is not None or settings.val_domains is not None
    for meaning in OPTIONAL:
        is_off = meaning in listed or settings.job_format == 1 or (meaning == "split" and has_roles)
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
