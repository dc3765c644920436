"""From a picture to a network's input, in a form that can be stored, cached and batched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import per_channel

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """What a dataset does to its evaluation images. It is saved with each trained model."""

    size: int
    channels: int = 3
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    #: For dark ink on white paper.
    invert: bool = False
    #: Cut out the central square first, instead of stretching the picture.
    crop: bool = False
    #: Above 1, it is resized to so many times `size`, and the middle is kept.
    zoom: float = 1.0
    resample: int = int(Image.Resampling.BILINEAR)
    #: How half of an odd margin is rounded: "floor" or "round". With one, resizing comes first.
    margin: str | None = None
    #: For a network that takes blue first.
    bgr: bool = False

    def __call__(self, image: Image.Image) -> Tensor:
        """One picture of any mode and size -> [channels, size, size]."""
        return self.normalize(torch.from_numpy(self.pixels(image)).permute(2, 0, 1))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """uint8 [size, size, channels]"""
        image = eight_bit(image, "RGB" if self.channels == 3 else "L")
        if self.margin or (self.zoom, self.resample) != (1, Image.Resampling.BILINEAR):
            return np.atleast_3d(np.array(self._resized_and_cut(image)))
        if self.crop:
            side = min(image.size)
            left, top = (round((length - side) / 2) for length in image.size)
            image = image.crop((left, top, left + side, top + side))
        image = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.array(image))

    def _resized_and_cut(self, image: Image.Image) -> Image.Image:
        side = round(self.size * self.zoom)
        lengths = [side * own // min(image.size) if self.crop else side for own in image.size]
        half = round if self.margin == "round" else int
        left, top = (half((length - self.size) / 2) for length in lengths)
        image = image.resize((lengths[0], lengths[1]), self.resample)
        return image.crop((left, top, left + self.size, top + self.size))

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 [..., channels, height, width] -> float32 of the same shape."""
        return self.standardize(pixels / 255)

    def standardize(self, x: Tensor) -> Tensor:
        """From intensities between 0 and 1, which it may overwrite."""
        x = 1 - x if self.invert else x
        x = x.flip(-3) if self.bgr else x
        if not any(self.mean) and set(self.std) == {1}:
            return x
        mean, std = (per_channel(tuple(values), x.device) for values in (self.mean, self.std))
        return x.sub_(mean).div_(std)


def eight_bit(image: Image.Image, mode: str) -> Image.Image:
    """`image.convert(mode)`, except that Pillow would clip deeper pixels to white."""
    # Pillow opens a deep PGM with 32 bits, scaled to 16.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise UserError("32-bit pixels have no fixed range; save the image with 8 or 16 bits")
    elif image.mode == "P":  # Pillow warns if a palette with transparency skips this step.
        image = image.convert("RGBA")
    return image.convert(mode)


def greyscale(invert: bool = False) -> Preprocessing:
    return Preprocessing(28, channels=1, mean=(0.0,), std=(1.0,), invert=invert)


#: In grey levels of 255, on average. PIL and torchvision round a little differently.
TOLERANCE = 1.0
MAX_ZOOM = 1.35


def applied(transform: Callable[[Image.Image], Any], picture: Image.Image) -> Tensor:
    """A Hugging Face processor gives a batch of one, by name."""
    found = transform(picture)
    found = found["pixel_values"][0] if isinstance(found, Mapping) else found
    try:
        # torch takes no reversed view, which is how some processors give BGR.
        return torch.as_tensor(found.copy() if isinstance(found, np.ndarray) else found).float()
    except (TypeError, RuntimeError):
        raise UserError(f"transform must give a tensor, not {type(found).__name__}.") from None


def imitating(transform: Callable[[Image.Image], Any], name: str) -> Preprocessing:
    """Found by trying it on pictures, since every family spells its options in its own way."""
    black, white, red = (
        applied(transform, Image.new("RGB", (96, 64), colour))
        for colour in ("black", "white", "red")
    )
    unsupported = UserError(
        f"The backbone {name} prepares pictures in a way that this package cannot follow. It can "
        "resize them, cut out the central square, and normalise."
    )
    if black.ndim != 3 or black.shape[:2] != (3, black.shape[2]):
        raise unsupported
    size = black.shape[2]
    low, high, reds = (x[:, size // 2, size // 2].double() for x in (black, white, red))
    std = 1 / (high - low)
    mean, spread = (tuple(values.round(decimals=6).tolist()) for values in (-low * std, std))
    best = Preprocessing(size, 3, mean, spread, bgr=bool(((reds - low) * std)[2] > 0.5))
    probes = [_probe(width, height) for width, height in ((131, 97), (90, 123), (118, 77))]
    theirs = [applied(transform, probe) for probe in probes]

    def error(steps: Preprocessing, count: int = len(probes)) -> float:
        pairs = zip(probes[:count], theirs, strict=False)
        return max(
            float(((steps(p) - x) * std[:, None, None]).abs().mean() * 255) for p, x in pairs
        )

    sides = range(size, round(MAX_ZOOM * size) + 1)
    shapes = [
        replace(best, margin="floor", zoom=n / size, crop=crop)
        for n in sides
        for crop in (False, True)
    ]
    near = sorted(shapes, key=lambda steps: error(steps, 1))[:4]
    finer = product(near, ("floor", "round"), map(int, Image.Resampling))
    best = min((replace(steps, margin=m, resample=r) for steps, m, r in finer), key=error)
    if error(best) > TOLERANCE:
        raise unsupported
    return best


def _probe(width: int, height: int) -> Image.Image:
    """Smooth enough that a near miss shows as one, with enough detail to tell filters apart."""
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(40, 216, (6, 6, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray((smooth + rng.integers(-20, 21, smooth.shape)).astype(np.uint8))
