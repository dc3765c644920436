"""A job's algorithm and batches: everything that one training step needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices, registry
from domainbed_icrm.algorithms import FAMILY
from domainbed_icrm.data.contents import first_non_finite
from domainbed_icrm.data.environment import NON_FINITE, non_finite
from domainbed_icrm.data.loading import Loader, to_device
from domainbed_icrm.data.sampling import Sampler, shard
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.records import Origin
from domainbed_icrm.run import budget
from domainbed_icrm.run.devices import autocast, choose_precision
from domainbed_icrm.run.distributed import Group
from domainbed_icrm.run.feature_cache import as_features
from domainbed_icrm.run.job_args import JobArgs
from domainbed_icrm.run.job_data import JobData, has_integer_inputs, load_data
from domainbed_icrm.run.origin import origin_of
from domainbed_icrm.run.schedule import rate_factor, scaled_rates
from domainbed_icrm.run.unused import Watched, unused_hparams

PendingBatch = Callable[[], tuple[Tensor, Tensor]]
Batches = dict[str, list[tuple[Tensor, Tensor]]]
#: A step leaves the processor's caches cold, which doubles the cost of loading a small batch.
#: So in-memory data is loaded for several steps in a row, up to these limits.
STEPS_AT_ONCE, BYTES_AT_ONCE = 32, 2**23


class Training:
    """Building it checks all of a job's input, and writes nothing."""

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
        entry = registry.algorithm(args.algorithm)
        if self.group.size > 1 and not entry.distributed:
            raise UserError(
                f"{entry.name} runs on one device; torchrun is for ICRM's family and ERM."
            )
        self.hparams = hparams = Watched(args.resolve_hparams())
        self._keep(earlier or {})
        asked = "fp32" if entry.base else hparams["precision"]
        hparams["precision"] = choose_precision(asked, device)
        # As in the host. MAP's finite difference also cannot bear TF32's rounding.
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        torch.backends.cudnn.allow_tf32 = not entry.base

        self.data = data or load_data(args, hparams)
        dataset, splits = self.data.dataset, self.data.parts("train", "in")
        self.args = replace(args, test_envs=self.data.indices("test"))
        if not dataset.fixed_split and args.test_envs:
            self.args = args  # The host keeps the order given.
        for name, usual in (
            ("steps", dataset.N_STEPS),
            ("checkpoint_freq", dataset.CHECKPOINT_FREQ),
        ):
            hparams[name] = getattr(args, name) or hparams[name] or usual
        self.n_steps: int = hparams["steps"]
        self.checkpoint_freq: int = hparams["checkpoint_freq"]

        shape, algorithm_class = dataset.input_shape, entry.load()
        n_batches = 1 + getattr(algorithm_class, "takes_outer_batch", False)
        if examples := hparams["examples_per_step"]:
            n_envs = min(hparams["envs_per_step"] or len(splits), len(splits))
            hparams["batch_size"] = budget.batch_size_for(examples, n_batches * n_envs, entry.name)
        self.algorithm: Any = algorithm_class(shape, dataset.num_classes, len(splits), hparams)
        self._read = set(hparams.read)
        self.algorithm.to(device)
        self.method = as_method(self.algorithm, shape)
        self.method.check_context_size(max(hparams["context_sizes"]))
        if has_integer_inputs(dataset):
            self.method.takes_integers = True
        self._check_inputs()
        if entry.sampling == "pooled":
            vars(self.method)["batches_are_pooled"] = True

        self.loader = Loader(self.data.environments, workers)
        #: As loaded, even where training reads cached features.
        self.source = self.data
        if (
            registry.built_in_name("algorithm", entry.name) in FAMILY
            and hparams["freeze_backbone"]
            and len(shape) > 1
        ):
            if hparams["data_augmentation"] and not all(e.in_memory for e in dataset.datasets):
                raise UserError("freeze_backbone caches features: set data_augmentation to false.")
            self.data = as_features(self.data, self.algorithm.featurizer, self.loader)
            splits = self.data.parts("train", "in")

        options = (args.seed, int(hparams["batch_size"]), hparams["envs_per_step"])
        sampler = Sampler(splits, *options, entry.sampling, hparams["class_balanced"])
        #: Each is a stream of its own: the batch, MAP's second batch, unlabeled test examples.
        self.samplers = {"minibatches": sampler}
        if getattr(self.algorithm, "takes_outer_batch", False):
            self.samplers["outer"] = sampler
        if args.task == "domain_adaptation":
            self.samplers["unlabeled"] = Sampler(self.data.parts("test", "uda"), *options)
        self._ahead: dict[int, tuple[float, dict[str, list[PendingBatch]]]] = {}
        self._loaded: dict[int, tuple[float, Batches]] = {}
        shard(sampler.draw(0), self._unit, self.group.rank, self.group.size)
        consumed = n_batches * sampler.examples_per_step()
        self.budget = budget.measure(
            self.algorithm, self.source.parts("train", "in"), consumed, hparams
        )

    @cached_property
    def origin(self) -> Origin:
        return origin_of(self.args, self.hparams, self.algorithm)

    @cached_property
    def unused(self) -> dict[str, str]:
        return unused_hparams(self.args, self.hparams, self._read, self.algorithm, self.budget)

    def _keep(self, earlier: Hparams) -> None:
        worked_out = {"precision", "steps", "checkpoint_freq"}
        if self.hparams["examples_per_step"]:
            worked_out.add("batch_size")
        for name in sorted(earlier.keys() & self.hparams.keys() - worked_out):
            if earlier[name] != dict(self.hparams)[name]:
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

    def step(self, step: int) -> dict[str, Any]:
        """Update number `step`; gives what the algorithm reports."""
        batches = self.batches(step)
        minibatches = batches.pop("minibatches")
        unlabeled = [x for x, _ in batches.pop("unlabeled")] if "unlabeled" in batches else None
        factor = rate_factor(self.hparams["lr_schedule"], step, self.n_steps)
        with self.autocast(), scaled_rates(factor), self.group.replicated(self.algorithm):
            losses = self.algorithm.update(minibatches, unlabeled, **batches) or {}
        if self.group.size == 1:
            return losses
        return {name: self.group.total(value * self.group.share) for name, value in losses.items()}

    def batches(self, step: int) -> Batches:
        """This step's, on the device."""
        if step not in self._loaded:
            self._load_from(step)
        self.group.share, loaded = self._loaded.pop(step)
        return {
            name: [(to_device(x, self.device), to_device(y, self.device)) for x, y in pairs]
            for name, pairs in loaded.items()
        }

    def autocast(self) -> Any:
        return autocast(self.hparams["precision"], self.device)

    @property
    def _unit(self) -> int:
        return getattr(self.algorithm, "sequence_length", 1)

    def _load_from(self, first: int) -> None:
        self._loaded = {first: self._load(first)}
        if all(env.in_memory for env in self.data.environments):
            size = sum(x.nbytes for pairs in self._loaded[first][1].values() for x, _ in pairs)
            end = min(first + min(STEPS_AT_ONCE, BYTES_AT_ONCE // size), self.n_steps)
            self._loaded |= {step: self._load(step) for step in range(first + 1, end)}

    def _load(self, step: int) -> tuple[float, Batches]:
        """The workers start on the next step's."""
        share, pending = self._ahead.get(step) or self._request(step)
        if self.loader.on_disk:
            self._ahead = {step + 1: self._request(step + 1)}
        return share, {name: [result() for result in results] for name, results in pending.items()}

    def _request(self, step: int) -> tuple[float, dict[str, list[PendingBatch]]]:
        share, pending = 1.0, {}
        for stream, (name, sampler) in enumerate(self.samplers.items()):
            draws = sampler.draw(step, stream)
            if self.group.size > 1 and name == "minibatches":
                whole, draws = draws, shard(draws, self._unit, self.group.rank, self.group.size)
                share = sum(map(len, draws)) / sum(map(len, whole))
            pending[name] = [self.loader.minibatch(sampler.splits, draw) for draw in draws]
        return share, pending
