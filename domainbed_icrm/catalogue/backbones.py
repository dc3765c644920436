"""The catalogue of backbones. Any other `backbone` is a model of timm or Hugging Face."""

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.encoders import encoder_of
from domainbed_icrm.catalogue.registry import PREFIX
from domainbed_icrm.entries import BackboneEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.settings import Hparams

_SMALL = "domainbed_icrm.networks.small"
_TIMM = "domainbed_icrm.networks.pretrained:timm_backbone"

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
    return any(entry.name == backbone.removeprefix(PREFIX) for entry in FROM_SCRATCH)


def is_pretrained(hparams: Hparams) -> bool:
    """A name that no plugin has is timm's or Hugging Face's."""
    entry = registry.plugin_entry("backbone", hparams["backbone"])
    return getattr(entry, "pretrained", entry is None) and hparams["weights"] != "none"


@hookimpl
def domainbed_unused_hparams(hparams: Hparams) -> dict[str, str]:
    name = hparams["backbone"]
    if encoder_of(hparams):
        return dict.fromkeys(("image_size", "standardize"), f"{name} has its own preprocessing")
    return {"weights": f"{name} always starts untrained"} if is_from_scratch(name) else {}


@hookimpl
def domainbed_check_hparams(hparams: Hparams) -> None:
    if hparams["feature_dropout"] and not is_from_scratch(hparams["backbone"]):
        raise UserError(
            f"The backbone {hparams['backbone']} has no feature_dropout: set it to 0. "
            "Pretrained backbones take resnet_dropout."
        )
