"""Lets `wilds` 2.0.0 run with pandas 3 and transformers 5, and without `torch_scatter`.

Outside WILDS's own scripts each repair lasts for one call, so other users of wilds in the process
see it unchanged.
"""

import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas
import torch
from PIL import Image
from torch import Tensor

from domainbed_icrm.host.wilds import skip_version_check


def import_wilds(module: str) -> Any:
    skip_version_check()
    # Importing its FMoW lifts Pillow's limit on the size of an image, for everyone.
    with patch.object(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS):
        return importlib.import_module(f"wilds.{module}")


@contextmanager
def opening(wilds_class: type) -> Iterator[None]:
    def set_writable(self: object, name: str, value: Any) -> None:
        # RxRx1 writes into an array that pandas 3 hands out read-only.
        object.__setattr__(self, name, np.array(value) if name == "_split_array" else value)

    with any_pandas(), patch.object(wilds_class, "__setattr__", set_writable):
        yield


@contextmanager
def any_pandas() -> Iterator[None]:
    """Some of FMoW's time stamps have fractions of a second and some have none."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        warnings.filterwarnings("ignore", "The 'future.infer_string' option is deprecated")
        if pandas.__version__.startswith("3."):  # CivilComments writes numbers among texts.
            stack.enter_context(pandas.option_context("future.infer_string", False))
        module = sys.modules.get("wilds.datasets.fmow_dataset")
        pd = getattr(module, "pd", None)
        if pd and not pd.__version__.startswith("1."):  # pandas 1 allows that unasked.
            lenient = vars(pd) | {"to_datetime": partial(pd.to_datetime, format="ISO8601")}
            stack.enter_context(patch.object(module, "pd", SimpleNamespace(**lenient)))
        yield


@contextmanager
def without_torch_scatter() -> Iterator[None]:
    with patch.object(import_wilds("common.metrics.metric"), "avg_over_groups", _group_means):
        yield


def _group_means(values: Tensor, groups: Tensor, n_groups: int) -> tuple[Tensor, Tensor]:
    """The mean and the count of each group; 0 for an empty one."""
    counts = torch.bincount(groups, minlength=n_groups).float()
    sums = values.new_zeros(n_groups).index_add_(0, groups, values)
    return sums / counts.clamp(min=1), counts


def with_any_pandas(module: ModuleType) -> None:
    for _, kind in inspect.getmembers(module, inspect.isclass):
        if kind.__module__ == module.__name__:
            kind.__init__ = opening(kind)(kind.__init__)  # type: ignore[method-assign]


def with_group_means(module: ModuleType) -> None:
    if importlib.util.find_spec("torch_scatter") is None:
        vars(module)["avg_over_groups"] = _group_means


def with_adamw(module: ModuleType) -> None:
    """Where transformers no longer has one, torch's serves, with the defaults that it had."""
    if not hasattr(importlib.import_module("transformers"), "AdamW"):
        adamw = partial(torch.optim.AdamW, eps=1e-6, weight_decay=0.0)
        vars(sys.modules["transformers"])["AdamW"] = adamw
