"""Building the network that turns an input into a feature vector."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.core import registry
from domainbed_icrm.core.backbones import OwnBackbone, encoder_of
from domainbed_icrm.core.own_model import plain_copy, unwrapped
from domainbed_icrm.core.predictor import Shape, evaluating
from domainbed_icrm.core.registry import for_plugins
from domainbed_icrm.errors import UserError
from domainbed_icrm.networks.encoders import encoder_backbone
from domainbed_icrm.networks.layers import Backbone, InPasses, batch_norms, image_channels
from domainbed_icrm.settings import BackboneSettings, Hparams, JobSettings

__all__ = ["Backbone", "Shape", "batch_norms", "build_backbone", "image_channels", "named"]


def build_backbone(input_shape: Shape, hparams: Hparams) -> Any:
    """The backbone that the hyperparameter `backbone` names."""
    hparams = for_plugins(hparams)
    name = JobSettings(hparams).backbone
    if isinstance(name, OwnBackbone):
        build: Any = partial(own_backbone, name.module)
    elif entry := registry.plugin_entry("backbone", name):
        build = entry.load()
    elif encoder := encoder_of(hparams):
        build = partial(encoder_backbone, encoder)
    else:
        from domainbed_icrm.networks.timm_models import timm_backbone as build
    return as_asked(build(tuple(input_shape), hparams), name, input_shape, hparams)


def own_backbone(given: Any, input_shape: Shape, hparams: Hparams) -> Backbone:
    """A copy of a user's module, so that training leaves theirs as it is."""
    module = given() if isinstance(given, type) else copy.deepcopy(plain_copy(unwrapped(given)))
    module, problem = module.cpu().float(), f"The backbone {type(module).__name__}"
    try:
        with torch.no_grad(), evaluating(module):
            features = module(torch.zeros(2, *input_shape))
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise UserError(f"{problem} cannot take inputs of shape {input_shape}: {error}") from error
    if not (isinstance(features, Tensor) and features.ndim > 1 and len(features) == 2):
        raise UserError(f"{problem} must give one tensor of features, with a row for each input.")
    layers = nn.Sequential(module, nn.Flatten(), nn.Dropout(JobSettings(hparams).resnet_dropout))
    # Its `forward` may use `view`, which needs the usual layout in memory.
    return Backbone(layers, features[0].numel(), hparams, channels_last=False)


def as_asked(backbone: Any, name: str, input_shape: Shape, hparams: Hparams) -> Any:
    """What the hyperparameters do to any backbone, whichever algorithm builds it."""
    # In format 1 only the in-context methods froze theirs, which they do themselves.
    settings = BackboneSettings(hparams)
    if settings.freeze_backbone and not encoder_of(hparams) and settings.job_format > 1:
        backbone.requires_grad_(False).eval()
        vars(backbone)["train"] = partial(_stay_in_eval_mode, backbone)
        backbone.register_forward_hook(_with_gradient)
    return in_passes(named(backbone, name), input_shape, hparams)


def _stay_in_eval_mode(backbone: Any, mode: bool = True) -> Any:
    """A frozen backbone's BatchNorm would otherwise go on learning."""
    return type(backbone).train(backbone, False)


def _with_gradient(_: Any, __: Any, features: Tensor) -> Tensor:
    """Methods such as DANN take gradients with respect to the features."""
    return features.requires_grad_() if torch.is_grad_enabled() else features


def in_passes(backbone: Any, input_shape: Shape, hparams: Hparams) -> Any:
    if count := JobSettings(hparams).examples_per_pass:
        vars(backbone)["forward"] = InPasses(backbone, input_shape, count)
    return backbone


def named(backbone: Any, name: str) -> Any:
    """Marks the backbone, so that a job can record the backbone that its algorithm really built."""
    vars(backbone)["backbone_name"] = (
        f"host's {type(backbone).__name__}" if name == "host" else str(name)
    )
    return backbone
