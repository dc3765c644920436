"""Which examples a training step sees, and each process's share of them."""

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
    #: Examples with equal ones belong to one new environment. The feed fills it in.
    shifts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, mask: np.ndarray) -> "Draw":
        shifts = None if self.shifts is None else self.shifts[mask]
        return Draw(self.splits[mask], self.rows[mask], self.seeds[mask], shifts)


def class_weights(split: Split) -> np.ndarray:
    weights = 1 / np.bincount(split.labels)[split.labels]
    return weights / weights.sum()


def shard(draws: Sequence[Draw], unit: int, rank: int, n_ranks: int) -> list[Draw]:
    """One process's share of a step, dealt out in runs of `unit` examples (sequences)."""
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
