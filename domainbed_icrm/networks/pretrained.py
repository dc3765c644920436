"""Backbones from timm, with weights from the hub, a file or nowhere."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from domainbed_icrm.catalogue import registry
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.networks.layers import Backbone, Shape, image_channels
from domainbed_icrm.settings import Hparams

#: The ICRM paper's weights, which are not timm's default for these names.
PAPER_WEIGHTS = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}


def timm_backbone(input_shape: Shape, hparams: Hparams) -> Backbone:
    name: str = hparams["backbone"].removeprefix(registry.PREFIX)
    name = PAPER_WEIGHTS.get(name, name)
    if not timm.is_model(name):
        known = [*registry.names("backbone"), *timm.list_models()]
        raise UserError(f"Unknown backbone {name!r}.{nearest(name, known)} timm's names work too.")
    image_channels(input_shape, name)
    weights = hparams.get("weights", "pretrained")
    if weights == "none":
        network, n_outputs = _create(name, input_shape, pretrained=False)
    else:
        network, n_outputs = copy.deepcopy(_pretrained(name, input_shape, weights))
    dropout = nn.Dropout(hparams.get("resnet_dropout", 0.0))
    return Backbone(nn.Sequential(network, dropout), n_outputs, hparams)


@lru_cache(maxsize=1)  # Fish builds its backbone again at every step.
def _pretrained(name: str, input_shape: Shape, weights: str) -> tuple[nn.Module, int]:
    source: dict[str, Any] = {}
    if weights != "pretrained":
        path = Path(weights).expanduser()
        if not path.is_file():
            raise UserError(f'weights must be "pretrained", "none" or a file; {path} is no file.')
        source = {"pretrained_cfg_overlay": {"file": str(path)}}
    try:
        # Without this, the random state would depend on whether the cache above was warm.
        with torch.random.fork_rng(devices=[]):
            return _create(name, input_shape, pretrained=True, **source)
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"Cannot load the weights of {name} from {weights if source else 'the model hub'}: "
            f'{cause} Set "weights" to a file for this model, or to "none" for a random start.'
        ) from error


def _create(name: str, input_shape: Shape, **options: Any) -> tuple[nn.Module, int]:
    options |= {"num_classes": 0, "in_chans": input_shape[0]}
    try:
        defaults = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"Unknown backbone {name!r}: {error}") from error
    if defaults and defaults.fixed_input_size:
        options["img_size"] = input_shape[1:]
    network = timm.create_model(name, **options).eval()
    try:
        with torch.no_grad():
            return network, network(torch.zeros(1, *input_shape)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{name} cannot take inputs of shape {input_shape}: {error}") from error
