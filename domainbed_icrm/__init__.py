"""In-context learning, test-time adaptation and context-aware evaluation for DomainBed and WILDS.

The start-up hook imports this package, so everything here loads on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from domainbed_icrm.errors import UserError
from domainbed_icrm.notices import Caveat, IcrmWarning

if TYPE_CHECKING:
    from domainbed_icrm.api import adapt, evaluate, results, zero_shot
    from domainbed_icrm.comparison.running import compare
    from domainbed_icrm.domains import Domains
    from domainbed_icrm.estimator import ContextClassifier, ContextRegressor
    from domainbed_icrm.fitting import fit
    from domainbed_icrm.models.exporting import export
    from domainbed_icrm.saving import load, save
else:
    # Python binds a subpackage's name at its first import only, so this frees it for the function.
    importlib.import_module("domainbed_icrm.adapt")
    del globals()["adapt"]

__version__ = "0.4.0"
__all__ = [
    "Caveat",
    "ContextClassifier",
    "ContextRegressor",
    "Domains",
    "IcrmWarning",
    "UserError",
    "__version__",
    "adapt",
    "compare",
    "default_hparams",
    "evaluate",
    "export",
    "fit",
    "get_algorithm_class",
    "get_dataset_class",
    "load",
    "random_hparams",
    "results",
    "save",
    "zero_shot",
]
#: The module of each name that is not in `api`.
_HOMES = {
    "ContextClassifier": "estimator",
    "ContextRegressor": "estimator",
    "Domains": "domains",
    "compare": "comparison.running",
    "export": "models.exporting",
    "fit": "fitting",
    "load": "saving",
    "save": "saving",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__


def default_hparams(algorithm: str, dataset: str, **chosen: Any) -> dict[str, Any]:
    """The default hyperparameters; keywords, such as `preset="quick"`, act as `--hparams` does."""
    from domainbed_icrm.registry.hparams import resolve

    return resolve(algorithm, dataset, chosen)


def random_hparams(algorithm: str, dataset: str, seed: int, **chosen: Any) -> dict[str, Any]:
    """One draw of the random search."""
    from domainbed_icrm.registry.hparams import resolve

    return resolve(algorithm, dataset, chosen, seed)


def get_algorithm_class(name: str) -> Any:
    """A class built as `cls(input_shape, num_classes, num_domains, hparams)`."""
    from domainbed_icrm import registry

    return registry.algorithm(name).load()


def get_dataset_class(name: str) -> Any:
    """A class built as `cls(data_dir, test_envs, hparams)`."""
    from domainbed_icrm import registry

    return registry.dataset(name).load()
