"""A user's arrays, checked, with an error that names the argument at fault."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_icrm.data.tables.columns import as_frame
from domainbed_icrm.errors import UserError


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
