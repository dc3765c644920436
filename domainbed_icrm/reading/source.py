"""Where data comes from. It is read again for each job, whose image size or encoder may differ."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core.records import GIVEN_IN_PYTHON, Role
from domainbed_icrm.data.base import EnvironmentDataset, UsersFile
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.errors import NoDataError, UnreadableDataError, UserError
from domainbed_icrm.registry import for_checkout, for_plugins, presets
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry.backbones import encoder_of
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.runtime.state import preserve_state, seed_everything
from domainbed_icrm.settings import Hparam, Hparams, ReaderSettings, StoredRules

if TYPE_CHECKING:
    from domainbed_icrm.reading.groups import RawData


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(ABC):
    #: Hyperparameters that it takes to read the data, such as `encoding`.
    options: Hparams = field(default_factory=dict)
    data_dir: str | None = None
    #: For a dataset whose domains have no fixed roles. None is DomainBed's default, the first.
    test_envs: list[int] | None = None
    #: True in a comparison, which scores the test domains itself and reads no training's history.
    is_fold: bool = False

    @property
    def name(self) -> str:
        return GIVEN_IN_PYTHON

    @property
    def from_host(self) -> bool:
        return False

    @property
    def small_images(self) -> bool:
        return True

    @property
    @abstractmethod
    def preset(self) -> str | None:
        """As `DatasetEntry.preset`."""

    @abstractmethod
    def defaults(self, preset: str) -> Mapping[str, Hparam]:
        """The hyperparameters that the data adds, or has defaults for."""

    @abstractmethod
    def _read(self, hparams: Hparams, stored: Sequence[Reader]) -> EnvironmentDataset: ...

    @abstractmethod
    def as_in_a_command(self) -> Source:
        """The same data with no options, and with any roles as `--test_envs` gives them."""

    def read(
        self, hparams: Hparams, seed: int = 0, stored: Sequence[Reader] = ()
    ) -> EnvironmentDataset:
        """`stored` are a trained model's readers, which decide how a table is read."""
        seed_everything(seed)  # DomainBed's MNIST sets are shuffled and coloured at random.
        return self._read(hparams, stored)

    def read_as_usual(self) -> EnvironmentDataset:
        with preserve_state():
            return self.read(hyperparameters.resolve(BASELINE, self, self.options))

    def check_test_envs(self, count: int) -> None:
        test_envs = self.test_envs or []
        if any(not 0 <= i < count for i in test_envs) or len(set(test_envs)) < len(test_envs):
            raise UserError(
                f"--test_envs {' '.join(map(str, test_envs))} is out of range or repeats itself: "
                f"{self.name} has the environments 0 to {count - 1}."
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class Registered(Source):
    """A dataset that `domainbed-icrm list` shows."""

    entry: DatasetEntry
    #: Roles that were given in Python, with validation domains, which no command can name.
    roles: list[Role] | None = None
    #: True if `test_domains` and `val_domains` are in `options` for Python's `test` and `val`.
    has_named_roles: bool = False

    @property
    def name(self) -> str:
        return GIVEN_IN_PYTHON if self.roles else self.entry.name

    @property
    def from_host(self) -> bool:
        return self.entry.from_host

    @property
    def small_images(self) -> bool:
        return self.entry.small_images

    @property
    def preset(self) -> str | None:
        return self.entry.preset

    def defaults(self, preset: str) -> Mapping[str, Hparam]:
        return self.entry.defaults(preset) if self.entry.defaults else {}

    def with_roles(self, test: Any, val: Any) -> Registered:
        """`test` and `val` name loaded environments, as `--test_envs` numbers them."""
        from domainbed_icrm.reading.groups import roles_by_name

        if test is None and val is None:
            return self
        if (dataset := self.read_as_usual()).fixed_split:
            raise UserError(f"{self.name} fixes each domain's role, so leave out test and val.")
        roles = roles_by_name(dataset.ENVIRONMENTS, test, val)
        if val is not None:
            return replace(self, roles=roles)
        return replace(self, test_envs=[i for i, r in enumerate(roles) if r == "test"] or None)

    def as_in_a_command(self) -> Source:
        if not self.has_named_roles:
            return self
        options = dict(self.options)
        test, val = options.pop("test_domains"), options.pop("val_domains")
        return replace(self, options=options, has_named_roles=False).with_roles(test, val)

    def _read(self, hparams: Hparams, stored: Sequence[Reader]) -> EnvironmentDataset:
        from domainbed_icrm.data.torch_dataset import adopt

        entry, host, unseen = self.entry, registry.host(), self.test_envs or [0]
        if entry.needs_data_dir and self.data_dir is None:
            raise UserError(f"{entry.name} needs --data_dir.")
        dataset_class = entry.load()
        if entry.fixed_split is False and getattr(dataset_class, "ENVIRONMENTS", None):
            self.check_test_envs(len(dataset_class.ENVIRONMENTS))  # Before a slow load.
        if self.roles:
            unseen = [i for i, role in enumerate(self.roles) if role != "train"]
        try:
            with host.opening_data() if host and entry.from_host else nullcontext():
                given = for_checkout(hparams) if entry.from_host else hparams
                if isinstance(dataset_class, type) and issubclass(dataset_class, UsersFile):
                    loaded = dataset_class.open(self.data_dir, unseen, given, stored)
                else:
                    loaded = dataset_class(self.data_dir, unseen, given)
            hparams.update(for_plugins(given))  # A fork's dataset may leave values for its method.
        except UserError as error:
            if entry.fixed_split is None and not isinstance(error, NoDataError):
                raise UnreadableDataError(str(error)) from error.__cause__
            raise
        except (OSError, RuntimeError, EOFError) as error:
            cause = " ".join(str(error).split())[:400]
            raise UserError(f"Cannot load {entry.name} from {self.data_dir}: {cause}") from error
        dataset = adopt(loaded, entry.from_host)
        return with_roles(dataset, self.roles) if self.roles else dataset

    def __getstate__(self) -> dict[str, Any]:
        """An entry holds functions that cannot be pickled, so its name stands for it."""
        return vars(self) | {"entry": self.entry.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, entry=registry.dataset(state["entry"]))


@dataclass(frozen=True, eq=False, kw_only=True)
class InMemory(Source):
    """Rows that were given in Python. They go through the same reader as a file's."""

    #: The rows; or for a frame, the function that finds its columns.
    rows: RawData | Callable[[Hparams], RawData]
    #: The shape of an example. Texts have none.
    shape: tuple[int, ...] | None
    #: The reader's options, which belong to the data and so are no job's hyperparameters.
    reader_options: Hparams
    _datasets: dict[object, EnvironmentDataset] = field(default_factory=dict, repr=False)

    @property
    def preset(self) -> str | None:
        return None if self.shape is None else "tuned"

    def defaults(self, preset: str) -> Mapping[str, Hparam]:
        usual = presets.texts() if self.shape is None else presets.arrays(self.shape)
        return usual(preset) | presets.STANDARDIZE | presets.SPLITTING

    def as_in_a_command(self) -> Source:
        return replace(self, options={})

    def _read(self, hparams: Hparams, stored: Sequence[Reader]) -> EnvironmentDataset:
        from domainbed_icrm.reading.reader import read

        settings, options = ReaderSettings(hparams), hparams | self.reader_options
        screens = StoredRules(hparams).screens_data
        key = (encoder_of(hparams), screens, settings.standardize, settings.max_tokens)
        known = self._datasets.get(key)
        if known and (not stored or list(stored[:1]) == known.readers):
            return known
        rows = self.rows(options) if callable(self.rows) else self.rows
        dataset = read(rows, options, stored=stored)
        if not stored:
            self._datasets[key] = dataset
        return dataset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_datasets": {}}


def with_roles(original: EnvironmentDataset, roles: Sequence[Role]) -> EnvironmentDataset:
    dataset = copy.copy(original)
    dataset.datasets = [copy.copy(env) for env in original.datasets]
    for env, role in zip(dataset.datasets, roles, strict=True):
        env.role = role
    dataset.fingerprint = fingerprint(original.fingerprint, list(roles))
    return dataset
