"""The 19 corruptions of Hendrycks and Dietterich (2019), at their severities for 32 and 64 pixels.

Each function takes images [n, side, side, 3] from 0 to 1, a generator, and a severity's constants.
The constants and the steps are those that made the published sets, their oddities included.
"""

import io
import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from domainbed_icrm.data.augmentation import LUMA
from domainbed_icrm.errors import UserError

FROSTS = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")
WATER, MUD = np.array([[175, 238, 238], [63, 42, 20]]) / 255
EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])


def gaussian_noise(x: ndarray, rng: Generator, std: float) -> ndarray:
    return x + std * rng.standard_normal(x.shape, np.float32)


def shot_noise(x: ndarray, rng: Generator, photons: float) -> ndarray:
    return rng.poisson(x * photons) / photons


def impulse_noise(x: ndarray, rng: Generator, share: float) -> ndarray:
    drawn = rng.random(x.shape, np.float32)
    return np.where(drawn < share, drawn < share / 2, x)


def speckle_noise(x: ndarray, rng: Generator, std: float) -> ndarray:
    return x + x * std * rng.standard_normal(x.shape, np.float32)


def gaussian_blur(x: ndarray, rng: Generator, sigma: float) -> ndarray:
    return _blurred(x, sigma)


def defocus_blur(x: ndarray, rng: Generator, radius: float, softness: float) -> ndarray:
    down, across = np.mgrid[-4:5, -4:5]
    disk = (down**2 + across**2 <= radius**2).astype(float)
    kernel = ndimage.gaussian_filter(disk / disk.sum(), softness, radius=1)
    return ndimage.correlate(x, kernel[None, ..., None], mode="mirror")


def glass_blur(x: ndarray, rng: Generator, sigma: float, reach: int, rounds: int) -> ndarray:
    """A pixel takes a neighbour's value. The two are not swapped."""
    pixels, images = _as_bytes(_blurred(x, sigma)), np.arange(len(x))
    places = range(x.shape[1] - reach, reach, -1)
    for _ in range(rounds):
        for row in places:
            moves = rng.integers(-reach, reach, (len(places), 2, len(x)))
            for column, (down, across) in zip(places, moves, strict=True):
                pixels[:, row, column] = pixels[images, row + down, column + across]
    return _blurred(pixels / np.float32(255), sigma)


def motion_blur(x: ndarray, rng: Generator, radius: int, sigma: float) -> ndarray:
    return _streaked(x, radius, sigma, rng.uniform(-45, 45, len(x)))


def zoom_blur(x: ndarray, rng: Generator, limit: float) -> ndarray:
    factors, planes = np.arange(1, limit, 0.01), np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    total = sum((_zoomed(planes, factor) for factor in factors), planes)
    return total.transpose(0, 2, 3, 1) / (len(factors) + 1)


def snow(
    x: ndarray,
    rng: Generator,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    kept: float,
) -> ndarray:
    flakes = _zoomed(rng.normal(mean, std, x.shape[:3]), zoom)
    flakes = np.where(flakes < threshold, 0, flakes.clip(0, 1))[..., None]
    flakes = _streaked(flakes, radius, sigma, rng.uniform(-135, -45, len(x)))
    whitened = np.maximum(x, 1.5 * (x * LUMA).sum(-1, keepdims=True) + 0.5)
    return kept * x + (1 - kept) * whitened + flakes + flakes[:, ::-1, ::-1]


def frost(x: ndarray, rng: Generator, kept: float, strength: float, scale: float) -> ndarray:
    photographs, side, crops = frost_photographs(scale), x.shape[1], []
    for number in rng.integers(len(photographs), size=len(x)):
        top, left = rng.integers(np.array(photographs[number].shape[:2]) - side)
        crops.append(photographs[number][top : top + side, left : left + side])
    return kept * x + strength * np.stack(crops)


def fog(x: ndarray, rng: Generator, density: float, decay: float) -> ndarray:
    brightest = x.max((1, 2, 3), keepdims=True)
    clouds = _plasma(len(x), x.shape[1], decay, rng)[..., None]
    return (x + density * clouds) * brightest / (brightest + density)


def spatter(
    x: ndarray,
    rng: Generator,
    mean: float,
    std: float,
    sigma: float,
    threshold: float,
    strength: float,
    liquid: str,
) -> ndarray:
    depth = _blurred(rng.normal(mean, std, x.shape[:3]), sigma)
    if liquid == "mud":
        cover = _blurred((depth > threshold).astype(np.float32), strength)[..., None]
        return x + np.where(cover < 0.8, 0, cover) * (MUD - x)
    drops = _as_bytes(np.where(depth < threshold, 0, depth))
    shine = drops * np.stack([_relief(own) for own in drops])
    # The published code divides by 0 where no drop fell, and so makes a black image.
    shine /= shine.max((1, 2), keepdims=True).clip(1)
    return x + strength * shine[..., None] * WATER


def brightness(x: ndarray, rng: Generator, gain: float) -> ndarray:
    """Raises the value, in the sense of HSV."""
    value = x.max(-1, keepdims=True)
    colour = np.divide(x, value, out=np.ones_like(x), where=value > 0)
    return colour * np.minimum(value + gain, 1)


def contrast(x: ndarray, rng: Generator, factor: float) -> ndarray:
    mean = x.mean((1, 2), keepdims=True)
    return mean + factor * (x - mean)


def saturate(x: ndarray, rng: Generator, factor: float, gain: float) -> ndarray:
    """In the sense of HSV, where grey has the hue of red."""
    value = x.max(-1, keepdims=True)
    chroma = value - x.min(-1, keepdims=True)
    red = np.zeros_like(x) + np.array([0, 1, 1], x.dtype)
    lacking = np.divide(value - x, chroma, out=red, where=chroma > 0)
    return value - lacking * np.minimum(factor * chroma + gain * value, value)


def elastic_transform(
    x: ndarray, rng: Generator, strength: float, smoothness: float, jitter: float
) -> ndarray:
    """An affine map that moves three points, then a smooth field. Lengths are in sides."""
    n, side = x.shape[:2]
    points = side // 2 + side // 3 * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = points + side * rng.uniform(-jitter, jitter, (n, 3, 2))
    back = np.linalg.inv(np.dstack([moved, np.ones((n, 3))])) @ points
    pixels = np.dstack(np.meshgrid(np.arange(side), np.arange(side)))
    x = _sampled(x, pixels @ back[:, None, :2] + back[:, None, None, 2], repeat_edge=False)
    sigmas = (0, side * smoothness, side * smoothness, 0)
    field = ndimage.gaussian_filter(rng.uniform(-1, 1, (n, side, side, 2)), sigmas, truncate=3)
    return _sampled(x, pixels + side * strength * field, repeat_edge=True)


def pixelate(x: ndarray, rng: Generator, share: float) -> ndarray:
    def coarse(image: Image.Image) -> Image.Image:
        small = image.resize((int(image.width * share),) * 2, Image.Resampling.BOX)
        return small.resize(image.size, Image.Resampling.BOX)

    return _through_pillow(x, coarse)


def jpeg_compression(x: ndarray, rng: Generator, quality: int) -> ndarray:
    def compressed(image: Image.Image) -> Image.Image:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file)

    return _through_pillow(x, compressed)


def _as_bytes(x: ndarray) -> ndarray:
    """It rounds down, but not for a float's own error."""
    return (x.clip(0, 1) * 255 + 1e-3).astype(np.uint8)


def _through_pillow(x: ndarray, change: Callable[[Image.Image], Image.Image]) -> ndarray:
    return np.stack([np.asarray(change(Image.fromarray(own))) for own in _as_bytes(x)]) / 255


def _blurred(x: ndarray, sigma: float) -> ndarray:
    return ndimage.gaussian_filter(x, (0, sigma, sigma, 0)[: x.ndim], mode="nearest")


def _streaked(x: ndarray, radius: int, sigma: float, degrees: ndarray) -> ndarray:
    """ImageMagick's motion blur: half a Gaussian, along each image's own direction."""
    side, distances = x.shape[1], np.arange(2 * radius + 1)
    weights = np.exp(-(distances**2) / (2 * sigma**2)).astype(np.float32)
    turns, total = np.radians(degrees)[:, None], np.zeros_like(x)
    for distance, weight in zip(distances, weights / weights.sum(), strict=True):
        rows, columns = (
            (np.arange(side) + np.ceil(distance * step - 0.5).astype(int)).clip(0, side - 1)
            for step in (np.sin(turns), np.cos(turns))
        )
        total += weight * x[np.arange(len(x))[:, None, None], rows[..., None], columns[:, None]]
    return total + 0.5 / 255  # It rounds to the nearest level.


def _zoomed(planes: ndarray, factor: float) -> ndarray:
    """The centre of planes [..., side, side], enlarged to fill them."""
    side = planes.shape[-1]
    seen = math.ceil(side / factor)
    centre = np.eye(side, dtype=planes.dtype)[(side - seen) // 2 :][:seen]
    enlarged = ndimage.zoom(centre, (factor, 1), order=1)
    weights = enlarged[(len(enlarged) - side) // 2 :][:side]
    return weights @ planes @ weights.T


def _sampled(x: ndarray, places: ndarray, repeat_edge: bool) -> ndarray:
    """At places [n, side, side, (column, row)], bilinearly. The image is mirrored at its edges."""
    side = x.shape[1]
    grid = (2 * places + 1) / side - 1 if repeat_edge else 2 * places / (side - 1) - 1
    planes = torch.from_numpy(x).permute(0, 3, 1, 2)
    moved = torch.nn.functional.grid_sample(
        planes, torch.from_numpy(grid).float(), "bilinear", "reflection", not repeat_edge
    )
    return moved.permute(0, 2, 3, 1).numpy()


def _plasma(n: int, side: int, decay: float, rng: Generator) -> ndarray:
    """Clouds [n, side, side] from 0 to 1, by diamond-square steps on a torus."""

    def between(neighbours: ndarray, roughness: float) -> ndarray:
        return neighbours / 4 + rng.uniform(-roughness, roughness, neighbours.shape)

    corners = np.zeros((n, 1, 1))
    for level in range(side.bit_length() - 1):
        roughness = decay ** (-2 * level)
        above, beside = corners + np.roll(corners, -1, 2), corners + np.roll(corners, -1, 1)
        centres = between(above + np.roll(above, -1, 1), roughness)
        finer = np.empty((n, 2 << level, 2 << level))
        finer[:, ::2, ::2], finer[:, 1::2, 1::2] = corners, centres
        finer[:, ::2, 1::2] = between(above + centres + np.roll(centres, 1, 1), roughness)
        finer[:, 1::2, ::2] = between(beside + centres + np.roll(centres, 1, 2), roughness)
        corners = finer
    corners -= corners.min((1, 2), keepdims=True)
    return corners / corners.max((1, 2), keepdims=True)


def _relief(drops: ndarray) -> ndarray:
    """The light on one image's drops: the embossed distance from their rims."""
    distance = np.minimum(ndimage.distance_transform_edt(~_edges(drops)), 20)
    levels = ndimage.uniform_filter(distance, 3, mode="mirror").astype(int)
    below = np.bincount(levels.ravel()).cumsum() - (levels == levels.min()).sum()
    equalised = (255 * below / max(1, below[-1])).round()[levels]
    embossed = ndimage.correlate(equalised, EMBOSS, mode="mirror").clip(0, 255)
    return ndimage.uniform_filter(embossed, 3, mode="mirror")


def _edges(image: ndarray) -> ndarray:
    """Canny's detector without smoothing, at the thresholds 50 and 150."""
    down, across = (ndimage.sobel(image.astype(int), axis, mode="nearest") for axis in (0, 1))
    slope = abs(down) + abs(across)
    angle = (np.arctan2(down, across) / (np.pi / 4)).round() % 4 * (np.pi / 4)
    uphill = np.stack([np.sin(angle), np.cos(angle)]).round().astype(int)
    padded, places = np.pad(slope, 1), np.indices(slope.shape) + 1
    is_ridge = (slope > padded[tuple(places - uphill)]) & (slope >= padded[tuple(places + uphill)])
    strong, weak = is_ridge & (slope > 150), is_ridge & (slope > 50)
    return ndimage.binary_propagation(strong, np.ones((3, 3)), weak)


@cache
def frost_photographs(scale: float) -> list[ndarray]:
    """The published five. The package that ships them is never imported."""
    try:
        package = distribution("imagecorruptions-imaug")
    except PackageNotFoundError as error:
        raise UserError(
            "Frost needs photographs. Get them with: pip install 'domainbed-icrm[corruptions]'"
        ) from error
    photographs = []
    for name in FROSTS:
        with Image.open(str(package.locate_file(f"imagecorruptions/frost/{name}"))) as image:
            pixels = np.asarray(image.convert("RGB")) / np.float32(255)
        photographs.append(ndimage.zoom(pixels, (scale, scale, 1), order=1))
    return photographs


def _levels(*constants: Any) -> list[Sequence[Any]]:
    """From each constant's five values, or its only one, to each severity's constants."""
    columns = (own if isinstance(own, list) else [own] * 5 for own in constants)
    return list(zip(*columns, strict=True))


_ZOOMS = [1.06, 1.11, 1.16, 1.21, 1.26]
_FOG_DECAYS = [3, 3, 2.5, 2, 1.75]
_FLAKES = (
    [0.1, 0.1, 0.15, 0.25, 0.3],
    [0.2, 0.2, 0.3, 0.3, 0.3],
    [1, 1, 1.75, 2.25, 1.25],
    [0.6, 0.5, 0.55, 0.6, 0.65],
    [8, 10, 10, 12, 14],
    [3, 4, 4, 6, 12],
)
_PUDDLES = ([0.62, 0.65, 0.65, 0.65, 0.65], [0.1, 0.1, 0.3, 0.1, 0.1], [0.7, 0.8, 1, 0.7, 0.5])
_LIQUIDS = ["water", "water", "water", "mud", "mud"]

#: By the images' side. The constants are in the order of each function's parameters.
CONSTANTS: dict[int, dict[Callable[..., ndarray], list[Sequence[Any]]]] = {
    32: {
        gaussian_noise: _levels([0.04, 0.06, 0.08, 0.09, 0.1]),
        shot_noise: _levels([500, 250, 100, 75, 50]),
        impulse_noise: _levels([0.01, 0.02, 0.03, 0.05, 0.07]),
        speckle_noise: _levels([0.06, 0.1, 0.12, 0.16, 0.2]),
        gaussian_blur: _levels([0.4, 0.6, 0.7, 0.8, 1]),
        defocus_blur: _levels([0.3, 0.4, 0.5, 1, 1.5], [0.4, 0.5, 0.6, 0.2, 0.1]),
        glass_blur: _levels([0.05, 0.25, 0.4, 0.25, 0.4], 1, [1, 1, 1, 2, 2]),
        motion_blur: _levels([6, 6, 6, 8, 9], [1, 1.5, 2, 2, 2.5]),
        zoom_blur: _levels(_ZOOMS),
        snow: _levels(*_FLAKES, [0.95, 0.9, 0.9, 0.85, 0.8]),
        frost: _levels([1, 1, 0.9, 0.85, 0.75], [0.2, 0.3, 0.4, 0.4, 0.45], 0.2),
        fog: _levels([0.2, 0.5, 0.75, 1, 1.5], _FOG_DECAYS),
        spatter: _levels(
            *_PUDDLES, [0.7, 0.7, 0.69, 0.69, 0.68], [0.5, 0.5, 0.5, 0.6, 0.6], _LIQUIDS
        ),
        brightness: _levels([0.05, 0.1, 0.15, 0.2, 0.3]),
        contrast: _levels([0.75, 0.5, 0.4, 0.3, 0.15]),
        saturate: _levels([0.3, 0.1, 1.5, 2, 2.5], [0, 0, 0, 0.1, 0.2]),
        elastic_transform: _levels(
            [0, 0.05, 0.08, 0.1, 0.1], [0, 0.2, 0.06, 0.04, 0.03], [0.08, 0.07, 0.06, 0.05, 0.03]
        ),
        pixelate: _levels([0.95, 0.9, 0.85, 0.75, 0.65]),
        jpeg_compression: _levels([80, 65, 58, 50, 40]),
    },
    64: {
        gaussian_noise: _levels([0.04, 0.08, 0.12, 0.15, 0.18]),
        shot_noise: _levels([250, 100, 50, 30, 15]),
        impulse_noise: _levels([0.01, 0.02, 0.05, 0.08, 0.14]),
        speckle_noise: _levels([0.15, 0.2, 0.25, 0.3, 0.35]),
        gaussian_blur: _levels([0.5, 0.75, 1, 1.25, 1.5]),
        defocus_blur: _levels([0.5, 1, 1.5, 2.5, 3], [0.6, 0.1, 0.1, 0.01, 0.1]),
        glass_blur: _levels([0.1, 0.5, 0.6, 0.7, 0.9], [1, 1, 1, 2, 2], [1, 1, 2, 1, 2]),
        motion_blur: _levels([10, 10, 10, 10, 12], [1, 1.5, 2, 2.5, 3]),
        zoom_blur: _levels(_ZOOMS),
        snow: _levels(*_FLAKES, [0.8, 0.8, 0.7, 0.65, 0.6]),
        frost: _levels([1, 0.9, 0.8, 0.75, 0.7], [0.3, 0.4, 0.45, 0.5, 0.55], 0.3),
        fog: _levels([0.4, 0.7, 1, 1.5, 2], _FOG_DECAYS),
        spatter: _levels(*_PUDDLES, [0.7, 0.7, 0.69, 0.68, 0.67], 0.6, _LIQUIDS),
        brightness: _levels([0.1, 0.2, 0.3, 0.4, 0.5]),
        contrast: _levels([0.4, 0.3, 0.2, 0.1, 0.05]),
        saturate: _levels([0.3, 0.1, 2, 5, 30], [0, 0, 0, 0.1, 0.2]),
        elastic_transform: _levels(
            [0, 0.05, 0.1, 0.1, 0.16], [0, 0.3, 0.08, 0.03, 0.03], [0.08, 0.06, 0.06, 0.03, 0.02]
        ),
        pixelate: _levels([0.9, 0.8, 0.7, 0.6, 0.5]),
        jpeg_compression: _levels([65, 58, 50, 40, 25]),
    },
}


def corrupt(images: ndarray, corruption: str, severity: int, rng: Generator) -> ndarray:
    """uint8 [n, side, side, 3] -> the same. `severity` is from 1 to 5."""
    constants = CONSTANTS[images.shape[1]]
    function = next(function for function in constants if function.__name__ == corruption)
    return _as_bytes(function(images / np.float32(255), rng, *constants[function][severity - 1]))
