"""WILDS' image classification datasets as environments, under their official splits."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.file_dataset import FileDataset, Listing, Members
from domainbed_icrm.data.layout import missing_data
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.data.scan import Scan
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import write_error, write_text
from domainbed_icrm.host.wilds.compat import import_wilds, open_dataset, without_torch_scatter
from domainbed_icrm.records import Role
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.prepare.archives import GB, Archive
from domainbed_icrm.sources.prepare.recipe import Recipe

#: wilds names its out-of-distribution splits as we name roles.
ROLES: tuple[Role, ...] = ("train", "val", "test")


class WildsEnvironments(FileDataset):
    """wilds decides the splits and computes the scores; the index spares a job the rest of it."""

    CHECKPOINT_FREQ = 500
    #: wilds' name of the dataset, its class, and the version that it reads.
    NAME: ClassVar[str]
    CLASS: ClassVar[str]
    VERSION: ClassVar[str]
    #: The metadata field whose values are the environments.
    DOMAIN: ClassVar[str]
    METRICS: ClassVar[tuple[str, ...]] = ("acc_avg", "acc_wg")
    TABLES: ClassVar[tuple[str, ...]] = ("metadata.csv",)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        self.data_dir = data_folder(root, type(self).__name__).absolute()
        for file in self._required_files():
            if not (self.data_dir / self._folder() / file).is_file():
                raise missing_data(type(self).__name__, self.data_dir, f"{self._folder()}/{file}")
        super().__init__(self.data_dir / self._folder(), self._list, Pipeline.of(hparams))

    @classmethod
    def recipe(cls) -> Recipe:
        versions = getattr(cls._module(), cls.CLASS)._versions_dict
        address, folder = versions[cls.VERSION]["download_url"], cls._folder()
        holds = cls._required_files()
        return Recipe((Archive(f"{folder}.tar.gz", address, (folder,), holds, limit=200 * GB),))

    def official_metrics(self, predictions: Mapping[int, np.ndarray]) -> dict[str, float]:
        rows, predicted = self._in_wilds_order("test", predictions)
        wilds = self._wilds
        with without_torch_scatter():
            scores, _ = wilds.eval(
                torch.from_numpy(predicted), wilds.y_array[rows], wilds.metadata_array[rows]
            )
        return {name: float(scores[name]) for name in self.METRICS}

    def export_predictions(
        self, folder: Path, trial_seed: int, predictions: Mapping[int, np.ndarray]
    ) -> list[Path]:
        folder = folder / self.NAME
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(folder, error) from error
        paths = []
        for role in ROLES[1:]:
            _, predicted = self._in_wilds_order(role, predictions)
            paths.append(folder / f"{self.NAME}_split:{role}_seed:{trial_seed}_epoch:best_pred.csv")
            write_text(paths[-1], "".join(f"{label}\n" for label in predicted))
        return paths

    def _image_paths(self) -> Sequence[str]:
        """Of each of wilds' examples, relative to the dataset's folder."""
        return list(self._wilds._input_array)

    def _class_names(self) -> Sequence[str]:
        return [str(label) for label in range(self._wilds.n_classes)]

    @classmethod
    def _folder(cls) -> str:
        return f"{cls.NAME}_v{cls.VERSION}"

    @classmethod
    def _required_files(cls) -> tuple[str, ...]:
        return (*cls.TABLES, f"RELEASE_v{cls.VERSION}.txt")

    @classmethod
    def _module(cls) -> Any:
        return import_wilds(f"datasets.{cls.NAME}_dataset")

    @cached_property
    def _wilds(self) -> Any:
        module = self._module()
        try:
            return open_dataset(getattr(module, self.CLASS), str(self.data_dir))
        except Exception as error:  # wilds checks its tables with bare assertions, or not at all.
            raise UserError(
                f"wilds cannot read {' and '.join(self.TABLES)} in {self.data_dir / self._folder()}"
                f": {error!r}. Restore the published files."
            ) from error

    @cached_property
    def _rows(self) -> dict[tuple[Role | None, str], np.ndarray]:
        """For each environment, in order, wilds' indices of its examples."""
        wilds = self._wilds
        domains = wilds.metadata_array[:, wilds.metadata_fields.index(self.DOMAIN)].numpy()
        names = (wilds.metadata_map or {}).get(self.DOMAIN)
        rows: dict[tuple[Role | None, str], np.ndarray] = {}
        for role in ROLES:
            in_split = np.asarray(wilds.split_array) == wilds.split_dict[role]
            if not in_split.any():
                raise UserError(
                    f"{self.data_dir / self._folder() / self.TABLES[0]} has no example in the "
                    f"official {role} split. Restore the published file."
                )
            for domain in np.unique(domains[in_split]).tolist():
                name = f"{self.DOMAIN}_{names[domain] if names else domain}"
                rows[role, name] = np.flatnonzero(in_split & (domains == domain))
        return rows

    def _list(self, scan: Scan) -> Listing:
        for table in self.TABLES:
            scan.watch(table)
        paths, labels = self._image_paths(), self._wilds.y_array.tolist()
        members: Members = {
            key: [(paths[row], labels[row]) for row in rows.tolist()]
            for key, rows in self._rows.items()
        }
        return Listing(members, self._class_names())

    def _in_wilds_order(
        self, role: Role, predictions: Mapping[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """wilds' indices of a whole split, ascending, and the class predicted for each."""
        rows, predicted = [], []
        for index, env in enumerate(self.datasets):
            if env.role == role:
                rows.append(self._rows[role, env.name])
                predicted.append(np.asarray(predictions[index], np.int64))
                if predicted[-1].shape != rows[-1].shape:
                    raise ValueError(f"{env.name} needs one prediction for each of its examples.")
        order = np.argsort(np.concatenate(rows))
        return np.concatenate(rows)[order], np.concatenate(predicted)[order]


class Camelyon17(WildsEnvironments):
    NAME, CLASS, VERSION, DOMAIN = "camelyon17", "Camelyon17Dataset", "1.0", "hospital"
    ENVIRONMENTS = tuple(f"hospital_{number}" for number in (0, 3, 4, 1, 2))

    def _class_names(self) -> Sequence[str]:
        return ("normal", "tumor")


class IWildCam(WildsEnvironments):
    NAME, CLASS, VERSION, DOMAIN = "iwildcam", "IWildCamDataset", "2.0", "location"
    METRICS = ("acc_avg", "recall-macro_all", "F1-macro_all")

    def _image_paths(self) -> Sequence[str]:
        return [f"train/{name}" for name in self._wilds._input_array]


class FMoW(WildsEnvironments):
    NAME, CLASS, VERSION, DOMAIN = "fmow", "FMoWDataset", "1.1", "year"
    METRICS = ("acc_avg", "acc_worst_year", "acc_worst_region")
    TABLES = ("rgb_metadata.csv", "country_code_mapping.csv")

    def _image_paths(self) -> Sequence[str]:
        return [f"images/rgb_img_{number}.png" for number in self._wilds.full_idxs]

    def _class_names(self) -> Sequence[str]:
        return list(self._wilds.category_to_idx)


class RxRx1(WildsEnvironments):
    NAME, CLASS, VERSION, DOMAIN = "rxrx1", "RxRx1Dataset", "1.0", "experiment"
