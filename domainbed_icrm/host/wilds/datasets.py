"""WILDS' datasets as environments, under their official splits."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.core.records import ROLES, Role
from domainbed_icrm.core.task import Regression
from domainbed_icrm.data.base import EnvironmentDataset, data_folder
from domainbed_icrm.data.contents import sample_of_files
from domainbed_icrm.data.environment import ItemEnvironment
from domainbed_icrm.data.folders import Scan, missing_data
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.data.texts import Tokens
from domainbed_icrm.errors import UserError
from domainbed_icrm.host.wilds.compat import import_wilds, opening, without_torch_scatter
from domainbed_icrm.reading.groups import Groups
from domainbed_icrm.reading.images.dataset import FileDataset, Listing, Members
from domainbed_icrm.reading.rows import TextRows
from domainbed_icrm.runtime.files import make_folder, write_text
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.settings import Hparams, ReaderSettings
from domainbed_icrm.sources.archives import GB, Archive
from domainbed_icrm.sources.recipe import Recipe

#: (wilds' split, environment) -> wilds' indices. Its other splits are named as our roles are.
Rows = dict[tuple[Any, str], np.ndarray]
IN_DISTRIBUTION = ("id_val", "id_test")


class FromWilds(EnvironmentDataset):
    """wilds decides the splits and computes the scores."""

    CHECKPOINT_FREQ = 500
    #: wilds' name of the dataset, its class, and the version that it reads.
    NAME: ClassVar[str]
    CLASS: ClassVar[str]
    VERSION: ClassVar[str]
    #: The metadata field whose values are the environments.
    DOMAIN: ClassVar[str]
    METRICS: ClassVar[tuple[str, ...]] = ("acc_avg", "acc_wg")
    TABLES: ClassVar[tuple[str, ...]] = ("metadata.csv",)
    CLASS_NAMES: ClassVar[tuple[str, ...]] = ()
    #: For wilds' class.
    _options: Mapping[str, str] = {}

    def _locate(self, root: str | None) -> None:
        data_dir = data_folder(root, type(self).__name__).absolute()
        self._home = data_dir / self._folder()
        for file in self._required_files():
            if not (self._home / file).is_file():
                raise missing_data(type(self).__name__, data_dir, f"{self._folder()}/{file}")

    @classmethod
    def recipe(cls) -> Recipe:
        address, folder = cls._class()._versions_dict[cls.VERSION]["download_url"], cls._folder()
        holds = cls._required_files()
        return Recipe((Archive(f"{folder}.tar.gz", address, (folder,), holds, limit=200 * GB),))

    def official_metrics(
        self, predictions: Mapping[int, np.ndarray], role: Role = "test"
    ) -> dict[str, float]:
        rows, predicted = self._in_wilds_order(role, predictions)
        wilds = self._wilds
        with without_torch_scatter():
            y = wilds.y_array[rows]
            given = torch.from_numpy(predicted).to(y.dtype).view_as(y)
            scores, _ = wilds.eval(given, y, wilds.metadata_array[rows])
        return {name: float(scores[name]) for name in self.METRICS}

    def export_predictions(
        self, folder: Path, trial_seed: int, predictions: Mapping[int, np.ndarray]
    ) -> list[Path]:
        folder = folder / self.NAME
        make_folder(folder)
        paths, fold = [], self._options.get("fold")
        replicate = f"fold:{fold}" if fold else f"seed:{trial_seed}"
        places = [*self._rows, *self._more_rows]
        for split in dict.fromkeys(places[index][0] for index in sorted(predictions)):
            _, predicted = self._in_wilds_order(split, predictions)
            paths.append(folder / f"{self.NAME}_split:{split}_{replicate}_epoch:best_pred.csv")
            write_text(paths[-1], "".join(f"{label}\n" for label in predicted))
        return paths

    def _class_names(self) -> Sequence[str]:
        return self.CLASS_NAMES or [str(label) for label in range(self._wilds.n_classes)]

    @classmethod
    def _folder(cls) -> str:
        return f"{cls.NAME}_v{cls.VERSION}"

    @classmethod
    def _required_files(cls) -> tuple[str, ...]:
        return (*cls.TABLES, f"RELEASE_v{cls.VERSION}.txt")

    @classmethod
    def _class(cls) -> Any:
        return getattr(import_wilds(f"datasets.{cls.NAME}_dataset"), cls.CLASS)

    @cached_property
    def _wilds(self) -> Any:
        wilds_class = self._class()
        try:
            with opening(wilds_class):
                return wilds_class(root_dir=str(self._home.parent), **self._options)
        except Exception as error:  # wilds checks its tables with bare assertions, or not at all.
            raise UserError(
                f"wilds cannot read {' and '.join(self.TABLES)} in {self._home}"
                f": {error!r}. Restore the published files."
            ) from error

    def _domains(self) -> tuple[np.ndarray, Sequence[str] | None]:
        """The domain of each of wilds' examples; and the domains' names, if they have any."""
        wilds = self._wilds
        domains = wilds.metadata_array[:, wilds.metadata_fields.index(self.DOMAIN)].long().numpy()
        return domains, (wilds.metadata_map or {}).get(self.DOMAIN)

    def _rows_of(self, splits: Sequence[str]) -> Rows:
        wilds, (domains, names) = self._wilds, self._domains()
        rows: Rows = {}
        for split in splits:
            own = np.flatnonzero(np.asarray(wilds.split_array) == wilds.split_dict.get(split))
            for domain in np.unique(domains[own]).tolist():
                name = f"{self.DOMAIN}_{domain if names is None else names[domain]}"
                rows[split, name] = own[domains[own] == domain]
        return rows

    @cached_property
    def _rows(self) -> Rows:
        """The rows of each environment, in order."""
        rows = self._rows_of(ROLES)
        for role in set(ROLES) - {split for split, _ in rows}:
            raise UserError(
                f"{self._home / self.TABLES[0]} has no example in the "
                f"official {role} split. Restore the published file."
            )
        return rows

    @cached_property
    def _more_rows(self) -> Rows:
        """The rows of `only_exported`."""
        return self._rows_of(IN_DISTRIBUTION)

    def _in_wilds_order(
        self, split: str, predictions: Mapping[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """wilds' indices of a whole split, ascending, and what is predicted for each."""
        rows, predicted = [], []
        for index, (key, own) in enumerate((self._rows | self._more_rows).items()):
            if key[0] == split:
                rows.append(own)
                predicted.append(np.asarray(predictions[index]))
                if predicted[-1].shape != own.shape:
                    raise ValueError(f"{key[1]} needs one prediction for each of its examples.")
        order = np.argsort(np.concatenate(rows))
        return np.concatenate(rows)[order], np.concatenate(predicted)[order]


def _as_roles(rows: Rows) -> Rows:
    """An in-distribution split is scored as test environments are."""
    return {
        (split, name) if split in ROLES else ("test", f"{split}/{name}"): own
        for (split, name), own in rows.items()
    }


class WildsEnvironments(FromWilds, FileDataset):
    """A dataset of images. The index spares a job the reading of wilds' tables until it scores."""

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        self._locate(root)
        self._pipeline = Pipeline.of(hparams)
        super().__init__(self._home, lambda scan: self._list(scan, self._rows), self._pipeline)

    def only_exported(self) -> EnvironmentDataset | None:
        if not (rows := _as_roles(self._more_rows)):
            return None
        return FileDataset(
            self._home, lambda scan: self._list(scan, rows), self._pipeline, key="id"
        )

    def _image_paths(self) -> Sequence[str]:
        """The file of each of wilds' examples, relative to the dataset's folder."""
        return list(self._wilds._input_array)

    def _list(self, scan: Scan, rows: Rows) -> Listing:
        for table in self.TABLES:
            scan.watch(table)
        paths, labels = self._image_paths(), self._wilds.y_array.tolist()
        members: Members = {
            key: [(paths[row], labels[row]) for row in own.tolist()] for key, own in rows.items()
        }
        return Listing(members, self._class_names())


class WildsTexts(FromWilds, TextRows):
    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        self._locate(root)
        self._tokens = Tokens.of(hparams)
        texts = map(self._wilds.get_input, range(len(self._wilds)))
        # pandas reads a comment such as "NA" as missing.
        raw = [text if isinstance(text, str) else "" for text in texts]
        TextRows.__init__(self, self._groups(self._rows), raw, self._tokens)

    def only_exported(self) -> EnvironmentDataset | None:
        rows = _as_roles(self._more_rows)
        return TextRows(self._groups(rows), self.raw, self._tokens) if rows else None

    def _groups(self, rows: Rows) -> Groups:
        members = [(name, role, own) for (role, name), own in rows.items()]
        return Groups(self._wilds.y_array.numpy(), list(self._class_names()), members)


class Camelyon17(WildsEnvironments):
    NAME, CLASS, VERSION, DOMAIN = "camelyon17", "Camelyon17Dataset", "1.0", "hospital"
    ENVIRONMENTS = tuple(f"hospital_{number}" for number in (0, 3, 4, 1, 2))
    CLASS_NAMES = ("normal", "tumor")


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


class Bands(ItemEnvironment):
    """Satellite images of 8 bands, which come normalised."""

    def __init__(self, name: str, role: Role, y: np.ndarray, paths: list[str], size: int) -> None:
        super().__init__(name, role, y)
        self.paths, self.size = paths, size

    def item(self, index: int, augment: bool) -> Tensor:
        try:
            with np.load(self.paths[index]) as file:
                x = torch.from_numpy(file["x"]).float()
        except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
            raise UserError(f"Cannot read {self.paths[index]}: {error}. Restore it.") from error
        return F.adaptive_avg_pool2d(x, self.size)

    def files(self) -> list[str]:
        return self.paths


class PovertyMap(FromWilds):
    NAME, CLASS, VERSION, DOMAIN = "poverty", "PovertyMapDataset", "1.1", "country"
    METRICS = ("r_wg", "r_all")
    TABLES = ("dhs_metadata.csv",)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        self._locate(root)
        self._options, self._size = {"fold": hparams["fold"]}, ReaderSettings(hparams).image_size
        EnvironmentDataset.__init__(self, *self._contents(self._rows))

    def only_exported(self) -> EnvironmentDataset | None:
        return EnvironmentDataset(*self._contents(_as_roles(self._more_rows)))

    def _contents(self, rows: Rows) -> tuple[list[Bands], tuple[int, ...], Regression, str]:
        folder, y = self._home / "images", self._wilds.y_array.numpy()[:, 0]
        paths = np.array([str(folder / f"landsat_poverty_img_{i}.npz") for i in range(len(y))])
        environments = [
            Bands(name, role, y[own], paths[own].tolist(), self._size)
            for (role, name), own in rows.items()
        ]
        digest = fingerprint(list(rows), y, *rows.values(), *sample_of_files(paths))
        return environments, (8, self._size, self._size), Regression(), digest


class Amazon(WildsTexts):
    NAME, CLASS, VERSION, DOMAIN = "amazon", "AmazonDataset", "2.1", "user"
    METRICS = ("10th_percentile_acc", "acc_avg")
    TABLES = ("reviews.csv", "splits/user.csv")
    CLASS_NAMES = tuple("12345")

    def _domains(self) -> tuple[np.ndarray, Sequence[str] | None]:
        """By name: wilds numbers the reviewers in an order that changes with NumPy's version."""
        numbers, names = super()._domains()
        in_order, places = np.unique(np.array(names, str), return_inverse=True)
        return places[numbers], in_order.tolist()


class CivilComments(WildsTexts):
    NAME, CLASS, VERSION, DOMAIN = "civilcomments", "CivilCommentsDataset", "1.0", "identity"
    METRICS = ("acc_wg", "acc_avg")
    TABLES = ("all_data_with_identities.csv",)
    CLASS_NAMES = ("non-toxic", "toxic")

    def _domains(self) -> tuple[np.ndarray, Sequence[str] | None]:
        """wilds' groups overlap, and hold the label. Here a comment has its first identity only."""
        names = self._wilds._identity_vars
        mentions = self._wilds.metadata_array[:, : len(names)].numpy()
        return np.where(mentions.any(1), mentions.argmax(1), len(names)), [*names, "none"]
