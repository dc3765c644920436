"""What a job's training really consumes."""

from domainbed_icrm.core.records import Budget
from domainbed_icrm.methods.base import FittedAtOnce
from domainbed_icrm.registry.backbones import is_from_scratch
from domainbed_icrm.train.training import Training


def budget_of(training: Training) -> Budget:
    network = training.algorithm if training.backbone is None else training.backbone
    learns = training.method.trains and any(p.requires_grad for p in network.parameters())
    budget: Budget = {
        "examples_per_step": training.examples_per_step,
        "steps": training.hparams["steps"],
        "backbone": _backbone_name(training),
        "frozen_bn": training.has_frozen_bn,
        "frozen_backbone": hasattr(network, "over_frozen_encoder") or not learns,
        "augmentation": training.is_augmented,
    }
    if isinstance(training.method, FittedAtOnce):
        budget["at_once"] = True
    return budget


def _backbone_name(training: Training) -> str:
    settings = training.settings
    if training.backbone is None:
        return "its own" if training.method.trains else settings.backbone
    name = str(training.backbone.backbone_name)
    if settings.weights == "pretrained" or is_from_scratch(name):
        return name
    return f"{name} (weights: {settings.weights})"


def summary(budget: Budget) -> str:
    norms = {None: "no BatchNorm", True: "frozen BatchNorm", False: "live BatchNorm"}
    backbone = "frozen backbone" if budget["frozen_backbone"] else "backbone"
    augmentation = "augmentation" if budget["augmentation"] else "no augmentation"
    return (
        f"{budget['steps']:,} steps, {budget['examples_per_step']:,g} examples per step; "
        f"{backbone} {budget['backbone']}, {norms[budget['frozen_bn']]}, {augmentation}"
    )
