"""What a job's training really consumes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import registry
from domainbed_icrm.core.backbones import is_from_scratch
from domainbed_icrm.core.hparams import kind_of_defaults, specs_of
from domainbed_icrm.core.records import FAIR_RATIO, GIVEN_IN_PYTHON, Budget
from domainbed_icrm.core.state import leaving_no_trace
from domainbed_icrm.data.environment import Split
from domainbed_icrm.errors import UserError
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.train.experiment import Experiment

AUGMENTATION_PROBES = 4


def size_the_step(experiment: Experiment, hparams: Hparams, n_train: int, n_batches: int) -> None:
    """Gives a step `examples_per_step`; or by default, on our datasets, what the baseline has.

    A step has `n_batches` batches, each with a minibatch from every sampled environment.
    """

    def is_near(examples: float, wanted: float) -> bool:
        return max(examples / wanted, wanted / examples) <= FAIR_RATIO

    method, source, chosen = experiment.method, experiment.source, experiment.chosen
    settings = JobSettings(hparams)
    count, size = n_batches * settings.n_minibatches(n_train), settings.batch_size
    if wanted := settings.examples_per_step:
        hparams["batch_size"] = max(1, round(wanted / count))
        if not is_near(settings.batch_size * count, wanted):
            raise UserError(
                f"{method.name} takes {count} minibatches a step, so it cannot come near "
                f"examples_per_step {wanted}. Give a multiple of {count}."
            )
        return
    is_ours = source.name == GIVEN_IN_PYTHON or registry.is_built_in("dataset", source.name)
    if "batch_size" in chosen or source.from_host or not is_ours or settings.job_format == 1:
        return
    kind = kind_of_defaults(hparams)
    usual = JobSettings(experiment.hparams_of(registry.built_in(BASELINE), kind | chosen))
    wanted = usual.batch_size * usual.n_minibatches(n_train)
    if is_near(size * count, wanted):
        return
    own = specs_of(method.base or method, source, settings.preset).get("batch_size")
    if not (own and callable(own.default)):
        # Penalties compare the halves of a minibatch, and BatchNorm needs a variance.
        hparams["batch_size"] = max(2, round(wanted / count))
        return
    # Its minibatch is as long as its context, so it gets fewer or more of them, unless the user
    # has chosen that length or their number.
    default = JobSettings(experiment.hparams_of(method, kind)).batch_size
    if size == default and method.any_envs and "envs_per_step" not in chosen:
        hparams["envs_per_step"] = min(n_train, max(1, round(wanted / (n_batches * size))))


def measure(algorithm: Any, splits: Sequence[Split], examples: float, hparams: Hparams) -> Budget:
    """From the built algorithm and its data, since a method may ignore any hyperparameter."""
    settings = JobSettings(hparams)
    backbone = next((m for m in algorithm.modules() if "backbone_name" in vars(m)), None)
    name = backbone.backbone_name if backbone is not None else "its own"
    if not getattr(algorithm, "trains", True):
        name = settings.backbone
    if backbone is not None and settings.weights != "pretrained" and not is_from_scratch(name):
        name += f" (weights: {settings.weights})"
    network = algorithm if backbone is None else backbone
    layers = batch_norms(network)
    return {
        "examples_per_step": round(examples, 1),
        "steps": settings.steps or 0,
        "backbone": name,
        "frozen_bn": not any(layer.training for layer in layers) if layers else None,
        "frozen_backbone": hasattr(network, "over_frozen_encoder")
        or not getattr(algorithm, "trains", True)
        or not any(p.requires_grad for p in network.parameters()),
        "augmentation": _is_augmented(splits[0]) or bool(settings.env_augmentation),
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
