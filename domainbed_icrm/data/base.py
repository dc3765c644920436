"""The base of this package's datasets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from domainbed_icrm.core.records import Role
from domainbed_icrm.core.task import Classification, Task
from domainbed_icrm.data.environment import Environment
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams

if TYPE_CHECKING:
    from domainbed_icrm.data.preprocessing import Preprocessing

#: The limits for a user's own data.
MAX_DOMAINS, MAX_CLASSES = 10_000, 100_000


class EnvironmentDataset:
    """A list of environments with the attributes of DomainBed's `MultipleDomainDataset`.

    Subclasses are built as `cls(root, test_envs, hparams)`. Either every environment has a role
    (a fixed split, which ignores `test_envs`) or none has.
    """

    N_STEPS = 5001
    CHECKPOINT_FREQ = 100
    N_WORKERS = 0
    #: Names, where they are known without the data. Instances always have them.
    ENVIRONMENTS: Sequence[str] = ()
    #: The names of the scores that `official_metrics` gives.
    METRICS: ClassVar[tuple[str, ...]] = ()
    #: The names of a table's columns.
    feature_names: list[str] | None = None
    #: The headings of a user's "domain" columns, and of any "order".
    headings: Mapping[str, list[str]] = {}
    #: What turned its raw data into its inputs, in order.
    readers: Sequence[Reader] = ()
    #: How a user's files were understood.
    layout = ""
    #: True for a user's own data, as opposed to a published split.
    is_users = False
    #: Why nothing may be trained on it, though it can be scored.
    untrainable: str | None = None
    #: What the reader of a table must know about how the data was read.
    notes: Sequence[str] = ()
    #: For each environment: its examples' `row_keys`, where its inputs would not give them; and
    #: which of the examples may equal another by chance.
    keys: list[np.ndarray] | None = None
    by_chance: list[np.ndarray] | None = None
    #: False if the fingerprint says nothing of what the examples hold.
    covers_content = True
    #: True if the environments show the same examples, so all must hold out the same ones.
    SHARED_EXAMPLES: ClassVar[bool] = False

    def __init__(
        self,
        environments: Sequence[Environment],
        input_shape: tuple[int, ...],
        class_names: Sequence[str] | Task,
        fingerprint: str,
        preprocessing: Preprocessing | None = None,
        variant: str | None = None,
    ) -> None:
        if empty := [env.name for env in environments if not len(env)]:
            raise UserError(f"{type(self).__name__}: the environment {empty[0]!r} has no examples.")
        self.datasets = list(environments)
        self.ENVIRONMENTS = [env.name for env in environments]
        self.input_shape = input_shape
        self.task = class_names if isinstance(class_names, Task) else Classification.of(class_names)
        for env in environments:
            env.labels = self.task.checked(env.labels, f"The environment {env.name}")
        # These two are DomainBed's names for what the task says.
        self.class_names = list(
            self.task.class_names if isinstance(self.task, Classification) else ()
        )
        self.num_classes = self.task.n_outputs
        self.fingerprint = fingerprint
        self.preprocessing = preprocessing
        self.variant = variant

    @property
    def fixed_split(self) -> bool:
        return self.datasets[0].role is not None

    def read_as(self, readers: Sequence[Reader]) -> EnvironmentDataset:
        """With the readers that a trained model has, in place of those fitted on this data."""
        return self

    def only_exported(self) -> EnvironmentDataset | None:
        """Further environments that a submission needs. Their indices follow this dataset's."""
        return None

    def official_metrics(
        self, predictions: Mapping[int, np.ndarray], role: Role = "test"
    ) -> dict[str, float]:
        """The benchmark's own scores, from the predicted classes of each environment of a role."""
        return {}

    def export_predictions(
        self, folder: Path, trial_seed: int, predictions: Mapping[int, np.ndarray]
    ) -> list[Path]:
        """Write the validation and test predictions in the benchmark's submission layout."""
        raise UserError(f"{type(self).__name__} has no submission layout; WILDS datasets do.")

    def __getitem__(self, index: int) -> Environment:
        return self.datasets[index]

    def __len__(self) -> int:
        return len(self.datasets)


class UsersFile(EnvironmentDataset):
    """A dataset that can also be opened with a trained model's readers."""

    def __new__(cls, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> Any:
        return cls.open(root, test_envs, hparams, ())

    @staticmethod
    def open(
        root: str | None, test_envs: Sequence[int], hparams: Hparams, stored: Sequence[Reader]
    ) -> EnvironmentDataset:
        raise NotImplementedError


def data_folder(root: str | Path | None, dataset: str) -> Path:
    if root is None:
        raise UserError(f"{dataset} needs --data_dir.")
    return Path(root).expanduser()
