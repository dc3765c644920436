"""A user's arrays, checked, with an error that names the argument at fault."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_icrm.data.base import MAX_CLASSES, MAX_DOMAINS
from domainbed_icrm.data.rows import Groups
from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.records import ROLE_SPELLINGS, ROLES, Role


def groups_of(
    length: int, y: Any, domain: Any, split: Any, order: Any, test: Any, val: Any
) -> Groups:
    """An environment for each role and domain. With no `split`, `test` and `val` name domains."""
    labels = _coded(_column(y, "y", length), "y", MAX_CLASSES)
    places, domains = _coded(_column(domain, "domain", length), "domain", MAX_DOMAINS)
    if split is None:
        by_domain = roles_by_name(domains, test, val)
        roles = np.array([ROLES.index(role) for role in by_domain])[places]
    elif test is not None or val is not None:
        raise UserError("split gives each row its role, so leave out test and val.")
    else:
        roles = _roles(_column(split, "split", length))
    ranks = None if order is None else _ranks(_column(order, "order", length))
    return Groups.of(labels, (places, domains), roles, ranks)


def roles_by_name(domains: Sequence[str], test: Any, val: Any, suffix: str = "") -> list[Role]:
    """`suffix` completes the two arguments' names in an error."""
    roles: dict[str, Role] = {}
    role: Role
    for role, given in (("test", test), ("val", val)):
        several = isinstance(given, set | frozenset | range) or np.ndim(given) > 0
        for name in map(as_name, given if several else [] if given is None else [given]):
            if name not in domains:
                hint = nearest(name, domains) or f" There are {listing(domains)}."
                raise UserError(
                    f"{role}{suffix} names the domain {name!r}, which the data lacks.{hint}"
                )
            if roles.setdefault(name, role) != role:
                raise UserError(f"test{suffix} and val{suffix} both name the domain {name!r}.")
    return [roles.get(name, "train") for name in domains]


def as_name(value: Any) -> str:
    """3 and 3.0 are one name, since a column turns to floats so easily."""
    value = value.item() if isinstance(value, np.number | Tensor) else value
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def inputs_of(x: Any) -> np.ndarray:
    try:
        if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor):
            x = torch.stack(list(x))
        given = np.asarray(x.detach().cpu().double() if isinstance(x, Tensor) else x)
        if given.dtype.kind not in "biufO":
            raise TypeError(f"it holds {given.dtype}")
        with np.errstate(over="ignore"):
            inputs = given.astype(np.float32, copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"x must be numbers, with one shape for all rows: {error}.") from error
    if not inputs.ndim or not inputs.size:
        raise UserError(f"x must have a row for each example, but its shape is {inputs.shape}.")
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    if not (finite := np.isfinite(inputs).reshape(len(inputs), -1).all(1)).all():
        raise UserError(
            f"x holds NaN or infinity in {np.count_nonzero(~finite):,} rows, first in row "
            f"{finite.argmin()}. Fill in or remove such values."
        )
    if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        raise UserError(
            f"x has the shape {inputs.shape}, but images must be [n, channels, height, width]. "
            "Pass x.transpose(0, 3, 1, 2)."
        )
    return inputs


def _column(values: Any, name: str, length: int) -> pd.Series:
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [value.tolist() for value in values]
    values = values.detach().cpu().tolist() if isinstance(values, Tensor) else values
    if not isinstance(values, pd.Series):
        # As objects, or NumPy would turn a missing value among texts into the text "nan".
        array = np.asarray(values, None if isinstance(values, np.ndarray) else object)
        array = array[:, 0] if array.shape[1:] == (1,) else array
        if array.ndim != 1:
            raise UserError(
                f"{name} must have one value for each row, not the shape {array.shape}."
            )
        values = pd.Series(array).infer_objects()
    if len(values) != length:
        raise UserError(f"{name} has {len(values):,} rows, but x has {length:,}.")
    missing = values.isna().to_numpy() | values.isin(["", np.inf, -np.inf]).to_numpy()
    if missing.any():
        raise UserError(
            f"{name} is missing in {np.count_nonzero(missing):,} rows, first in row "
            f"{missing.argmax()}. Fill it in, or remove those rows."
        )
    return values


def _coded(values: pd.Series, name: str, limit: int) -> tuple[np.ndarray, list[str]]:
    """Each row's number, and the names: by value if all are numbers, else as texts."""
    try:
        codes, distinct = pd.factorize(values)
    except TypeError as error:
        raise UserError(f"{name} must hold numbers or texts: {error}.") from error
    if len(distinct) > limit:
        raise UserError(f"{name} has {len(distinct):,} different values; the limit is {limit:,}.")
    found = list(distinct)
    numeric = all(isinstance(value, int | float | np.number) for value in found)
    if name == "y" and numeric and (odd := [v for v in found if not float(v).is_integer()]):
        raise UserError(f"y must hold classes, not measurements such as {odd[0]}.")
    names = list(dict.fromkeys(map(as_name, sorted(found, key=float if numeric else as_name))))
    number = {text: place for place, text in enumerate(names)}
    return np.array([number[as_name(value)] for value in found])[codes], names


def _roles(split: pd.Series) -> np.ndarray:
    codes, names = _coded(split, "split", MAX_DOMAINS)
    roles = {name: ROLE_SPELLINGS.get(name.strip().casefold()) for name in names}
    if odd := [name for name, role in roles.items() if role is None]:
        raise UserError(f"split must hold train, val or test, not {odd[0]!r}.")
    return np.array([ROLES.index(role) for role in roles.values() if role])[codes]


def _ranks(order: pd.Series) -> np.ndarray:
    if pd.api.types.infer_dtype(order.astype(object)) in ("string", "mixed", "mixed-integer"):
        raise UserError("order must hold numbers or times, not texts; see pandas.to_datetime.")
    return pd.factorize(order, sort=True)[0]
