"""The examples of one training step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

#: DomainBed's form: a list of (x, y), each from one environment.
Minibatches = Sequence[tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class Batch:
    """Groups of examples, end to end. A group is a minibatch, or a sequence cut from one."""

    #: [examples, *input_shape]
    x: Tensor
    #: [examples]
    y: Tensor
    #: The number of examples in each group.
    sizes: tuple[int, ...]
    #: True if each group is drawn from all environments; otherwise it is from one.
    pooled: bool = False
    #: This process's fraction of the step's examples.
    share: float = 1.0

    @staticmethod
    def of(minibatches: Minibatches | Batch) -> Batch:
        if isinstance(minibatches, Batch):
            return minibatches
        x, y = zip(*minibatches, strict=True)
        return Batch(torch.cat(x), torch.cat(y), tuple(map(len, y)))

    def minibatches(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.groups(self.x), self.groups(self.y), strict=True))

    def groups(self, values: Tensor) -> Sequence[Tensor]:
        """`values` [examples, ...], group by group."""
        return values.split(self.sizes)

    def stacked(self, values: Tensor) -> Tensor:
        """[examples, ...] -> [groups, size, ...], where all groups have one size."""
        return values.unflatten(0, (len(self.sizes), self.sizes[0]))

    def cut(self, longest: int) -> Batch:
        """The same examples, in groups of at most `longest`."""
        sizes = (min(longest, n - start) for n in self.sizes for start in range(0, n, longest))
        return replace(self, sizes=tuple(sizes))

    def take(self, numbers: Sequence[int]) -> Batch:
        """Some of the groups, in rising order."""
        if len(numbers) == len(self.sizes):
            return self
        groups = self.minibatches()
        part = Batch.of([groups[number] for number in numbers])
        return replace(self, x=part.x, y=part.y, sizes=part.sizes)
