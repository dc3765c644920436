"""An algorithm with its data, feeds and trainer: everything that a training step needs."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from domainbed_icrm import notices, registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import records
from domainbed_icrm.data import leaks
from domainbed_icrm.data.contents import first_non_finite
from domainbed_icrm.data.environment import NON_FINITE, non_finite
from domainbed_icrm.data.feed import FEW_WRAP, Feed, shard
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.errors import UserError, out_of_memory_means
from domainbed_icrm.foreign.predictors import as_predictor
from domainbed_icrm.methods.base import FittedAtOnce, Method, steps_by_its_loss
from domainbed_icrm.networks.layers import FitsStatistics, batch_norms, check_passes
from domainbed_icrm.registry.backbones import encoder_of, timm_of
from domainbed_icrm.registry.hparams import ANY_ENVS
from domainbed_icrm.runtime.devices import autocast, repeatable_kernels
from domainbed_icrm.runtime.state import preserve_state, seed_everything
from domainbed_icrm.settings import JobSettings
from domainbed_icrm.train.experiment import Experiment, Setup, entry_for_task, set_up
from domainbed_icrm.train.trainers import Group, trainer_class

SAMPLED_INPUTS, AUGMENTATION_PROBES = 20_000, 4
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
        setup: Setup | None = None,
    ) -> None:
        self.experiment, self.device, self.group = experiment, device, group or Group()
        if self.group.size > 1 and not experiment.method.distributed:
            name = experiment.method.name
            raise UserError(f"{name} runs on one device: its entry is not `distributed`.")
        setup = setup or set_up(experiment, device)
        self.hparams, self.seed = setup.hparams, setup.seed
        self.n_steps: int = self.hparams["steps"]
        #: The data as it was read. `data` may come to hold cached features instead.
        self.original = self.data = setup.data
        self.entry = entry_for_task(experiment.method, self.data.task)

        self._place_data(workers)
        self._build_method()
        #: The hyperparameters that reading the data and building the method have looked up.
        self.read_hparams = set(self.hparams.read)
        self._check_method()
        self._cache_features(workers)
        #: What each checkpoint scores.
        self.scored = self.data.only_validation() if experiment.source.is_fold else self.data
        self.loader = Loader(self.data.environments, workers, device)
        self.trainer = trainer_class(self.entry)(self.algorithm, self.hparams, device, self.group)
        #: The labelled batches of a step, and then any unlabeled test examples.
        self.feeds = self._feeds()

    def step(self, step: int) -> Mapping[str, Any]:
        """Update number `step`; gives what the algorithm reports."""
        if isinstance(self.method, FittedAtOnce):
            self.method.fit(self.data.parts("train", "in"), self.seed)
            return {}
        with out_of_memory_means(self._remedy), self._attention():
            batches = [feed.batch(step) for feed in self.feeds]
            unlabeled = None
            if self.experiment.adapts_to_tests:
                of_tests = batches.pop()
                unlabeled = list(of_tests.groups(of_tests.x))
            return self.trainer.step(step, batches, unlabeled)

    @contextmanager
    def running(self) -> Iterator[None]:
        # A wrapper's finite differences cannot bear TF32's rounding.
        with self.loader, repeatable_kernels(allow_tf32=not self.entry.base), closing(self.trainer):
            yield

    def autocast(self) -> Any:
        return autocast(self.settings.precision, self.device)

    def stop_after(self, n_steps: int) -> None:
        """The schedule then ends there too. The hyperparameter `steps` stays as the limit."""
        self.n_steps = self.trainer.n_steps = n_steps
        for feed in self.feeds:
            feed.n_steps = n_steps

    def warn(self) -> None:
        """Warns of whatever would make its numbers mean something other than was meant."""
        data, n_train = self.original, len(self.data.indices("train"))
        if not self.entry.any_envs and n_train >= MANY_ENVIRONMENTS:
            notices.status(
                f"note: {self.entry.name} gets {self.settings.batch_size} examples from each of "
                f"all {n_train} environments at each step, since a method may take list position "
                f"for the environment. {ANY_ENVS}"
            )
        for caveat in data.caveats:
            notices.caveat(caveat)
        if data.overlap and data.overlap["examples"]:
            sentence = records.overlap_sentence(data.overlap, data.dataset.ENVIRONMENTS, data.roles)
            notices.warn(f"{sentence} {leaks.overlap_example(data.overlap, data.originals)}")
        if data.unseen_classes:
            notices.warn(leaks.unseen_warning(data.unseen_classes))

    @cached_property
    def args(self) -> dict[str, Any]:
        """What its records say of it. DomainBed keeps the order of the test environments given."""
        given = None if self.data.dataset.fixed_split else self.experiment.source.test_envs
        return self.experiment.described() | {"test_envs": given or self.data.indices("test")}

    # These are found from what was built, since a method may ignore any hyperparameter.

    @cached_property
    def examples_per_step(self) -> float:
        if isinstance(self.method, FittedAtOnce):
            return sum(map(len, self.original.parts("train", "in")))
        return round(self.trainer.n_batches * self.feeds[0].examples_per_step(), 1)

    @cached_property
    def backbone(self) -> nn.Module | None:
        """None if the algorithm builds a network of its own."""
        return next((m for m in self.algorithm.modules() if "backbone_name" in vars(m)), None)

    @cached_property
    def backbone_revision(self) -> str | None:
        """The hub's commit of a pretrained backbone."""
        if not (name := encoder_of(self.hparams) or timm_of(self.hparams)):
            return None
        from domainbed_icrm.networks.encoders import revision_in_use

        return revision_in_use(name, self.settings.weights)

    @cached_property
    def has_frozen_bn(self) -> bool | None:
        """None without BatchNorm."""
        layers = batch_norms(self.algorithm if self.backbone is None else self.backbone)
        return not any(layer.training for layer in layers) if layers else None

    @cached_property
    def is_augmented(self) -> bool:
        split = self.original.parts("train", "in")[0]
        indices = split.indices[:AUGMENTATION_PROBES]
        seeds = np.arange(len(indices))
        with preserve_state():
            first, second = (split.env.load(indices, seeds + k).nan_to_num() for k in (0, 100))
        return bool(self.settings.env_augmentation) or not torch.equal(first, second)

    def _place_data(self, workers: int) -> None:
        for env in self.data.environments:
            env.work_on(self.device, workers)

    def _build_method(self) -> None:
        data, shape = self.data, self.data.dataset.input_shape
        task = data.task.fitted(data.targets("train"))
        if self.seed != self.experiment.seed:  # Otherwise it goes on from the data, as the host's.
            seed_everything(self.seed)
        n_train = len(data.parts("train", "in"))
        self.algorithm: Any = self.entry.load()(shape, task.n_outputs, n_train, self.hparams)
        self.method = as_predictor(self.algorithm.to(self.device), shape, task)
        if data.ranges:
            self.method.outlier_rule = data.ranges.outlier_rule(shape[0])
        self.method.set_classes(data.dataset.class_names)
        sample = cache(self._sample)
        for module in self.algorithm.modules():
            if isinstance(module, FitsStatistics):
                module.fit_statistics(sample)
        if data.has_integer_inputs:
            self.method.takes_integers = True

    def _sample(self) -> torch.Tensor:
        """A sample of the training inputs."""
        splits = self.data.parts("train", "in")
        parts = (split.sample(math.ceil(SAMPLED_INPUTS / len(splits))) for split in splits)
        return torch.cat([part.env.load(part.indices) for part in parts]).to(self.device)

    def _check_method(self) -> None:
        self.method.check_context_size(max(self.settings.context_sizes))
        # A NaN would seem to be divergence, unless the method takes it for a missing value.
        for env in self.data.environments:
            if (index := first_non_finite(env)) is not None:
                with torch.no_grad(), preserve_state():
                    logits = self.method.predict(env.load(np.array([index])).to(self.device))
                if not logits.isfinite().all():
                    raise UserError(non_finite(env, index))
                notices.warn(non_finite(env, index), about=NON_FINITE)
        if self.settings.examples_per_pass:
            with preserve_state(self.algorithm):
                check_passes(self.algorithm, self.device)

    def _cache_features(self, workers: int) -> None:
        backbone = self.method.frozen_backbone() if isinstance(self.method, Method) else None
        if backbone is None or len(self.method.input_shape) == 1:
            return
        if self.settings.data_augmentation and not all(e.in_memory for e in self.data.environments):
            raise UserError("freeze_backbone caches features: set data_augmentation to false.")
        from domainbed_icrm.data.features import through_frozen

        self.data = self.data.over(through_frozen(self.data.dataset, backbone))
        self._place_data(workers)

    def _feeds(self) -> list[Feed]:
        settings, group = self.settings, self.group
        length = getattr(self.method, "sequence_length", 1)
        common: dict[str, Any] = {
            "seed": self.seed,
            "batch_size": int(settings.batch_size),
            "envs_per_step": settings.envs_per_step,
            "n_steps": self.n_steps,
            "loader": self.loader,
            "device": self.device,
        }
        labelled_feed = partial(
            registry.find("feed", self.entry.sampling).load(),
            self.data.parts("train", "in"),
            class_balanced=settings.class_balanced,
            variety=settings.context_variety,
            wrapping=FEW_WRAP if settings.vector_inputs else 1.0,
            sequence_length=length if length > 1 else 0,
            transform=self._new_environments() if settings.env_augmentation else None,
        )
        feeds = [labelled_feed(stream=n, **common) for n in range(self.trainer.n_batches)]
        if group.size > 1:
            feeds[0].deal = partial(shard, unit=length, rank=group.rank, n_ranks=group.size)
            feeds[0].deal(feeds[0].draw(0))  # Too small a step is refused before any is taken.
        if self.experiment.adapts_to_tests:
            feeds.append(Feed(self.data.parts("test", "uda"), stream=len(feeds), **common))
        return feeds

    def _new_environments(self) -> Any:
        from domainbed_icrm.data.transforms import NewEnvironments

        names, strength = self.settings.env_transforms, self.settings.env_augmentation
        splits = self.data.parts("train", "in")
        with preserve_state():
            return NewEnvironments(names, strength, self.data.dataset, splits, self.device)

    @cached_property
    def _attention(self) -> Callable[[], AbstractContextManager[None]]:
        """The baseline and our own methods take no second derivative, so they stay fused."""
        name = self.entry.name
        is_ours = steps_by_its_loss(self.algorithm) and registry.is_built_in("algorithm", name)
        if is_ours or name == BASELINE or not encoder_of(self.hparams):
            return nullcontext
        from domainbed_icrm.networks.encoders import attention_with_second_derivative

        return attention_with_second_derivative

    @cached_property
    def _remedy(self) -> str:
        """For a step that runs out of memory."""
        settings, examples = self.settings, int(self.examples_per_step)
        count = max(1, min(settings.examples_per_pass or examples, examples) // 4)
        exact = f'Set "examples_per_pass": {count} in the hyperparameters'
        if self.has_frozen_bn is False:
            exact += ', which needs "freeze_bn": true'
        smaller = "examples_per_step" if settings.examples_per_step else "batch_size"
        return f"A step has {examples:,} examples. {exact}; or lower {smaller}."
