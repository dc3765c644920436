"""`env_augmentation`: one random transform of a whole minibatch makes a new environment."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm import registry
from domainbed_icrm.core.task import classes_of
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.environment import Split
from domainbed_icrm.data.readers import Scaling
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import to_device


class DomainShifts(NamedTuple):
    """How the training domains differ, with the difference in their classes' shares taken out."""

    centre: Tensor
    #: [domains, *input_shape]
    shifts: Tensor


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
    #: They are estimated on first use.
    domains: Callable[[], DomainShifts] | None = None
    #: The number of each row's training domain.
    origins: Tensor | None = None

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


def flip(x: Tensor, shift: Shift) -> Tensor:
    _require(x, 4, "images")
    return x.flip(3) if shift.rng.random() < min(1, shift.strength) / 2 else x


def translate(x: Tensor, shift: Shift) -> Tensor:
    """By whole pixels, so that noise stays as sharp as it is."""
    _require(x, 4, "images")
    height, width = x.shape[2:]
    down, right = np.rint(shift.uniform(0.08, 2) * (height, width)).astype(int).tolist()
    return F.pad(x, (right, -right, down, -down), "replicate")


def gamma(x: Tensor, shift: Shift) -> Tensor:
    span = (shift.high - shift.low).clamp_min(1e-12)
    intensities = ((x - shift.low) / span).clamp_min(0)
    return intensities ** math.exp(shift.uniform(0.49)) * span + shift.low


def stroke(x: Tensor, shift: Shift) -> Tensor:
    _require(x, 4, "images")
    amount = float(np.clip(shift.uniform(0.6), -1, 1))
    sign = math.copysign(1, amount)
    return x.lerp(sign * F.max_pool2d(sign * x, 3, 1, 1), abs(amount))


def rotation(x: Tensor, shift: Shift) -> Tensor:
    from scipy.spatial.transform import Rotation  # Slow to import, and most jobs do not need it.

    _require(x, 3, "signals")
    if x.shape[1] % 3:
        raise UserError(f"It needs channels in threes, as x, y and z, and there are {x.shape[1]}.")
    turn = shift.tensor(Rotation.from_rotvec(shift.uniform(0.5, 3)).as_matrix())
    return (turn @ x.unflatten(1, (-1, 3))).flatten(1, 2)


def stretch(x: Tensor, shift: Shift) -> Tensor:
    _require(x, 3, "signals")
    rows = x[:, :, None]
    grid = _grid(rows, shift, np.diag([math.exp(shift.uniform(0.15)), 1, 0])[:2])
    return _resampled(rows, grid, "reflection")[:, :, 0]


def amplitude(x: Tensor, shift: Shift) -> Tensor:
    """Unlike `gain`, it keeps a window's mean, which for a motion sensor is gravity."""
    _require(x, 3, "signals")
    exponents = shift.uniform(0.25) + shift.uniform(0.25, *shift.spread.shape)
    return x.mean(-1, keepdim=True).lerp(x, shift.tensor(np.exp(exponents)))


def gain(x: Tensor, shift: Shift) -> Tensor:
    return x * shift.tensor(np.exp(shift.uniform(0.2, *shift.spread.shape)))


def offset(x: Tensor, shift: Shift) -> Tensor:
    return x + shift.spread * shift.tensor(shift.uniform(0.3, *shift.spread.shape))


def domains(x: Tensor, shift: Shift) -> Tensor:
    """Takes the rows' own domain's shift out, and puts a random blend of all domains' shifts in."""
    assert shift.domains
    centre, shifts = shift.domains()
    blend = shift.rng.normal(size=len(shifts)) / math.sqrt(max(1, len(shifts) - 1))
    moved = x - centre - min(1, shift.strength) * shifts[shift.origins]
    moved += torch.tensordot(shift.tensor(shift.strength * blend), shifts, 1)
    return centre + moved * shift.tensor(np.exp(shift.uniform(0.26, *shift.spread.shape)))


def _grid(x: Tensor, shift: Shift, matrix: np.ndarray) -> Tensor:
    _require(x, 4, "images")
    return F.affine_grid(shift.tensor(matrix[None]), [1, *x.shape[1:]], align_corners=False)


def _resampled(x: Tensor, grid: Tensor, padding: str = "border") -> Tensor:
    # As the channels of one image, since all take the same grid.
    moved = F.grid_sample(x.flatten(0, 1)[None], grid, padding_mode=padding, align_corners=False)
    return moved.reshape(x.shape)


def _require(x: Tensor, ndim: int, what: str) -> None:
    if x.ndim != ndim:
        raise UserError(f"It is for {what}.")


SAMPLED_SPLITS, SAMPLED_EXAMPLES = 16, 32
#: The domains' shifts are estimated from so many numbers in all, and examples of each, at most.
SHIFT_VALUES, SHIFT_EXAMPLES = 2**25, 5000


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
        sampled = splits[:: math.ceil(len(splits) / SAMPLED_SPLITS)]
        sample = torch.cat([s.env.load(s.sample(SAMPLED_EXAMPLES).indices) for s in sampled])
        if not sample.is_floating_point():
            raise UserError(
                "env_augmentation transforms numbers, and these inputs are ids. For texts, set "
                '"freeze_backbone": true, and it acts on their features.'
            )
        self.strength = strength
        shape = tuple(sample.shape[1:])
        per_channel = (-1, *[1] * (len(shape) - 1))
        reader = dataset.readers[-1] if dataset.readers else None
        self.units = None
        if isinstance(reader, Scaling) and len(shape) > 1:
            # A sensor turns in its own units, gravity included, which standardising has changed.
            std, mean = torch.tensor([reader.std, reader.mean]).float().view(2, *per_channel)
            self.units = std.to(device), mean.to(device)
        channels = self._in_units(sample).transpose(0, 1).flatten(1).nan_to_num()
        found = (channels.amin(1), channels.amax(1), channels.std(1, correction=0))
        self.statistics = [values.view(per_channel).to(device) for values in found]
        measured = getattr(reader, "measured", None)  # A table's categories stay as they are.
        self.measured = None if measured is None else torch.tensor(measured, device=device)
        self.domains = cache(partial(self._domain_shifts, splits, sample[0].numel(), device))
        chosen = usual_transforms(shape) if names == "auto" else names
        self.transforms = [self._checked(name, sample[:2].to(device)) for name in chosen.split("+")]

    def __call__(self, x: Tensor, seeds: np.ndarray, origins: np.ndarray) -> Tensor:
        """Examples with one seed get one draw of each transform. `origins` number their splits."""
        order = np.argsort(seeds, kind="stable")
        distinct, counts = np.unique(seeds, return_counts=True)
        places = (torch.from_numpy(rows) for rows in (order, np.argsort(order), origins[order]))
        forth, back, numbers = (to_device(rows, x.device) for rows in places)
        parts = []
        pieces = (values.split(counts.tolist()) for values in (self._in_units(x[forth]), numbers))
        for seed, part, own in zip(distinct, *pieces, strict=True):
            shift = self._shift(seed, own)
            for transform in self.transforms:
                part = transform(part, shift)
            parts.append(part)
        new = torch.cat(parts)[back]
        new = (new - self.units[1]) / self.units[0] if self.units else new
        return new if self.measured is None else new.where(self.measured, x)

    def _in_units(self, x: Tensor) -> Tensor:
        return x * self.units[0].to(x.device) + self.units[1].to(x.device) if self.units else x

    def _shift(self, seed: int, origins: Tensor) -> Shift:
        low, high, spread = self.statistics
        rng = np.random.default_rng(seed)
        return Shift(rng, self.strength, low, high, spread, self.domains, origins)

    def _domain_shifts(
        self, splits: Sequence[Split], width: int, device: torch.device
    ) -> DomainShifts:
        count = min(SHIFT_EXAMPLES, max(2, SHIFT_VALUES // width // len(splits)))
        parts = [split.sample(count) for split in splits]
        x = torch.cat([part.env.load(part.indices) for part in parts]).cpu().nan_to_num()
        x = self._in_units(x)
        labels = torch.from_numpy(classes_of(np.concatenate([part.labels for part in parts])))
        _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
        sums = x.new_zeros(len(counts), *x.shape[1:]).index_add_(0, classes, x)
        rest = x - (sums / counts.view(-1, *[1] * (x.ndim - 1)))[classes]
        shifts = torch.stack([own.mean(0) for own in rest.split(list(map(len, parts)))])
        return DomainShifts(x.mean(0).to(device), (shifts - shifts.mean(0)).to(device))

    def _checked(self, name: str, x: Tensor) -> Transform:
        transform: Transform = registry.find("transform", name.strip()).load()
        try:
            shape = transform(x.clone(), self._shift(0, x.new_zeros(len(x)).long())).shape
            if shape != x.shape:
                raise UserError(f"It gives the shape {tuple(shape[1:])}.")
        except UserError as error:
            raise UserError(
                f"The transform {name} cannot take inputs of shape {tuple(x.shape[1:])}. {error}"
            ) from error
        return transform
