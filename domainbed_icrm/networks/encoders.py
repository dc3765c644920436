"""Hugging Face's vision and text encoders as backbones."""

import copy
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.catalogue.encoders import from_hub, is_frozen_encoder
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.networks.layers import Backbone, Shape
from domainbed_icrm.settings import Hparams


class TextEncoder(nn.Module):
    """Token ids, with -1 after the end -> the mean of the last hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.padding = getattr(model.config, "pad_token_id", None) or 0

    def forward(self, ids: Tensor) -> Tensor:
        if ids.is_floating_point():
            raise UserError(
                "A text encoder takes token ids, which cannot be blended, as some algorithms do "
                'with their inputs. With "freeze_backbone": true they work on its features.'
            )
        if not ids.is_meta:
            ids = ids[:, : int((ids >= 0).sum(1).max())]
        mask = ids >= 0
        output = self.model(input_ids=ids.where(mask, self.padding), attention_mask=mask.long())
        return (output.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class VisionEncoder(nn.Module):
    """Images -> the class token's last hidden state, or else the mean over positions.

    A model's own pooling layer is often untrained, so it is not used.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        names = " ".join(name for name, _ in model.named_parameters())
        self.has_class_token = "cls_token" in names or "class_embedding" in names

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.model(pixel_values=x.contiguous()).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)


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

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise _outside_a_job()
        return self.layers(x)


def encoder_backbone(name: str, input_shape: Shape, hparams: Hparams) -> Backbone:
    if is_frozen_encoder(hparams):
        if len(input_shape) != 1:
            raise _outside_a_job()
        return OverFeatures(input_shape[0], hparams)
    of_text = len(input_shape) == 1
    shape = input_shape if of_text else (3, *input_shape[1:])
    encoder, width = build_encoder(name, shape, hparams.get("weights", "pretrained"), trains=True)
    layers = [copy.deepcopy(encoder), nn.Dropout(hparams.get("resnet_dropout", 0.0))]
    if shape != input_shape:  # Such as an image stacked with a map of its context.
        mixer = nn.Conv2d(input_shape[0], 3, 1, bias=False)
        with torch.no_grad():
            mixer.weight.mul_(0.1).add_(torch.eye(3, input_shape[0])[..., None, None])
        layers.insert(0, mixer)
    return EncoderBackbone(nn.Sequential(*layers), width, hparams, of_text)


def build_encoder(name: str, shape: Shape, weights: str, trains: bool) -> tuple[nn.Module, int]:
    """With the width of its features. It may be shared, so copy it before changing it."""
    if weights not in ("pretrained", "none"):
        raise UserError(
            f'With {name}, weights must be "pretrained" or "none". For other weights, give the '
            "folder that `save_pretrained` wrote as the backbone."
        )
    # The fused kernels have no second derivative, which several algorithms take.
    attention = "eager" if trains else None
    if weights == "pretrained":
        return _pretrained(name, shape, attention)
    from transformers import AutoModel

    config = from_hub("AutoConfig", name)
    return _encoder(name, AutoModel.from_config(config, attn_implementation=attention), shape)


@lru_cache(maxsize=1)  # Fish builds its backbone again at every step.
def _pretrained(name: str, shape: Shape, attention: str | None) -> tuple[nn.Module, int]:
    with torch.random.fork_rng(devices=[]):
        options = {"attn_implementation": attention, "output_loading_info": True}
        model, report = from_hub("AutoModel", name, **options)
        return _encoder(name, model, shape, report["missing_keys"])


def _encoder(
    name: str, model: Any, shape: Shape, missing: Collection[str] = ()
) -> tuple[nn.Module, int]:
    untrained = {id(p): key for key, p in model.float().named_parameters() if key in missing}
    if len(shape) == 1:
        encoder: nn.Module = TextEncoder(getattr(model, "text_model", model))
        example = torch.full((1, min(shape[0], 4)), 3)
    else:
        encoder = VisionEncoder(getattr(model, "vision_model", model))
        example = torch.zeros(1, *shape)
    try:
        with torch.enable_grad():
            features = encoder.eval()(example)
            features.sum().backward()
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        kind = "texts" if len(shape) == 1 else f"images of shape {shape}"
        raise UserError(f"The backbone {name} cannot encode {kind}: {error}") from error
    for module in encoder.modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            if parameter.grad is None:  # It would break algorithms that differentiate by each.
                delattr(module, key)
                module.register_buffer(key, torch.zeros_like(parameter), persistent=False)
    encoder.zero_grad()
    if lacking := [untrained[id(p)] for p in encoder.parameters() if id(p) in untrained]:
        raise UserError(f"The backbone {name} comes without the weights {listing(lacking)}.")
    return encoder, features.shape[1]


def _outside_a_job() -> UserError:
    return UserError(
        "A frozen encoder's features are computed by this package's jobs and by `fit`. "
        'In a loop of your own, set "freeze_backbone" to false.'
    )
