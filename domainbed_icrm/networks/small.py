"""The backbones that are trained from scratch."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.errors import UserError
from domainbed_icrm.networks.layers import Backbone, InputNoise, SoftClip, image_channels
from domainbed_icrm.runtime.devices import is_autocasting
from domainbed_icrm.settings import Hparams, JobSettings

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
    spectrum = kernel @ weight.permute(2, 3, 1, 0).reshape(size**2, -1)
    w_real, w_imag = spectrum.view(2, -1, n_in, n_out)
    results = []
    for images in x.chunk(math.ceil(len(x) / CHUNK)):
        n = len(images)
        by_pixel = images.permute(2, 3, 0, 1).reshape(height, width, -1)
        rows = along_w.expand(height, -1, -1) @ by_pixel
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

    h = waves(period_h, torch.arange(height), period_h)
    w = waves(kept_w, torch.arange(width), period_w)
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


class Dropout(nn.Dropout):
    """On a CPU, torch's draws take a quarter of a small network's step. Here one serves 4 units."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        draws = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        quarters = draws.view(torch.int16)[: x.numel()].view(x.shape)
        kept = quarters.float().ge_((self.p - 0.5) * 2**16)
        return x * kept.div_(1 - self.p).to(x.dtype)


class AdaptivePool(nn.AdaptiveAvgPool2d):
    """MPS has torch's only where the output's size divides the input's."""

    def forward(self, x: Tensor) -> Tensor:
        return self.by_products(x) if x.is_mps else super().forward(x)

    def by_products(self, x: Tensor) -> Tensor:
        down, across = (
            F.adaptive_avg_pool1d(torch.eye(length), self.output_size).to(x)  # type: ignore[arg-type]
            for length in x.shape[2:]
        )
        return down.T @ x @ across


def _from_scratch(
    layers: list[nn.Module], n_outputs: int, hparams: Hparams, dropout: type = nn.Dropout
) -> Backbone:
    if (weights := hparams.get("weights", "none")) not in ("pretrained", "none"):
        raise UserError(
            f"The backbone {hparams['backbone']} trains from scratch and cannot load {weights}. "
            "Choose resnet18, resnet50 or a timm model."
        )
    if rate := JobSettings(hparams).feature_dropout:
        layers = [*layers, dropout(rate)]
    return Backbone(nn.Sequential(*layers), n_outputs, hparams)


def convnet(input_shape: Shape, hparams: Hparams) -> Backbone:
    """The ConvNet of ARM and ICRM's baselines. Pooling before ReLU gives the same, cheaper."""
    layers: list[nn.Module] = []
    for channels in (image_channels(input_shape, "convnet", 16), 128):
        layers += [nn.Conv2d(channels, 128, 5), nn.BatchNorm2d(128), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 200), nn.ReLU()]
    return _from_scratch(layers, 200, hparams)


def small_convnet(input_shape: Shape, hparams: Hparams) -> Backbone:
    channels = image_channels(input_shape, "small_convnet", 16)
    layers: list[nn.Module] = [nn.Conv2d(channels, 16, 5, 2), nn.BatchNorm2d(16), nn.ReLU(True)]
    layers += [nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU(True)]
    # The same at 28 pixels, where the fixed pool is the faster.
    pool = nn.AvgPool2d(2) if input_shape[1:] == (28, 28) else AdaptivePool(2)
    return _from_scratch([*layers, pool, nn.Flatten()], 128, hparams)


def tuned_convnet(input_shape: Shape, hparams: Hparams) -> Backbone:
    channels = image_channels(input_shape, "tuned_convnet", 16)
    layers: list[nn.Module] = []
    for n_in, n_out, size, stride in ((channels, 16, 5, 2), (16, 32, 3, 1), (32, 64, 3, 2)):
        layers += [nn.Conv2d(n_in, n_out, size, stride), nn.BatchNorm2d(n_out), nn.ReLU(True)]
    pool = nn.Identity() if input_shape[1:] == (28, 28) else AdaptivePool(4)
    layers += [pool, nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU()]
    return _from_scratch(layers, 128, hparams)


class LargestOfEachChannel(nn.Module):
    """`AdaptiveMaxPool2d` has no deterministic gradient on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))


def colour_convnet(input_shape: Shape, hparams: Hparams) -> Backbone:
    """Five convolutions. Pooling comes before BatchNorm, which then has a quarter of the work."""

    def block(n_in: int, n_out: int, pool: int) -> list[nn.Module]:
        convolution = nn.Conv2d(n_in, n_out, 3, padding=1, bias=False)
        if n_in > channels:  # As many channels as can start by passing on, which speeds learning.
            nn.init.dirac_(convolution.weight[:n_in])
        pooling = [nn.MaxPool2d(pool)] if pool > 1 else []
        return [convolution, *pooling, nn.BatchNorm2d(n_out), nn.ReLU(True)]

    channels = image_channels(input_shape, "colour_convnet", 16)
    layers = block(channels, 32, 2) + block(32, 64, 2) + block(64, 64, 1)
    layers += block(64, 128, 2) + block(128, 128, 1)
    return _from_scratch([*layers, LargestOfEachChannel()], 128, hparams)


def same_size_convolutions(channels: int, width: int, out_channels: int) -> list[nn.Module]:
    """ARM's context network: three 5 x 5 convolutions that keep the image's size."""
    layers: list[nn.Module] = []
    for n_in in (channels, width):
        layers += [SameConv2d(n_in, width, 5), nn.BatchNorm2d(width), nn.ReLU(True)]
    return [*layers, SameConv2d(width, out_channels, 5)]


def release_convnet(input_shape: Shape, hparams: Hparams) -> Backbone:
    layers = same_size_convolutions(image_channels(input_shape, "release_convnet"), 128, 1)
    return _from_scratch([*layers, nn.Flatten()], math.prod(input_shape[1:]), hparams)


def _two_layers(n_inputs: int, width: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(n_inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]


def mlp(input_shape: Shape, hparams: Hparams) -> Backbone:
    return _from_scratch(_two_layers(math.prod(input_shape), 64), 64, hparams)


def tuned_mlp(input_shape: Shape, hparams: Hparams) -> Backbone:
    settings = JobSettings(hparams)
    n_inputs = math.prod(input_shape)
    inputs = [nn.Flatten(), SoftClip(n_inputs), InputNoise(settings.input_noise)]
    first = [nn.Linear(n_inputs, 128), nn.ReLU(), Dropout(settings.feature_dropout)]
    layers: list[nn.Module] = [*inputs, *first, nn.Linear(128, 128), nn.ReLU()]
    return _from_scratch(layers, 128, hparams, Dropout)


def _over_time(n_in: int, n_out: int, stride: int = 1) -> list[nn.Module]:
    """As an image of one row, for which MAP and the BatchNorm methods have their layers."""
    convolution = nn.Conv2d(n_in, n_out, (1, 5), (1, stride), (0, 2))
    return [convolution, nn.BatchNorm2d(n_out), nn.ReLU(True)]


def _as_one_row(input_shape: Shape, name: str) -> tuple[list[nn.Module], int]:
    """Layers that make signals [channels, length] or [length] an image, and its channels."""
    if len(input_shape) > 2:
        raise UserError(
            f"{name} needs signals [channels, length], but this dataset's inputs have shape "
            f"{tuple(input_shape)}."
        )
    channels = math.prod(input_shape[:-1])
    return [nn.Flatten(), nn.Unflatten(1, (channels, 1, input_shape[-1]))], channels


def conv1d(input_shape: Shape, hparams: Hparams) -> Backbone:
    layers, channels = _as_one_row(input_shape, "conv1d")
    layers += [*_over_time(channels, 32, 2), *_over_time(32, 64, 2), *_over_time(64, 64, 2)]
    return _from_scratch([*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 64, hparams)


class WithSmallMovements(nn.Module):
    """Adds each channel's departures from its mean over time, on a roughly logarithmic scale.

    The sway that tells standing from sitting is otherwise lost beside the swing of a walk.
    The constants suit channels with a spread of about 1.
    """

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, torch.asinh(50 * (x - x.mean(-1, keepdim=True))) / 3], 1)


def tuned_conv1d(input_shape: Shape, hparams: Hparams) -> Backbone:
    layers, channels = _as_one_row(input_shape, "tuned_conv1d")
    layers += [WithSmallMovements(), *_over_time(2 * channels, 16, 2)]
    layers += [*_over_time(16, 32, 2), *_over_time(32, 32, 2)]
    return _from_scratch([*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 32, hparams)


def by_shape(input_shape: Shape, hparams: Hparams) -> Backbone:
    preset = hparams.get("preset", "")
    if len(input_shape) == 3 and min(input_shape[1:]) >= 16:
        by_preset = {"quick": small_convnet, "tuned": tuned_convnet}
        return by_preset.get(preset, convnet)(input_shape, hparams)
    if len(input_shape) == 2:
        return (tuned_conv1d if preset == "tuned" else conv1d)(input_shape, hparams)
    return (tuned_mlp if JobSettings(hparams).vector_inputs else mlp)(input_shape, hparams)


def context_layers(input_shape: Shape, width: int, extra: int) -> list[nn.Module]:
    """ARM's context network, which gives `extra` channels of an image or signal, or entries."""
    channels, *size = input_shape
    if len(size) > 1:
        image_channels(input_shape, "A context network")
        return same_size_convolutions(channels, width, extra)
    if not size:
        return [*_two_layers(channels, max(width, 64)), nn.Linear(max(width, 64), extra)]
    layers = [nn.Unflatten(2, (1, -1)), *_over_time(channels, width), *_over_time(width, width)]
    return [*layers, _over_time(width, extra)[0], nn.Flatten(2)]


def half_size_mlp(input_shape: Shape, hparams: Hparams) -> Backbone:
    channels = image_channels(input_shape, "half_size_mlp")
    n_inputs = channels * math.prod((side + 1) // 2 for side in input_shape[1:])
    every_other_pixel = nn.AvgPool2d(1, stride=2)
    return _from_scratch([every_other_pixel, *_two_layers(n_inputs, 128)], 128, hparams)


def resnet8(input_shape: Shape, hparams: Hparams) -> Backbone:
    from torchvision.models.resnet import BasicBlock

    def halving(n_in: int, n_out: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(n_in, n_out, 1, 2, bias=False), nn.BatchNorm2d(n_out))
        return BasicBlock(n_in, n_out, stride=2, downsample=shortcut)

    stem = nn.Conv2d(image_channels(input_shape, "resnet8"), 128, 3, padding=1, bias=False)
    layers = [stem, nn.BatchNorm2d(128), nn.ReLU(), BasicBlock(128, 128)]
    layers += [halving(128, 256), halving(256, 512), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return _from_scratch(layers, 512, hparams)
