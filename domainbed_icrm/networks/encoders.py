"""Pretrained encoders as backbones: fine-tuned, or frozen below a few layers that train."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import torch
from torch import Tensor, nn

from domainbed_icrm.catalogue.encoders import CLIP, is_frozen_encoder, is_timms
from domainbed_icrm.errors import UserError
from domainbed_icrm.networks.clip import towers
from domainbed_icrm.networks.hugging_face import hugging_face_encoder
from domainbed_icrm.networks.layers import Backbone, Shape
from domainbed_icrm.settings import JOB_FORMAT, Hparams


class EncoderBackbone(Backbone):
    """Integers stay token ids."""

    def __init__(self, layers: nn.Module, n_outputs: int, hparams: Hparams, of_text: bool) -> None:
        super().__init__(layers, n_outputs, hparams)
        self.takes_tokens = of_text

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x) if self.takes_tokens else super().forward(x)


class OverFeatures(Backbone):
    """What trains on a frozen encoder's features, so that every algorithm has layers to shape."""

    over_frozen_encoder = True

    def __init__(self, width: int, hparams: Hparams) -> None:
        linear, dropout = nn.Linear(width, width), nn.Dropout(hparams.get("resnet_dropout", 0.0))
        nn.init.eye_(linear.weight)
        nn.init.zeros_(linear.bias)
        super().__init__(nn.Sequential(nn.LayerNorm(width), dropout, linear), width, hparams)
        self.standardizes = hparams.get("job_format") != 1
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.zeros(width), self.standardizes)
        self.register_buffer("std", torch.ones(width), self.standardizes)

    def meet_data(self, class_names: Sequence[str], sample: Callable[[], Tensor]) -> None:
        """A few features are far larger than the rest, and would drown them."""
        if self.standardizes:
            std, mean = torch.std_mean(sample(), 0, correction=0)
            own = slice(len(mean))  # ARM_CML appends a map of the context.
            self.mean[own], self.std[own] = mean, std.where(std > 1e-6 * std.max(), 1)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise _outside_a_job()
        return self.layers((x - self.mean) / self.std)


def encoder_backbone(name: str, input_shape: Shape, hparams: Hparams) -> Backbone:
    if is_frozen_encoder(hparams):
        if len(input_shape) != 1:
            raise _outside_a_job()
        return OverFeatures(input_shape[0], hparams)
    of_text = len(input_shape) == 1
    shape = input_shape if of_text else (3, *input_shape[1:])
    weights, version = hparams.get("weights", "pretrained"), hparams.get("job_format", JOB_FORMAT)
    encoder, width = build_encoder(name, shape, weights, True, version)
    layers = [copy.deepcopy(encoder), nn.Dropout(hparams.get("resnet_dropout", 0.0))]
    if shape != input_shape:  # Such as an image stacked with a map of its context.
        mixer = nn.Conv2d(input_shape[0], 3, 1, bias=False)
        with torch.no_grad():
            mixer.weight.mul_(0.1).add_(torch.eye(3, input_shape[0])[..., None, None])
        layers.insert(0, mixer)
    return EncoderBackbone(nn.Sequential(*layers), width, hparams, of_text)


def build_encoder(
    name: str, shape: Shape, weights: str, trains: bool, version: int = JOB_FORMAT
) -> tuple[nn.Module, int]:
    """With the width of its features. It may be shared, so copy it before changing it."""
    if is_timms(name):
        from domainbed_icrm.networks.pretrained import timm_network

        return timm_network(name, shape, weights)
    if name.startswith(CLIP):
        if trains or len(shape) != 3:
            raise UserError(f'{name} encodes images, and only with "freeze_backbone": true.')
        with torch.no_grad():
            encoder = towers(name.removeprefix(CLIP))
            return encoder, encoder.cpu()(torch.zeros(1, *shape)).shape[1]
    if weights not in ("pretrained", "none"):
        raise UserError(
            f'With {name}, weights must be "pretrained" or "none". For other weights, give the '
            "folder that `save_pretrained` wrote as the backbone."
        )
    attention = "eager" if trains and version == 1 else None
    if weights == "pretrained":
        return _pretrained(name, shape, version, attention)
    return hugging_face_encoder(name, shape, False, version, attention)


@lru_cache(maxsize=1)  # Fish builds its backbone again at every step.
def _pretrained(
    name: str, shape: Shape, version: int, attention: str | None
) -> tuple[nn.Module, int]:
    with torch.random.fork_rng(devices=[]):
        return hugging_face_encoder(name, shape, True, version, attention)


@contextmanager
def attention_with_second_derivative() -> Iterator[None]:
    """The fused kernels have none, and several algorithms take it."""
    kernels = torch.backends.cuda  # These switches govern the CPU's kernel too.
    with ExitStack() as stack:
        for kind in ("flash", "mem_efficient", "cudnn"):
            if enable := getattr(kernels, f"enable_{kind}_sdp", None):
                stack.callback(enable, getattr(kernels, f"{kind}_sdp_enabled")())
                enable(False)
        yield


def _outside_a_job() -> UserError:
    return UserError(
        "A frozen encoder's features are computed by this package's jobs and by `fit`. "
        'In a loop of your own, set "freeze_backbone" to false.'
    )
