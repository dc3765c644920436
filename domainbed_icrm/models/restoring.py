"""A trained model, from what its file holds."""

from typing import Any

import numpy as np

from domainbed_icrm import registry
from domainbed_icrm.core import records
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.registry import HOSTS, contested, for_plugins
from domainbed_icrm.registry.backbones import MODULE, register_module
from domainbed_icrm.registry.hparams import plugin_specs, with_defaults
from domainbed_icrm.runtime.state import load_weights, preserve_state
from domainbed_icrm.settings import Hparams
from domainbed_icrm.storage import migrate, model_file


def restore_model(
    saved: dict[str, Any],
    overrides: Hparams | None = None,
    algorithm: type | None = None,
    backbone: Any = None,
) -> TrainedModel:
    """From what a model file holds. `overrides` change settings that act at test time.

    No file holds code, so `algorithm` and `backbone` are those that `fit` was given as objects.
    """
    entry = _trained_by(saved, algorithm)
    stored = migrate.hparams(entry, _stored_hparams(saved)) | (overrides or {})
    hparams = with_defaults(entry, saved["args"]["dataset"], stored)
    hparams["backbone"] = _with_module(hparams["backbone"], backbone)
    info = model_file.info_of(saved, hparams)
    # The saved weights replace pretrained ones, so fetch none; the host gives no such choice.
    blank = {} if hparams["backbone"] == "host" else {"weights": "none"}
    with preserve_state():
        built = entry.load()(info.input_shape, info.task.n_outputs, info.n_domains, hparams | blank)
    load_weights(built, saved["model_dict"])
    return TrainedModel(built, info, saved.get("history", ()))


def _stored_hparams(saved: dict[str, Any]) -> Hparams:
    # The host's draws may be numpy's numbers.
    values = saved["model_hparams"].items()
    stored = {k: v.item() if isinstance(v, np.generic) else v for k, v in values}
    if records.KEY not in saved:  # The checkout's own job: every name in it is the checkout's.
        theirs = contested(stored.keys() & plugin_specs())
        stored = {HOSTS * (key in theirs) + key: value for key, value in stored.items()}
        stored["backbone"] = "host"
    return for_plugins(stored)


def _with_module(name: str, module: Any) -> str:
    if not name.startswith(MODULE):
        if module is not None:
            raise UserError(f"This model's backbone is {name}, so leave out backbone.")
        return name
    if module is None:
        raise UserError(
            f"This model's backbone is a {name.removeprefix(MODULE).partition('-')[0]} of your "
            "own. Load it in Python, with `icrm.load(path, backbone=a_module_like_it)`."
        )
    return register_module(module, name)


def _trained_by(saved: dict[str, Any], given: type | None) -> AlgorithmEntry:
    name = saved["args"]["algorithm"]
    own = name.rpartition(".")[2]
    if given is not None and getattr(given, "__name__", None) != registry.unmarked(own):
        raise UserError(f"This model was trained by {own}, not by {given!r}.")
    if not saved.get(records.KEY, {}).get("unregistered"):
        return registry.algorithm(_name_here(saved))
    if given is None:
        raise UserError(
            f"This model was trained by a class of your own. Load it in Python, with "
            f"`icrm.load(path, algorithm={own})`."
        )
    return registry.algorithm_of_class(given)


def _name_here(saved: dict[str, Any]) -> str:
    """Here the name may mean a fork's method, or ours, where in training it meant the other."""
    name: str = saved["args"]["algorithm"]
    wrapper = registry.wrapper_of(name)
    inner = name.removesuffix(wrapper.suffix) if wrapper else name
    own = [e for owner, e in registry.owned_entries("algorithm") if owner == registry.DISTRIBUTION]
    if inner not in [entry.name for entry in own if not entry.stand_in]:
        return name
    if records.KEY in saved and saved[records.KEY].get("built_in", True):
        return registry.algorithm(registry.built_in(name)).name
    if registry.is_built_in("algorithm", inner):
        raise UserError(f"This model's {name} is a fork's or a plugin's own. Load it beside that.")
    return name
