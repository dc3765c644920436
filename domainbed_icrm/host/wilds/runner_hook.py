"""Recognises WILDS's `examples/` folder, and patches its modules as a script there imports them.

Their names, such as `configs` and `optimizer`, could be any project's. So only files in that
folder are touched, and only if the running script is in it.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError

#: A file of the folder -> what it must hold
MARKS = {
    "configs/supported.py": b"wilds.common.metrics",
    "configs/utils.py": b"def populate_defaults",
    "algorithms/initializer.py": b"def initialize_algorithm",
    "algorithms/single_model_algorithm.py": b"class SingleModelAlgorithm",
    "models/initializer.py": b"def initialize_model",
}
#: module -> "our module:function". It gets the module, and a function that runs the module's code.
PATCHES = {
    "configs.supported": "runner:add_names",
    "configs.utils": "runner:add_defaults",
    "algorithms.initializer": "runner:add_algorithms",
    "models.initializer": "runner:add_models",
    "optimizer": "compat:with_adamw",
    "wilds.common.utils": "compat:with_group_means",
    **{
        f"wilds.datasets.{name}_dataset": "compat:with_any_pandas"
        for name in ("amazon", "civilcomments", "fmow", "rxrx1")
    },
}


def unrecognised(folder: Path) -> list[str]:
    """The files of an `examples/` folder that are missing, or not as WILDS has them."""
    return [
        file
        for file, mark in MARKS.items()
        if not ((folder / file).is_file() and mark in (folder / file).read_bytes())
    ]


def attach() -> bool:
    """Called when `wilds` has been imported, which its scripts do before their own modules."""
    script = Path(sys.argv[0] if sys.argv else "")
    folder = script.resolve().parent
    if script.is_file() and not unrecognised(folder):
        sys.meta_path.insert(0, Finder(folder))
        return True
    return False


@contextmanager
def as_a_command() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


class Finder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in PATCHES else None
        if not (spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return None
        if name.startswith("wilds.") or Path(spec.origin).resolve().is_relative_to(self.folder):
            spec.loader = Loader(name, spec.origin)
            return spec
        return None


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        ran = []

        def run() -> None:
            ran.append(False)
            SourceFileLoader.exec_module(self, module)
            ran.append(True)

        home, _, function = PATCHES[self.name].partition(":")
        try:
            getattr(importlib.import_module(f"{__package__}.{home}"), function)(module, run)
        except Exception as error:
            if ran == [False]:  # The module's own fault.
                raise
            notices.warn(f"domainbed-icrm left {self.name} as it is: {error!r}")
            if not ran:
                run()
