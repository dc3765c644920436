"""A job's arguments, under the names of DomainBed's train script."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from typing_extensions import Self

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.catalogue import hparams, registry
from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.seeding import seed_hash
from domainbed_icrm.settings import Hparams

TASKS = ("domain_generalization", "domain_adaptation")
#: The arguments that do not change what a job computes.
INCIDENTAL = ("output_dir", "data_dir", "skip_model_save", "save_model_every_checkpoint")
#: A smaller seed may be another trial's number, so trial 0 cannot take it as it is.
USUAL_TRIALS = 10


@dataclass(frozen=True)
class JobArgs:
    data_dir: str | None = None
    dataset: str = "RotatedMNIST"
    algorithm: str = BASELINE
    task: str = TASKS[0]
    hparams: str | None = None
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int | None = None
    checkpoint_freq: int | None = None
    #: None until the dataset is known: its own test environments, or else the host's default.
    test_envs: list[int] | None = None
    output_dir: str = "train_output"
    holdout_fraction: float = 0.2
    uda_holdout_fraction: float = 0
    skip_model_save: bool = False
    save_model_every_checkpoint: bool = False
    #: Data that was given in Python, which `dataset` cannot name. It is not stored.
    given_data: DatasetEntry | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_mapping(cls, values: dict[str, Any]) -> Self:
        return cls(**{name: values[name] for name in STORED if name in values})

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STORED}

    @property
    def dataset_entry(self) -> DatasetEntry:
        return registry.dataset(self.given_data or self.dataset)

    @property
    def training_seed(self) -> int:
        """Of the initial weights and the batches. Trials that share a `seed` do not share this."""
        trial = self.trial_seed
        job = (self.dataset, self.algorithm, self.test_envs or [], self.hparams_seed, trial)
        is_the_trials_own = self.seed in (trial, seed_hash(*job))  # The second is a sweep's.
        if is_the_trials_own or (not trial and self.seed >= USUAL_TRIALS):
            return self.seed
        return seed_hash(self.seed, trial)

    def checked(self) -> Self:
        """The same arguments under the algorithm's own name, or an error."""
        for name in ("steps", "checkpoint_freq"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise UserError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("holdout_fraction", "uda_holdout_fraction"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"--{name} must be from 0 to below 1, not {getattr(self, name)}.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if self.task not in TASKS:
            raise UserError(f"--task must be {' or '.join(TASKS)}, not {self.task!r}.")
        algorithm, dataset = registry.algorithm(self.algorithm), self.dataset_entry
        return replace(self, algorithm=algorithm.name, dataset=dataset.name)

    def resolve_hparams(self) -> Hparams:
        chosen = hparams.parse(self.hparams)
        return hparams.resolve(self.algorithm, self.dataset_entry, chosen, self._draw_seed)

    def values_for(self, algorithm: str, chosen: Hparams) -> Hparams:
        """The hyperparameters that another job of this draw would have."""
        return hparams.values(algorithm, self.dataset_entry, chosen, self._draw_seed)

    @property
    def _draw_seed(self) -> int | None:
        return seed_hash(self.hparams_seed, self.trial_seed) if self.hparams_seed else None

    def differences(self, stored: dict[str, Any]) -> list[str]:
        """The arguments in which a stored job is another experiment. Folders may have moved."""
        ours, theirs = (
            job.to_dict()
            | {"hparams": hparams.parse(job.hparams), "test_envs": job.test_envs or [0]}
            for job in (self, self.from_mapping(stored))
        )
        if stored.get("val_envs"):
            return ["val_envs"]
        return [name for name in ours if name not in INCIDENTAL and ours[name] != theirs[name]]


STORED = tuple(field.name for field in fields(JobArgs) if field.compare)
