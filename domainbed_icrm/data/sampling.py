"""Which examples a training step sees. A step's draw depends on the seed and the step alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import UserError


@dataclass(frozen=True)
class Draw:
    """One minibatch. For each example: its split, its index there, and its augmentation seed."""

    splits: np.ndarray
    rows: np.ndarray
    seeds: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, mask: np.ndarray) -> "Draw":
        return Draw(self.splits[mask], self.rows[mask], self.seeds[mask])


class Sampler:
    def __init__(
        self,
        splits: Sequence[Split],
        seed: int,
        batch_size: int,
        envs_per_step: int = 0,
        mode: str = "per-env",
        class_balanced: bool = False,
    ) -> None:
        self.splits = splits
        self.seed = seed
        self.batch_size = batch_size
        self.envs_per_step = min(envs_per_step or len(splits), len(splits))
        self.mode = mode
        self.sizes = np.array([len(split) for split in splits])
        #: Of all examples, the fraction in the splits up to each.
        self.shares = self.sizes.cumsum() / self.sizes.sum()
        self.class_balanced = class_balanced
        self.weights = [_class_weights(split) if class_balanced else None for split in splits]

    def draw(self, step: int, stream: int = 0) -> list[Draw]:
        """A minibatch for each sampled environment, in the order of `splits`."""
        rng = np.random.default_rng([self.seed, step, stream])
        if self.mode == "pooled":
            return [self._pooled(rng) for _ in range(self.envs_per_step)]
        draws = []
        for split in np.sort(rng.choice(len(self.splits), self.envs_per_step, replace=False)):
            rows = self._rows(split, self.batch_size, rng)
            draws.append(Draw(np.full(len(rows), split), rows, rng.integers(2**31, size=len(rows))))
        return draws

    def examples_per_step(self) -> float:
        """On average, where environments that are smaller than the batch cut it short."""
        cut = self.mode == "distinct"
        batch = np.minimum(self.sizes, self.batch_size).mean() if cut else self.batch_size
        return float(self.envs_per_step * batch)

    def _pooled(self, rng: np.random.Generator) -> Draw:
        # What `rng.choice(p=...)` draws, without its checks and sums at every call.
        splits = self.shares.searchsorted(rng.random(self.batch_size), side="right")
        rows = rng.integers(self.sizes[splits])
        if self.class_balanced:
            for position, split in enumerate(splits):
                rows[position] = rng.choice(self.sizes[split], p=self.weights[split])
        return Draw(splits, rows, rng.integers(2**31, size=len(rows)))

    def _rows(self, split: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """No example twice, unless the environment is smaller than the batch."""
        size, weights = self.sizes[split], self.weights[split]
        distinct = self.mode == "distinct"
        if weights is not None:
            return rng.choice(size, min(size, count) if distinct else count, not distinct, weights)
        if self.splits[split].env.ordered:
            # Round the end, or the first and last examples would hardly ever be drawn.
            rows = (rng.integers(size) + np.arange(min(size, count))) % size
        else:
            rows = rng.choice(size, min(size, count), replace=False)
        return rows if distinct or len(rows) == count else np.resize(rows, count)


def _class_weights(split: Split) -> np.ndarray:
    weights = 1 / np.bincount(split.labels)[split.labels]
    return weights / weights.sum()


def shard(draws: Sequence[Draw], unit: int, rank: int, n_ranks: int) -> list[Draw]:
    """One process's share of a step, dealt out in runs of `unit` examples (ICRM's sequences)."""
    shares, dealt = [], 0
    for draw in draws:
        units = dealt + np.arange(len(draw)) // unit
        shares.append(draw.take(units % n_ranks == rank))
        dealt = units[-1] + 1
    if dealt < n_ranks:
        raise UserError(
            f"A step has {dealt} sequences, too few for {n_ranks} processes. "
            "Raise batch_size or envs_per_step."
        )
    return [share for share in shares if len(share)]
