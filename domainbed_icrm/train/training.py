"""A job's data, algorithm, feeds and trainer: everything that a training step needs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch

from domainbed_icrm import notices
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.encoders import encoder_of, timm_of
from domainbed_icrm.catalogue.hparams import as_begun
from domainbed_icrm.data.contents import first_non_finite
from domainbed_icrm.data.environment import NON_FINITE, non_finite
from domainbed_icrm.data.feed import Feed
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.new_environments import NewEnvironments
from domainbed_icrm.data.sampling import shard
from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import UserError, out_of_memory_means
from domainbed_icrm.methods.base import Method, steps_by_its_loss
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.methods.state import leaving_no_trace, seed_everything
from domainbed_icrm.networks.encoders import attention_with_second_derivative
from domainbed_icrm.networks.in_passes import check_passes
from domainbed_icrm.records import Origin
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.train import budget
from domainbed_icrm.train.devices import autocast, choose_precision, repeatable_kernels
from domainbed_icrm.train.distributed import Group
from domainbed_icrm.train.feature_cache import as_features
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.job_data import JobData, has_integer_inputs, load_data
from domainbed_icrm.train.origin import origin_of
from domainbed_icrm.train.stored_readers import revision_in_use
from domainbed_icrm.train.trainers import trainer_class
from domainbed_icrm.train.unused import Watched, unused_hparams

SAMPLED_INPUTS = 20_000


class Training:
    """Building it checks all of a job's input, and writes nothing."""

    settings = JobSettings()

    def __init__(
        self,
        args: JobArgs,
        device: torch.device,
        group: Group | None = None,
        workers: int = 0,
        data: JobData | None = None,
        earlier: Hparams | None = None,
    ) -> None:
        """`earlier` has the values that the job began with, which outlast a change of defaults."""
        self.device, self.group = device, group or Group()
        self.entry = entry = registry.algorithm(args.algorithm)
        if self.group.size > 1 and not entry.distributed:
            raise UserError(f"{entry.name} runs on one device: its entry is not `distributed`.")
        self.hparams = hparams = Watched(args.resolve_hparams())
        self._keep(as_begun(entry.name, earlier or {}))
        hparams["precision"] = choose_precision(
            "fp32" if entry.base else hparams["precision"], device
        )

        #: As loaded; `data` may come to hold cached features instead.
        self.source = self.data = data or load_data(args, hparams)
        for env in self.data.environments:
            env.work_on(device, workers)
        dataset, n_train = self.data.dataset, len(self.data.parts("train", "in"))
        self.args = replace(args, test_envs=self.data.indices("test"))
        if not dataset.fixed_split and args.test_envs:
            self.args = args  # The host keeps the order given.
        self.n_steps: int = args.steps or self.settings.steps or dataset.N_STEPS
        self.checkpoint_freq: int = (
            args.checkpoint_freq or self.settings.checkpoint_freq or dataset.CHECKPOINT_FREQ
        )
        hparams.update(steps=self.n_steps, checkpoint_freq=self.checkpoint_freq)

        trainer = trainer_class(entry)
        if not earlier:
            budget.size_the_step(args, hparams, n_train, trainer.n_batches)
        self.seed = args.seed if self.settings.job_format == 1 else args.training_seed
        if (
            self.seed != args.seed
        ):  # Otherwise the random state goes on from the data, as the host's.
            seed_everything(self.seed)
        self.algorithm: Any = entry.load()(
            dataset.input_shape, dataset.num_classes, n_train, hparams
        )
        self.method = as_method(self.algorithm.to(device), dataset.input_shape)
        sample = cache(self._sample)
        for module in self.algorithm.modules():
            if hasattr(module, "meet_data"):
                module.meet_data(dataset.class_names, sample)
        self._read = set(hparams.read)
        if self.method.overrides("loss", Method):
            self._read |= {"lr", "weight_decay"}  # Its optimizer is made on first use.
        self.method.check_context_size(max(self.settings.context_sizes))
        if has_integer_inputs(dataset):
            self.method.takes_integers = True
        self._check_inputs()
        if self.settings.examples_per_pass:
            with leaving_no_trace(self.algorithm):
                check_passes(self.algorithm, device)

        self.loader = Loader(self.data.environments, workers, device)
        self._cache_features()
        self.trainer = trainer(self.algorithm, hparams, device, self.group)
        #: The labelled batches of a step, and then any unlabeled test examples.
        self.feeds = self._feeds()
        consumed = trainer.n_batches * self.feeds[0].examples_per_step()
        self.budget = budget.measure(
            self.algorithm, self.source.parts("train", "in"), consumed, hparams
        )

    def step(self, step: int) -> Mapping[str, Any]:
        """Update number `step`; gives what the algorithm reports."""
        with out_of_memory_means(self._remedy), self._attention():
            batches = [feed.batch(step) for feed in self.feeds]
            extra = batches.pop() if len(batches) > self.trainer.n_batches else None
            return self.trainer.step(step, batches, list(extra.groups(extra.x)) if extra else None)

    def _sample(self) -> torch.Tensor:
        """Of the training inputs."""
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
        with self.loader, repeatable_kernels(allow_tf32=not self.entry.base):
            yield

    def autocast(self) -> Any:
        return autocast(self.settings.precision, self.device)

    @property
    def samplers(self) -> dict[str, Feed]:
        """The feeds, by the argument of `update` that each fills."""
        names = [*("minibatches", "outer")[: self.trainer.n_batches], "unlabeled"]
        return dict(zip(names, self.feeds, strict=False))

    @cached_property
    def backbone_revision(self) -> str | None:
        hparams = dict(self.hparams)
        name = encoder_of(hparams) or timm_of(hparams)
        return name and revision_in_use(name, hparams["weights"])

    @cached_property
    def origin(self) -> Origin:
        return origin_of(self.args, self.hparams, self.algorithm, [self.trainer, self.feeds[0]])

    @cached_property
    def unused(self) -> dict[str, str]:
        parts = [self.trainer, self.feeds[0]]
        return unused_hparams(
            self.args, self.hparams, self._read, self.algorithm, parts, self.budget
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

    def _cache_features(self) -> None:
        backbone = self.method.frozen_backbone()
        if backbone is None or len(self.method.input_shape) == 1:
            return
        if self.settings.data_augmentation and not all(e.in_memory for e in self.data.environments):
            raise UserError("freeze_backbone caches features: set data_augmentation to false.")
        self.data = as_features(self.data, backbone, self.loader)

    def _feeds(self) -> list[Feed]:
        settings, group = self.settings, self.group
        common: dict[str, Any] = {"seed": self.seed, "batch_size": int(settings.batch_size)}
        common |= {"envs_per_step": settings.envs_per_step, "n_steps": self.n_steps}
        common |= {"loader": self.loader, "device": self.device}
        splits, length = self.data.parts("train", "in"), self.method.sequence_length
        labelled: dict[str, Any] = {
            "class_balanced": settings.class_balanced,
            "variety": settings.context_variety,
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
        if self.args.task == "domain_adaptation":
            feeds.append(Feed(self.data.parts("test", "uda"), stream=len(feeds), **common))
        return feeds

    def _new_environments(self, splits: list[Split]) -> NewEnvironments | None:
        if not (strength := self.settings.env_augmentation):
            return None
        names = self.settings.env_transforms
        with leaving_no_trace():
            return NewEnvironments(names, strength, self.data.dataset, splits, self.device)
