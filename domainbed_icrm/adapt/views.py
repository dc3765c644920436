"""The test-time augmentation of Wang et al. (2022): one random view of a whole batch."""

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.settings import BOOLEAN, JobSettings, Setting


class ViewSettings(JobSettings):
    #: A mirrored b is a d, so only the dataset or the user can allow it.
    mirror = Setting(False, BOOLEAN)


def has_views(x: Tensor, adapter: str) -> bool:
    if x.ndim == 4 and x.is_floating_point() and min(x.shape[2:]) >= 8:
        return True
    notices.caveat(f"The inputs are not images, so {adapter} runs without its augmentation.")
    return False


def view(
    x: Tensor, rng: np.random.Generator, padding: str, blur_and_noise: bool, mirror: bool = False
) -> Tensor:
    """The inputs are normalised, so each channel's range in the batch stands for 0 to 1."""
    # It is slow to import, and any job may load this module for its settings.
    from torchvision.transforms import functional as T

    low = x.amin((0, 2, 3), keepdim=True)
    span = (x.amax((0, 2, 3), keepdim=True) - low).clamp_min(1e-12)
    pixels, size = _recoloured(((x - low) / span).float(), rng), list(x.shape[2:])
    pixels = T.pad(pixels, [size[1] // 2, size[0] // 2], padding_mode=padding)
    shift = [round(rng.uniform(-1, 1) * side / 16) for side in pixels.shape[:1:-1]]
    turn, scale = rng.uniform(-15, 15), rng.uniform(0.9, 1.1)
    pixels = T.affine(pixels, turn, shift, scale, [0.0], T.InterpolationMode.BILINEAR)
    pixels = T.center_crop(pixels, size)
    if blur_and_noise:
        pixels = T.gaussian_blur(pixels, [5, 5], [rng.uniform(0.001, 0.5)] * 2)
        noise = torch.from_numpy(rng.standard_normal(pixels.shape, np.float32))
        pixels = pixels + 0.005 * noise.to(pixels.device)
    pixels = pixels.flip(3) if rng.random() < 0.5 and mirror else pixels
    return (low + span * pixels.clamp(0, 1)).to(x.dtype)


def _recoloured(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    from torchvision.transforms import functional as T

    changes = [(torch.mul, 0.6, 1.4), (torch.pow, 0.7, 1.3)]
    if pixels.shape[1] in (1, 3):
        changes += [
            (T.adjust_contrast, 0.7, 1.3),
            (T.adjust_saturation, 0.5, 1.5),
            (T.adjust_hue, -0.06, 0.06),
        ]
    for number in rng.permutation(len(changes)):
        change, low, high = changes[number]
        pixels = change(pixels, rng.uniform(low, high)).clamp(0, 1)
    return pixels
