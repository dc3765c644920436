"""Building the network that turns an input into a feature vector."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.encoders import encoder_of
from domainbed_icrm.catalogue.hparam_owners import for_plugins
from domainbed_icrm.networks.encoders import encoder_backbone
from domainbed_icrm.networks.in_passes import InPasses
from domainbed_icrm.networks.layers import Backbone, Shape, batch_norms, image_channels
from domainbed_icrm.settings import Hparams

__all__ = ["Backbone", "Shape", "batch_norms", "build_backbone", "image_channels", "named"]


def build_backbone(input_shape: Shape, hparams: Hparams) -> Any:
    """The backbone that `hparams["backbone"]` names."""
    hparams = for_plugins(hparams)
    name = hparams.get("backbone", "host")
    if entry := registry.plugin_entry("backbone", name):
        build = entry.load()
    elif encoder := encoder_of(hparams):
        build = partial(encoder_backbone, encoder)
    else:
        from domainbed_icrm.networks.pretrained import timm_backbone as build
    return as_asked(build(tuple(input_shape), hparams), name, input_shape, hparams)


def as_asked(backbone: Any, name: str, input_shape: Shape, hparams: Hparams) -> Any:
    """What the hyperparameters do to any backbone, whichever algorithm builds it."""
    # In format 1 only the in-context methods froze theirs, which they do themselves.
    if (
        hparams.get("freeze_backbone")
        and not encoder_of(hparams)
        and hparams.get("job_format") != 1
    ):
        backbone.requires_grad_(False).eval()
        vars(backbone)["train"] = partial(_stay_in_eval_mode, backbone)
        backbone.register_forward_hook(_with_gradient)
    return in_passes(named(backbone, name), input_shape, hparams)


def _stay_in_eval_mode(backbone: Any, mode: bool = True) -> Any:
    """Or its BatchNorm would go on learning."""
    return type(backbone).train(backbone, False)


def _with_gradient(_: Any, __: Any, features: Tensor) -> Tensor:
    """Methods such as DANN take gradients with respect to the features."""
    return features.requires_grad_() if torch.is_grad_enabled() else features


def in_passes(backbone: Any, input_shape: Shape, hparams: Hparams) -> Any:
    if count := hparams.get("examples_per_pass"):
        vars(backbone)["forward"] = InPasses(backbone, input_shape, count)
    return backbone


def named(backbone: Any, name: str) -> Any:
    """Marks it, so that a job can record the backbone that its algorithm really built."""
    vars(backbone)["backbone_name"] = (
        f"host's {type(backbone).__name__}" if name == "host" else name
    )
    return backbone
