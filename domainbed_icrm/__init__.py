"""ICRM, MAP and context-aware evaluation for DomainBed and WILDS.

The start-up hook imports this package, so everything here loads on first use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from domainbed_icrm.errors import UserError
from domainbed_icrm.version import __version__

if TYPE_CHECKING:
    from os import PathLike

    from domainbed_icrm.run.trained_model import TrainedModel

__all__ = [
    "UserError",
    "__version__",
    "default_hparams",
    "get_algorithm_class",
    "get_dataset_class",
    "load",
    "random_hparams",
]


def default_hparams(algorithm: str, dataset: str, **chosen: Any) -> dict[str, Any]:
    """The default hyperparameters; keywords, such as `preset="quick"`, act as `--hparams` does."""
    from domainbed_icrm.hparams import resolve

    return resolve(algorithm, dataset, chosen)


def random_hparams(algorithm: str, dataset: str, seed: int, **chosen: Any) -> dict[str, Any]:
    """One draw of the random search."""
    from domainbed_icrm.hparams import resolve

    return resolve(algorithm, dataset, chosen, seed)


def get_algorithm_class(name: str) -> Any:
    """A class built as `cls(input_shape, num_classes, num_domains, hparams)`."""
    from domainbed_icrm import registry

    return registry.algorithm(name).load()


def get_dataset_class(name: str) -> Any:
    """A class built as `cls(data_dir, test_envs, hparams)`."""
    from domainbed_icrm import registry

    return registry.dataset(name).load()


def load(
    job_dir: str | PathLike[str], checkpoint: str = "selected", device: str = "cpu"
) -> TrainedModel:
    """A job's "selected" or "last" checkpoint, in eval mode. No pickled code is executed."""
    from domainbed_icrm.run.trained_model import load_model

    return load_model(job_dir, checkpoint, device)
