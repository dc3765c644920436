"""Holding out whole domains in turn. The user's own test domains take no part."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading.rows import RowDataset, TableRows, TextRows
from domainbed_icrm.reading.source import InMemory, Registered, Source
from domainbed_icrm.registry import hparams, presets
from domainbed_icrm.settings import Hparams

TINY = 20


@dataclass(frozen=True)
class Fold:
    #: It is read with the other domains' statistics, as a new domain would be.
    source: Source
    held_out: list[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class WithoutTests(Registered):
    """A dataset less its own test environments, whose names others may share."""

    reserved: frozenset[int]

    def _read(self, hparams: Hparams, stored: Sequence[Reader]) -> EnvironmentDataset:
        whole = super()._read(hparams, stored)
        dataset = copy.copy(whole)
        dataset.datasets = [e for i, e in enumerate(whole.datasets) if i not in self.reserved]
        dataset.ENVIRONMENTS = [env.name for env in dataset.datasets]
        dataset.keys = dataset.by_chance = None
        # A benchmark's own scores are defined on its own test set.
        vars(dataset)["official_metrics"] = lambda *_: {}
        return dataset


def folds_of(data: Domains, count: int, seed: int) -> list[Fold]:
    is_reserved = data.dataset.fixed_split or data.source.test_envs
    reserved = frozenset(data.indices("test") if is_reserved else ())
    names = data.dataset.ENVIRONMENTS
    sizes: Counter[str] = Counter()
    for i, name in enumerate(names):
        if i not in reserved:
            sizes[name] += len(data.environments[i])
    used = list(sizes)
    if len(used) < 2:
        raise UserError(
            "A comparison holds out whole domains, so it needs at least 2 that are not for "
            f"testing, and the data has {len(used)}."
        )
    if reserved:
        notices.caveat(
            f"The test data ({listing(names[i] for i in sorted(reserved))}) is not used."
        )
    # Tiny domains are dealt last, so that they cannot leave a fold without a large one.
    rng, is_tiny = np.random.default_rng(seed), np.array([sizes[name] < TINY for name in used])
    order = np.concatenate([rng.permutation(np.flatnonzero(own)) for own in (~is_tiny, is_tiny)])
    parts = [[used[i] for i in sorted(order[k::count])] for k in range(min(count, len(used)))]
    if isinstance(data.dataset, RowDataset) and data.dataset.is_users:
        whole = _without_roles(data, data.dataset, reserved)
        reading = (whole.reader_options | {"test_domains": part} for part in parts)
        sources: list[Source] = [replace(whole, reader_options=o, _datasets={}) for o in reading]
    else:
        assert isinstance(data.source, Registered)
        tests = (
            {*reserved, *(i for i, n in enumerate(names) if n in part)} for part in map(set, parts)
        )
        roles: list[list[Role]] = [
            ["test" if i in own else "train" for i in range(len(names))] for own in tests
        ]
        options = data.source.options | {"select_by": data.task.metric}
        shared: Hparams = vars(data.source) | {
            "options": options,
            "test_envs": None,
            "reserved": reserved,
        }
        sources = [replace(WithoutTests(**shared), roles=own) for own in roles]
    return [
        Fold(replace(own, is_fold=True), part) for own, part in zip(sources, parts, strict=True)
    ]


def for_final_fit(data: Domains) -> Domains:
    """Where DomainBed would hold out a share of each domain, or all of the first, they train."""
    if data.dataset.fixed_split:
        return data
    assert isinstance(data.source, Registered)
    roles: list[Role] = data.roles if data.source.test_envs else ["train" for _ in data.roles]
    return Domains.of(replace(data.source, roles=roles, test_envs=None))


def _without_roles(data: Domains, dataset: RowDataset, reserved: frozenset[int]) -> InMemory:
    given, source, members = dataset.raw_data, data.source, dataset.groups.members
    rows = np.sort(
        np.concatenate([own for i, (*_, own) in enumerate(members) if i not in reserved])
    )
    rows = rows if dataset.kept_rows is None else dataset.kept_rows[rows]
    keys = {meaning: key.iloc[rows] for meaning, key in given.keys.items() if meaning != "split"}
    x = given.x[rows] if isinstance(given.x, np.ndarray) else given.x.iloc[rows]
    values = hparams.values(BASELINE, source, source.options) | getattr(
        source, "reader_options", {}
    )
    reading = {name: values.get(name) for name in presets.OF_A_FILE}
    if isinstance(dataset, TableRows):
        reading |= dataset.decisions()
    return InMemory(
        rows=replace(given, keys=keys, x=x),
        shape=None if isinstance(dataset, TextRows) else tuple(dataset.input_shape),
        reader_options=reading | {"val_domains": None, "task": data.task.name},
        options={name: value for name, value in source.options.items() if name not in reading},
    )
