"""A job's algorithm and batches: everything that one training step needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm import registry
from domainbed_icrm.algorithms import FAMILY
from domainbed_icrm.data.loading import Loader, to_device
from domainbed_icrm.data.sampling import Sampler, shard
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.run.devices import autocast, choose_precision
from domainbed_icrm.run.distributed import Group
from domainbed_icrm.run.feature_cache import as_features
from domainbed_icrm.run.job_args import JobArgs
from domainbed_icrm.run.job_data import JobData, load_data
from domainbed_icrm.run.schedule import rate_factor, scaled_rates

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
    ) -> None:
        self.device, self.group = device, group or Group()
        entry = registry.algorithm(args.algorithm)
        if self.group.size > 1 and not entry.distributed:
            raise UserError(
                f"{entry.name} runs on one device; torchrun is for ICRM's family and ERM."
            )
        self.hparams = hparams = args.resolve_hparams()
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

        shape = dataset.input_shape
        self.algorithm: Any = entry.load()(shape, dataset.num_classes, len(splits), hparams)
        self.algorithm.to(device)
        self.method = as_method(self.algorithm, shape)
        self.method.check_context_size(max(hparams["context_sizes"]))
        if entry.sampling == "pooled":
            vars(self.method)["batches_are_pooled"] = True

        self.loader = Loader(self.data.environments, workers)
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
