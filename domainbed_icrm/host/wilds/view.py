"""A plugin's dataset as a `WILDSDataset`, which is what `wilds.get_dataset` returns for it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core.task import Regression
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.environment import official_parts
from domainbed_icrm.data.features import for_backbone
from domainbed_icrm.data.pictures import PictureEnvironment
from domainbed_icrm.data.texts import TextEnvironment
from domainbed_icrm.data.torch_dataset import adopt
from domainbed_icrm.errors import UserError
from domainbed_icrm.host.wilds.compat import import_wilds, without_torch_scatter
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.sources.recipe import PrepareOptions, prepare, recipe_of

WILDSDataset: Any = import_wilds("datasets.wilds_dataset").WILDSDataset

VERSION = "1.0"
#: As the data has them; with grey pictures in RGB; or preprocessed, as our own jobs get them.
INPUTS = ("raw", "rgb", "tensors")
#: wilds needs a validation split. Where there is none, this share of the training data makes one.
HOLDOUT_FRACTION = 0.2


class WildsView(WILDSDataset):
    """The metadata fields are `environment` and `y`. Examples follow the environments' order."""

    def __init__(
        self,
        name: str,
        version: str | None = None,
        root_dir: str | Path = "data",
        download: bool = False,
        split_scheme: str = "official",
        test_envs: Sequence[int] | int = (),
        hparams: Mapping[str, Any] | None = None,
        inputs: str = "raw",
        **options: Any,
    ) -> None:
        """Other keywords are hyperparameters too."""
        if inputs not in INPUTS:
            raise UserError(f"inputs must be one of {', '.join(INPUTS)}, not {inputs!r}.")
        self.inputs, test_envs = inputs, [test_envs] if isinstance(test_envs, int) else test_envs
        if str(version or VERSION) != VERSION or split_scheme != "official":
            raise UserError(f"{name} has only version {VERSION} and the split scheme 'official'.")
        entry, root = registry.dataset(name), Path(root_dir).expanduser()
        dataset_class = entry.load()
        if download:
            prepare(name, recipe_of(dataset_class), PrepareOptions(root))
        values = hyperparameters.resolve(BASELINE, name, {**(hparams or {}), **options})
        self.source = adopt(dataset_class(str(root), list(test_envs), values), from_host=False)
        if inputs == "tensors":
            self.source = for_backbone(self.source, values)
        sizes = [len(env) for env in self.source.datasets]
        self._starts = np.cumsum([0, *sizes])

        self._dataset_name = name.lower()
        self._version = VERSION
        self._versions_dict = {VERSION: {"download_url": None, "compressed_size": None}}
        self._data_dir = str(root if root.exists() else Path.cwd())
        self._split_scheme = split_scheme
        self._split_array = _splits(self.source, test_envs)
        self._y_array = torch.from_numpy(np.concatenate([e.labels for e in self.source.datasets]))
        self._y_size, self._regresses = 1, isinstance(self.source.task, Regression)
        self._n_classes = None if self._regresses else self.source.num_classes
        if len(shape := self.source.input_shape) == 3:
            self._original_resolution = shape[1:]
        environments = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        self._metadata_fields = ["environment", "y"]
        self._metadata_array = torch.stack([environments, self._y_array], dim=1)
        self._metadata_map = {"environment": _names(self.source), "y": self.source.class_names}
        if self._regresses:  # As wilds' own PovertyMap has them.
            self._y_array = self._y_array[:, None]
            del self._metadata_map["y"]
        self._eval_grouper = import_wilds("common.grouper").CombinatorialGrouper(
            self, ["environment"]
        )
        super().__init__(root_dir, download, split_scheme)

    def get_input(self, idx: int) -> Image.Image | Tensor | str:
        """A picture or a text, as wilds' transforms expect; a tensor where the data is neither."""
        idx = range(len(self))[int(idx)]
        number = int(np.searchsorted(self._starts, idx, side="right")) - 1
        env, index = self.source[number], idx - int(self._starts[number])
        if self.inputs == "tensors":
            trains = self._split_array[idx] == self.split_dict["train"]
            return env.load(
                np.array([index]), torch.randint(2**31, (1,)).numpy() if trains else None
            )[0]
        if isinstance(env, TextEnvironment):
            return env.texts[index]
        if isinstance(env, PictureEnvironment):
            return env.picture(index)
        x = env[index][0]
        preprocessing = self.source.preprocessing
        if preprocessing and preprocessing.channels == 1:
            grey = x[0] * preprocessing.std[0] + preprocessing.mean[0]
            picture = Image.fromarray(grey.mul(255).round().byte().numpy())
            return picture.convert("RGB") if self.inputs == "rgb" else picture
        return x

    def eval(
        self,
        y_pred: Tensor,
        y_true: Tensor,
        metadata: Tensor,
        prediction_fn: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[dict[str, float], str]:
        """Overall (`acc_avg`), in each environment and in the worst (`acc_wg`); or so `mse_`."""
        metrics = import_wilds("common.metrics.all_metrics")
        metric = metrics.MSE() if self._regresses else metrics.Accuracy(prediction_fn=prediction_fn)
        with without_torch_scatter():
            return self.standard_group_eval(metric, self._eval_grouper, y_pred, y_true, metadata)


def _names(dataset: EnvironmentDataset) -> list[str]:
    """wilds keys its results by name, so a name that several roles share gains its role."""
    names = list(dataset.ENVIRONMENTS)
    if len(set(names)) == len(names):
        return names
    return [f"{env.role}/{env.name}" for env in dataset.datasets]


def _splits(dataset: EnvironmentDataset, test_envs: Sequence[int]) -> np.ndarray:
    if dataset.fixed_split and test_envs:
        raise UserError("This dataset names its own test environments. Leave out test_envs.")
    if not dataset.fixed_split and not set() < set(test_envs) < set(range(len(dataset))):
        raise UserError(
            f"Choose some, not all, of the environments {list(dataset.ENVIRONMENTS)} for testing, "
            "by index: for example test_envs=[0]."
        )
    codes = WILDSDataset.DEFAULT_SPLITS
    roles = [
        e.role or ("test" if i in test_envs else "train") for i, e in enumerate(dataset.datasets)
    ]
    parts = []
    for number, (env, role) in enumerate(zip(dataset.datasets, roles, strict=True)):
        kept, held_out = official_parts(env, role == "train")
        if role == "train" and "val" not in roles and held_out is None:
            held_out, _ = kept.divide(int(len(kept) * HOLDOUT_FRACTION), number, "out")
        parts.append(np.full(len(env), -1))
        parts[-1][kept.indices] = codes[role]
        if held_out is not None and "val" not in roles:
            parts[-1][held_out.indices] = codes["val"]
    return np.concatenate(parts)
