"""Environments of colour pictures, held in image files or in a memory-mapped array."""

import os
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.data.environment import ItemEnvironment
from domainbed_icrm.data.preprocessing import Preprocessing, eight_bit
from domainbed_icrm.errors import UserError
from domainbed_icrm.records import Role
from domainbed_icrm.settings import Hparams


def open_image(path: Path) -> Image.Image:
    """The file's picture, decoded, in RGB. As in both hosts, one that is cut short is read."""
    try:
        with suppress(OSError):
            return _decode(path, cut_short=False)
        image = _decode(path, cut_short=True)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {path}: {cause}. Replace or remove it.") from error
    notices.note(
        f"The image {path} is truncated or damaged. It, and any other like it, is read as far as "
        "it goes, as in DomainBed.",
        about="truncated images",
    )
    return image


def _decode(path: Path, cut_short: bool) -> Image.Image:
    usual, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, cut_short
    try:
        with Image.open(path) as image:
            return eight_bit(image, "RGB")
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = usual


@dataclass(frozen=True)
class Augmentation:
    """A random crop, flip and change of colour. The defaults are DomainBed's."""

    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    hue: float = 0.3
    grey: float = 0.1


@cache
def _augmenter(augmentation: Augmentation, size: int) -> Callable[[Image.Image], Image.Image]:
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.7, 1.0), ratio=augmentation.ratio),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.3, 0.3, 0.3, augmentation.hue),
            transforms.RandomGrayscale(augmentation.grey),
        ]
    )


@dataclass(frozen=True)
class Pipeline:
    """What happens to a picture; the augmentation, in training only."""

    preprocessing: Preprocessing
    augmentation: Augmentation | None

    @classmethod
    def of(
        cls, hparams: Hparams, augmentation: Augmentation | None = None, crop: bool = False
    ) -> "Pipeline":
        chosen = (augmentation or Augmentation()) if hparams["data_augmentation"] else None
        return cls(Preprocessing(hparams["image_size"], crop=crop), chosen)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (3, self.preprocessing.size, self.preprocessing.size)


class PictureEnvironment(ItemEnvironment):
    def __init__(
        self, name: str, role: Role | None, labels: np.ndarray, pipeline: Pipeline
    ) -> None:
        super().__init__(name, role, labels)
        self.pipeline = pipeline

    @abstractmethod
    def picture(self, index: int) -> Image.Image:
        """The RGB picture at its own size."""

    def item(self, index: int, augment: bool) -> Tensor:
        picture, preprocessing = self.picture(index), self.pipeline.preprocessing
        if augment and self.pipeline.augmentation:
            picture = _augmenter(self.pipeline.augmentation, preprocessing.size)(picture)
        return preprocessing(picture)


class FileEnvironment(PictureEnvironment):
    """`paths` is an array of bytes, relative to `root`: far smaller than a list of strings."""

    def __init__(
        self,
        name: str,
        role: Role | None,
        labels: np.ndarray,
        pipeline: Pipeline,
        root: Path,
        paths: np.ndarray,
    ) -> None:
        super().__init__(name, role, labels, pipeline)
        self.root = root
        self.paths = np.asarray(paths)

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.paths[index])

    def files(self) -> list[str]:
        return [os.path.join(self.root, os.fsdecode(path)) for path in self.paths.tolist()]  # noqa: PTH118

    def picture(self, index: int) -> Image.Image:
        return open_image(self.path(index))


@dataclass(frozen=True)
class MappedRows:
    """A run of uint8 rows in a file. Unlike a slice of a memory map, it pickles without them."""

    path: Path
    offset: int
    shape: tuple[int, ...]

    def read(self, indices: np.ndarray | int | slice) -> np.ndarray:
        try:
            return np.array(np.memmap(self.path, np.uint8, "r", self.offset, self.shape)[indices])
        except (OSError, ValueError) as error:
            raise UserError(f"{self.path} was moved or cut short while in use: {error}.") from error


class MappedEnvironment(PictureEnvironment):
    """Pictures [n, height, width, 3] in a memory-mapped file."""

    def __init__(
        self, name: str, role: Role, labels: np.ndarray, pipeline: Pipeline, rows: MappedRows
    ) -> None:
        super().__init__(name, role, labels, pipeline)
        self.rows = rows
        # With nothing to do picture by picture, workers would only add copying.
        self.in_memory = rows.shape[1:3] == pipeline.input_shape[1:] and not pipeline.augmentation

    def picture(self, index: int) -> Image.Image:
        return Image.fromarray(self.rows.read(index))

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return self.rows.read(indices)

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        if not self.in_memory:
            return super().load(indices, seeds)
        pixels = torch.from_numpy(self.rows.read(indices)).permute(0, 3, 1, 2).contiguous()
        return self.pipeline.preprocessing.normalize(pixels)
