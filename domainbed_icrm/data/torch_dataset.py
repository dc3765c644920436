"""Environments from plain torch datasets, as the host and other plugins give them."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from domainbed_icrm.data.augmentation import AREA, JITTER, Augmentation
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.environment import ArrayEnvironment, Environment, ItemEnvironment
from domainbed_icrm.data.pictures import FileEnvironment, Pipeline
from domainbed_icrm.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, greyscale
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.hashing import fingerprint

SIDE = 224
HOST_PREPROCESSING = {(3, SIDE, SIDE): Preprocessing(SIDE), (1, 28, 28): greyscale()}


def as_pictures(name: str, dataset: Any) -> FileEnvironment | None:
    if type(dataset).__module__ != "torchvision.datasets.folder":  # Spares the import.
        return None
    from torchvision import transforms as T
    from torchvision.datasets.folder import ImageFolder, default_loader

    if type(dataset) is not ImageFolder or dataset.loader is not default_loader:
        return None
    if type(dataset.transform) is not T.Compose or dataset.target_transform is not None:
        return None
    ending = [T.ToTensor(), T.Normalize(list(IMAGENET_MEAN), list(IMAGENET_STD))]
    random = [T.RandomResizedCrop(SIDE, AREA), T.RandomHorizontalFlip()]
    random += [T.ColorJitter(JITTER, JITTER, JITTER, Augmentation.hue), T.RandomGrayscale()]
    for augmentation, steps in ((None, [T.Resize((SIDE, SIDE))]), (Augmentation(), random)):
        if _described(dataset.transform.transforms) == _described([*steps, *ending]):
            pipeline = Pipeline(Preprocessing(SIDE), augmentation, always=bool(augmentation))
            paths = np.array([os.fsencode(path) for path, _ in dataset.samples])
            return FileEnvironment(name, None, dataset.targets, pipeline, "", paths)
    return None


def _described(steps: list[Any]) -> list[tuple[type, str]]:
    return [(type(step), repr(getattr(step, "__dict__", None))) for step in steps]


class TorchEnvironment(ItemEnvironment):
    """Its transform is its own: the host augments a training environment even when scoring it."""

    def __init__(self, name: str, dataset: Any) -> None:
        super().__init__(name, None, _labels(dataset))
        self.dataset = dataset

    def item(self, index: int, augment: bool) -> Tensor:
        return torch.as_tensor(self.dataset[index][0])

    def files(self) -> list[str] | None:
        return _files(self.dataset)


def _files(dataset: Any) -> list[str] | None:
    if type(dataset) is ConcatDataset:
        parts = [_files(part) for part in dataset.datasets]
        return None if None in parts else [path for part in parts for path in part or ()]
    if type(dataset) is Subset:
        whole = _files(dataset.dataset)
        return whole and [whole[i] for i in dataset.indices]
    # torchvision's ImageFolder and its imitations, and the host's folders for Spawrious.
    listed = getattr(dataset, "samples", getattr(dataset, "image_paths", None))
    if not isinstance(listed, list) or not listed or len(listed) != len(dataset):
        return None
    paths = [item[0] if isinstance(item, tuple | list) else item for item in listed]
    are_files = all(isinstance(path, str | Path) for path in paths) and Path(paths[0]).is_file()
    return list(map(str, paths)) if are_files else None


def _labels(dataset: Any) -> np.ndarray:
    """Without decoding any image, where the dataset's kind allows it."""
    if type(dataset) is ConcatDataset:
        return np.concatenate([_labels(part) for part in dataset.datasets])
    if type(dataset) is Subset:
        return _labels(dataset.dataset)[np.asarray(dataset.indices)]
    if hasattr(dataset, "targets") and getattr(dataset, "target_transform", True) is None:
        return np.asarray(dataset.targets)
    if type(dataset).__name__ == "CustomImageFolder" and hasattr(dataset, "class_index"):
        return np.full(len(dataset), dataset.class_index)  # The host's, for Spawrious.
    if type(dataset).__name__ == "WILDSEnvironment":
        return np.asarray(dataset.dataset.y_array[dataset.indices])
    with torch.random.fork_rng(devices=[]):
        return np.array([float(dataset[i][1]) for i in range(len(dataset))])


def _environment(name: str, dataset: Any) -> Environment:
    if isinstance(dataset, Environment):
        return dataset
    if type(dataset) is TensorDataset:
        x, y = dataset.tensors
        # Integers may be token ids or codes, which the host hands to the algorithm as they are.
        convert = Tensor.float if x.is_floating_point() else Tensor.contiguous
        return ArrayEnvironment(name, None, x.numpy(), y.numpy(), convert)
    return as_pictures(name, dataset) or TorchEnvironment(name, dataset)


def adopt(source: Any, from_host: bool) -> EnvironmentDataset:
    """A dataset in DomainBed's shape, as an `EnvironmentDataset`."""
    if isinstance(source, EnvironmentDataset):
        return source
    title, parts = type(source).__name__, [source[i] for i in range(len(source))]
    names = list(getattr(source, "ENVIRONMENTS", None) or range(len(parts)))
    if len(names) != len(parts):
        raise UserError(f"{title} should have the environments {names}, but has {len(parts)}.")
    class_lists = {tuple(part.classes) for part in parts if hasattr(part, "classes")}
    if len(class_lists) > 1:
        odd = set().union(*class_lists) - set.intersection(*map(set, class_lists))
        raise UserError(
            f"{title}: the class folders {sorted(odd)[:5]} are not in every environment, "
            "which would shift the labels."
        )
    environments = [_environment(str(name), part) for name, part in zip(names, parts, strict=True)]
    shape = tuple(source.input_shape)
    dataset = EnvironmentDataset(
        environments,
        shape,
        class_lists.pop() if class_lists else [str(i) for i in range(source.num_classes)],
        # The host shuffles some datasets by the job's seed, so only sizes are common to all jobs.
        fingerprint(title, shape, [len(env) for env in environments]),
        HOST_PREPROCESSING.get(shape) if from_host else None,
    )
    dataset.covers_content = False
    dataset.N_STEPS = getattr(source, "N_STEPS", dataset.N_STEPS)
    dataset.CHECKPOINT_FREQ = getattr(source, "CHECKPOINT_FREQ", dataset.CHECKPOINT_FREQ)
    return dataset
