"""Registers the host, and its featurizer as a backbone."""

from domainbed_icrm.hooks import BackboneEntry, Host, hookimpl
from domainbed_icrm.host import checkout


@hookimpl
def domainbed_host() -> Host | None:
    return checkout.find()


@hookimpl
def domainbed_backbones() -> list[BackboneEntry]:
    summary = "what DomainBed's Featurizer gives for the input's shape"
    return [BackboneEntry("host", f"{checkout.CLASSES}:host_backbone", summary)]
