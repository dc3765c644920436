"""Test examples that training has seen: finding them, and keeping them apart."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from domainbed_icrm.core.records import Overlap, Role
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.contents import content_keys, row_keys, with_labels
from domainbed_icrm.data.environment import Environment, Split
from domainbed_icrm.errors import UnreadableDataError, listing

#: The chance that any row of a table counts as a copy, though it is equal by chance.
FALSE_ALARMS = 0.05

Parts = dict[str, Split]


def by_chance(
    keys: np.ndarray, labels: np.ndarray, domains: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Which rows of a table equal another by chance, as rows of a few categories often do.

    A copy has its original's label too, and occurs far more often than chance would explain.
    """
    group, sizes = _groups(keys)
    is_repeated = sizes[group] > 1
    if not is_repeated.any():
        return is_repeated
    _, first, twins, counts = np.unique(
        with_labels(keys, labels), return_index=True, return_inverse=True, return_counts=True
    )
    repeated = np.flatnonzero(counts > 1)
    rows, others = first[repeated], counts[repeated] - 1
    expected = _expected_twins(values, rows, first)
    # The leading term of Poisson's tail.
    log_factorials = np.log(np.arange(1, counts.max())).cumsum()
    log_p = others * np.log(expected + 1e-300) - log_factorials[others - 1]
    copied = repeated[(expected < 1) & (log_p < np.log(FALSE_ALARMS / len(first)))]
    # Things such as products recur with other labels, or in domain after domain.
    has_other_labels = sizes[group[first[copied]]] > counts[copied]
    n_domains = np.bincount(np.unique(domains * len(sizes) + group) % len(sizes))
    if has_other_labels.sum() > len(copied) / 4 or (n_domains[group] > 2).mean() > 0.5:
        return is_repeated
    return is_repeated & ~np.isin(twins, copied)


def _expected_twins(values: np.ndarray, rows: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """How many others would equal each of `rows` by chance.

    Were the columns independent, their frequencies would tell. Where they depend on each other,
    the rows that differ from it in one column only do.
    """
    independent, from_neighbours = np.full(len(rows), float(len(values))), np.zeros(len(rows))
    weights = np.random.default_rng(0).integers(2**63, size=[values.shape[1]]) | 1
    whole = np.zeros(len(values), np.int64)
    for column, weight in zip(values.T, weights, strict=True):
        whole += row_keys(column[:, None]) * weight
    for column, weight in zip(values.T, weights, strict=True):
        own = row_keys(column[:, None])
        share = (_count(own[rows], own[distinct]) - 1).clip(0.5) / len(distinct)
        rest = whole - own * weight
        neighbours = _count(rest[rows], rest) - _count(whole[rows], whole)
        # Measurements with many digits have gaps that are far wider than their resolution.
        gaps = np.diff(np.unique(column[~np.isnan(column)]))
        if len(gaps) > 0.9 * len(distinct) > 10:
            # That does not hold for a gap, or for a whole number such as a usual 0.
            share[column[rows] % 1 > 0] *= gaps.min() / np.median(gaps)
        independent *= share
        from_neighbours = np.maximum(from_neighbours, neighbours * share / (1 - share))
    return np.maximum(independent, from_neighbours)


def _groups(keys: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each key's group of equal ones, and each group's size."""
    return np.unique(keys, return_inverse=True, return_counts=True)[1:]


def _count(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    ordered = np.sort(among)
    return ordered.searchsorted(wanted, "right") - ordered.searchsorted(wanted)


def with_mixed_labels(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which examples occur again and again with various labels, as a blank does: no copies."""
    group, sizes = _groups(keys)
    if sizes.max() < 4:
        return np.zeros(len(keys), bool)
    pair, pair_sizes = _groups(group * len(keys) + np.unique(labels, return_inverse=True)[1])
    commonest = np.zeros_like(sizes)
    np.maximum.at(commonest, group, pair_sizes[pair])
    return ((sizes >= 4) & (commonest <= 0.7 * sizes))[group]


def apart(
    splits: Sequence[Parts], roles: Sequence[Role], keys: Sequence[np.ndarray]
) -> tuple[list[Parts], int]:
    """The splits with no example on two sides, and how many examples that has removed.

    Copies of test examples leave validation and training, and copies of validation examples leave
    training. Within the training environments, all copies go to the side of the first.
    """
    splits, flat = [dict(parts) for parts in splits], np.sort(np.concatenate(keys))
    if (flat[1:] != flat[:-1]).all():
        return splits, 0
    n_before = sum(len(split) for parts in splits for split in parts.values())

    def places(role: Role, *names: str) -> list[tuple[int, str]]:
        return [(i, n) for i, r in enumerate(roles) for n in names if r == role and n in splits[i]]

    def keys_at(where: list[tuple[int, str]]) -> np.ndarray:
        return np.concatenate([keys[0][:0], *(keys[i][splits[i][n].indices] for i, n in where)])

    def remove(where: list[tuple[int, str]], others: np.ndarray) -> None:
        ends = np.cumsum([len(splits[i][name]) for i, name in where], dtype=int)
        copies = np.split(np.isin(keys_at(where), others), ends)
        for (i, name), is_copy in zip(where, copies, strict=False):
            splits[i][name] = replace(splits[i][name], indices=splits[i][name].indices[~is_copy])

    training = places("train", "in", "out")
    remove([*places("val", "in"), *training], keys_at(places("test", "in", "out")))
    remove(training, keys_at(places("val", "in")))
    # A later stretch, and a part that came with the data, must stay what they are.
    holding = {i: splits[i]["out"].env for i, _ in places("train", "out")}
    if holding and not any(env.ordered or env.official for env in holding.values()):
        _to_the_first_copys_side([splits[i] for i in holding], [keys[i] for i in holding])
    remove(places("train", "in"), keys_at(places("train", "out")))
    splits = [{name: split for name, split in parts.items() if len(split)} for parts in splits]
    return splits, n_before - sum(len(split) for parts in splits for split in parts.values())


def _to_the_first_copys_side(splits: list[Parts], keys: list[np.ndarray]) -> None:
    """Removing them instead would leave training almost none of an oversampled class."""
    indices = [np.concatenate([parts["in"].indices, parts["out"].indices]) for parts in splits]
    sizes = [len(parts[name]) for parts in splits for name in ("in", "out")]
    held = np.repeat([False, True] * len(splits), sizes)
    flat = np.concatenate([env[own] for env, own in zip(keys, indices, strict=True)])
    # First in the data, not in its split: that would always be the training side.
    order = np.argsort(np.concatenate(indices), kind="stable")
    _, first, group = np.unique(flat[order], return_index=True, return_inverse=True)
    held[order] = held[order][first][group]
    ends = np.cumsum([len(own) for own in indices])
    for parts, own, is_held in zip(splits, indices, np.split(held, ends), strict=False):
        parts["in"] = replace(parts["in"], indices=own[~is_held])
        parts["out"] = replace(parts["out"], indices=own[is_held])


#: A record names this many pairs of environments, those that share most.
MAX_PAIRS = 100
#: An example that many environments share is traced to the first few, not to all pairs of them.
MAX_SOURCES = 8


def keys_of(dataset: EnvironmentDataset) -> list[np.ndarray] | None:
    """For each environment, a hash of each example. None if their content cannot be got at."""
    if dataset.keys is None:
        dataset.keys = content_keys([env.original() for env in dataset.datasets])
        if dataset.is_users and dataset.keys:
            labels = np.concatenate([env.labels for env in dataset.datasets])
            mixed = with_mixed_labels(np.concatenate(dataset.keys), labels)
            mixed |= np.concatenate(dataset.by_chance or [np.zeros(1, bool)])
            dataset.by_chance = np.split(mixed, np.cumsum([*map(len, dataset.keys)]))[:-1]
    return dataset.keys


def keys_of_copies(
    dataset: EnvironmentDataset, used: Sequence[Sequence[np.ndarray]] | None = None
) -> list[np.ndarray] | None:
    """Equal only for copies: not for rows that are equal by chance, nor for those not `used`."""
    if (keys := keys_of(dataset)) is None:
        return None
    rng, found = np.random.default_rng(0), []
    for i, own in enumerate(keys):
        alone = np.full(len(own), used is not None)
        for indices in used[i] if used else ():
            alone[indices] = False
        alone |= dataset.by_chance[i] if dataset.by_chance else False
        found.append(own.copy())
        found[-1][alone] = rng.integers(2**63, size=alone.sum())
    return found


def check_trainable(dataset: EnvironmentDataset, source: object) -> None:
    """Checks a user's files. Data that is only scored needs none of this."""
    roles = {env.role for env in dataset.datasets}
    if None not in roles and (absent := [role for role in ("train", "test") if role not in roles]):
        raise UnreadableDataError(
            f"{source}: no row has the split {absent[0]}. Add some to its split column, or else "
            "name test_domains and leave other domains for training."
        )
    for kind, names in (("classes", dataset.class_names), ("domains", dataset.ENVIRONMENTS)):
        if len(names) == 1:
            raise UnreadableDataError(
                f"{source}: expected 2 or more {kind}, found 1: {listing(names)}."
            )


def find_overlap(keys: Sequence[np.ndarray], roles: Sequence[Role | None]) -> Overlap:
    """Test examples that also train or validate. With no roles, those in an earlier environment."""
    flat, owners = np.concatenate(keys), np.repeat(np.arange(len(keys)), list(map(len, keys)))
    group, counts = _groups(flat)
    tested = np.array([role in ("test", None) for role in roles])[owners]
    seen = np.array([role != "test" for role in roles])[owners]
    # Only examples that occur twice, and on both sides, reach the loop.
    suspect = (counts > 1) & (np.bincount(group, tested) > 0) & (np.bincount(group, seen) > 0)
    holders: dict[int, Counter[int]] = defaultdict(Counter)
    for key, env in np.stack([flat, owners], 1)[suspect[group]].tolist():
        holders[key][env] += 1
    pairs, leaked, example = Counter[tuple[int, int]](), 0, list[list[int]]()
    for key, copies in holders.items():
        sources = [env for env in copies if roles[env] != "test"][:MAX_SOURCES]
        for test, count in copies.items():
            own = [s for s in sources if roles[test] == "test" or (not roles[test] and s < test)]
            pairs.update({(source, test): count for source in own})
            leaked += count if own else 0
            if own and not example:
                example = [[env, int(np.argmax(keys[env] == key))] for env in (own[0], test)]
    largest = sorted(pairs.items(), key=lambda item: (-item[1], item[0]))[:MAX_PAIRS]
    return {
        "examples": leaked,
        "of": int(tested.sum()),
        "n_pairs": len(pairs),
        "pairs": [[*pair, count] for pair, count in largest],
        "example": example,
    }


def overlap_example(overlap: Overlap, environments: Sequence[Environment]) -> str:
    def spelt(env: Environment, index: int) -> str:
        files = env.files()
        return files[index] if files else f"example {index} of {env.name}"

    first, second = (spelt(environments[env], index) for env, index in overlap["example"])
    return f"For example, {second} equals {first}."


def unseen_warning(names: list[str]) -> str:
    return f"Training never sees the classes {listing(names, 10)}, which the test data has."


#: Of a published dataset, only so many hashes are kept, since a sweep has thousands of models.
SAMPLED_KEYS = 2048
#: Some pictures are also hashed as inputs, by which they are known when they come as arrays.
SAMPLED_FILES = 64


@dataclass(frozen=True)
class Seen:
    #: A hash of each example with its label, and of each whole environment.
    keys: np.ndarray
    #: The share of the examples that equal another by chance.
    chance: float
    #: False if `keys` are a sample.
    complete: bool

    @staticmethod
    def of(dataset: EnvironmentDataset, splits: Sequence[tuple[int, Split]]) -> "Seen":
        """`splits` come with their environments' indices."""
        found, chance, complete = [np.empty(0, np.int64)], 0.0, dataset.is_users
        if keys := keys_of(dataset):
            labelled = {i: with_labels(keys[i], split.env.labels) for i, split in splits}
            each = np.concatenate([labelled[i][split.indices] for i, split in splits])
            if dataset.by_chance:
                equal = np.concatenate([dataset.by_chance[i][split.indices] for i, split in splits])
                counts = np.unique(each[equal], return_counts=True)[1]
                chance = float(counts[counts > 1].sum() / len(each))
            found += [np.unique(each)[: None if complete else SAMPLED_KEYS]]
            found += map(_of_environment, labelled.values())
        if dataset.preprocessing:
            in_memory = dataset.datasets[0].original().in_memory
            count = -(-(SAMPLED_KEYS if in_memory else SAMPLED_FILES) // len(splits))
            found += [_of_inputs(split.sample(count)) for _, split in splits]
        return Seen(np.unique(np.concatenate(found)), chance, complete)

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"keys": torch.from_numpy(self.keys)}

    @staticmethod
    def restored(stored: Mapping[str, Any]) -> "Seen":
        return Seen(stored["keys"].numpy(), stored["chance"], stored["complete"])

    def among(self, split: Split, keys: np.ndarray | None, as_inputs: bool) -> np.ndarray:
        """Which of the split's examples may have been seen. `keys` are those of its environment."""
        found, everything = np.zeros(len(split), bool), np.ones(len(split), bool)
        if keys is not None:
            labelled = with_labels(keys, split.env.labels)
            if self._has(_of_environment(labelled)):
                return everything
            found = self._has(labelled[split.indices])
        # New examples meet old ones by chance about as often as the old ones met each other.
        usual = min(10 * self.chance, (1 + self.chance) / 2) * len(found) + 3 * (self.chance > 0)
        if found.sum() > usual and self.complete and not as_inputs:
            return found
        is_in_sample = found.sum() > usual or (as_inputs and self._has(_of_inputs(split)).any())
        return everything if is_in_sample else ~everything

    def _has(self, keys: np.ndarray) -> np.ndarray:
        return self.keys.searchsorted(keys, "right") > self.keys.searchsorted(keys)


def _of_environment(labelled: np.ndarray) -> np.ndarray:
    """One key, whatever the examples' order."""
    return row_keys(labelled.sum(keepdims=True)[None])


def _of_inputs(split: Split) -> np.ndarray:
    parts = np.array_split(split.indices, -(-len(split) // 256))
    keys = [row_keys(split.env.original().load(part).numpy()) for part in parts]
    return with_labels(np.concatenate(keys), split.labels)
