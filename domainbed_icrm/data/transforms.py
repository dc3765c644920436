"""`env_augmentation`: one random transform of a whole minibatch makes a new environment."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.core import registry
from domainbed_icrm.core.devices import to_device
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.environment import Split
from domainbed_icrm.data.readers import Scaling
from domainbed_icrm.errors import UserError


@dataclass(frozen=True)
class Shift:
    #: The only source of randomness that a transform may use.
    rng: np.random.Generator
    #: 1 is usual, and 0 changes nothing.
    strength: float
    #: The statistics of each channel in the training data, shaped to broadcast against `x`.
    low: Tensor
    high: Tensor
    spread: Tensor

    def uniform(self, reach: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(-1, 1, shape) * reach * self.strength

    def tensor(self, values: np.ndarray) -> Tensor:
        """On the inputs' device."""
        return to_device(torch.from_numpy(np.asarray(values, np.float32)), self.low.device)


#: It takes [n, *input_shape] on any device, and treats every row alike and alone.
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


SAMPLED_SPLITS, SAMPLED_EXAMPLES = 16, 32


def usual_transforms(shape: Sequence[int]) -> str:
    if len(shape) == 3:
        return "affine+gamma"
    return "rotation+amplitude" if len(shape) == 2 and shape[0] % 3 == 0 else "gain+offset"


class NewEnvironments:
    def __init__(
        self,
        names: str,
        strength: float,
        dataset: EnvironmentDataset,
        splits: Sequence[Split],
        device: torch.device,
    ) -> None:
        sample = torch.cat(
            [
                split.env.load(split.sample(SAMPLED_EXAMPLES).indices)
                for split in splits[:: -(-len(splits) // SAMPLED_SPLITS)]
            ]
        )
        if not sample.is_floating_point():
            raise UserError(
                "env_augmentation transforms numbers, and these inputs are ids. For texts, set "
                '"freeze_backbone": true, and it acts on their features.'
            )
        self.strength, shape = strength, tuple(sample.shape[1:])
        along = (-1, *[1] * (len(shape) - 1))
        # A sensor turns in its own units, gravity included, which standardising has changed.
        reader = dataset.readers[-1] if dataset.readers else None
        scaled = isinstance(reader, Scaling) and len(shape) > 1
        units = (reader.std, reader.mean) if scaled and isinstance(reader, Scaling) else ([1], [0])
        std, mean = (torch.tensor(values).float().view(along) for values in units)
        channels = (sample * std + mean).transpose(0, 1).flatten(1).nan_to_num()
        found = (channels.amin(1), channels.amax(1), channels.std(1, correction=0))
        self.statistics = [values.view(along).to(device) for values in found]
        self.units = (std.to(device), mean.to(device)) if scaled else None
        measured = getattr(reader, "measured", None)  # A table's categories stay as they are.
        self.measured = None if measured is None else torch.tensor(measured, device=device)
        chosen = usual_transforms(shape) if names == "auto" else names
        self.transforms = [self._checked(name, sample[:2].to(device)) for name in chosen.split("+")]

    def __call__(self, x: Tensor, seeds: np.ndarray) -> Tensor:
        """Examples with one seed get one draw of each transform."""
        order = np.argsort(seeds, kind="stable")
        distinct, counts = np.unique(seeds, return_counts=True)
        places = (torch.from_numpy(rows) for rows in (order, np.argsort(order)))
        forth, back = (to_device(rows, x.device) for rows in places)
        given = x[forth] * self.units[0] + self.units[1] if self.units else x[forth]
        parts = []
        for seed, part in zip(distinct, given.split(counts.tolist()), strict=True):
            shift = self._shift(seed)
            for transform in self.transforms:
                part = transform(part, shift)
            parts.append(part)
        new = torch.cat(parts)[back]
        new = (new - self.units[1]) / self.units[0] if self.units else new
        return new if self.measured is None else new.where(self.measured, x)

    def _shift(self, seed: int) -> Shift:
        return Shift(np.random.default_rng(seed), self.strength, *self.statistics)

    def _checked(self, name: str, x: Tensor) -> Transform:
        transform: Transform = registry.find("transform", name.strip()).load()
        try:
            shape = transform(x.clone(), self._shift(0)).shape
            if shape != x.shape:
                raise UserError(f"It gives the shape {tuple(shape[1:])}.")
        except UserError as error:
            raise UserError(
                f"The transform {name} cannot take inputs of shape {tuple(x.shape[1:])}. {error}"
            ) from error
        return transform
