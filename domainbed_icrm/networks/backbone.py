"""Building the network that turns an input into a feature vector."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.core.predictor import Shape, evaluating
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.predictors import plain_copy, unwrapped
from domainbed_icrm.networks.layers import Backbone, InPasses
from domainbed_icrm.registry import for_plugins
from domainbed_icrm.registry.backbones import backbone_entry, encoder_of, own_modules
from domainbed_icrm.runtime.state import copy_module
from domainbed_icrm.settings import BackboneSettings, Hparams, JobSettings, StoredRules


def build_backbone(input_shape: Shape, hparams: Hparams) -> Any:
    """The backbone that the hyperparameter `backbone` names."""
    hparams = for_plugins(hparams)
    backbone = backbone_entry(hparams).load()(tuple(input_shape), hparams)
    return as_asked(backbone, JobSettings(hparams).backbone, input_shape, hparams)


def own_backbone(input_shape: Shape, hparams: Hparams) -> Backbone:
    """A copy of a user's module, so that training leaves theirs as it is."""
    name = JobSettings(hparams).backbone
    if (given := own_modules.get(name)) is None:
        raise UserError(f"The backbone {name} is a module of your own. Give it to `fit` in Python.")
    module = given() if isinstance(given, type) else copy_module(plain_copy(unwrapped(given)))
    module = module.cpu().float()
    problem = f"The backbone {type(module).__name__}"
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
    settings = BackboneSettings(hparams)
    is_frozen = settings.freeze_backbone and not encoder_of(hparams)
    if is_frozen and StoredRules(hparams).faithful_backbones:
        backbone.requires_grad_(False).eval()
        vars(backbone)["train"] = partial(_stay_in_eval_mode, backbone)
        backbone.register_forward_hook(_with_gradient)
    if settings.examples_per_pass:
        vars(backbone)["forward"] = InPasses(backbone, input_shape, settings.examples_per_pass)
    # A job records the backbone that its algorithm really built.
    label = f"host's {type(backbone).__name__}" if name == "host" else name
    vars(backbone)["backbone_name"] = label
    return backbone


def _stay_in_eval_mode(backbone: nn.Module, mode: bool = True) -> nn.Module:
    """A frozen backbone's BatchNorm would otherwise go on learning."""
    return type(backbone).train(backbone, False)


def _with_gradient(_: nn.Module, __: object, features: Tensor) -> Tensor:
    """Methods such as DANN take gradients with respect to the features."""
    return features.requires_grad_() if torch.is_grad_enabled() else features
