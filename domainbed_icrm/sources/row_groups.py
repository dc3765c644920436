"""The label, domain, split and order columns of a user's file, as environments."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.data.arrays import as_name, roles_by_name
from domainbed_icrm.data.layout import tidy
from domainbed_icrm.data.rows import Groups
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import ROLES
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources import names
from domainbed_icrm.sources.headings import roles_of
from domainbed_icrm.sources.order import order_keys

#: Each row's position among the names, and the names.
Coded = tuple[np.ndarray, list[str]]


def groups_in(path: Path, keys: Mapping[str, pd.Series], hparams: Hparams) -> Groups:
    """`keys` maps each meaning to its column."""
    meanings = [meaning for meaning in ("label", "domain", "split") if meaning in keys]
    coded = {meaning: _coded(path, keys[meaning], meaning) for meaning in meanings}
    (labels, classes), (places, domains) = coded["label"], coded["domain"]
    if all(re.fullmatch(r"-?\d+([.,]\d+)?", name) for name in classes) and len(classes) > 20:
        for name in (name for name in classes if not name.lstrip("-").isdigit()):
            raise UserError(
                f"{path}: the label must hold classes, not measurements such as {name}."
            )

    def find(meaning: str, name: str) -> tuple[str, int]:
        own = coded[meaning][0] == coded[meaning][1].index(name)
        return f"row {keys[meaning].index[own.argmax()]}", int(own.sum())

    roles = _roles(path, coded, hparams, lambda value: find("split", value)[0])
    names.check_counts(path, classes, domains, [None] if roles is None else ROLES)
    domains_of = defaultdict(set)
    for pair in np.unique(labels * len(domains) + places).tolist():
        domains_of[classes[pair // len(domains)]].add(domains[pair % len(domains)])
    for note in names.check_spellings(path, domains, domains_of):
        notices.note(note)
    for warning in names.placeholder_warnings(path, classes, domains, find):
        notices.warn(warning)
    order = _order(path, keys["order"], places) if "order" in keys else None
    return Groups.of(coded["label"], coded["domain"], roles, order)


def _coded(path: Path, column: pd.Series, meaning: str, by_name: bool = True) -> Coded:
    try:
        codes, distinct = pd.factorize(column)
    except TypeError as error:
        raise UserError(f"{path}: the {meaning} must hold numbers or texts: {error}.") from error
    # A column with a gap, or from a spreadsheet, turns 3 into 3.0.
    found = [tidy(as_name(value)) for value in distinct]
    found = [re.sub(r"^(-?\d+)[.,]0$", r"\1", text) for text in found] if by_name else found
    if (missing := np.array([*map(bool, map(names.NO_VALUE.fullmatch, found)), True])[codes]).any():
        raise UserError(
            f"{path}, row {column.index[missing.argmax()]}: the {meaning} is missing, as in "
            f"{missing.sum():,} rows in all. Fill it in, or remove those rows."
        )
    if not by_name:
        return codes, found
    number = {name: place for place, name in enumerate(names.in_order(set(found)))}
    return np.array([number[name] for name in found])[codes], list(number)


def _roles(
    path: Path, coded: Mapping[str, Coded], hparams: Hparams, place: Callable[[str], str]
) -> np.ndarray | None:
    test, val = hparams["test_domains"], hparams["val_domains"]
    if "split" in coded:
        if test is not None or val is not None:
            raise UserError(
                f"{path} gives each row its split. Leave out test_domains and val_domains, or "
                'ignore that column, with "split_column": false.'
            )
        codes, values = coded["split"]
        roles = list(roles_of(path, values, place).values())
    elif test is None and val is None:
        return None
    elif test is None:
        raise UserError("val_domains needs test_domains too.")
    else:
        codes, values = coded["domain"]
        roles = roles_by_name(values, test, val, "_domains")
    return np.array([ROLES.index(role) for role in roles])[codes]


def _order(path: Path, column: pd.Series, places: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "iufM" and column.notna().all():
        ranks = pd.factorize(column, sort=True)[0]
    else:
        codes, texts = _coded(path, column, "order", by_name=False)
        try:
            keys = order_keys(texts, lambda i: f"{path}, row {column.index[np.argmax(codes == i)]}")
        except UserError as error:
            raise UserError(f'{error} Or ignore the column, with "order_column": false.') from None
        ranks = np.unique(np.array(keys, object), return_inverse=True)[1][codes]
    notices.note(
        f"By the column {column.name!r}, an example's context is what came before it. "
        'With "order_column": false it is drawn at random.'
    )
    if n_tied := int(pd.Series(ranks * (places.max() + 1) + places).duplicated(keep=False).sum()):
        notices.warn(f"{n_tied:,} {names.TIED}")
    return ranks
