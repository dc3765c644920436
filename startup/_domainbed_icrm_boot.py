"""Runs at every start of Python, so it imports nothing until DomainBed or wilds is asked for."""

import os
import sys

WATCHED = frozenset(
    {
        "domainbed",
        "domainbed.algorithms",
        "domainbed.command_launchers",
        "domainbed.datasets",
        "domainbed.hparams_registry",
        "domainbed.networks",
        "domainbed.scripts",
        "domainbed.scripts.collect_results",
        "domainbed.scripts.sweep",
        "domainbed.scripts.train",
        "wilds",
    }
)


class Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in WATCHED:
            return None
        try:
            from domainbed_icrm.startup import find_spec
        except ModuleNotFoundError:  # An editable install whose clone has moved.
            return None
        return find_spec(name, path, self)


def is_active() -> bool:
    return any(isinstance(finder, Finder) for finder in sys.meta_path)


def install() -> None:
    # A .pth line can run twice.
    if os.environ.get("DOMAINBED_ICRM") != "0" and not is_active():
        sys.meta_path.insert(0, Finder())  # type: ignore[arg-type]
