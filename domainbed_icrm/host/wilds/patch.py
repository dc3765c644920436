"""Shows the plugins' datasets in `wilds`, and patches `examples/` as a script there imports it."""

import functools
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError

# WILDS's module names, such as `configs` and `optimizer`, could be any project's. So only files in
# its `examples/` folder are touched, and only if the running script is in it.
#: A file of the folder -> what it must hold
MARKS = {
    "configs/supported.py": b"wilds.common.metrics",
    "configs/utils.py": b"def populate_defaults",
    "algorithms/initializer.py": b"def initialize_algorithm",
    "algorithms/single_model_algorithm.py": b"class SingleModelAlgorithm",
    "models/initializer.py": b"def initialize_model",
}
#: module -> "our module:function". It is called with the module.
PATCHES = {
    "configs.supported": "runner:add_names",
    "configs.utils": "runner:populate_defaults",
    "algorithms.initializer": "runner:initialize_algorithm",
    "models.initializer": "runner:initialize_model",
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


@contextmanager
def as_a_command() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


class ExamplesFinder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        notices.print_from_now_on()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in PATCHES else None
        if not (spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return None
        if name.startswith("wilds.") or Path(spec.origin).resolve().is_relative_to(self.folder):
            spec.loader = ExamplesLoader(name, spec.origin)
            return spec
        return None


class ExamplesLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.name == "optimizer":  # It imports what its patch supplies.
            self._patch(module)
        super().exec_module(module)
        if self.name != "optimizer":
            self._patch(module)

    def _patch(self, module: ModuleType) -> None:
        try:
            pkgutil.resolve_name(f"{__package__}.{PATCHES[self.name]}")(module)
        except Exception as error:
            notices.warn(f"domainbed-icrm left {self.name} as it is: {error!r}")


def add_datasets(wilds: ModuleType) -> None:
    """Wrap `get_dataset` and extend `supported_datasets`. Plugins load when either is used."""
    if not {"supported_datasets", "get_dataset"} <= vars(wilds).keys():  # Another `wilds`.
        return
    own_names, own_get_dataset = list(wilds.supported_datasets), wilds.get_dataset
    script = Path(sys.argv[0] if sys.argv else "").resolve()
    # WILDS's scripts import `wilds` before their own modules.
    if in_runner := script.is_file() and not unrecognised(script.parent):
        sys.meta_path.insert(0, ExamplesFinder(script.parent))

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

        with as_a_command() if in_runner else nullcontext():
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
    from domainbed_icrm import registry

    taken = {name.lower() for name in own_names}
    names = (entry.name for _, entry in registry.owned_entries("dataset"))
    return {name.lower(): name for name in names if name.lower() not in taken}
