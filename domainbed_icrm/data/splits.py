"""Parts of environments: what is trained on, held out and scored."""

from dataclasses import dataclass, replace

import numpy as np

from domainbed_icrm.data.environment import Environment


@dataclass(frozen=True, eq=False)
class Split:
    env: Environment
    #: "in", "out" or "uda", as in DomainBed's records.
    part: str
    indices: np.ndarray

    @staticmethod
    def whole(env: Environment) -> "Split":
        return Split(env, "in", np.arange(len(env)))

    @property
    def labels(self) -> np.ndarray:
        return self.env.labels[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def divide(self, count: int, seed: int, part: str) -> tuple["Split", "Split"]:
        """`count` examples named `part`, and the rest: the division that DomainBed makes."""
        order = np.random.RandomState(seed).permutation(len(self))
        taken, rest = (self.indices[rows] for rows in np.split(order, [count]))
        if self.env.ordered:
            taken, rest = np.sort(taken), np.sort(rest)
        return Split(self.env, part, taken), replace(self, indices=rest)

    def divide_in_time(self, count: int, part: str, gap: int = 0) -> tuple["Split", "Split"]:
        """The last `count` examples named `part`, and those that end `gap` examples before them."""
        start = len(self) - count
        return Split(self.env, part, self.indices[start:]), replace(
            self, indices=self.indices[: max(1, start - gap)]
        )

    def sample(self, limit: int) -> "Split":
        """A fixed sample of at most `limit` examples."""
        if self.env.ordered:
            return replace(self, indices=self.indices[:limit])
        return self if len(self) <= limit else self.divide(limit, 0, self.part)[0]


def official_parts(env: Environment, trains: bool) -> tuple[Split, Split | None]:
    """What is trained on or scored, and what is held out, by the splits that came with it.

    As in Dassl: a training domain validates on its `val` split, or else on its `test` split, and
    any other domain is scored on its `test` split, or else whole.
    """
    whole, own = np.arange(len(env)), env.official
    if not trains:
        return Split(env, "in", own.get("test", whole)), None
    kept = own.get("train", np.setdiff1d(whole, own.get("val", [])))
    held = np.setdiff1d(own.get("val", own.get("test", whole[:0])), kept)
    return Split(env, "in", kept), Split(env, "out", held) if len(held) else None
