"""The hooks through which plugins, the built-in ones too, add things.

A plugin is a module named in the entry-point group `domainbed`. It is imported by every command,
so it should import nothing heavy: entries name their class as "package.module:Class".
"""

# ruff: noqa: F403, F405
# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pluggy

from domainbed_icrm.entries import *  # A plugin imports its entries from here.
from domainbed_icrm.settings import Hparam as Hparam
from domainbed_icrm.settings import Hparams as Hparams
from domainbed_icrm.settings import Rule as Rule

GROUP = "domainbed"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def domainbed_algorithms() -> Iterable[AlgorithmEntry]:
    """Add algorithms."""


@hookspec
def domainbed_adapters() -> Iterable[AdapterEntry]:
    """Add test-time methods."""


@hookspec
def domainbed_wrappers() -> Iterable[WrapperEntry]:
    """Add patterns of names such as `<Base>_MAP`."""


@hookspec(firstresult=True)
def domainbed_derived_algorithm(name: str) -> AlgorithmEntry | None:
    """Build an entry for a name that follows any other pattern."""


@hookspec
def domainbed_datasets() -> Iterable[DatasetEntry]:
    """Add datasets."""


@hookspec
def domainbed_backbones() -> Iterable[BackboneEntry]:
    """Add values of the `backbone` hyperparameter."""


@hookspec
def domainbed_feeds() -> Iterable[FeedEntry]:
    """Add ways to draw training batches."""


@hookspec
def domainbed_transforms() -> Iterable[TransformEntry]:
    """Add values of `env_transforms`."""


@hookspec
def domainbed_trainers() -> Iterable[TrainerEntry]:
    """Add ways to take a training step."""


@hookspec
def domainbed_scenarios() -> Iterable[ScenarioEntry]:
    """Add values of `--scenario`."""


@hookspec
def domainbed_metrics() -> Iterable[MetricEntry]:
    """Add metrics, which every record then holds for its test environments."""


@hookspec
def domainbed_launchers() -> Iterable[LauncherEntry]:
    """Add values of `--command_launcher`."""


@hookspec
def domainbed_hparams(algorithm: str, dataset: str, preset: str) -> Mapping[str, Hparam] | None:
    """Add hyperparameters, or replace the defaults of any algorithm or dataset."""


@hookspec
def domainbed_check_hparams(algorithm: str, dataset: str, hparams: Hparams) -> None:
    """Raise `UserError` if the values do not fit together. Runs before any job is made."""


@hookspec
def domainbed_unused_hparams(
    algorithm: str, dataset: str, hparams: Hparams
) -> Mapping[str, str] | None:
    """Hyperparameters that other values leave without effect, each with the reason."""


@hookspec
def domainbed_checkpoint(job_dir: Path, record: Mapping[str, Any], algorithm: Any) -> None:
    """Called after each checkpoint's record is written. Must not change the algorithm."""
