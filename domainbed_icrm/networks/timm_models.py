"""Backbones from timm, with weights from the hub, a file or nowhere."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
from torch import nn

from domainbed_icrm import registry
from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.errors import UserError, nearest, one_line
from domainbed_icrm.foreign.hub import cached
from domainbed_icrm.networks.layers import Backbone, image_channels
from domainbed_icrm.registry.backbones import TIMM, timm_of
from domainbed_icrm.settings import Hparams, JobSettings

#: The ICRM paper's weights, which are not timm's default for these names.
PAPER_WEIGHTS = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}


def timm_backbone(input_shape: Shape, hparams: Hparams) -> Backbone:
    name: str = registry.unmarked(JobSettings(hparams).backbone)
    name = timm_of(hparams) or PAPER_WEIGHTS.get(name, name)
    network, n_outputs = timm_network(name, input_shape, JobSettings(hparams).weights)
    dropout = nn.Dropout(JobSettings(hparams).resnet_dropout)
    return Backbone(nn.Sequential(copy.deepcopy(network), dropout), n_outputs, hparams)


def timm_network(name: str, input_shape: Shape, weights: str) -> tuple[nn.Module, int]:
    """With the width of its features. It may be shared, so copy it before changing it."""
    model = _model_name(name)
    image_channels(input_shape, model)
    if weights == "none":
        return _create(model, input_shape, pretrained=False)
    return _pretrained(name, input_shape, weights)


def timm_transform(name: str) -> Any:
    config = timm.get_pretrained_cfg(_model_name(name))
    settings = timm.data.resolve_data_config(pretrained_cfg=config.to_dict() if config else {"": 0})
    return timm.data.create_transform(**settings)


def on_the_hub(name: str) -> str | None:
    """Where its weights are, at the revision that the name asks for."""
    config, (_, at, revision) = timm.get_pretrained_cfg(_model_name(name)), name.partition("@")
    return config.hf_hub_id + at + revision if config and config.hf_hub_id else None


def _model_name(name: str) -> str:
    name = name.removeprefix(TIMM).partition("@")[0]
    if not timm.is_model(name):
        known = [*registry.names("backbone"), *timm.list_models()]
        raise UserError(f"Unknown backbone {name!r}.{nearest(name, known)} timm's names work too.")
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"Unknown backbone {name!r}: {error}") from error
    return name


@lru_cache(maxsize=1)  # Fish builds its backbone again at every step.
def _pretrained(name: str, input_shape: Shape, weights: str) -> tuple[nn.Module, int]:
    source: dict[str, Any] = {}
    if weights != "pretrained":
        if not (path := Path(weights).expanduser()).is_file():
            raise UserError(f'weights must be "pretrained", "none" or a file; {path} is no file.')
        source = {"file": str(path), "custom_load": path.suffix == ".npz"}
    elif repository := on_the_hub(name):
        file = cached(repository, "model.safetensors", "open_clip_model.safetensors")
        source = {"file": str(file), "custom_load": False} if file else {"hf_hub_id": repository}
    try:
        # Without this, the random state would depend on whether the cache above was warm.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            model = _model_name(name)
            return _create(model, input_shape, pretrained=True, pretrained_cfg_overlay=source)
    except UserError:
        raise
    except Exception as error:
        cause = one_line(error)
        place = "the model hub" if weights == "pretrained" else weights
        raise UserError(
            f"Cannot load the weights of {name.removeprefix(TIMM)} from {place}: {cause} "
            'Set "weights" to a file for this model, or to "none" for a random start.'
        ) from error


def _create(name: str, input_shape: Shape, **options: Any) -> tuple[nn.Module, int]:
    options |= {"num_classes": 0, "in_chans": input_shape[0]}
    if (defaults := timm.get_pretrained_cfg(name)) and defaults.fixed_input_size:
        options["img_size"] = input_shape[1:]
    network = timm.create_model(name, **options).eval()
    try:
        with torch.no_grad():
            return network, network(torch.zeros(1, *input_shape)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{name} cannot take inputs of shape {input_shape}: {error}") from error
