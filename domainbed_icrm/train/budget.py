"""What a job's training really consumes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from domainbed_icrm.catalogue.backbones import is_from_scratch
from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.records import FAIR_RATIO, Budget
from domainbed_icrm.settings import Hparams

AUGMENTATION_PROBES = 4


def batch_size_for(examples: int, n_minibatches: int, algorithm: str) -> int:
    """The size of each minibatch, such that a step has `examples`."""
    size = max(1, round(examples / n_minibatches))
    if max(size * n_minibatches / examples, examples / (size * n_minibatches)) > FAIR_RATIO:
        raise UserError(
            f"{algorithm} takes {n_minibatches} minibatches a step, so it cannot come near "
            f"examples_per_step {examples}. Give a multiple of {n_minibatches}."
        )
    return size


def measure(algorithm: Any, splits: Sequence[Split], examples: float, hparams: Hparams) -> Budget:
    """From the built algorithm and its data, since a method may ignore any hyperparameter."""
    backbone = next((m for m in algorithm.modules() if "backbone_name" in vars(m)), None)
    name = backbone.backbone_name if backbone is not None else "its own"
    if backbone is not None and hparams["weights"] != "pretrained" and not is_from_scratch(name):
        name += f" (weights: {hparams['weights']})"
    network = algorithm if backbone is None else backbone
    layers = batch_norms(network)
    return {
        "examples_per_step": round(examples, 1),
        "steps": hparams["steps"],
        "backbone": name,
        "frozen_bn": not any(layer.training for layer in layers) if layers else None,
        "frozen_backbone": hasattr(network, "over_frozen_encoder")
        or not any(p.requires_grad for p in network.parameters()),
        "augmentation": _is_augmented(splits[0]) or bool(hparams.get("env_augmentation")),
    }


def _is_augmented(split: Split) -> bool:
    indices, seeds = split.indices[:AUGMENTATION_PROBES], np.arange(AUGMENTATION_PROBES)
    with leaving_no_trace():
        first, second = (split.env.load(indices, seeds[: len(indices)] + k) for k in (0, 100))
    return not torch.equal(first.nan_to_num(), second.nan_to_num())


def summary(budget: Budget) -> str:
    norms = {None: "no BatchNorm", True: "frozen BatchNorm", False: "live BatchNorm"}
    return (
        f"{budget['steps']:,} steps, {budget['examples_per_step']:,g} examples per step; "
        f"{'frozen ' * budget['frozen_backbone']}backbone {budget['backbone']}, "
        f"{norms[budget['frozen_bn']]}, {'no ' * (not budget['augmentation'])}augmentation"
    )
