"""Transforms that make a new environment: one random draw, applied to all of a minibatch.

Each takes [n, *input_shape] on any device and a `Shift`, and treats every row alike and alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.data.transfer import to_device
from domainbed_icrm.errors import UserError


@dataclass(frozen=True)
class Shift:
    #: The only source of randomness that a transform may use.
    rng: np.random.Generator
    #: 1 is usual, and 0 changes nothing.
    strength: float
    #: Of each channel in the training data, shaped to broadcast against `x`.
    low: Tensor
    high: Tensor
    spread: Tensor

    def uniform(self, reach: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(-1, 1, shape) * reach * self.strength

    def tensor(self, values: np.ndarray) -> Tensor:
        """On the inputs' device."""
        return to_device(torch.from_numpy(np.asarray(values, np.float32)), self.low.device)


Transform = Callable[[Tensor, Shift], Tensor]


def affine(x: Tensor, shift: Shift) -> Tensor:
    return _resampled(x, _grid(x, shift, np.eye(2, 3) + shift.uniform(0.18, 2, 3)))


def warp(x: Tensor, shift: Shift) -> Tensor:
    field = shift.tensor(shift.uniform(0.12, 1, 2, 4, 4))
    grid = _grid(x, shift, np.eye(2, 3))
    smooth = F.interpolate(field, x.shape[2:], mode="bicubic", align_corners=True)
    return _resampled(x, grid + smooth.permute(0, 2, 3, 1))


def gamma(x: Tensor, shift: Shift) -> Tensor:
    span = (shift.high - shift.low).clamp_min(1e-12)
    intensities = ((x - shift.low) / span).clamp_min(0)
    return intensities ** math.exp(shift.uniform(0.49)) * span + shift.low


def stroke(x: Tensor, shift: Shift) -> Tensor:
    _need(x, 4, "images")
    amount = float(np.clip(shift.uniform(0.6), -1, 1))
    sign = math.copysign(1, amount)
    return x.lerp(sign * F.max_pool2d(sign * x, 3, 1, 1), abs(amount))


def rotation(x: Tensor, shift: Shift) -> Tensor:
    from scipy.spatial.transform import Rotation  # Slow to import, and most jobs do not need it.

    _need(x, 3, "signals")
    if x.shape[1] % 3:
        raise UserError(f"It needs channels in threes, as x, y and z, and there are {x.shape[1]}.")
    turn = shift.tensor(Rotation.from_rotvec(shift.uniform(0.5, 3)).as_matrix())
    return (turn @ x.unflatten(1, (-1, 3))).flatten(1, 2)


def stretch(x: Tensor, shift: Shift) -> Tensor:
    _need(x, 3, "signals")
    rows = x[:, :, None]
    grid = _grid(rows, shift, np.diag([math.exp(shift.uniform(0.15)), 1, 0])[:2])
    return _resampled(rows, grid, "reflection")[:, :, 0]


def amplitude(x: Tensor, shift: Shift) -> Tensor:
    """Unlike `gain`, it keeps a window's mean, which for a motion sensor is gravity."""
    _need(x, 3, "signals")
    exponents = shift.uniform(0.25) + shift.uniform(0.25, *shift.spread.shape)
    return x.mean(-1, keepdim=True).lerp(x, shift.tensor(np.exp(exponents)))


def gain(x: Tensor, shift: Shift) -> Tensor:
    return x * shift.tensor(np.exp(shift.uniform(0.2, *shift.spread.shape)))


def offset(x: Tensor, shift: Shift) -> Tensor:
    return x + shift.spread * shift.tensor(shift.uniform(0.3, *shift.spread.shape))


def _grid(x: Tensor, shift: Shift, matrix: np.ndarray) -> Tensor:
    _need(x, 4, "images")
    return F.affine_grid(shift.tensor(matrix[None]), [1, *x.shape[1:]], align_corners=False)


def _resampled(x: Tensor, grid: Tensor, padding: str = "border") -> Tensor:
    # As the channels of one image, since all take the same grid.
    moved = F.grid_sample(x.flatten(0, 1)[None], grid, padding_mode=padding, align_corners=False)
    return moved.reshape(x.shape)


def _need(x: Tensor, ndim: int, what: str) -> None:
    if x.ndim != ndim:
        raise UserError(f"It is for {what}.")
