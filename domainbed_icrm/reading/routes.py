"""The routes to the reader: a frame, arrays or texts that are given in Python."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from domainbed_icrm.data.texts import as_texts
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading import frames
from domainbed_icrm.reading.csv_files import COMMON, OPTIONAL, ColumnFinder, folded, option_of
from domainbed_icrm.reading.groups import Origin, RawData, as_names
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules


def copy_of(given: Any) -> pd.DataFrame:
    if not isinstance(frame := frames.as_pandas(given), pd.DataFrame):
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
    table = frames.as_frame(frame)
    found = ColumnFinder(COMMON, options).locate("frame", list(table.columns))
    return of_columns("frame", table, found, [str(name) for name in frame.index.names if name])


def of_arrays(given: Any, keys: Mapping[str, Any]) -> RawData:
    x = frames.as_pandas(given)
    inputs = frames.inputs_of(x, "x")
    columns = _columns(keys, x if isinstance(x, pd.DataFrame | pd.Series) else range(len(inputs)))
    return RawData("data", columns, inputs, named=isinstance(x, pd.DataFrame), is_array=True)


def of_texts(given: Any, keys: Mapping[str, Any]) -> RawData:
    texts = frames.as_pandas(given)
    if not (raw := as_texts(texts, "texts")):
        raise UserError("texts is empty.")
    column = pd.Series(raw, dtype=object, name=texts.name if isinstance(texts, pd.Series) else None)
    return RawData("texts", _columns(keys, texts), column)


def _columns(keys: Mapping[str, Any], x: Any) -> dict[str, pd.Series]:
    return {
        meaning: frames.column_of(values, "y" if meaning == "label" else meaning, x)
        for meaning, values in keys.items()
        if meaning in ("label", "domain") or not (values is None or values is False)
    }


def of_columns(
    source: Origin, frame: pd.DataFrame, found: Mapping[str, int], index: Collection[str]
) -> RawData:
    keys = {meaning: frame.iloc[:, position] for meaning, position in found.items()}
    others = frame.iloc[:, [i for i in range(frame.shape[1]) if i != found["label"]]]
    return RawData(source, frames.with_one_domain(keys), others, index=index)
