"""Environments of colour pictures, held in image files or in a memory-mapped array."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np
import PIL
import torch
from PIL import Image, ImageFile
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.core.records import Role
from domainbed_icrm.data import augmentation
from domainbed_icrm.data.augmentation import Augmentation
from domainbed_icrm.data.cache import Decoded, PictureCache
from domainbed_icrm.data.environment import Derived, Environment, ItemEnvironment, Table
from domainbed_icrm.data.folders import stamp
from domainbed_icrm.data.loading import EXAMPLES_PER_TASK, Answer, Loader, Pending, in_batches
from domainbed_icrm.data.preprocessing import Preprocessing, applied, eight_bit
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.hub import Transform
from domainbed_icrm.runtime.devices import blank_bytes, to_device
from domainbed_icrm.settings import Hparams, JobSettings, ReaderSettings

CUT_SHORT = "cut short"


def open_image(path: Path) -> Image.Image:
    """The file's picture, decoded, in RGB. As in both hosts, one that is cut short is read."""
    try:
        with suppress(OSError):
            return _decode(path, cut_short=False)
        image = _decode(path, cut_short=True)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {path}: {cause}. Replace or remove it.") from error
    notices.note(f"The image {path} is truncated or damaged.", about="truncated images")
    notices.caveat("Some image files are incomplete, and are read as far as they go.")
    image.info[CUT_SHORT] = True
    return image


def _decode(path: Path, cut_short: bool) -> Image.Image:
    usual, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, cut_short
    try:
        with Image.open(path) as image:
            return eight_bit(image, "RGB")
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = usual


@dataclass(frozen=True)
class Pipeline:
    """What happens to a picture; the augmentation, in training only.

    `reduce` is the part that a cache can keep, and `finish` runs on a batch, on its device.
    """

    preprocessing: Preprocessing
    augmentation: Augmentation | None
    #: DomainBed augments a training environment even when scoring it.
    always: bool = False

    @classmethod
    def of(
        cls, hparams: Hparams, augmentation: Augmentation | None = None, crop: bool = False
    ) -> "Pipeline":
        chosen = augmentation or Augmentation()
        if not hparams.get("mirror", True):
            chosen = replace(chosen, flip=0.0)
        preprocessing = Preprocessing(ReaderSettings(hparams).image_size, crop=crop)
        return cls(preprocessing, chosen if JobSettings(hparams).data_augmentation else None)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (3, self.preprocessing.size, self.preprocessing.size)

    def seeds(self, indices: np.ndarray, given: np.ndarray | None) -> np.ndarray | None:
        """None where there is no augmentation."""
        if self.augmentation is None:
            return None
        return indices if given is None and self.always else given

    def reduce(self, picture: Image.Image, augment: bool) -> Decoded:
        if augment and self.augmentation:
            return augmentation.reduce(picture, self.augmentation, self.preprocessing.size)
        return Decoded(self.preprocessing.pixels(picture), (picture.height, picture.width))

    def finish(self, batch: "Pictures", seeds: np.ndarray | None) -> Tensor:
        preprocessing = self.preprocessing
        if seeds is None or self.augmentation is None:
            return preprocessing.normalize(batch.pixels.permute(0, 3, 1, 2).contiguous())
        choices = augmentation.choose(self.augmentation, batch.sizes, seeds)
        x = augmentation.apply(*batch, choices, preprocessing.size)
        x = x if preprocessing.channels == 3 else augmentation.luminance(x)
        return preprocessing.standardize(x)

    def request(
        self, loader: Loader, runs: Sequence[tuple[Any, np.ndarray]], seeds: np.ndarray | None
    ) -> Pending:
        """Start loading runs of pictures, each a `PictureEnvironment` and indices into it."""
        seeds = self.seeds(np.concatenate([indices for _, indices in runs]), seeds)
        augment = seeds is not None

        def read(env: PictureEnvironment, indices: np.ndarray) -> Answer:
            found = env.cached(indices, augment)
            missing = indices[[picture is None for picture in found]]
            if not len(missing):
                return found, []
            new, untold = loader.call(env, "decode", missing, augment, loader.keeps_pictures)
            return [picture or new.pop(0) for picture in found], untold

        tasks = [
            loader.start(read, env, part)
            for env, indices in runs
            for part in in_batches(indices, EXAMPLES_PER_TASK)
        ]

        def result() -> Tensor:
            batch = Pictures.of([picture for task in tasks for picture in task()], loader.device)
            return self.finish(batch, seeds)

        return result

    def __call__(self, pixels: Tensor, seeds: np.ndarray | None) -> Tensor:
        """`finish`, for pictures that all have the input's size."""
        sizes = np.full((len(pixels), 2), self.preprocessing.size)
        return self.finish(Pictures(pixels, sizes, sizes), seeds)


class Pictures(NamedTuple):
    #: uint8 [n, rows, columns, channels]. Each fills a corner, and the rest is arbitrary.
    pixels: Tensor
    #: [n, 2]: the rows and columns that each fills, and its own height and width.
    held: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def of(decoded: Sequence[Decoded], device: torch.device | None = None) -> "Pictures":
        shapes = np.array([picture.pixels.shape for picture in decoded])
        batch = blank_bytes([len(decoded), *shapes.max(0).tolist()], device)
        for place, (pixels, _) in zip(batch.numpy(), decoded, strict=True):
            place[: len(pixels), : pixels.shape[1]] = pixels
        sizes = np.array([picture.size for picture in decoded])
        return Pictures(to_device(batch, device), shapes[:, :2], sizes)


class PictureEnvironment(Environment):
    """A picture is always the same, and `pipeline` is all that happens to it."""

    in_memory = False
    pipeline: Pipeline

    @abstractmethod
    def picture(self, index: int) -> Image.Image:
        """The RGB picture at its own size."""

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        seeds = self.pipeline.seeds(indices, seeds)
        decoded = self.decode(indices, augment=seeds is not None, keep=False)
        return self.pipeline.finish(Pictures.of(decoded), seeds)

    def decode(self, indices: np.ndarray, augment: bool, keep: bool) -> list[Decoded]:
        """With `keep`, files go to the cache."""
        return [self.pipeline.reduce(self.picture(index), augment) for index in indices.tolist()]

    def cached(self, indices: np.ndarray, augment: bool) -> list[Decoded | None]:
        return [None] * len(indices)


@final
class FileEnvironment(PictureEnvironment):
    """`paths` is an array of bytes, relative to `root`: far smaller than a list of strings."""

    def __init__(
        self,
        name: str,
        role: Role | None,
        labels: np.ndarray,
        pipeline: Pipeline,
        root: Path | str,
        paths: np.ndarray,
    ) -> None:
        super().__init__(name, role, labels)
        self.pipeline, self.root, self.paths = pipeline, root, np.asarray(paths)
        self._caches: dict[tuple[Pipeline, bool], PictureCache] = {}

    def file(self, index: int) -> str:
        return os.path.join(self.root, os.fsdecode(self.paths[index]))  # noqa: PTH118

    def files(self) -> list[str]:
        return list(map(self.file, range(len(self))))

    def picture(self, index: int) -> Image.Image:
        return open_image(Path(self.file(index)))

    def decode(self, indices: np.ndarray, augment: bool, keep: bool) -> list[Decoded]:
        decoded = []
        for index in indices.tolist():
            before, picture = stamp(self.file(index)), self.picture(index)
            decoded.append(self.pipeline.reduce(picture, augment))
            if keep and CUT_SHORT not in picture.info:  # Or later jobs would not tell of it.
                self._cache(augment).write(index, before, decoded[-1])
        return decoded

    def cached(self, indices: np.ndarray, augment: bool) -> list[Decoded | None]:
        return self._cache(augment).read(indices.tolist(), [stamp(self.file(i)) for i in indices])

    def _cache(self, augment: bool) -> PictureCache:
        use = self.pipeline, augment
        if use not in self._caches:
            files = "\0".join(map(os.path.abspath, self.files()))
            self._caches[use] = PictureCache((type(self).__name__, files, *use, PIL.__version__))
        return self._caches[use]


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


@final
class MappedEnvironment(PictureEnvironment):
    """Pictures [n, height, width, 3] in a memory-mapped file."""

    is_mapped = True

    def __init__(
        self, name: str, role: Role, labels: np.ndarray, pipeline: Pipeline, rows: MappedRows
    ) -> None:
        super().__init__(name, role, labels)
        self.pipeline, self.rows = pipeline, rows

    @property
    def has_input_size(self) -> bool:
        same_size = self.rows.shape[1:3] == self.pipeline.input_shape[1:]
        return same_size and self.pipeline.preprocessing.zoom == 1

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        """With nothing to do picture by picture, workers would only add copying."""
        return self.has_input_size and not self.pipeline.augmentation

    def picture(self, index: int) -> Image.Image:
        return Image.fromarray(self.rows.read(index))

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return self.rows.read(indices)

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        if not self.has_input_size:
            return super().load(indices, seeds)
        return self.pipeline(torch.from_numpy(self.rows.read(indices)), seeds)

    def table(self) -> Table | None:
        return Table(self.rows.read, self.pipeline) if self.has_input_size else None


def are_pictures(x: Any) -> bool:
    is_list = isinstance(x, list | tuple) and bool(x)
    return is_list and all(isinstance(item, Image.Image | str | PathLike) for item in x)


def transformed(picture: Image.Image | str | PathLike[str], transform: Transform) -> Tensor:
    if isinstance(picture, Image.Image):
        return applied(transform, eight_bit(picture, "RGB"))
    return applied(transform, open_image(Path(picture)))


class Transformed(Derived, ItemEnvironment):
    #: No worker loads it, since a transform is often a lambda, which cannot be sent to one.
    in_memory = True

    def __init__(self, source: PictureEnvironment, transform: Transform) -> None:
        super().__init__(source)
        self.picture, self.transform = source.picture, transform

    def item(self, index: int, augment: bool) -> Tensor:
        return transformed(self.picture(index), self.transform)
