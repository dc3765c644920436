"""A library's image transform as a `Preprocessing`, which can be stored, cached and batched."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_icrm.data.preprocessing import Preprocessing
from domainbed_icrm.errors import UserError

#: In grey levels of 255, on average. PIL and torchvision round a little differently.
TOLERANCE = 1.0
MAX_ZOOM = 1.35


def applied(transform: Callable[[Image.Image], Any], picture: Image.Image) -> Tensor:
    """A Hugging Face processor gives a batch of one, by name."""
    found = transform(picture)
    found = found["pixel_values"][0] if isinstance(found, Mapping) else found
    try:
        return torch.as_tensor(found).float()
    except (TypeError, RuntimeError):
        raise UserError(f"transform must give a tensor, not {type(found).__name__}.") from None


def imitating(transform: Callable[[Image.Image], Any], name: str) -> Preprocessing:
    """Found by trying it on pictures, since every family spells its options in its own way."""
    black, white, red = (
        applied(transform, Image.new("RGB", (96, 64), colour))
        for colour in ("black", "white", "red")
    )
    unlike = UserError(
        f"The backbone {name} prepares pictures in a way that this package cannot follow. It can "
        "resize them, cut out the central square, and normalise."
    )
    if black.ndim != 3 or black.shape[:2] != (3, size := black.shape[2]):
        raise unlike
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
        raise unlike
    return best


def _probe(width: int, height: int) -> Image.Image:
    """Smooth enough that a near miss shows as one, with enough detail to tell filters apart."""
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(40, 216, (6, 6, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray((smooth + rng.integers(-20, 21, smooth.shape)).astype(np.uint8))
