"""Ways in which a dataset's split can flatter or wrong a method."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.contents import content_keys
from domainbed_icrm.data.copies import with_mixed_labels
from domainbed_icrm.data.environment import Environment
from domainbed_icrm.data.layout import some
from domainbed_icrm.errors import UnreadableDataError
from domainbed_icrm.records import Overlap, Role

#: A record names this many pairs of environments, those that share most.
MAX_PAIRS = 100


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
    """Of a user's files. Data that is only scored needs none of this."""
    roles = {env.role for env in dataset.datasets}
    if None not in roles and (absent := [role for role in ("train", "test") if role not in roles]):
        raise UnreadableDataError(
            f"{source}: no row has the split {absent[0]}. Add some to its split column, or else "
            "name test_domains and leave other domains for training."
        )
    domains = list(dataset.ENVIRONMENTS)
    for kind, names in (("classes", dataset.class_names), ("domains", domains)):
        if len(names) < 2:
            raise UnreadableDataError(
                f"{source}: expected 2 or more {kind}, found 1: {some(names)}."
            )


def find_overlap(keys: Sequence[np.ndarray], roles: Sequence[Role | None]) -> Overlap:
    """Test examples that also train or validate. With no roles, those in an earlier environment."""
    owners = np.repeat(np.arange(len(keys)), [len(part) for part in keys])
    _, group, counts = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    tested = np.array([role in ("test", None) for role in roles])[owners]
    seen = np.array([role != "test" for role in roles])[owners]
    # Only examples that occur twice, and on both sides, reach the loop.
    suspect = (counts > 1) & (np.bincount(group, tested) > 0) & (np.bincount(group, seen) > 0)
    places: dict[int, dict[int, list[int]]] = {}
    starts = np.cumsum([0, *map(len, keys)])
    for position in np.flatnonzero(suspect[group]).tolist():
        env = int(owners[position])
        places.setdefault(group[position], {}).setdefault(env, []).append(position - starts[env])
    pairs: dict[tuple[int, int], int] = {}
    leaked = 0
    example: list[list[int]] = []
    for copies in places.values():
        found = [
            (source, test)
            for source, test in (
                sorted(p, key=lambda e: roles[e] == "test") for p in combinations(copies, 2)
            )
            if roles[source] != "test" and roles[test] in ("test", None)
        ]
        for source, test in found:
            pairs[source, test] = pairs.get((source, test), 0) + len(copies[test])
        leaked += sum(len(copies[test]) for test in {test for _, test in found})
        example = example or [[env, int(copies[env][0])] for pair in found[:1] for env in pair]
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


def unseen_classes(trained: Sequence[np.ndarray], tested: Sequence[np.ndarray]) -> list[int]:
    return np.setdiff1d(np.concatenate(tested), np.concatenate(trained)).tolist()


def unseen_warning(names: list[str]) -> str:
    return f"Training never sees the classes {some(names, 10)}, which the test data has."
