"""`env_augmentation`: the transforms of a job, applied to each sequence of a batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.catalogue import registry
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.readers import Scaling
from domainbed_icrm.data.splits import Split
from domainbed_icrm.data.transfer import to_device
from domainbed_icrm.data.transforms import Shift, Transform
from domainbed_icrm.errors import UserError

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
