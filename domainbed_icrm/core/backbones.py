"""The built-in backbones, and which library any other name belongs to."""

import re
from pathlib import Path
from typing import Any

from domainbed_icrm.core import registry
from domainbed_icrm.core.hashing import fingerprint, weights_digest
from domainbed_icrm.entries import BackboneEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.settings import BackboneSettings, Hparams, JobSettings

MARK, TIMM, CLIP, MODULE = "hf:", "timm/", "clip:", "module:"


class OwnBackbone(str):
    """The name under which a user's module, or its class, is the hyperparameter `backbone`."""

    module: Any

    @staticmethod
    def of(module: Any, name: str | None = None) -> "OwnBackbone":
        """The name covers layers and weights, so that a job's folder is not taken for another's."""
        from torch import nn

        if isinstance(module, type) and issubclass(module, nn.Module):
            name = name or MODULE + module.__name__
        elif not isinstance(module, nn.Module):
            raise UserError(f"backbone must be a name or a torch module, not {module!r}.")
        elif not name:
            tensors = [t for t in module.state_dict().values() if hasattr(t, "float")]
            weights = weights_digest(t.float() for t in tensors if not nn.parameter.is_lazy(t))
            name = f"{MODULE}{type(module).__name__}-{fingerprint(repr(module), weights)[:7]}"
        found = OwnBackbone(name)
        found.module = module
        return found

    def __deepcopy__(self, memo: object) -> "OwnBackbone":
        return self


def with_plain_names(hparams: Hparams) -> Hparams:
    """For a record or a file, which holds only the name of a user's module."""
    return {k: str(v) if isinstance(v, OwnBackbone) else v for k, v in dict(hparams).items()}


def _name(hparams: Hparams) -> str | None:
    """None for a backbone that a plugin builds, or that the user gave."""
    name = registry.unmarked(JobSettings(hparams).backbone)
    is_built = name == "host" or name.startswith(MODULE) or registry.plugin_entry("backbone", name)
    return None if is_built else name


def timm_of(hparams: Hparams) -> str | None:
    """In the hub's spelling, however it was given."""
    name = re.sub(r"^hf([-_]hub)?:(?=timm/)", "", _name(hparams) or "")
    if not name or ":" in name or "/" in name.removeprefix(TIMM):
        return None
    return name if is_timms(name := TIMM + name.removeprefix(TIMM)) else None


def encoder_of(hparams: Hparams) -> str | None:
    """A backbone that decides the size of its inputs: any of timm's only while it is frozen."""
    if name := timm_of(hparams):
        settings = BackboneSettings(hparams)
        return name if settings.freeze_backbone and settings.job_format > 1 else None
    if not (name := _name(hparams)):
        return None
    kind, name = CLIP * name.startswith(CLIP), name.removeprefix(CLIP).removeprefix(MARK)
    return kind + (str(Path(name).expanduser()) if name.startswith("~") else name)


def is_timms(encoder: str) -> bool:
    return encoder.startswith(TIMM) and not Path(encoder).is_dir()


def is_frozen_encoder(hparams: Hparams) -> bool:
    """Then a job's inputs are the encoder's features, whatever its algorithm."""
    return bool(encoder_of(hparams) and BackboneSettings(hparams).freeze_backbone)


_SMALL = "domainbed_icrm.networks.small"
_TIMM = "domainbed_icrm.networks.timm_models:timm_backbone"

FROM_SCRATCH = [
    BackboneEntry("convnet", f"{_SMALL}:convnet", "the ICRM paper's two-layer ConvNet"),
    BackboneEntry("release_convnet", f"{_SMALL}:release_convnet", "ICRM's released featurizer"),
    BackboneEntry(
        "small_convnet", f"{_SMALL}:small_convnet", "two narrow convolutions, for 2 cores"
    ),
    BackboneEntry(
        "tuned_convnet", f"{_SMALL}:tuned_convnet", "three convolutions and a dense layer"
    ),
    BackboneEntry("mlp", f"{_SMALL}:mlp", "two layers of 64, on flattened input"),
    BackboneEntry("tuned_mlp", f"{_SMALL}:tuned_mlp", "two layers of 128, with noise and dropout"),
    BackboneEntry(
        "half_size_mlp", f"{_SMALL}:half_size_mlp", "two layers of 128, half-size images"
    ),
    BackboneEntry("conv1d", f"{_SMALL}:conv1d", "three convolutions over time, for signals"),
    BackboneEntry(
        "tuned_conv1d", f"{_SMALL}:tuned_conv1d", "a narrower conv1d that also sees small movements"
    ),
    BackboneEntry("by_shape", f"{_SMALL}:by_shape", "mlp, conv1d or a ConvNet, as the inputs need"),
    BackboneEntry("resnet8", f"{_SMALL}:resnet8", "MAP's network for the COCO sets"),
]


@hookimpl
def domainbed_backbones() -> list[BackboneEntry]:
    return [
        *FROM_SCRATCH,
        BackboneEntry(
            "resnet18",
            _TIMM,
            "ResNet-18 with torchvision's first ImageNet weights",
            pretrained=True,
        ),
        BackboneEntry(
            "resnet50",
            _TIMM,
            "ResNet-50 with torchvision's first ImageNet weights",
            pretrained=True,
        ),
    ]


def is_from_scratch(backbone: str) -> bool:
    return any(entry.name == registry.unmarked(backbone) for entry in FROM_SCRATCH)


def is_pretrained(hparams: Hparams) -> bool:
    """A name that no plugin has is timm's or Hugging Face's."""
    settings = JobSettings(hparams)
    if settings.backbone.startswith(MODULE):  # Only its BatchNorm statistics can show it.
        module = getattr(settings.backbone, "module", type)
        buffers = () if isinstance(module, type) else module.named_buffers()
        return any(name.endswith("running_mean") and mean.any() for name, mean in buffers)
    entry = registry.plugin_entry("backbone", settings.backbone)
    return getattr(entry, "pretrained", entry is None) and settings.weights != "none"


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
