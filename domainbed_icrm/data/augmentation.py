"""DomainBed's augmentation of pictures, for a whole batch on its device.

It has the distribution of torchvision's RandomResizedCrop, RandomHorizontalFlip, ColorJitter and
RandomGrayscale. An example's result depends on its seed alone.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_icrm.data.cache import Decoded
from domainbed_icrm.runtime.devices import per_channel, to_device, without_autocast

AREA, JITTER, CROP_ATTEMPTS = (0.7, 1.0), 0.3, 10
MARGIN = 1.1
LUMA = (0.299, 0.587, 0.114)
#: A CPU is fastest on what fits its caches.
PIXELS_AT_ONCE_ON_A_CPU = 2**16


@dataclass(frozen=True)
class Augmentation:
    """A random crop, flip and change of colour. The defaults are DomainBed's."""

    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    hue: float = 0.3
    grey: float = 0.1
    flip: float = 0.5


class Choices(NamedTuple):
    """For each of n pictures."""

    #: [n, 4]: top, left, height and width, in the picture's own pixels.
    box: np.ndarray
    flip: np.ndarray
    #: [n, 4]: the factors of brightness, contrast and saturation, and the turn of the hue.
    colour: np.ndarray
    #: [n, 4]: when each of these four happens, from 0 to 3.
    turn: np.ndarray
    grey: np.ndarray


def reduce(picture: Image.Image, augmentation: Augmentation, side: int) -> Decoded:
    """As little of the picture as every crop needs, so that none has to be enlarged."""
    (low, high), (width, height) = augmentation.ratio, picture.size
    if max(picture.size) > side:
        # A picture that is longer than this always gets the same central crop.
        left = max(0, int(width - MARGIN * height * high / AREA[0]) // 2)
        top = max(0, int(height - MARGIN * width / low / AREA[0]) // 2)
        picture = picture.crop((left, top, width - left, height - top))
    area = AREA[0] * picture.width * picture.height
    narrowest = zip(picture.size, (math.sqrt(area * low), math.sqrt(area / high)), strict=True)
    columns, rows = (min(n, math.ceil(MARGIN * side * max(1, n / crop))) for n, crop in narrowest)
    pixels = np.array(picture.resize((columns, rows), Image.Resampling.LANCZOS))
    return Decoded(pixels, (picture.height, picture.width))


def choose(augmentation: Augmentation, sizes: np.ndarray, seeds: np.ndarray) -> Choices:
    """`sizes` [n, 2] are heights and widths."""
    drawn = np.stack([np.random.default_rng(seed).random(2 * CROP_ATTEMPTS + 12) for seed in seeds])
    flip, grey, corner, colour, turn, area, ratio = np.split(
        drawn, [1, 2, 4, 8, 12, -CROP_ATTEMPTS], 1
    )
    area = sizes.prod(1, keepdims=True) * np.interp(area, (0, 1), AREA)
    ratio = np.exp(np.interp(ratio, (0, 1), np.log(augmentation.ratio)))
    attempts = np.sqrt(np.stack([area / ratio, area * ratio], 2)).round()
    fits = ((attempts > 0) & (attempts <= sizes[:, None])).all(2)
    found, (low, high) = fits.any(1, keepdims=True), augmentation.ratio
    central = np.minimum(sizes, (sizes[:, ::-1] * [1 / low, high]).round().clip(1))
    extent = np.where(found, attempts[np.arange(len(sizes)), fits.argmax(1)], central)
    start = np.where(found, np.floor(corner * (sizes - extent + 1)), (sizes - extent) // 2)
    colour = (2 * colour - 1) * [JITTER, JITTER, JITTER, augmentation.hue] + [1, 1, 1, 0]
    box = np.concatenate([start, extent], 1)
    return Choices(
        box, flip[:, 0] < augmentation.flip, colour, turn.argsort(1), grey[:, 0] < augmentation.grey
    )


def apply(
    pixels: Tensor, held: np.ndarray, sizes: np.ndarray, choices: Choices, side: int
) -> Tensor:
    """uint8 [n, rows, columns, 3] -> [n, 3, side, side] between 0 and 1.

    Each picture fills the first `held` [n, 2] rows and columns, reduced from `sizes` [n, 2].
    """
    box, blends = choices.box * np.tile(held / sizes, 2), _blends(choices)
    numbers = np.column_stack(
        [box, choices.flip, choices.colour[:, 3], blends.reshape(len(box), -1)]
    )
    sent = to_device(torch.from_numpy(numbers.astype(np.float32)), pixels.device)
    count = max(1, PIXELS_AT_ONCE_ON_A_CPU // side**2) if pixels.is_cpu else len(pixels)
    results = []
    with without_autocast(pixels):
        for part in (slice(start, start + count) for start in range(0, len(pixels), count)):
            top, left, height, width, flip, hue = sent[part, :6].T[..., None, None]
            down = _resampling(top, height, torch.zeros_like(flip), pixels.shape[1], side) / 255
            across = _resampling(left, width, flip, pixels.shape[2], side)
            x = (down @ pixels[part].flatten(2).float()).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)
            x = (x.flatten(1, 2) @ across.mT).unflatten(1, (3, side))
            for number, shares in enumerate(sent[part, 6:].unflatten(1, (-1, 3)).unbind(1)):
                if number == 3:
                    x = _turn_hue(x, hue[:, None])
                x = _blend(x, shares, blends[part, number])
            results.append(x)
    return torch.cat(results) if len(results) > 1 else results[0]


def _blends(choices: Choices) -> np.ndarray:
    """[n, 7, 3]: three blends before the hue, three after it, and the loss of colour.

    Brightness, contrast and saturation mix a picture with black, with its mean grey and with its
    grey, so one operation serves for whichever an example has next.
    """
    blends, rows = np.zeros((len(choices.turn), 7, 3)), np.arange(len(choices.turn))
    for kind in range(3):
        turn = choices.turn[:, kind]
        blends[rows, turn + 2 * (turn > choices.turn[:, 3]), kind] = 1 - choices.colour[:, kind]
    blends[:, 6, 2] = choices.grey
    return blends


def _blend(x: Tensor, shares: Tensor, known: np.ndarray) -> Tensor:
    """`known` is `shares` on the host, where looking at it costs no wait."""
    if not known.any():
        return x
    black, mean, grey = shares.T[..., None, None, None]
    mixed = x * (1 - black - mean - grey)
    if known[:, 1:].any():
        luma = luminance(x)
        mixed += luma.mean((2, 3), keepdim=True).mul_(mean).addcmul(luma, grey)
    return mixed.clamp_(0, 1)


def luminance(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, 1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _resampling(start: Tensor, extent: Tensor, flip: Tensor, n_in: int, n_out: int) -> Tensor:
    """[n, n_out, n_in]: Pillow's bilinear filter, which widens when it shrinks a picture."""
    source, target = (torch.arange(n, device=start.device) + 0.5 for n in (n_in, n_out))
    place = target[:, None].lerp(n_out - target[:, None], flip)
    step = extent / n_out
    distance = (source - start - place * step).abs_().div_(step.clamp_min(1))
    inside = (source + 0.5 > start) & (source - 0.5 < start + extent - 1e-3)
    weights = distance.neg_().add_(1).clamp_min_(0).mul_(inside)
    return weights.div_(weights.sum(2, keepdim=True))


def _turn_hue(x: Tensor, turn: Tensor) -> Tensor:
    red, green, blue = x.split(1, 1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    from_green_or_blue = torch.where(
        value == green, blue - red + 2 * chroma, red - green + 4 * chroma
    )
    sextant = torch.where(value == red, green - blue, from_green_or_blue) / chroma.clamp_min(1e-9)
    # A channel is full within 1 of its own sextant, and least beyond 2.
    apart = (sextant / 6 + turn + per_channel((1.5, 7 / 6, 5 / 6), x.device)).frac_()
    return value - apart.sub_(0.5).abs_().mul_(6).sub_(1).clamp_(0, 1).mul_(chroma)
