"""Examples that occur twice in a user's data: which are copies, and splits that keep them apart."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from domainbed_icrm.data.splits import Split
from domainbed_icrm.records import Role

#: How common each value is, is read off so many rows.
SAMPLE = 50_000
#: Of the rows that count as copies, about this share at most is equal by chance.
FALSE_DISCOVERIES = 0.05

Parts = dict[str, Split]


def by_chance(keys: np.ndarray, labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Which rows of a table equal another by chance, as rows of a few categories often do.

    A row is a copy if it occurs far more often than its values' frequencies explain. Columns that
    depend on each other fool that test, so the labels check it: a copy has its original's label.
    """
    _, first, group, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    if not len(repeated := np.flatnonzero(sizes > 1)):
        return np.zeros(len(keys), bool)
    twins = len(keys) * _probability(values, first[repeated], first)
    others = sizes[repeated] - 1
    log_factorials = np.log(np.arange(1, sizes.max())).cumsum()
    # The leading term of Poisson's tail, and then Benjamini and Hochberg's rule.
    log_p = others * np.log(twins + 1e-300) - log_factorials[others - 1]
    log_p[twins >= 1] = 0
    limits = np.log(FALSE_DISCOVERIES * np.arange(1, len(repeated) + 1) / len(first))
    copied = repeated[log_p <= limits[np.sort(log_p) <= limits].max(initial=-np.inf)]
    last = np.empty_like(first)
    last[group] = np.arange(len(keys))
    n_conflicts = np.count_nonzero(labels[first[copied]] != labels[last[copied]])
    usual = 1 - np.square(np.bincount(labels) / len(labels)).sum()
    is_chance = sizes > 1
    is_chance[copied] = n_conflicts > max(2, usual * len(copied) / 4)
    return is_chance[group] | with_mixed_labels(keys, labels)


def with_mixed_labels(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which examples occur again and again with various labels, as a blank does: no copies."""

    def counts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
        return group, sizes

    group, sizes = counts(keys)
    if sizes.max() < 4:
        return np.zeros(len(keys), bool)
    pair, pair_sizes = counts(group * (labels.max() + 1) + labels)
    commonest = np.zeros_like(sizes)
    np.maximum.at(commonest, group, pair_sizes[pair])
    return ((sizes >= 4) & (commonest <= 0.7 * sizes))[group]


def _probability(values: np.ndarray, rows: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """That another row has all the values of each of `rows`, were the columns independent."""
    rng, found = np.random.default_rng(0), np.ones(len(rows))
    sample = rng.choice(len(values), min(SAMPLE, len(values)), replace=False)
    for column in values.T:
        own, seen = (np.nan_to_num(column[at], nan=np.inf, posinf=np.inf) for at in (rows, sample))
        known, counts = np.unique(seen, return_counts=True)
        place = known.searchsorted(own).clip(max=len(known) - 1)
        found *= np.where(known[place] == own, counts[place], 1) / len(sample)
        # Measurements with many digits have gaps that are far wider than their resolution.
        gaps = np.diff(known[np.isfinite(known)])
        if len(gaps) > 0.9 * min(len(sample), len(distinct)) > 10:
            # That does not hold for a gap, or for a whole number such as a usual 0.
            found[own != own.round()] *= gaps.min() / np.median(gaps)
        if found.max() < 1e-30:
            break
    return found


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

    def among(where: list[tuple[int, str]], others: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([len(splits[i][name]) for i, name in where])
        return np.split(np.isin(keys_at(where), others), ends)[:-1]

    def remove(where: list[tuple[int, str]], others: np.ndarray) -> None:
        for (i, name), is_copy in zip(where, among(where, others), strict=True):
            splits[i][name] = replace(splits[i][name], indices=splits[i][name].indices[~is_copy])

    training = places("train", "in", "out")
    remove([*places("val", "in"), *training], keys_at(places("test", "in", "out")))
    remove(training, keys_at(places("val", "in")))
    # A later stretch, and a part that came with the data, must stay what they are.
    movable = [
        i
        for i, _ in places("train", "out")
        if not (splits[i]["out"].env.ordered or splits[i]["out"].env.official)
    ]
    if movable and len(movable) == len(places("train", "out")):
        _to_the_first_copys_side([splits[i] for i in movable], [keys[i] for i in movable])
    remove(places("train", "in"), keys_at(places("train", "out")))
    splits = [{name: split for name, split in parts.items() if len(split)} for parts in splits]
    return splits, n_before - sum(len(split) for parts in splits for split in parts.values())


def _to_the_first_copys_side(splits: list[Parts], keys: list[np.ndarray]) -> None:
    """Removing them instead would leave training almost none of an oversampled class."""
    indices = [np.concatenate([parts["in"].indices, parts["out"].indices]) for parts in splits]
    held = np.concatenate(
        [
            np.arange(len(own)) >= len(parts["in"])
            for own, parts in zip(indices, splits, strict=True)
        ]
    )
    flat = np.concatenate([env[own] for env, own in zip(keys, indices, strict=True)])
    # First in the data, not in its split: that would always be the training side.
    order = np.argsort(np.concatenate(indices), kind="stable")
    _, first, group = np.unique(flat[order], return_index=True, return_inverse=True)
    held[order] = held[order][first][group]
    ends = np.cumsum([len(own) for own in indices])
    for parts, own, is_held in zip(splits, indices, np.split(held, ends), strict=False):
        parts["in"] = replace(parts["in"], indices=own[~is_held])
        parts["out"] = replace(parts["out"], indices=own[is_held])
