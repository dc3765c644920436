"""The plugins' methods, datasets and backbones in WILDS's `run_expt.py`.

With none of their names in a command, each function here only calls WILDS's own.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.registry import PREFIX
from domainbed_icrm.host.wilds.patch import added_dataset
from domainbed_icrm.host.wilds.runner_hook import as_a_command
from domainbed_icrm.torch_versions import HAS_SAFE_GLOBALS
from domainbed_icrm.train.unpickling import numpy_scalars

Run = Callable[[], None]
_added: set[str] = set()


class Models(list[str]):
    """`--model icrm:NAME` is a backbone of ours."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or str(name).startswith(PREFIX)


def add_names(module: ModuleType, run: Run) -> None:
    run()
    names = (e.name for _, e in registry.owned_entries("algorithm") if not e.stand_in)
    _added.update(name for name in names if name not in module.algorithms)
    _added.difference_update(entry.name for _, entry in registry.owned_entries("adapter"))
    module.algorithms.extend(sorted(_added))
    vars(module)["models"] = Models(module.models)


def add_defaults(module: ModuleType, run: Run) -> None:
    run()
    original = module.populate_defaults

    @functools.wraps(original)
    def populate_defaults(config: Any) -> Any:
        dataset = (
            None if config.dataset in module.dataset_defaults else added_dataset(config.dataset)
        )
        if not (dataset or config.algorithm in _added or _is_ours(config.model)):
            return original(config)
        from domainbed_icrm.host.wilds.config import populate

        with as_a_command():
            return populate(config, module, original, dataset, config.algorithm in _added)

    vars(module)["populate_defaults"] = populate_defaults


def add_algorithms(module: ModuleType, run: Run) -> None:
    run()
    original = module.initialize_algorithm
    if HAS_SAFE_GLOBALS:  # A checkpoint holds its score, which on Amazon is NumPy's.
        torch.serialization.add_safe_globals(numpy_scalars())

    @functools.wraps(original)
    def initialize_algorithm(
        config: Any, datasets: Any, train_grouper: Any, *more: Any, **named: Any
    ) -> Any:
        if not hasattr(config, "icrm_hparams"):
            return original(config, datasets, train_grouper, *more, **named)
        with as_a_command():
            config.icrm_example = datasets["train"]["dataset"][0][0]
            if config.algorithm not in _added:
                return original(config, datasets, train_grouper, *more, **named)
            from domainbed_icrm.host.wilds.in_context import InContext

            return InContext(config, datasets, train_grouper)

    vars(module)["initialize_algorithm"] = initialize_algorithm


def add_models(module: ModuleType, run: Run) -> None:
    run()
    original = module.initialize_model

    @functools.wraps(original)
    def initialize_model(config: Any, d_out: int, is_featurizer: bool = False) -> Any:
        if not _is_ours(config.model):
            return original(config, d_out, is_featurizer)
        from domainbed_icrm.networks.backbone import build_backbone

        featurizer = build_backbone(tuple(config.icrm_example.shape), config.icrm_hparams)
        parts = (featurizer, nn.Linear(featurizer.n_outputs, d_out))
        whole = nn.Sequential(*parts)
        for network in (*parts, whole):
            vars(network)["needs_y"] = False
        vars(featurizer)["d_out"], vars(whole)["d_out"] = featurizer.n_outputs, d_out
        return parts if is_featurizer else whole

    vars(module)["initialize_model"] = initialize_model


def _is_ours(model: str | None) -> bool:
    return bool(model and model.startswith(PREFIX))
