"""`fit`: from a method and `Domains` to a trained model."""

from __future__ import annotations

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domainbed_icrm import notices, registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core.records import check_checkpoint_name
from domainbed_icrm.core.task import Classification
from domainbed_icrm.domains import Domains, Holdout
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.base import FittedAtOnce, Method, steps_by_its_loss
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry.backbones import register_module
from domainbed_icrm.runtime.devices import Resources
from domainbed_icrm.runtime.state import preserve_process
from domainbed_icrm.settings import BELOW_ONE, TRACKERS, Hparam
from domainbed_icrm.train.experiment import Experiment
from domainbed_icrm.train.loop import train_model
from domainbed_icrm.train.trainers import Group
from domainbed_icrm.train.training import Training


def fit(
    algorithm: str | type,
    data: Domains,
    *,
    seed: int = 0,
    trial_seed: int = 0,
    hparams_seed: int = 0,
    holdout_fraction: float = Holdout.fraction,
    checkpoint: str = "selected",
    device: str | torch.device = "auto",
    workers: int | None = None,
    output_dir: str | PathLike[str] | None = None,
    progress: bool | None = None,
    **hparams: Any,
) -> TrainedModel:
    """Train, and give the checkpoint that was best on validation data, or the "last".

    `algorithm` is a name or a class. Other keywords are hyperparameters, and `backbone` may be a
    torch module. It writes nothing unless given `output_dir`, which is then a job's folder: the
    same call resumes it, and `results` reads it.
    """
    check_checkpoint_name(checkpoint)
    resources = Resources(str(device), progress=progress, **as_plain({"workers": workers}))
    given: dict[str, Any] = {} if isinstance(algorithm, str) else {"algorithm": algorithm}
    with preserve_process(resources.device, progress) as place, torch.enable_grad():
        if not isinstance(backbone := hparams.get("backbone", ""), str | PathLike):
            given["backbone"], hparams["backbone"] = backbone, register_module(backbone)
        source = _trainable(data).source
        numbers = checked_seeds(seed=seed, trial_seed=trial_seed, hparams_seed=hparams_seed)
        numbers |= as_plain({"holdout_fraction": holdout_fraction})
        Hparam(0, rule=BELOW_ONE).check("holdout_fraction", numbers["holdout_fraction"])
        chosen = source.options | as_plain(hparams)
        experiment = Experiment(_method(algorithm), source, chosen, **numbers)
        if output_dir is not None:
            from domainbed_icrm.jobs.job import fit_in_folder
            from domainbed_icrm.saving import load

            data.check_has_tests()
            fit_in_folder(experiment, Path(output_dir).expanduser(), resources)
            return load(output_dir, checkpoint, str(place), **given)
        for tracker in filter(hparams.get, TRACKERS):
            raise UserError(f"{tracker} writes into a job's folder: give output_dir.")
        if holdout_fraction == Holdout.fraction and _holdout_is_idle(experiment, data):
            experiment = replace(experiment, chosen=experiment.chosen | {"train_holdout": False})
        training = Training(experiment, place, Group(alone=True), resources.workers_for(place))
        return train_model(training, checkpoint, progress)


def _holdout_is_idle(experiment: Experiment, data: Domains) -> bool:
    """True if rows would be held out by default, and would choose nothing."""
    entry = experiment.method
    values = hyperparameters.values(entry, data.source, experiment.chosen)
    if values.get("train_holdout", False) is not None:
        return False
    if issubclass(entry.load(), FittedAtOnce):
        return True
    adapter = registry.plugin_entry("adapter", entry.name)
    searches = adapter is not None and bool(adapter.load().grid)
    # With too few domains to hold some out, early stopping needs held-out rows.
    n_domains = len(data.indices("train"))
    has_spare_domains = n_domains > (1 if entry.name == BASELINE or not entry.from_host else 2)
    return bool(values.get("select_last")) and has_spare_domains and not searches


def _method(algorithm: Any) -> AlgorithmEntry:
    if isinstance(algorithm, str):
        return registry.algorithm(algorithm)
    if not (isinstance(algorithm, type) and issubclass(algorithm, torch.nn.Module)):
        raise UserError(
            f"algorithm must be a name or a class, such as a subclass of Method, not {algorithm!r}."
        )
    # A Method has these two by inheritance, but they are only placeholders.
    needed = ("update", "predict")
    if issubclass(algorithm, Method):
        needed = ("loss" if steps_by_its_loss(algorithm) else "update", "answer")
    for name in needed:
        if getattr(algorithm, name, None) in (None, Method.loss, Method.answer):
            raise UserError(f"{algorithm.__name__} must define `{name}`.")
    return registry.algorithm_of_class(algorithm)


def _trainable(given: object) -> Domains:
    if "train" not in (data := as_domains(given)).roles:
        if data.dataset.untrainable and not data.dataset.is_users:
            raise UserError(data.dataset.untrainable)
        raise UserError("data has no training domain: its split, or test and val, take them all.")
    if isinstance(data.task, Classification) and data.task.n_outputs < 2:
        raise UserError(f"y has only the class {data.task.class_names[0]!r}; it takes two.")
    if not data.dataset.fixed_split and not data.source.test_envs:
        first = data.dataset.ENVIRONMENTS[0]
        notices.warn(f"The test domain is the first, {first!r}; test= names another.")
    return data


def checked_seeds(**given: Any) -> dict[str, Any]:
    for name, seed in (seeds := as_plain(given)).items():
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise UserError(f"{name} must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    return seeds


def as_domains(data: object) -> Domains:
    if not isinstance(data, Domains):
        raise UserError(
            f"data must be Domains, such as Domains.from_arrays(x, y, domain), "
            f"not {type(data).__name__}."
        )
    return data


def as_plain(values: dict[str, Any]) -> dict[str, Any]:
    """As JSON would give them, so that NumPy's numbers, tuples and paths serve too."""

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | torch.Tensor):
            return value.tolist()
        if isinstance(value, list | tuple | range):
            return [convert(name, item) for item in value]
        if isinstance(value, dict):
            return {key: convert(name, item) for key, item in value.items()}
        if not isinstance(value, int | float | str | PathLike | None):
            raise UserError(
                f"{name} must be a number, a text or a list, not {type(value).__name__}."
            )
        return str(value) if isinstance(value, PathLike) else value

    return {name: convert(name, value) for name, value in values.items()}
