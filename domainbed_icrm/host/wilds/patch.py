"""Shows the plugins' datasets in `wilds`."""

import functools
import sys
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from domainbed_icrm.errors import UserError
from domainbed_icrm.host.wilds import runner_hook


def add_datasets(wilds: ModuleType) -> None:
    """Wrap `get_dataset` and extend `supported_datasets`. Plugins load when either is used."""
    if not {"supported_datasets", "get_dataset"} <= vars(wilds).keys():  # Another `wilds`.
        return
    own_names, own_get_dataset = list(wilds.supported_datasets), wilds.get_dataset
    in_runner = runner_hook.attach()

    @functools.wraps(own_get_dataset)
    def get_dataset(
        dataset: str, version: str | None = None, unlabeled: bool = False, **options: Any
    ) -> Any:
        name = None if dataset in own_names else _plugin_names(own_names).get(str(dataset).lower())
        if name is None:
            return own_get_dataset(dataset, version, unlabeled, **options)
        if unlabeled:
            raise UserError(f"{name} has no unlabeled data. Leave out unlabeled=True.")
        from domainbed_icrm.host.wilds.view import WildsView

        with runner_hook.as_a_command() if in_runner else nullcontext():
            return WildsView(name, version, **options)

    def on_first_use(attribute: str) -> list[str]:
        if attribute != "supported_datasets":
            raise AttributeError(f"module 'wilds' has no attribute {attribute!r}")
        try:
            added = list(_plugin_names(own_names))
        except UserError:  # wilds reads this list for its own names: no plugin may break those.
            added = []
        return vars(wilds).setdefault(attribute, own_names + added)

    vars(get_dataset)["own_names"] = own_names
    del vars(wilds)["supported_datasets"]
    vars(wilds).update(get_dataset=get_dataset, __getattr__=on_first_use)
    vars(sys.modules["wilds.get_dataset"]).update(get_dataset=get_dataset)


def added_dataset(name: str) -> str | None:
    """The catalogue's name for one that `wilds` has only from a plugin."""
    own = getattr(sys.modules["wilds"].get_dataset, "own_names", None)
    return None if own is None else _plugin_names(own).get(name)


def _plugin_names(own_names: list[str]) -> dict[str, str]:
    """Lower case, as is wilds' habit -> the catalogue's name."""
    from domainbed_icrm.catalogue import registry

    taken = {name.lower() for name in own_names}
    names = (entry.name for _, entry in registry.owned_entries("dataset"))
    return {name.lower(): name for name in names if name.lower() not in taken}
