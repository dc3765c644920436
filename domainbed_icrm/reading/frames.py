"""The one way in for the tables and columns of pandas, polars and Arrow, and for arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_icrm.core.task import as_name
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading import names


def as_pandas(x: Any) -> Any:
    """Another library's table or column as pandas'. Anything else stays as it is."""
    if isinstance(x, pd.DataFrame | pd.Series | np.ndarray | Tensor):
        return x
    found = nw.from_native(x, allow_series=True, pass_through=True)
    if isinstance(found, nw.LazyFrame):
        found = found.collect()
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame({name: _series(found[name]) for name in found.columns})
    return _series(found) if isinstance(found, nw.Series) else x


def _series(column: Any) -> pd.Series:
    """Through NumPy, since polars needs pyarrow for `to_pandas`."""
    if isinstance(column.dtype, nw.Categorical | nw.Enum):
        return pd.Series(column.to_list(), name=column.name or None, dtype="category")
    found = pd.Series(column.to_numpy(), name=column.name or None)
    if isinstance(column.dtype, nw.Datetime) and column.dtype.time_zone:
        return found.dt.tz_localize("UTC").dt.tz_convert(column.dtype.time_zone)
    return found


def as_frame(x: Any) -> pd.DataFrame:
    """With texts as headings, and with an index that has a name among the columns."""
    if isinstance(x, Tensor):
        x = x.detach().cpu().double().numpy()
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and x.dtype != np.float32:
        x = x.astype(float, copy=False)  # pandas lacks float16, and the other order of bytes.
    frame = pd.DataFrame(as_pandas(x))
    if levels := [name for name in frame.index.names if name and name not in frame]:
        frame = frame.reset_index(levels)
    frame = frame.copy(deep=False)
    frame.columns = [str(heading).strip() for heading in frame.columns]
    return frame


def inputs_of(x: Any, name: str) -> pd.DataFrame | np.ndarray:
    """A copy: vectors as a table, and signals or images as float32."""
    try:
        given = x.reset_index(drop=True) if isinstance(x, pd.DataFrame) else _as_array(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} must be numbers, with one shape for all rows: {error}.") from error
    if not given.ndim or not given.size:
        raise UserError(f"{name} must have a row for each example, but its shape is {given.shape}.")
    if given.ndim < 3:
        return as_frame(given).copy()
    finite = np.isfinite(given).reshape(len(given), -1).all(1)
    if not finite.all():
        raise UserError(
            f"{name} holds NaN or infinity in {np.count_nonzero(~finite):,} rows, first in row "
            f"{finite.argmin()}. Fill in or remove such values."
        )
    return given


def _as_array(x: Any) -> np.ndarray:
    if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor):
        x = torch.stack(list(x))
    if isinstance(x, Tensor):
        x = x.detach().to("cpu", torch.promote_types(x.dtype, torch.float32))
    array = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else np.asarray(x)
    if array.dtype.kind not in ("biufOUS" if array.ndim == 2 else "biufO"):
        raise TypeError(f"it holds {array.dtype}")
    if array.ndim == 2:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32 if array.ndim > 2 else float)


def column_of(values: Any, name: str, x: Any) -> pd.Series:
    """One value for each row of `x`. The domain may come as several columns."""
    values = as_pandas(values)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [value.tolist() for value in values]
    if isinstance(values, Tensor):
        values = values.detach().cpu().tolist()
    if name == "domain" and isinstance(values, pd.DataFrame):
        values = combined([column for _, column in values.items()])
    if isinstance(values, pd.Series | pd.Categorical):
        column = pd.Series(values, copy=True)
    else:
        # As objects, or NumPy would turn a missing value among texts into the text "nan".
        array = np.array(values, None if isinstance(values, np.ndarray) else object)
        if array.shape[1:] == (1,):
            array = array[:, 0]
        if array.ndim != 1:
            raise UserError(
                f"{name} must have one value for each of the {len(x):,} examples, not the shape "
                f"{array.shape}."
            )
        column = pd.Series(array.astype(float) if array.dtype == "f2" else array).infer_objects()
    if len(column) != len(x):
        raise UserError(f"{name} has {len(column):,} rows, but x has {len(x):,}.")
    both_indexed = isinstance(values, pd.Series) and isinstance(x, pd.DataFrame | pd.Series)
    if both_indexed and not x.index.equals(values.index) and set(x.index) == set(values.index):
        raise UserError(
            f"{name} and x have the same index in another order, so their rows may go together by "
            f"index or by position. Pass {name}.loc[x.index], or {name}.to_numpy()."
        )
    return column.reset_index(drop=True).rename(name if column.name is None else column.name)


def named_column(given: Any, headings: Sequence[str]) -> pd.Series | None:
    """Of a table or a single row, if it has all of these. Several make one value together."""
    x = as_pandas(given)
    if isinstance(x, list) and x and isinstance(x[0], Mapping | pd.Series):
        x = pd.DataFrame(x)
    if not isinstance(x, pd.DataFrame | pd.Series | Mapping):
        return None
    if isinstance(x, pd.DataFrame):
        x = as_frame(x).reset_index(drop=True)
    if not headings or not all(name in x for name in headings):
        return None
    return combined([pd.Series(x[name], name=name) for name in headings])


def combined(parts: Sequence[pd.Series]) -> pd.Series:
    """Each row's domain, from the columns that make it together. It is named by their headings."""
    if len(parts) == 1:
        return parts[0]
    texts = [part.astype(object).map(as_name).where(part.notna(), "") for part in parts]
    codes, distinct = pd.MultiIndex.from_arrays(texts).factorize()
    joined = np.array([names.joined(own) for own in distinct], object)
    return pd.Series(joined[codes], parts[0].index, name=tuple(part.name for part in parts))


def with_one_domain(keys: Mapping[str, pd.Series]) -> dict[str, pd.Series]:
    """`keys` may have the further parts of the domain under "domain 2", and so on."""
    parts = [column for meaning, column in keys.items() if meaning.startswith("domain")]
    others = {m: column for m, column in keys.items() if not m.startswith("domain ")}
    return others | {"domain": combined(parts)}


def headings_of(column: pd.Series) -> list[str]:
    return list(map(str, column.name)) if isinstance(column.name, tuple) else [str(column.name)]
