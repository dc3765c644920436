"""A job's arguments, under the names of DomainBed's train script."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.errors import UserError
from domainbed_icrm.registry import hparams
from domainbed_icrm.settings import Hparams

if TYPE_CHECKING:
    from domainbed_icrm.train.experiment import Experiment

TASKS = ("domain_generalization", "domain_adaptation")
#: The arguments that do not change what a job computes.
INCIDENTAL = ("output_dir", "data_dir", "skip_model_save", "save_model_every_checkpoint")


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

    @classmethod
    def from_mapping(cls, values: dict[str, Any]) -> Self:
        return cls(**{name: values[name] for name in STORED if name in values})

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STORED}

    def experiment(self) -> "Experiment":
        """Here names and JSON become objects."""
        from domainbed_icrm.reading.source import Registered
        from domainbed_icrm.train.experiment import Experiment

        entry = registry.dataset(self.dataset)
        return Experiment(
            registry.algorithm(self.algorithm),
            Registered(entry=entry, data_dir=self.data_dir, test_envs=self.test_envs),
            hparams.parse(self.hparams),
            self.seed,
            self.trial_seed,
            self.hparams_seed,
            self.holdout_fraction,
            self.uda_holdout_fraction,
            self.task == "domain_adaptation",
            self.steps,
            self.checkpoint_freq,
            self.to_dict(),
        )

    def checked(self) -> Self:
        """The same arguments under the algorithm's own name, or an error."""
        for name in ("steps", "checkpoint_freq"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise UserError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        for name, end in (("holdout_fraction", 1), ("uda_holdout_fraction", 1), ("seed", 2**32)):
            if not 0 <= (value := getattr(self, name)) < end:
                raise UserError(f"--{name} must be from 0 to below {end}, not {value}.")
        if self.task not in TASKS:
            raise UserError(f"--task must be {' or '.join(TASKS)}, not {self.task!r}.")
        algorithm, dataset = registry.algorithm(self.algorithm), registry.dataset(self.dataset)
        return replace(self, algorithm=algorithm.name, dataset=dataset.name)

    def resolve_hparams(self) -> Hparams:
        seed = hparams.draw_seed(self.hparams_seed, self.trial_seed)
        return hparams.resolve(self.algorithm, self.dataset, hparams.parse(self.hparams), seed)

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


STORED = tuple(field.name for field in fields(JobArgs))
