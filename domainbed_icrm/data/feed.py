"""Feeds: the batch of a step, on the device, as a function of the seed and the step alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
import torch

from domainbed_icrm.core.task import classes_of
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.data.environment import Split
from domainbed_icrm.data.loading import Gather, Loader, Pending, in_batches
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import to_device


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
    classes = classes_of(split.labels)
    weights = 1 / np.bincount(classes)[classes]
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


#: As the scenarios' defaults: the Dirichlet's concentration, and the share of foreign examples.
ALPHA, FOREIGN = 0.1, 0.5
#: A run that wraps has a jump that no test context has. But in a short domain every other run
#: begins at its first row, so a model would take the context's length for the time.
FEW_WRAP = 0.25

#: A step leaves the processor's caches cold, which doubles the cost of loading a small batch.
#: So in-memory data is loaded for several steps in a row, up to these limits.
STEPS_AT_ONCE, BYTES_AT_ONCE = 32, 2**23


@dataclass
class Feed:
    """A minibatch from each sampled environment. A subclass overrides `rows` or `minibatches`."""

    pooled: ClassVar[bool] = False
    #: False if a minibatch must not hold an example twice.
    repeats: ClassVar[bool] = True

    splits: Sequence[Split]
    seed: int
    batch_size: int
    #: 0 is all.
    envs_per_step: int = 0
    class_balanced: bool = False
    #: Feeds of one job that differ in it draw independently.
    stream: int = 0
    n_steps: int = 1
    loader: Loader = field(default_factory=Loader)
    device: torch.device | None = None
    #: Picks this process's part of a step's draws.
    deal: Callable[[list[Draw]], list[Draw]] = list
    #: `context_variety`, and the length of the sequences that it varies; 0 is a whole minibatch.
    variety: float = 0.0
    sequence_length: int = 0
    #: The share of the runs of ordered data that may go on from a domain's end to its start.
    wrapping: float = 1.0
    #: `env_augmentation`: from inputs, and a seed and a split's number for each, to new inputs.
    transform: Callable[[torch.Tensor, np.ndarray, np.ndarray], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        self.envs_per_step = min(self.envs_per_step or len(self.splits), len(self.splits))
        self.sizes = np.array([len(split) for split in self.splits])
        self.weights = [class_weights(s) if self.class_balanced else None for s in self.splits]
        self._environments = [split.env for split in self.splits]
        self._starts = self.sizes.cumsum() - self.sizes
        self._indices = np.concatenate([split.indices for split in self.splits])
        self._labels = np.concatenate([split.labels for split in self.splits])
        self._ahead: dict[int, Callable[[], Batch]] = {}
        self._loaded: dict[int, Batch] = {}

    def draw(self, step: int) -> list[Draw]:
        rng = np.random.default_rng([self.seed, step, self.stream])
        draws = self.minibatches(rng)
        if self.variety or self.transform:
            return [self._varied(draw, rng) for draw in draws]
        return draws

    def minibatches(self, rng: np.random.Generator) -> list[Draw]:
        """One for each sampled environment, in the order of `splits`."""
        draws = []
        for split in np.sort(rng.choice(len(self.splits), self.envs_per_step, replace=False)):
            rows = self.rows(split, rng)
            draws.append(Draw(np.full(len(rows), split), rows, rng.integers(2**31, size=len(rows))))
        return draws

    def rows(self, split: int, rng: np.random.Generator) -> np.ndarray:
        """Draws rows of `splits[split]`, none twice unless it is smaller than the batch."""
        if self.class_balanced:
            return rng.choice(self.sizes[split], self.batch_size, True, self.weights[split])
        rows = self.distinct_rows(split, rng)
        return rows if len(rows) == self.batch_size else np.resize(rows, self.batch_size)

    def distinct_rows(self, split: int, rng: np.random.Generator) -> np.ndarray:
        size, count = self.sizes[split], min(self.sizes[split], self.batch_size)
        if self.splits[split].env.ordered and not self.class_balanced:
            # Either way, the first and last examples are drawn nearly as often as the others.
            start = rng.integers(size)
            if self.wrapping < 1 and rng.random() >= self.wrapping:
                start = np.clip(start - count // 2, 0, size - count)
            return (start + np.arange(count)) % size
        return rng.choice(size, count, False, self.weights[split])

    def _varied(self, draw: Draw, rng: np.random.Generator) -> Draw:
        """With `shifts` for each sequence, and a share `variety` of the sequences drawn anew."""
        splits, rows, shifts = draw.splits.copy(), draw.rows.copy(), np.empty(len(draw), np.int64)
        n_splits = len(self.splits)
        for places in in_batches(np.arange(len(draw)), self.sequence_length or len(draw)):
            shifts[places], foreign_shift = rng.integers(2**31, size=2)
            own = splits[places[0]]
            chance = rng.random()
            if chance >= self.variety or (splits[places] != own).any():  # A pooled one is mixed.
                continue
            if chance < self.variety / 2 or n_splits == 1:
                rows[places] = self._label_shifted(own, len(places), rng)
                continue
            places = places[rng.random(len(places)) < FOREIGN]
            others = (own + rng.integers(1, n_splits, len(places))) % n_splits
            new = rng.integers(self.sizes[others])
            if not self.repeats:
                first = np.unique(new * n_splits + others, return_index=True)[1]
                places, others, new = places[first], others[first], new[first]
            splits[places], rows[places], shifts[places] = others, new, foreign_shift
        return Draw(splits, rows, draw.seeds, shifts)

    def _label_shifted(self, number: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """On average a class is as common as in a plain draw, or the prior would be false."""
        split = self.splits[number]
        codes = np.unique(classes_of(split.labels), return_inverse=True)[1]
        usual = np.bincount(codes, self.weights[number])
        shares = rng.dirichlet(ALPHA * len(usual) * usual / usual.sum())
        chances = (shares[codes] + 1e-12) * class_weights(split)
        repeats = self.repeats or count > len(split)
        return rng.choice(len(split), count, repeats, chances / chances.sum())

    def examples_per_step(self) -> float:
        """On average."""
        return float(self.envs_per_step * self.batch_size)

    def batch(self, step: int) -> Batch:
        if step in self._loaded:
            return self._loaded.pop(step)
        batch = self._load(step)
        if all(split.env.in_memory for split in self.splits):
            end = min(step + min(STEPS_AT_ONCE, BYTES_AT_ONCE // batch.x.nbytes), self.n_steps)
            self._loaded = {later: self._load(later) for later in range(step + 1, end)}
        return batch

    def _load(self, step: int) -> Batch:
        """The workers start on the next step's."""
        pending = self._ahead.get(step) or self._request(step)
        if self.loader.slots:
            self._ahead = {step + 1: self._request(step + 1)}
        return pending()

    @cached_property
    def _gather(self) -> Gather | None:
        """A minibatch that mixes environments would be read row by row, even on a CPU."""
        mixes = self.pooled or self.variety
        return self.loader.resident.gather(self._environments) if mixes else None

    def _request(self, step: int) -> Callable[[], Batch]:
        whole = self.draw(step)
        own = self.deal(whole)
        sizes = tuple(map(len, own))
        numbers = np.concatenate([draw.splits for draw in own])
        places = self._starts[numbers] + np.concatenate([draw.rows for draw in own])
        seeds = np.concatenate([draw.seeds for draw in own])
        wanted = numbers, self._indices[places], seeds
        pending: Pending
        if self._gather:
            pending = partial(self._gather, *wanted)
        else:
            pending = self.loader.examples(self._environments, *wanted)

        def result() -> Batch:
            x = to_device(pending(), self.device)
            y = to_device(torch.from_numpy(self._labels[places]), self.device)
            if self.transform:
                shifts = np.concatenate([d.shifts for d in own if d.shifts is not None])
                x = self.transform(x, shifts, numbers)
            return Batch(x, y, sizes, self.pooled, sum(sizes) / sum(map(len, whole)))

        return result


class DistinctFeed(Feed):
    """For context that carries labels, where a repeat would give its answer away."""

    repeats = False

    def rows(self, split: int, rng: np.random.Generator) -> np.ndarray:
        return self.distinct_rows(split, rng)

    def examples_per_step(self) -> float:
        return float(self.envs_per_step * np.minimum(self.sizes, self.batch_size).mean())


class PooledFeed(Feed):
    """Every example is as likely, whatever its environment."""

    pooled = True

    def minibatches(self, rng: np.random.Generator) -> list[Draw]:
        draws = []
        shares = self.sizes.cumsum() / self.sizes.sum()
        for _ in range(self.envs_per_step):
            # What `rng.choice(p=...)` draws, without its checks at every call.
            splits = shares.searchsorted(rng.random(self.batch_size), side="right")
            rows = rng.integers(self.sizes[splits])
            if self.class_balanced:
                for position, split in enumerate(splits):
                    rows[position] = rng.choice(self.sizes[split], p=self.weights[split])
            draws.append(Draw(splits, rows, rng.integers(2**31, size=len(rows))))
        return draws
