"""An experiment, which is what a user asks for, and the setup that follows from it."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core.records import FAIR_RATIO, GIVEN_IN_PYTHON
from domainbed_icrm.core.task import Classification, Task
from domainbed_icrm.domains import Domains, Holdout, for_training
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.base import FittedAtOnce
from domainbed_icrm.reading.source import Source
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry.backbones import MODULE
from domainbed_icrm.registry.hparams import kind_of_defaults, specs_of
from domainbed_icrm.runtime.devices import choose_precision
from domainbed_icrm.runtime.hashing import seed_hash
from domainbed_icrm.settings import PRESETS, Hparams, JobSettings
from domainbed_icrm.train.trainers import trainer_class
from domainbed_icrm.train.unused import Watched


@dataclass(frozen=True)
class Experiment:
    """All that decides what a training computes."""

    method: AlgorithmEntry
    source: Source
    #: The hyperparameters that the user set.
    chosen: Hparams = field(default_factory=dict)
    seed: int = 0
    #: It seeds the splits, the contexts and the search, and with `seed` the weights.
    trial_seed: int = 0
    #: 0 gives the default hyperparameters, and any other a draw of the random search.
    hparams_seed: int = 0
    holdout_fraction: float = Holdout.fraction
    #: The share of each test domain that is set aside as unlabeled examples.
    uda_holdout_fraction: float = 0
    #: True if training gets those examples.
    adapts_to_tests: bool = False
    #: These two override the hyperparameters of their names.
    steps: int | None = None
    checkpoint_freq: int | None = None
    #: A job's arguments as its command spelt them, which its records repeat.
    command: dict[str, Any] | None = None

    @property
    def holdout(self) -> Holdout:
        return Holdout(self.trial_seed, self.holdout_fraction, self.uda_holdout_fraction)

    @property
    def training_seed(self) -> int:
        """Seeds the initial weights and the batches. Trials that share a `seed` differ in it."""
        trial, source = self.trial_seed, self.source
        job = (source.name, self.method.name, source.test_envs or [], self.hparams_seed, trial)
        has_the_trial_already = self.seed in (trial, seed_hash(*job))  # The second is a sweep's.
        return self.seed if has_the_trial_already else seed_hash(self.seed, trial)

    def hparams(self, unless_chosen: Hparams | None = None) -> Hparams:
        seed = hyperparameters.draw_seed(self.hparams_seed, self.trial_seed)
        return hyperparameters.resolve(
            self.method, self.source, (unless_chosen or {}) | self.chosen, seed
        )

    def hparams_of(self, method: str | AlgorithmEntry, chosen: Hparams) -> Hparams:
        """The values that another experiment would have, with the same data and draw."""
        seed = hyperparameters.draw_seed(self.hparams_seed, self.trial_seed)
        own, others = (specs_of(m, self.source, PRESETS[0]) for m in (self.method, method))
        shared = {name: v for name, v in chosen.items() if name in others or name not in own}
        return hyperparameters.values(method, self.source, shared, seed)

    def described(self) -> dict[str, Any]:
        """A record's `args`, under the names of DomainBed's train script."""
        numbers = ("seed", "trial_seed", "hparams_seed", "holdout_fraction", "uda_holdout_fraction")
        return self.command or {name: getattr(self, name) for name in numbers} | {
            "algorithm": self.method.name,
            "dataset": self.source.name,
            "data_dir": self.source.data_dir,
            "test_envs": self.source.test_envs,
            "hparams": json.dumps(self.chosen) if self.chosen else None,
        }


#: `set_up` works these out from the data and the device, so they are seldom the defaults.
SETTLED = {"precision", "steps", "checkpoint_freq", "early_stopping", "batch_size", "envs_per_step"}


@dataclass(frozen=True)
class Setup:
    """Nothing is left to decide. A job that resumes has the one that it began with."""

    hparams: Watched
    data: Domains
    #: It seeds the initial weights and the batches.
    seed: int


def set_up(experiment: Experiment, device: torch.device, data: Domains | None = None) -> Setup:
    """Reads the data, unless it is given, and settles the defaults that depend on it."""
    hparams = Watched(experiment.hparams())
    data = data or for_training(experiment.source, hparams, experiment.holdout, experiment.seed)
    if kind := _kind_of_data(experiment, JobSettings(hparams), data):
        hparams.update(experiment.hparams(kind))
    entry = entry_for_task(experiment.method, data.task)
    _check(experiment, entry, JobSettings(hparams), data)
    hparams["precision"] = choose_precision(_precision(experiment, hparams), device)
    hparams.update(_length(experiment, entry, JobSettings(hparams), data))
    n_train = len(data.parts("train", "in"))
    hparams.update(step_size(experiment, hparams, n_train, trainer_class(entry).n_batches))
    return Setup(hparams, data, experiment.training_seed)


def _kind_of_data(experiment: Experiment, settings: JobSettings, data: Domains) -> Hparams:
    """What decides some defaults, and only the data shows."""
    if settings.task not in (None, data.task.name):
        raise UserError(
            f"This data is read for {data.task.name}. Give task to Domains, not to fit."
        )
    kind: Hparams = {}
    is_tuned = settings.preset == experiment.source.preset == "tuned"
    if is_tuned and len(data.dataset.input_shape) == 1 and not settings.vector_inputs:
        kind["vector_inputs"] = True
    if not isinstance(data.task, Classification):
        kind["task"] = data.task.name
    return kind


def entry_for_task(entry: AlgorithmEntry, task: Task) -> AlgorithmEntry:
    """DomainBed's algorithms need classes, so ours of the same name regress in their place."""
    if isinstance(task, Classification):
        return entry

    def is_able(entry: Any) -> bool:
        return task.name in getattr(entry.load(), "tasks", ())

    if entry.from_host:
        entry = registry.stand_in_for(entry) or entry
    if is_able(entry) and is_able(registry.algorithm(entry.base or entry)):
        return entry
    own = [e for _, e in registry.owned_entries("algorithm") if not e.stand_in]
    able = [BASELINE, *(e.name for e in own if is_able(e))]
    raise UserError(
        f"{entry.name} needs classes, and this data has {task}. These do {task.name}: "
        f"{', '.join(able)}, and any method that lists it in its `tasks`."
    )


def _check(
    experiment: Experiment, entry: AlgorithmEntry, settings: JobSettings, data: Domains
) -> None:
    if settings.select_by not in data.dataset.METRICS:
        data.task.check_metric(registry.metric(settings.select_by))
    if experiment.adapts_to_tests and not data.parts("test", "uda"):
        raise UserError("Domain adaptation needs unlabeled examples: raise --uda_holdout_fraction.")
    method = registry.algorithm(entry.base or entry).load()
    if adapter := getattr(method, "adapter_class", None):
        adapter.check_source(len(data.parts("train", "in")))


def _precision(experiment: Experiment, hparams: Hparams) -> str:
    if experiment.method.base:  # A wrapper's finite differences need every digit.
        return "fp32"
    asked = JobSettings(hparams).precision
    is_default = asked in ("auto", "auto_gpu") and "precision" not in experiment.chosen
    return "fp32" if is_default and not _runs_only_our_code(experiment.method, hparams) else asked


def _runs_only_our_code(entry: AlgorithmEntry, hparams: Hparams) -> bool:
    """Others' algorithms, trainers and backbones were written for fp32, and may fail in bf16."""
    backbone = registry.unmarked(JobSettings(hparams).backbone)
    if entry.from_host or backbone == "host" or backbone.startswith(MODULE):
        return False
    code = [entry.load(), trainer_class(entry)]
    if backbone_entry := registry.plugin_entry("backbone", backbone):
        code.append(backbone_entry.load())
    return all(getattr(part, "__module__", "").startswith("domainbed_icrm.") for part in code)


def _length(
    experiment: Experiment, entry: AlgorithmEntry, settings: JobSettings, data: Domains
) -> Hparams:
    every = experiment.checkpoint_freq or settings.checkpoint_freq or data.dataset.CHECKPOINT_FREQ
    steps = experiment.steps or settings.steps or data.dataset.N_STEPS
    length: Hparams = {"steps": steps, "checkpoint_freq": every}
    if issubclass(entry.load(), FittedAtOnce):
        length["steps"] = 1  # One --steps serves a whole sweep.
    if experiment.steps or "steps" in experiment.chosen:
        length["early_stopping"] = experiment.chosen.get("early_stopping", False)
    return length


def step_size(experiment: Experiment, hparams: Hparams, n_train: int, n_batches: int) -> Hparams:
    """What gives a step `examples_per_step`; or by default, on our datasets, the baseline's.

    A step has `n_batches` batches, each with a minibatch from every sampled environment.
    """
    method, source, chosen = experiment.method, experiment.source, experiment.chosen
    settings = JobSettings(hparams)
    n_minibatches = n_batches * settings.n_minibatches(n_train)
    if wanted := settings.examples_per_step:
        batch_size = max(1, round(wanted / n_minibatches))
        if not _is_near(batch_size * n_minibatches, wanted):
            raise UserError(
                f"{method.name} takes {n_minibatches} minibatches a step, so it cannot come near "
                f"examples_per_step {wanted}. Give a multiple of {n_minibatches}."
            )
        return {"batch_size": batch_size}
    is_ours = source.name == GIVEN_IN_PYTHON or registry.is_built_in("dataset", source.name)
    if "batch_size" in chosen or source.from_host or not is_ours:
        return {}
    kind = kind_of_defaults(hparams)
    baseline = JobSettings(experiment.hparams_of(registry.built_in(BASELINE), kind | chosen))
    wanted = baseline.batch_size * baseline.n_minibatches(n_train)
    if _is_near(settings.batch_size * n_minibatches, wanted):
        return {}
    own = specs_of(method.base or method, source, settings.preset).get("batch_size")
    if not (own and callable(own.default)):
        # Penalties compare the halves of a minibatch, and BatchNorm needs a variance.
        return {"batch_size": max(2, round(wanted / n_minibatches))}
    # Its minibatch is as long as its context, so it gets fewer or more of them, unless the user
    # has chosen that length or their number.
    default = JobSettings(experiment.hparams_of(method, kind)).batch_size
    if settings.batch_size != default or not method.any_envs or "envs_per_step" in chosen:
        return {}
    return {"envs_per_step": min(n_train, max(1, round(wanted / (n_batches * default))))}


def _is_near(examples: float, wanted: float) -> bool:
    return max(examples / wanted, wanted / examples) <= FAIR_RATIO
