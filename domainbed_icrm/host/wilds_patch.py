"""Shows the plugins' datasets in `wilds`."""

from types import ModuleType


def add_datasets(wilds: ModuleType) -> None:
    pass
