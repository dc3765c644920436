"""The backbones that are trained from scratch."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.errors import UserError
from domainbed_icrm.networks.layers import Backbone, Shape, image_channels
from domainbed_icrm.networks.same_conv import SameConv2d
from domainbed_icrm.settings import Hparams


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


def _from_scratch(layers: list[nn.Module], n_outputs: int, hparams: Hparams) -> Backbone:
    if (weights := hparams.get("weights", "none")) not in ("pretrained", "none"):
        raise UserError(
            f"The backbone {hparams['backbone']} trains from scratch and cannot load {weights}. "
            "Choose resnet18, resnet50 or a timm model."
        )
    if rate := hparams.get("feature_dropout", 0):
        layers = [*layers, nn.Dropout(rate)]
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


def _over_time(n_in: int, n_out: int, stride: int = 1) -> list[nn.Module]:
    """As an image of one row, for which MAP and the BatchNorm methods have their layers."""
    return [
        nn.Conv2d(n_in, n_out, (1, 5), (1, stride), (0, 2)),
        nn.BatchNorm2d(n_out),
        nn.ReLU(True),
    ]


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
    return mlp(input_shape, hparams)


def context_layers(input_shape: Shape, width: int, extra: int) -> list[nn.Module]:
    """ARM's context network, which gives `extra` channels of an image or signal, or entries."""
    channels, *size = input_shape
    if len(size) > 1:
        return same_size_convolutions(
            image_channels(input_shape, "A context network"), width, extra
        )
    if not size:
        return [*_two_layers(channels, max(width, 64)), nn.Linear(max(width, 64), extra)]
    layers = [nn.Unflatten(2, (1, -1)), *_over_time(channels, width), *_over_time(width, width)]
    return [*layers, _over_time(width, extra)[0], nn.Flatten(2)]


class EveryOtherPixel(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[..., ::2, ::2]


def half_size_mlp(input_shape: Shape, hparams: Hparams) -> Backbone:
    channels = image_channels(input_shape, "half_size_mlp")
    n_inputs = channels * math.prod((side + 1) // 2 for side in input_shape[1:])
    return _from_scratch([EveryOtherPixel(), *_two_layers(n_inputs, 128)], 128, hparams)


def resnet8(input_shape: Shape, hparams: Hparams) -> Backbone:
    from torchvision.models.resnet import BasicBlock

    def halving(n_in: int, n_out: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(n_in, n_out, 1, 2, bias=False), nn.BatchNorm2d(n_out))
        return BasicBlock(n_in, n_out, stride=2, downsample=shortcut)

    stem = nn.Conv2d(image_channels(input_shape, "resnet8"), 128, 3, padding=1, bias=False)
    layers = [stem, nn.BatchNorm2d(128), nn.ReLU(), BasicBlock(128, 128)]
    layers += [halving(128, 256), halving(256, 512), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return _from_scratch(layers, 512, hparams)
