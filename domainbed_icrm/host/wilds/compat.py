"""Lets `wilds` 2.0.0 run with pandas 3 and without `torch_scatter`.

Each repair lasts for one call, so other users of wilds in the process see it unchanged.
"""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_icrm.host.wilds.offline import skip_version_check


def import_wilds(module: str) -> Any:
    skip_version_check()
    # Importing its FMoW lifts Pillow's limit on the size of an image, for everyone.
    with patch.object(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS):
        return importlib.import_module(f"wilds.{module}")


def open_dataset(wilds_class: type, root: str) -> Any:
    """`wilds_class(root_dir=root)`."""

    class WritableSplits(wilds_class):
        def __setattr__(self, name: str, value: Any) -> None:
            # RxRx1 writes into an array that pandas 3 hands out read-only.
            super().__setattr__(name, np.array(value) if name == "_split_array" else value)

    with any_pandas():
        return WritableSplits(root_dir=root)


@contextmanager
def any_pandas() -> Iterator[None]:
    """Some of FMoW's time stamps have fractions of a second and some have none."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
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
