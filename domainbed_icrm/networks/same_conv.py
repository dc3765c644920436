"""A same-size convolution, computed on the CPU in whichever way takes the least arithmetic."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.torch_versions import is_autocasting

WIDE, NARROW = 64, 4
#: Below this many images, transforming the weights costs more than it saves.
MIN_IMAGES = 16
#: The transforms grow faster than the image does.
MAX_SIDE = 32
#: Images per transform, which bounds the temporary memory.
CHUNK = 128


class SameConv2d(nn.Conv2d):
    """`nn.Conv2d` with "same" padding: the same parameters, and the same result up to rounding."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        usable = input.is_cpu and input.ndim == 4 and not is_autocasting(input.device)
        if usable and bias is not None and self.in_channels >= WIDE:
            if self.out_channels <= NARROW:
                return _by_taps(input, weight, bias)
            if len(input) >= MIN_IMAGES and max(input.shape[2:]) <= MAX_SIDE:
                return _by_frequencies(input, weight, bias)
        return super()._conv_forward(input, weight, bias)


def _by_taps(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One product gives every tap's share; oneDNN would pad a lone output channel to sixteen."""
    size = weight.shape[-1]
    taps = x.permute(0, 2, 3, 1).flatten(1, 2) @ weight.flip(2, 3).transpose(0, 1).flatten(1)
    return F.fold(taps.mT, (x.shape[2], x.shape[3]), size, padding=size // 2) + bias[:, None, None]


def _by_frequencies(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The convolution theorem, with each Fourier transform as a matrix product.

    For 5 x 5 kernels over 128 channels of 28 x 28, this is a sixth of the multiplications.
    """
    n_out, n_in, size, _ = weight.shape
    height, width = x.shape[2:]
    along_w, along_h, back_h, back_w, kernel = _transforms(height, width, size, x.dtype)
    w_real, w_imag = (kernel @ weight.permute(2, 3, 1, 0).reshape(size**2, -1)).view(
        2, -1, n_in, n_out
    )
    results = []
    for images in x.chunk(math.ceil(len(x) / CHUNK)):
        n = len(images)
        rows = along_w.expand(height, -1, -1) @ images.permute(2, 3, 0, 1).reshape(
            height, width, -1
        )
        real, imag = (along_h @ rows.view(2 * height, -1)).view(2, -1, n, n_in)
        out_real = (real @ w_real).baddbmm_(imag, w_imag, alpha=-1)
        out_imag = (real @ w_imag).baddbmm_(imag, w_real)
        columns = back_h[0] @ out_real.view(back_h.shape[2], -1)
        columns = columns.addmm_(back_h[1], out_imag.view(back_h.shape[2], -1))
        pixels = back_w.expand(height, -1, -1) @ columns.view(height, back_w.shape[1], -1)
        results.append(pixels.view(height, width, n, n_out).permute(2, 0, 1, 3))
    joined = results[0].contiguous() if len(results) == 1 else torch.cat(results)
    return joined.add_(bias).permute(0, 3, 1, 2)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _transforms(height: int, width: int, size: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Real matrices for a Fourier transform whose period leaves just room for the padding."""
    period_h, period_w = height + size // 2, width + size // 2
    kept_w = period_w // 2 + 1  # The input is real, so the other frequencies are conjugates.

    def waves(frequencies: int, positions: Tensor, period: int) -> Tensor:
        turns = torch.arange(frequencies, dtype=torch.float64)[:, None] * positions / period
        return torch.exp(-2j * math.pi * turns)

    h, w = (
        waves(period_h, torch.arange(height), period_h),
        waves(kept_w, torch.arange(width), period_w),
    )
    taps = size // 2 - torch.arange(size)  # Mirrored, since the layer is a cross-correlation.
    kernel = torch.kron(waves(period_h, taps, period_h), waves(kept_w, taps, period_w))
    counts = torch.tensor([2 if 0 < 2 * f < period_w else 1 for f in range(kept_w)])
    w_back = w * counts[:, None] / (period_h * period_w)
    # Rows: (real or imaginary, frequency). Columns: (position, real or imaginary).
    along_h = torch.cat([torch.stack([h.real, -h.imag], 2), torch.stack([h.imag, h.real], 2)])
    along_h = along_h.flatten(1)
    matrices = (
        torch.cat([w.real, w.imag]),
        along_h,
        along_h.view(2, period_h, -1).mT,
        torch.cat([w_back.real, w_back.imag]).T,
        torch.cat([kernel.real, kernel.imag]),
    )
    return tuple(matrix.to(dtype).contiguous() for matrix in matrices)
