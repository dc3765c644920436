"""What a model remembers of the examples that it was trained or chosen on: a hash of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.contents import row_keys, with_labels
from domainbed_icrm.data.leaks import keys_of
from domainbed_icrm.data.splits import Split

#: Of a published dataset, only so many hashes are kept, since a sweep has thousands of models.
SAMPLED_KEYS = 2048
#: Some pictures are also hashed as inputs, by which they are known when they come as arrays.
SAMPLED_FILES = 64


@dataclass(frozen=True)
class Seen:
    #: Of each example with its label, and of each whole environment.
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
