"""The built-in backbones, and which library any other name belongs to."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

from domainbed_icrm import registry
from domainbed_icrm.entries import BackboneEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.runtime.hashing import fingerprint, weights_digest
from domainbed_icrm.settings import BackboneSettings, Hparams, JobSettings, StoredRules

HUGGING_FACE, TIMM, CLIP, MODULE = "hf:", "timm/", "clip:", "module:"


#: The modules, or their classes, that were given as `backbone=`, by the names that stand for them
#: in hyperparameters. The caller of `fit` or `load` keeps one alive while it is needed.
own_modules: WeakValueDictionary[str, Any] = WeakValueDictionary()


def register_module(module: Any, name: str | None = None) -> str:
    """Its name covers layers and weights, so that a job's folder is not taken for another's."""
    from torch import Tensor, nn

    if isinstance(module, type) and issubclass(module, nn.Module):
        name = name or MODULE + module.__name__
    elif not isinstance(module, nn.Module):
        raise UserError(f"backbone must be a name or a torch module, not {module!r}.")
    elif not name:
        tensors = [t for t in module.state_dict().values() if isinstance(t, Tensor)]
        weights = weights_digest(t.float() for t in tensors if not nn.parameter.is_lazy(t))
        name = f"{MODULE}{type(module).__name__}-{fingerprint(repr(module), weights)[:7]}"
    own_modules[name] = module
    return name


def _library_name(hparams: Hparams) -> str | None:
    """None for a backbone that a plugin builds, or that the user gave."""
    name = registry.unmarked(JobSettings(hparams).backbone)
    return None if name.startswith(MODULE) or registry.plugin_entry("backbone", name) else name


def timm_of(hparams: Hparams) -> str | None:
    """In the hub's spelling, however it was given."""
    name = re.sub(r"^hf([-_]hub)?:(?=timm/)", "", _library_name(hparams) or "")
    if not name or ":" in name or "/" in name.removeprefix(TIMM):
        return None
    name = TIMM + name.removeprefix(TIMM)
    return name if is_timms(name) else None


def encoder_of(hparams: Hparams) -> str | None:
    """A backbone that decides the size of its inputs: any of timm's only while it is frozen."""
    if name := timm_of(hparams):
        is_frozen = BackboneSettings(hparams).freeze_backbone
        return name if is_frozen and StoredRules(hparams).faithful_backbones else None
    if not (name := _library_name(hparams)):
        return None
    prefix = CLIP if name.startswith(CLIP) else ""
    name = name.removeprefix(CLIP).removeprefix(HUGGING_FACE)
    return prefix + (str(Path(name).expanduser()) if name.startswith("~") else name)


def is_timms(encoder: str) -> bool:
    return encoder.startswith(TIMM) and not Path(encoder).is_dir()


def is_frozen_encoder(hparams: Hparams) -> bool:
    """Then a job's inputs are the encoder's features, whatever its algorithm."""
    return bool(encoder_of(hparams) and BackboneSettings(hparams).freeze_backbone)


_NETWORKS = "domainbed_icrm.networks"
_TIMM_BACKBONE = f"{_NETWORKS}.timm_models:timm_backbone"
_HOST_BACKBONE = "domainbed_icrm.host.domainbed.classes:host_backbone"

FROM_SCRATCH = {
    "convnet": "the ICRM paper's two-layer ConvNet",
    "release_convnet": "ICRM's released featurizer",
    "small_convnet": "two narrow convolutions, for 2 cores",
    "tuned_convnet": "three convolutions and a dense layer",
    "colour_convnet": "five convolutions, for small photographs",
    "mlp": "two layers of 64, on flattened input",
    "tuned_mlp": "two layers of 128, with noise and dropout",
    "half_size_mlp": "two layers of 128, half-size images",
    "conv1d": "three convolutions over time, for signals",
    "tuned_conv1d": "a narrower conv1d that also sees small movements",
    "by_shape": "mlp, conv1d or a ConvNet, as the inputs need",
    "resnet8": "MAP's network for the COCO sets",
}


@hookimpl
def domainbed_backbones() -> Iterator[BackboneEntry]:
    for name, summary in FROM_SCRATCH.items():
        yield BackboneEntry(name, f"{_NETWORKS}.small:{name}", summary)
    for depth in (18, 50):
        summary = f"ResNet-{depth} with torchvision's first ImageNet weights"
        yield BackboneEntry(f"resnet{depth}", _TIMM_BACKBONE, summary, pretrained=True)
    summary = "what DomainBed's Featurizer gives for the input's shape"
    yield BackboneEntry("host", _HOST_BACKBONE, summary, pretrained=True)


def backbone_entry(hparams: Hparams) -> BackboneEntry:
    """A name that no plugin has is that of a user's module, or Hugging Face's or timm's."""
    name = JobSettings(hparams).backbone
    if name.startswith(MODULE):
        return BackboneEntry(name, f"{_NETWORKS}.backbone:own_backbone")
    if entry := registry.plugin_entry("backbone", name):
        return cast(BackboneEntry, entry)
    target = f"{_NETWORKS}.encoders:encoder_backbone" if encoder_of(hparams) else _TIMM_BACKBONE
    return BackboneEntry(name, target, pretrained=True)


def is_from_scratch(backbone: str) -> bool:
    return registry.unmarked(backbone) in FROM_SCRATCH


def is_pretrained(hparams: Hparams) -> bool:
    settings = JobSettings(hparams)
    module = own_modules.get(settings.backbone)
    if module is None or isinstance(module, type):
        return backbone_entry(hparams).pretrained and settings.weights != "none"
    # Only its BatchNorm statistics can show it.
    return any(n.endswith("running_mean") and mean.any() for n, mean in module.named_buffers())


@hookimpl
def domainbed_unused_hparams(hparams: Hparams) -> dict[str, str]:
    name = JobSettings(hparams).backbone
    if encoder_of(hparams):
        return dict.fromkeys(("image_size", "standardize"), f"{name} has its own preprocessing")
    return {"weights": f"{name} always starts untrained"} if is_from_scratch(name) else {}


@hookimpl
def domainbed_check_hparams(hparams: Hparams) -> None:
    settings = JobSettings(hparams)
    if settings.feature_dropout and not is_from_scratch(settings.backbone):
        raise UserError(
            f"The backbone {settings.backbone} has no feature_dropout: set it to 0. "
            "Pretrained backbones take resnet_dropout."
        )
