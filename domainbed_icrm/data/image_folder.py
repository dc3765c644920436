"""torchvision's `ImageFolder` under DomainBed's own transforms, as an environment of pictures.

So its pictures are cached, and augmented on the device. Any other transform is run as it is.
"""

from typing import Any

import numpy as np
from PIL import Image

from domainbed_icrm.data.augmentation import AREA, JITTER, Augmentation
from domainbed_icrm.data.pictures import PictureEnvironment, Pipeline
from domainbed_icrm.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

SIDE = 224


class FolderEnvironment(PictureEnvironment, plain=True):
    def __init__(self, name: str, dataset: Any, pipeline: Pipeline) -> None:
        super().__init__(name, None, np.asarray(dataset.targets), pipeline)
        self.dataset = dataset

    def file(self, index: int) -> str:
        return str(self.dataset.samples[index][0])

    def files(self) -> list[str]:
        return [self.file(index) for index in range(len(self))]

    def picture(self, index: int) -> Image.Image:
        return self.dataset.loader(self.file(index))


def as_pictures(name: str, dataset: Any) -> FolderEnvironment | None:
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
            return FolderEnvironment(name, dataset, pipeline)
    return None


def _described(steps: list[Any]) -> list[tuple[type, str]]:
    return [(type(step), repr(getattr(step, "__dict__", None))) for step in steps]
