"""Registers the host, and its featurizer as a backbone."""

from domainbed_icrm import notices
from domainbed_icrm.entries import BackboneEntry, Host
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.host.domainbed import checkout
from domainbed_icrm.host.domainbed.catalogue import CLASSES
from domainbed_icrm.settings import Hparams


@hookimpl
def domainbed_host() -> Host | None:
    return checkout.find()


@hookimpl
def domainbed_check_hparams(algorithm: str) -> None:
    found = checkout.locate()
    if (
        found
        and (cause := found.why_missing("algorithms"))
        and found.claims("algorithm", algorithm)
    ):
        notices.note(
            f"This {algorithm} is a plugin's, not that of {found.root}, whose domainbed.algorithms "
            f"is not recognised: {cause}."
        )


@hookimpl
def domainbed_backbones() -> list[BackboneEntry]:
    summary = "what DomainBed's Featurizer gives for the input's shape"
    return [BackboneEntry("host", f"{CLASSES}:host_backbone", summary, pretrained=True)]


@hookimpl
def domainbed_unused_hparams(hparams: Hparams) -> dict[str, str]:
    if hparams["backbone"] != "host":
        cause = f'it is for DomainBed\'s own network, and "backbone" is {hparams["backbone"]!r}'
        return dict.fromkeys(("resnet18", "resnet50_augmix", "vit", "dinov2"), f"{cause}; set that")
    unused = {"weights": "DomainBed's own network has no choice of weights"}
    if hparams.get("resnet18") and hparams.get("resnet50_augmix"):
        unused["resnet18"] = 'resnet50_augmix overrides it; set "backbone" to "resnet18"'
    return unused
