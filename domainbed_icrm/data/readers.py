"""Readers turn raw data into a method's inputs. A model keeps those that it was trained with."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.data.transfer import per_channel
from domainbed_icrm.errors import UserError


class Reader(ABC):
    """A dataclass of plain values, so that it is stored as JSON."""

    @abstractmethod
    def __call__(self, x: Any, name: str) -> Tensor:
        """Of a batch. `name` is what an error calls it."""

    def is_one(self, x: Any) -> bool:
        """True if `x` is a single example, not a batch."""
        return False

    def to_store(self) -> "Reader":
        return self


@dataclass
class OfTensors(Reader):
    #: Of one example.
    shape: Sequence[int]

    def is_one(self, x: Any) -> bool:
        return tuple(np.shape(x)) == tuple(self.shape)

    def checked(self, x: Any, name: str) -> Tensor:
        try:
            found = x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float32))
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} must be an array of numbers: {error}.") from error
        found = found[:, None] if found.ndim == 1 and tuple(self.shape) == (1,) else found
        if tuple(found.shape[1:]) != tuple(self.shape):
            raise UserError(
                f"{name} must have the shape (n, {', '.join(map(str, self.shape))}), "
                f"not {tuple(found.shape)}."
            )
        return found.float()


@dataclass
class Scaling(OfTensors):
    """Standardises each channel of signals or images, or each entry of vectors."""

    mean: Sequence[float]
    std: Sequence[float]

    @staticmethod
    def fit(x: np.ndarray) -> "Scaling":
        others = (0, *range(2, x.ndim))
        mean, std = x.mean(others, dtype=float), x.std(others, dtype=float)
        return Scaling(x.shape[1:], mean.tolist(), spread(mean, std).tolist())

    def __call__(self, x: Any, name: str) -> Tensor:
        found = self.checked(x, name)
        along = (-1, *[1] * (found.ndim - 2))
        mean, std = (found.new_tensor(values).view(along) for values in (self.mean, self.std))
        return (found - mean).div_(std)


@dataclass
class Resized(OfTensors):
    """Images that are tensors already, as a vision encoder takes them."""

    #: Of each channel: times `gain`, plus `offset`, is an intensity from 0 to 1.
    gain: Sequence[float]
    offset: Sequence[float]
    size: int
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, x: Any, name: str) -> Tensor:
        x = self.checked(x, name)
        gain, offset, mean, std = (
            per_channel(tuple(values), x.device)
            for values in (self.gain, self.offset, self.mean, self.std)
        )
        x = F.interpolate(x * gain + offset, self.size, mode="bilinear", antialias=True)
        if x.shape[1] == 2:  # ColoredMNIST's red and green.
            x = F.pad(x, (0, 0, 0, 0, 0, 1))
        return (x.expand(-1, 3, -1, -1) - mean) / std


def spread(mean: Any, std: Any) -> np.ndarray:
    """1 for a constant, whose deviation is only rounding."""
    return np.where(std > 1e-12 * np.abs(mean), std, 1.0)
