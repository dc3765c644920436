"""A job's data, algorithm, feeds and trainer: everything that a training step needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch

from domainbed_icrm import notices
from domainbed_icrm.adapt.episodic import TrainedToAdapt
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import records, registry
from domainbed_icrm.core.backbones import encoder_of, timm_of
from domainbed_icrm.core.devices import autocast, choose_precision, repeatable_kernels
from domainbed_icrm.core.foreign import as_predictor
from domainbed_icrm.core.hparams import ANY_ENVS, as_begun, kind_of_defaults
from domainbed_icrm.core.records import Origin, Record
from domainbed_icrm.core.state import leaving_no_trace, seed_everything
from domainbed_icrm.core.task import Classification, Task
from domainbed_icrm.data import leaks
from domainbed_icrm.data.contents import first_non_finite
from domainbed_icrm.data.environment import NON_FINITE, Split, non_finite
from domainbed_icrm.data.features import through_frozen
from domainbed_icrm.data.feed import FEW_WRAP, Feed, shard
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.data.transforms import NewEnvironments
from domainbed_icrm.domains import Domains, for_training
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError, out_of_memory_means
from domainbed_icrm.methods.base import Method, steps_by_its_loss
from domainbed_icrm.methods.classical import FittedAtOnce
from domainbed_icrm.networks.encoders import attention_with_second_derivative, revision_in_use
from domainbed_icrm.networks.layers import check_passes
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.storage.model_file import model_contents
from domainbed_icrm.train import budget
from domainbed_icrm.train.experiment import Experiment
from domainbed_icrm.train.provenance import Watched, origin_of, unused_hparams, unused_sentence
from domainbed_icrm.train.trainers import Group, runs_only_our_code, trainer_class

SAMPLED_INPUTS = 20_000
#: A method that takes every environment at each step is told how not to, from this many on.
MANY_ENVIRONMENTS = 10


class Training:
    """Building it checks all of a job's input, and writes nothing."""

    settings = JobSettings()

    def __init__(
        self,
        experiment: Experiment,
        device: torch.device,
        group: Group | None = None,
        workers: int = 0,
        data: Domains | None = None,
        earlier: Hparams | None = None,
        readers: Sequence[Reader] | None = None,
    ) -> None:
        """`earlier` and `readers` are those that the job began with. They outlast new defaults."""
        self.experiment, self.device, self.group = experiment, device, group or Group()
        self.entry = entry = experiment.method
        if self.group.size > 1 and not entry.distributed:
            raise UserError(f"{entry.name} runs on one device: its entry is not `distributed`.")
        earlier = as_begun(entry, earlier or {})
        kind = kind_of_defaults(earlier)
        self.hparams = hparams = Watched(experiment.hparams(kind))
        self._keep(earlier)
        settings, source, seed = self.settings, experiment.source, experiment.seed

        #: The data as it was read. `data` may come to hold cached features instead.
        data = data or for_training(source, hparams, experiment.holdout, seed, readers)
        self.original = self.data = data
        task = self.data.task.fitted(self.data.targets("train"))
        if settings.task not in (None, task.name):
            raise UserError(f"This data is read for {task.name}. Give task to Domains, not to fit.")
        if (shown := self._kind_of_data(task)) and not earlier:
            hparams.update(experiment.hparams(shown))
        asked = settings.precision
        if entry.base or (asked == "auto_gpu" and earlier.get("precision") == "fp32"):
            asked = "fp32"
        is_default = "precision" not in experiment.chosen and "precision" not in earlier
        if is_default and asked == "auto_gpu" and not runs_only_our_code(entry, hparams):
            asked = "fp32"
        hparams["precision"] = choose_precision(asked, device)
        self.entry = entry = _for_task(entry, task)
        if settings.select_by not in getattr(self.data.dataset, "METRICS", ()):
            task.check_metric(registry.metric(settings.select_by))
        if experiment.adapts_to_tests and not self.data.parts("test", "uda"):
            raise UserError(
                "Domain adaptation needs unlabeled examples: raise --uda_holdout_fraction."
            )
        for env in self.data.environments:
            env.work_on(device, workers)
        dataset, n_train = self.data.dataset, len(self.data.parts("train", "in"))
        self.n_steps: int = experiment.steps or settings.steps or dataset.N_STEPS
        self.checkpoint_freq: int = (
            experiment.checkpoint_freq or settings.checkpoint_freq or dataset.CHECKPOINT_FREQ
        )
        if at_once := issubclass(entry.load(), FittedAtOnce):
            self.n_steps = 1  # One --steps serves a whole sweep.
        hparams.update(steps=self.n_steps, checkpoint_freq=self.checkpoint_freq)
        if (experiment.steps or "steps" in experiment.chosen) and not earlier:
            hparams["early_stopping"] = experiment.chosen.get("early_stopping", False)
        trainer = trainer_class(entry)
        if not earlier:
            budget.size_the_step(experiment, hparams, n_train, trainer.n_batches)

        self.seed = seed if settings.job_format == 1 else experiment.training_seed
        if self.seed != seed:  # Otherwise the random state goes on from the data, as the host's.
            seed_everything(self.seed)
        shape = dataset.input_shape
        self.algorithm: Any = entry.load()(shape, task.n_outputs, n_train, hparams)
        self.method = as_predictor(self.algorithm.to(device), shape, task)
        if self.data.ranges:
            self.method.outlier_rule = self.data.ranges.outlier_rule(shape[0])
        sample = cache(self._sample)
        for module in self.algorithm.modules():
            if hasattr(module, "meet_data"):
                module.meet_data(dataset.class_names, sample)
        self._read = set(hparams.read)
        if isinstance(self.method, Method) and self.method.overrides("loss", Method):
            self._read |= {"lr", "weight_decay"}  # Its optimizer is made on first use.
        self.method.check_context_size(max(self.settings.context_sizes))
        if isinstance(self.method, TrainedToAdapt) and not earlier:
            self.method.adapter_class.check_source(n_train)
        if self.data.has_integer_inputs:
            self.method.takes_integers = True
        self._check_inputs()
        if self.settings.examples_per_pass:
            with leaving_no_trace(self.algorithm):
                check_passes(self.algorithm, device)

        self._cache_features(workers)
        self.loader = Loader(self.data.environments, workers, device)
        self.trainer = trainer(self.algorithm, hparams, device, self.group)
        #: The labelled batches of a step, and then any unlabeled test examples.
        self.feeds = self._feeds()
        consumed = trainer.n_batches * self.feeds[0].examples_per_step()
        splits = self.original.parts("train", "in")
        self.budget = budget.measure(self.algorithm, splits, consumed, hparams)
        if at_once:
            self.budget |= {"examples_per_step": sum(map(len, splits)), "at_once": True}

    def step(self, step: int) -> Mapping[str, Any]:
        """Update number `step`; gives what the algorithm reports."""
        if isinstance(self.method, FittedAtOnce):
            self.method.fit(self.data.parts("train", "in"), self.seed)
            return {}
        with out_of_memory_means(self._remedy), self._attention():
            batches = [feed.batch(step) for feed in self.feeds]
            extra = batches.pop() if len(batches) > self.trainer.n_batches else None
            return self.trainer.step(step, batches, list(extra.groups(extra.x)) if extra else None)

    def contents(self, record: Record) -> dict[str, Any]:
        """What the model's file holds."""
        return model_contents(self.entry, self.algorithm, self.method.task, self.original, record)

    def stop_after(self, n_steps: int) -> None:
        """The schedule then ends there too. The hyperparameter `steps` stays as the limit."""
        self.n_steps = self.trainer.n_steps = n_steps

    def _kind_of_data(self, task: Task) -> Hparams:
        """What decides some defaults, and only the data shows."""
        settings, found = self.settings, Hparams()
        is_open = settings.preset == self.experiment.source.preset == "tuned"
        if is_open and len(self.data.dataset.input_shape) == 1 and not settings.vector_inputs:
            found["vector_inputs"] = True
        return found if isinstance(task, Classification) else found | {"task": task.name}

    def _sample(self) -> torch.Tensor:
        """A sample of the training inputs."""
        splits = self.data.parts("train", "in")
        parts = (split.sample(-(-SAMPLED_INPUTS // len(splits))) for split in splits)
        return torch.cat([part.env.load(part.indices) for part in parts]).to(self.device)

    @cached_property
    def _attention(self) -> Callable[[], AbstractContextManager[None]]:
        """The baseline and our own methods take no second derivative, so they stay fused."""
        name = self.entry.name
        is_ours = steps_by_its_loss(self.algorithm) and registry.is_built_in("algorithm", name)
        may_take_it = encoder_of(dict(self.hparams)) and not (is_ours or name == BASELINE)
        return attention_with_second_derivative if may_take_it else nullcontext

    @cached_property
    def _remedy(self) -> str:
        settings, examples = self.settings, int(self.budget["examples_per_step"])
        count = max(1, min(settings.examples_per_pass or examples, examples) // 4)
        exact = f'Set "examples_per_pass": {count} in the hyperparameters'
        if self.budget["frozen_bn"] is False:
            exact += ', which needs "freeze_bn": true'
        smaller = "examples_per_step" if settings.examples_per_step else "batch_size"
        return f"A step has {examples:,} examples. {exact}; or lower {smaller}."

    @contextmanager
    def running(self) -> Iterator[None]:
        # A wrapper's finite differences cannot bear TF32's rounding.
        with self.loader, repeatable_kernels(allow_tf32=not self.entry.base), closing(self.trainer):
            yield

    def autocast(self) -> Any:
        return autocast(self.settings.precision, self.device)

    @cached_property
    def args(self) -> dict[str, Any]:
        """What its records say of it. DomainBed keeps the order of the test environments given."""
        given = None if self.data.dataset.fixed_split else self.experiment.source.test_envs
        return self.experiment.described() | {"test_envs": given or self.data.indices("test")}

    def warn(self, of_unused: bool = True) -> None:
        """Warns of whatever would make its numbers mean something other than was meant."""
        data, name, n_train = self.original, self.entry.name, len(self.data.indices("train"))
        if not self.entry.any_envs and n_train >= MANY_ENVIRONMENTS:
            notices.status(
                f"note: {name} gets {self.settings.batch_size} examples from each of all "
                f"{n_train} environments at each step, since a method may take list position for "
                f"the environment. {ANY_ENVS}"
            )
        for caveat in data.caveats:
            notices.caveat(caveat)
        if data.overlap and data.overlap["examples"]:
            sentence = records.overlap_sentence(data.overlap, data.dataset.ENVIRONMENTS, data.roles)
            notices.warn(f"{sentence} {leaks.overlap_example(data.overlap, data.originals)}")
        if data.unseen_classes:
            notices.warn(leaks.unseen_warning(data.unseen_classes))
        for key, reason in self.unused.items() if of_unused else ():
            notices.warn(unused_sentence(key, reason, f"{name} on {data.source.name}"))

    @cached_property
    def backbone_revision(self) -> str | None:
        hparams = dict(self.hparams)
        name = encoder_of(hparams) or timm_of(hparams)
        return name and revision_in_use(name, JobSettings(hparams).weights)

    @cached_property
    def origin(self) -> Origin:
        return origin_of(
            self.experiment, self.hparams, self.algorithm, [self.trainer, self.feeds[0]]
        )

    @cached_property
    def unused(self) -> dict[str, str]:
        parts = [self.trainer, self.feeds[0]]
        return unused_hparams(
            self.experiment, self.hparams, self._read, self.algorithm, parts, self.budget
        )

    def _keep(self, earlier: Hparams) -> None:
        for name in sorted(
            earlier.keys() & self.hparams.keys() - {"precision", "steps", "checkpoint_freq"}
        ):
            # The size of a step is worked out from the data, so it seldom is the default.
            if earlier[name] != dict(self.hparams)[name] and name not in (
                "batch_size",
                "envs_per_step",
            ):
                notices.note(f"{name} stays {earlier[name]!r}, the default when this job began.")
            if earlier[name] != dict(self.hparams)[name]:  # An equal name may lack a user's module.
                self.hparams[name] = earlier[name]

    def _check_inputs(self) -> None:
        """Otherwise the job would seem to diverge. A method may take NaN for a missing value."""
        for env in self.data.environments:
            if (index := first_non_finite(env)) is not None:
                with torch.no_grad(), leaving_no_trace():
                    logits = self.method.predict(env.load(np.array([index])).to(self.device))
                if not logits.isfinite().all():
                    raise UserError(non_finite(env, index))
                notices.warn(non_finite(env, index), about=NON_FINITE)

    def _cache_features(self, workers: int) -> None:
        backbone = self.method.frozen_backbone() if isinstance(self.method, Method) else None
        if backbone is None or len(self.method.input_shape) == 1:
            return
        if self.settings.data_augmentation and not all(e.in_memory for e in self.data.environments):
            raise UserError("freeze_backbone caches features: set data_augmentation to false.")
        self.data = self.data.over(through_frozen(self.data.dataset, backbone))
        for env in self.data.environments:
            env.work_on(self.device, workers)

    def _feeds(self) -> list[Feed]:
        settings, group = self.settings, self.group
        common: dict[str, Any] = {"seed": self.seed, "batch_size": int(settings.batch_size)}
        common |= {"envs_per_step": settings.envs_per_step, "n_steps": self.n_steps}
        common |= {"loader": self.loader, "device": self.device}
        splits, length = self.data.parts("train", "in"), getattr(self.method, "sequence_length", 1)
        labelled: dict[str, Any] = {
            "class_balanced": settings.class_balanced,
            "variety": settings.context_variety,
            "wrapping": FEW_WRAP if settings.vector_inputs else 1.0,
            "sequence_length": length if length > 1 else 0,
            "transform": self._new_environments(splits),
        }
        feed_class = registry.find("feed", self.entry.sampling).load()
        feeds = [
            feed_class(splits, stream=n, **common, **labelled)
            for n in range(self.trainer.n_batches)
        ]
        if group.size > 1:
            feeds[0].deal = partial(shard, unit=length, rank=group.rank, n_ranks=group.size)
            feeds[0].deal(feeds[0].draw(0))  # Too small a step is refused before any is taken.
        if self.experiment.adapts_to_tests:
            feeds.append(Feed(self.data.parts("test", "uda"), stream=len(feeds), **common))
        return feeds

    def _new_environments(self, splits: list[Split]) -> NewEnvironments | None:
        if not (strength := self.settings.env_augmentation):
            return None
        names = self.settings.env_transforms
        with leaving_no_trace():
            return NewEnvironments(names, strength, self.data.dataset, splits, self.device)


def _for_task(entry: AlgorithmEntry, task: Task) -> AlgorithmEntry:
    """DomainBed's algorithms need classes, so ours of the same name regress in their place."""
    if isinstance(task, Classification):
        return entry
    entry = (entry.from_host and registry.stand_in_for(entry)) or entry
    parts = [entry, *([registry.algorithm(entry.base)] if entry.base else [])]
    if any(task.name not in getattr(part.load(), "tasks", ()) for part in parts):
        own = [e for _, e in registry.owned_entries("algorithm") if not e.stand_in]
        able = [e.name for e in own if task.name in getattr(e.load(), "tasks", ())]
        raise UserError(
            f"{entry.name} needs classes, and this data has {task}. These do {task.name}: "
            f"{', '.join([BASELINE, *able])}, and any method that lists it in its `tasks`."
        )
    return entry
