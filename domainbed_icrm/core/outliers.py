"""Rows of a table that are kept out of a context, so that one typo cannot spoil the others."""

from dataclasses import dataclass

import torch
from torch import Tensor

MIN_ROWS = 10
LEFT_OUT = "Rows that lie far beyond all others are left out of contexts."


@dataclass(frozen=True)
class OutlierRule:
    """An outlier's distance is over `factor` times that of nine tenths of its context, and `least`.

    So a whole domain that lies far away keeps its context. The defaults are for a model that does
    not know where its training data lay.
    """

    centre: Tensor | None = None
    #: For each input, the distance that counts as 1.
    unit: Tensor | None = None
    least: float = 0.0
    factor: float = 10.0

    def distances(self, x: Tensor) -> Tensor:
        """[rows], each by its farthest input."""
        if self.centre is not None and self.unit is not None:
            x = (x - self.centre.to(x.device)) / self.unit.to(x.device)
        return x.abs().amax(1)

    def limit(self, distances: Tensor, count: Tensor | int) -> Tensor:
        """[..., 1], for contexts of `count` [...] rows. Any further distances must be infinite."""
        count = torch.as_tensor(count, device=distances.device)[..., None]
        usual = distances.sort().values.gather(-1, ((count - 1) * 9 // 10).clamp_min(0))
        if self.least:
            return (self.factor * usual).clamp_min(self.least)
        # A few rows, or rows that are nearly all 0, give no scale.
        return (self.factor * usual).masked_fill((usual == 0) | (count < MIN_ROWS), torch.inf)

    def suspects(self, distances: Tensor) -> Tensor:
        """The only ones among these rows that can be outliers in a context of them."""
        return distances > max(self.least, self.factor * float(distances.min()))

    def outliers(self, distances: Tensor) -> Tensor:
        """Which of a context's rows are."""
        if not len(distances):
            return distances.bool()
        return distances > self.limit(distances, len(distances))
