"""The label, domain, split and order columns of a user's table, as environments."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.core.records import ROLES, Role
from domainbed_icrm.core.task import Classification, Regression, Task, as_name
from domainbed_icrm.data.texts import tidy
from domainbed_icrm.errors import UserError, listing, nearest
from domainbed_icrm.reading import names
from domainbed_icrm.reading.csv_files import roles_of, switched_off
from domainbed_icrm.reading.names import order_keys
from domainbed_icrm.reading.targets import is_regression, read_targets
from domainbed_icrm.settings import Hparams, ReaderSettings, StoredRules

#: Each row's position among the names, and the names.
Coded = tuple[np.ndarray, list[str]]
#: A file, or what an error calls data that was given in Python.
Origin = Path | str
_SUMMARY = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True)
class RawData:
    """A user's rows, as a route hands them to the reader."""

    source: Origin
    #: meaning -> its column: the label and the domain, and maybe the split and the order
    keys: Mapping[str, pd.Series]
    #: A table's columns but for the label; signals or images; or texts.
    x: pd.DataFrame | np.ndarray | pd.Series
    #: False for the columns of an array.
    named: bool = True
    #: True if the keys came beside `x`, and are none of its columns.
    is_array: bool = False
    #: True for a CSV file, whose labels have no type.
    is_text: bool = False
    #: The columns that were a frame's index.
    index: Collection[str] = ()
    class_names: Sequence[str] | None = None


@dataclass(frozen=True)
class Groups:
    """Which rows make each environment."""

    labels: np.ndarray
    #: Empty for regression.
    classes: list[str]
    members: list[tuple[str, Role | None, np.ndarray]]
    ordered: bool = False
    #: True if the labels are numbers that nothing has declared to be classes.
    may_be_scores: bool = False
    #: Each class as the user has it.
    class_values: Sequence[object] = ()

    @staticmethod
    def of(
        labels: Coded,
        domains: Coded,
        roles: np.ndarray | None,
        order: np.ndarray | None,
        may_be_scores: bool,
    ) -> "Groups":
        """From each row's class and domain (with their names), place in `ROLES`, and rank."""
        places, known = domains
        rows = np.arange(len(places))
        if order is not None:  # Rows are often sorted by class, so a tie must not follow them.
            rows = np.random.RandomState(0).permutation(len(order))
            rows = rows[np.argsort(order[rows], kind="stable")]
        groups = places if roles is None else roles * len(known) + places
        rows = rows[np.argsort(groups[rows], kind="stable")]
        members = [
            (known[places[own[0]]], None if roles is None else ROLES[roles[own[0]]], own)
            for own in np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
        ]
        return Groups(*labels, members, order is not None, may_be_scores)

    @property
    def task(self) -> Task:
        return Classification.of(self.classes, self.class_values) if self.classes else Regression()

    @cached_property
    def domains(self) -> np.ndarray:
        """A number for each row, equal where the domain is."""
        found, numbers = np.empty(len(self.labels), int), {}  # type: ignore[var-annotated]
        for name, _, rows in self.members:
            found[rows] = numbers.setdefault(name, len(numbers))
        return found

    def training(self, unseen: Collection[int]) -> np.ndarray:
        """The training environments' rows. Data with none is only scored, by a model's readers."""
        own = [
            rows
            for index, (_, role, rows) in enumerate(self.members)
            if role == "train" or (role is None and index not in unseen)
        ]
        return np.sort(np.concatenate(own)) if own else np.arange(len(self.labels))

    def contents(self) -> Iterator[object]:
        yield self.labels.astype("<i8" if self.classes else "<f4")
        yield from (self.classes, self.ordered)
        for name, role, rows in self.members:
            yield from (name, role, rows.astype("<i8"))


def read_groups(
    source: Origin, keys: Mapping[str, pd.Series], options: Hparams, spelling: Any = None
) -> tuple[Groups, np.ndarray | None]:
    """`keys` maps each meaning to its column. Also gives the rows that stay, unless all do.

    A `spelling` replaces the usual one of the names.
    """
    if ReaderSettings(options).task == "regression":
        return _with_targets(source, keys, options, spelling)
    checked = StoredRules(options).screens_data
    if not spelling:
        spelling = names.plain if checked else names.tidied if isinstance(source, Path) else None
    present = [meaning for meaning in ("label", "domain", "split") if meaning in keys]
    coded = {meaning: _coded(source, keys[meaning], meaning, spelling) for meaning in present}
    (labels, classes), (places, domains) = coded["label"], coded["domain"]
    if is_regression(keys["label"].name, classes, options):
        return _with_targets(source, keys, options, spelling)
    names.check_limits(source, classes, domains)

    def rows_with(meaning: str, name: str) -> np.ndarray:
        return coded[meaning][0] == coded[meaning][1].index(name)

    def find(meaning: str, name: str) -> tuple[str, int]:
        own = rows_with(meaning, name)
        return f"row {keys[meaning].index[own.argmax()]}", int(own.sum())

    roles = _roles(source, coded, options, find)
    domains_of = defaultdict(set)
    for pair in np.unique(labels * len(domains) + places).tolist():
        domains_of[classes[pair // len(domains)]].add(domains[pair % len(domains)])
    declared = bool(ReaderSettings(options).task) or _says_classes(keys["label"])
    if checked:
        trained = None if roles is None else {classes[c] for c in np.unique(labels[roles == 0])}
        choice = ReaderSettings(options).missing_labels
        if missing := names.missing_names(source, domains_of, domains, trained, find, choice):
            kept = np.flatnonzero(~np.any([rows_with(*which) for which in missing], 0))
            if not len(kept):
                raise UserError(f"{source}: every row lacks its label or its domain.")
            rest = {meaning: column.iloc[kept] for meaning, column in keys.items()}
            return read_groups(source, rest, options | {"missing_labels": "keep"}, spelling)[
                0
            ], kept
        for note in names.check_spellings(source, domains, domains_of):
            notices.note(note)
        if not declared:
            names.check_classes(source, classes)
    order = _order(source, keys["order"], places, options) if "order" in keys else None
    return Groups.of(coded["label"], coded["domain"], roles, order, checked and not declared), None


def _with_targets(
    source: Origin, keys: Mapping[str, pd.Series], options: Hparams, spelling: Any
) -> tuple[Groups, np.ndarray | None]:
    """The other columns are read as they would be beside a single class."""
    targets = read_targets(source, keys["label"], options)
    rows = np.flatnonzero(~np.isnan(targets))
    last, before = keys["domain"].iloc[-1], keys["domain"].iloc[:-1]
    if _SUMMARY.fullmatch(str(last).strip()) and not before.isin([last]).any():
        raise UserError(
            f"{source}, row {keys['domain'].index[-1]}: the domain {last!r} looks like a line of "
            "totals. Remove the row, or rename it."
        )
    rest = {meaning: column.iloc[rows] for meaning, column in keys.items()}
    rest["label"] = pd.Series(0, rest["domain"].index)
    groups, kept = read_groups(source, rest, options | {"task": "classification"}, spelling)
    rows = rows if kept is None else rows[kept]
    groups = replace(groups, labels=targets[rows], classes=[])
    return groups, rows if len(rows) < len(targets) else None


def rows_by_domain(
    source: Origin, domain: pd.Series, order: pd.Series | None, date_order: str | None
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """For unlabeled rows: those of each domain, and each row's rank in the order."""
    places, known = _coded(source, domain, "domain", names.plain)
    if "" in known:
        raise UserError(
            f"{source}, row {(places == known.index('')).argmax()}: no domain is given."
        )
    rows = np.split(places.argsort(kind="stable"), np.bincount(places).cumsum()[:-1])
    with notices.held():  # What it says is about training.
        ranks = None if order is None else _order(source, order, places, {"date_order": date_order})
    return dict(zip(known, rows, strict=True)), ranks


def roles_by_name(domains: Sequence[str], test: Any, val: Any, suffix: str = "") -> list[Role]:
    """`suffix` completes the two arguments' names in an error."""
    roles: dict[str, Role] = {}
    role: Role
    for role, given in (("test", test), ("val", val)):
        for name in as_names(given):
            name = name if name in domains else names.plain(name)
            if name not in domains:
                hint = nearest(name, domains) or f" There are {listing(domains)}."
                raise UserError(
                    f"{role}{suffix} names the domain {name!r}, which the data lacks.{hint}"
                )
            if roles.setdefault(name, role) != role:
                raise UserError(f"test{suffix} and val{suffix} both name the domain {name!r}.")
    return [roles.get(name, "train") for name in domains]


def as_names(given: Any) -> list[str]:
    """The names in an argument that takes none, one or several."""
    if given is None:
        return []
    several = isinstance(given, list | set | frozenset | range) or np.ndim(given) > 0
    return [
        names.joined(list(map(as_name, name))) if isinstance(name, tuple) else as_name(name)
        for name in (given if several else [given])
    ]


def _says_classes(label: pd.Series) -> bool:
    is_named = re.search(r"(?<![a-z])class", str(label.name), re.IGNORECASE)
    return bool(is_named) or isinstance(label.dtype, pd.CategoricalDtype)


def _coded(source: Origin, column: pd.Series, meaning: str, spelling: Any) -> Coded:
    try:
        codes, distinct = pd.factorize(column)
    except TypeError as error:
        raise UserError(f"{source}: the {meaning} must hold numbers or texts: {error}.") from error
    except UnicodeError as error:
        raise UserError(f"{source}: the {meaning} is no valid text: {error}.") from error
    found = list(map(as_name, distinct)) + ([""] if (codes < 0).any() else [])
    found = list(map(spelling, found)) if spelling else found
    as_texts = not spelling and any(isinstance(value, str) for value in distinct)
    known = sorted(set(found)) if as_texts else names.in_order(set(found))
    number = {name: place for place, name in enumerate(known)}
    return np.array([number[name] for name in found])[codes], known


def _roles(
    source: Origin, coded: Mapping[str, Coded], options: Hparams, find: names.Find
) -> np.ndarray | None:
    """None leaves a file's to `--test_envs`. Data from Python always has its own."""
    settings, in_file = ReaderSettings(options), isinstance(source, Path)
    test, val = settings.test_domains, settings.val_domains
    suffix = "_domains" if in_file else ""
    if "split" in coded:
        if test is not None or val is not None:
            raise UserError(
                f"{source} gives each row its split, so leave out test{suffix} and val{suffix}. "
                f"Or ignore that column, with {switched_off('split', source)}."
            )
        codes, values = coded["split"]
        roles = list(roles_of(source, values, lambda value: find("split", value)[0]).values())
    elif in_file and test is None and val is None:
        return None
    elif in_file and test is None:
        raise UserError("val_domains needs test_domains too.")
    else:
        codes, values = coded["domain"]
        roles = roles_by_name(values, test, val, suffix)
    return np.array([ROLES.index(role) for role in roles])[codes]


def _order(source: Origin, column: pd.Series, places: np.ndarray, options: Hparams) -> np.ndarray:
    def place(rows: np.ndarray) -> str:
        return f"{source}, row {column.index[rows.argmax()]}"

    ignore = switched_off("order", source)
    if (missing := column.isna().to_numpy()).any():
        raise UserError(f"{place(missing)}: the order is missing. Fill it in, or remove the row.")
    if pd.api.types.infer_dtype(column) not in ("string", "mixed", "mixed-integer"):
        ranks = pd.factorize(column, sort=True)[0]
    else:
        codes, texts = pd.factorize(column.map(as_name))
        try:
            date_order = ReaderSettings(options).date_order
            keys = order_keys(list(map(tidy, texts)), lambda i: place(codes == i), date_order)
        except UserError as error:
            raise UserError(f"{error} Or ignore the column, with {ignore}.") from None
        ranks = np.unique(np.array(keys, object), return_inverse=True)[1][codes]
    notices.note(
        f"By the column {column.name!r}, an example's context is what came before it. "
        f"With {ignore} it is drawn at random."
    )
    if n_tied := int(pd.Series(ranks * (places.max() + 1) + places).duplicated(keep=False).sum()):
        notices.caveat(f"{n_tied:,} {names.TIED}")
    return ranks
