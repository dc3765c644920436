"""Readers turn raw data into a method's inputs. A model keeps those that it was trained with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import per_channel

if TYPE_CHECKING:
    from domainbed_icrm.data.preprocessing import Preprocessing

#: No usual normalisation takes a pixel further from 0.
MAX_NORMALISED = 4


class Reader(ABC):
    """A dataclass of plain values, so that it is stored as JSON."""

    @abstractmethod
    def __call__(self, x: Any, name: str) -> Tensor:
        """Reads a batch. `name` is what an error calls it."""

    def is_one(self, x: Any) -> bool:
        """True if `x` is a single example, not a batch."""
        return False

    @property
    def date_order(self) -> str | None:
        """Such as "DMY", if it has read dates in which that made a difference."""
        return None

    def to_store(self) -> "Reader":
        return self

    def traceable(self) -> Callable[[Tensor], Tensor] | None:
        """For `export`, the same on a tensor, with no check or branch; None if it cannot be."""
        return None

    def measures(self) -> dict[str, tuple[int, float, float]]:
        """For each measured feature: its place among the inputs, and its mean and deviation."""
        return {}


@dataclass
class OfTensors(Reader):
    #: The shape of one example.
    shape: Sequence[int]

    def is_one(self, x: Any) -> bool:
        return tuple(np.shape(x)) == tuple(self.shape)

    def checked(self, x: Any, name: str) -> Tensor:
        found = _as_tensor(x, name)
        found = found[:, None] if found.ndim == 1 and tuple(self.shape) == (1,) else found
        if tuple(found.shape[1:]) != tuple(self.shape):
            raise UserError(
                f"{name} must have the shape (n, {', '.join(map(str, self.shape))}), "
                f"not {tuple(found.shape)}."
            )
        return found.float()


@dataclass
class Scaling(OfTensors):
    """Standardises each channel of signals or images."""

    mean: Sequence[float]
    std: Sequence[float]
    #: True if the channels come last in what it is given, and so in `shape`.
    channels_last: bool = False
    #: For images whose pixels went from 0 to 1 or to 255: which.
    white: int | None = None

    @staticmethod
    def fit(
        x: np.ndarray,
        rows: np.ndarray,
        standardize: bool = True,
        channels_last: bool = False,
        notes_scale: bool = False,
    ) -> "Scaling":
        """The statistics are those of `rows` alone."""
        trained = np.moveaxis(x[rows], -1, 1) if channels_last else x[rows]
        others = (0, *range(2, x.ndim))
        mean, std = np.zeros(trained.shape[1]), np.ones(trained.shape[1])
        if standardize:
            mean, std = trained.mean(others, dtype=float), trained.std(others, dtype=float)
        white = None
        if notes_scale and x.ndim == 4 and x.min() >= 0 and (top := x.max()) <= 255:
            white = 1 if top <= 1 else 255 if top > MAX_NORMALISED else None
        return Scaling(x.shape[1:], mean.tolist(), spread(mean, std).tolist(), channels_last, white)

    def __call__(self, x: Any, name: str) -> Tensor:
        found = self.checked(x, name)
        if self.white and len(found):
            found = self._in_its_scale(found, name)
        return self._standardised(found)

    def traceable(self) -> Callable[[Tensor], Tensor]:
        return self._standardised

    def _standardised(self, found: Tensor) -> Tensor:
        found = found.movedim(-1, 1).contiguous() if self.channels_last else found
        along = (-1, *[1] * (found.ndim - 2))
        mean, std = (found.new_tensor(values).view(along) for values in (self.mean, self.std))
        return (found - mean).div_(std)

    def measures(self) -> dict[str, tuple[int, float, float]]:
        channels = enumerate(zip(self.mean, self.std, strict=True)) if len(self.shape) < 3 else ()
        return {f"channel {place}": (place, *own) for place, own in channels}

    def _in_its_scale(self, x: Tensor, name: str) -> Tensor:
        low, high = map(float, x.aminmax())
        # Noise takes pixels a little out of their range, and normalising takes them far.
        if (low < -0.9 and high <= MAX_NORMALISED) or high > 2 * 255:
            raise UserError(
                f"{name} has pixels from {low:.3g} to {high:.3g}, but the model was trained on "
                f"pixels from 0 to {self.white}. Pass them without normalising."
            )
        if self.white == 1 and high > MAX_NORMALISED:
            return x / 255
        is_fractions = self.white == 255 and high <= MAX_NORMALISED and bool(x.frac().any())
        return (x * 255).round() if is_fractions else x


@dataclass
class Pixels(Reader):
    """Arrays for a model that was trained on pictures. Inputs that are ready stay as they are."""

    preprocessing: "Preprocessing"

    def is_one(self, x: Any) -> bool:
        return np.ndim(x) == 3

    def __call__(self, x: Any, name: str) -> Tensor:
        found = _as_tensor(x, name)
        if found.ndim != 4 or not found.numel() or not (white := self._white(found)):
            return found
        pixels = (found * (255 / white)).round().clamp(0, 255).byte().cpu()
        pixels = pixels if pixels.shape[-1] <= 4 < pixels.shape[1] else pixels.movedim(1, -1)
        if pixels.shape[-1] not in (1, 3, 4):
            return found
        pictures = (Image.fromarray(p[..., 0] if p.shape[-1] == 1 else p) for p in pixels.numpy())
        return torch.stack(list(map(self.preprocessing, pictures))).to(found.device)

    def _white(self, x: Tensor) -> int | None:
        """The value of a white pixel, or None if `x` has been through the preprocessing."""
        low, high = map(float, x.aminmax())
        if low < 0 or not high <= 255:
            return None
        if high > MAX_NORMALISED or not x.is_floating_point():
            return 255
        mean, std = self.preprocessing.mean, self.preprocessing.std
        if high > 1 or (not any(mean) and set(std) == {1}):
            return None
        if x.shape[1] != len(mean):
            return 1
        # A normalised picture may lie between 0 and 1 too, but then it stems from whole numbers.
        pixels = 255 * (x * per_channel(std, x.device) + per_channel(mean, x.device))
        return None if (pixels - pixels.round()).abs().max() < 0.01 else 1


@dataclass
class Resized(OfTensors):
    """Images that are tensors already, as a vision encoder takes them."""

    #: A channel times its `gain`, plus its `offset`, is an intensity from 0 to 1.
    gain: Sequence[float]
    offset: Sequence[float]
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False

    def __call__(self, x: Any, name: str) -> Tensor:
        return self._resized(self.checked(x, name))

    def traceable(self) -> Callable[[Tensor], Tensor]:
        return self._resized

    def _resized(self, x: Tensor) -> Tensor:
        gain, offset, mean, std = (
            per_channel(tuple(values), x.device)
            for values in (self.gain, self.offset, self.mean, self.std)
        )
        x = F.interpolate(x * gain + offset, self.size, mode="bilinear", antialias=True)
        if x.shape[1] == 2:  # ColoredMNIST's red and green.
            x = F.pad(x, (0, 0, 0, 0, 0, 1))
        return ((x.flip(1) if self.bgr else x).expand(-1, 3, -1, -1) - mean) / std


def _as_tensor(x: Any, name: str) -> Tensor:
    try:
        return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float32))
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be an array of numbers: {error}.") from error


def spread(mean: Any, std: Any) -> np.ndarray:
    """1 for a constant, whose deviation is only rounding."""
    return np.where(std > 1e-12 * np.abs(mean), std, 1.0)
