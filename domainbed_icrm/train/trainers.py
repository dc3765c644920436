"""Trainers: one step of an algorithm, with its schedule, precision and processes."""

import gc
import importlib
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from domainbed_icrm import registry
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.base import Loss, Method, own_update, steps_by_its_loss
from domainbed_icrm.runtime.devices import autocast, before_step, scaled_rates
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.train import graphs

#: The others wait this long while the first process evaluates.
PATIENCE = timedelta(hours=24)


class Group:
    def __init__(self, alone: bool = False) -> None:
        launched = "TORCHELASTIC_RUN_ID" in os.environ and not alone
        self.size = int(os.environ["WORLD_SIZE"]) if launched else 1
        self.rank = int(os.environ["RANK"]) if launched else 0
        self.is_main = self.rank == 0
        #: This process's fraction of the current step's examples.
        self.share = 1.0
        self._in_step = False
        self._device = torch.device("cpu")
        #: Kept past the group's end. torch 2.2 holds the GIL while it waits for Gloo's threads, and
        #: one that had the last reference to a tensor would wait for the GIL for ever.
        self._latest: deque[Tensor] = deque(maxlen=8)

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if self.size > 1:
            # The first optimizer imports it. By then its default arguments would hold the group.
            importlib.import_module("torch.distributed.nn")
            self._device = device
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        try:
            yield
        finally:
            if self.size > 1:
                dist.destroy_process_group()

    def total(self, value: float | Tensor) -> float | Tensor:
        """The sum over the processes; all must call it."""
        if self.size == 1:
            return value
        summed = torch.as_tensor(value, dtype=torch.float32, device=self._device).clone()
        self._latest.append(summed)
        dist.all_reduce(summed)
        return summed

    def anyone(self, flag: bool) -> bool:
        return bool(self.total(float(flag)))

    @contextmanager
    def pooling_gradients(self, algorithm: nn.Module) -> Iterator[None]:
        """For an `update` that DDP cannot wrap: optimizers step on all processes' gradients."""
        if self.size == 1:
            yield
            return
        if not self._in_step:
            for weight in algorithm.parameters():
                first = weight.detach().contiguous()
                dist.broadcast(first, 0)
                weight.data.copy_(first)
            self._in_step = True
        with before_step(self._pool):
            yield

    def _pool(self, optimizer: Optimizer, *_: object) -> None:
        weights = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        reached = torch.tensor([p.grad is not None for p in weights], device=self._device)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in weights]
        flat = torch.cat([reached.float(), *(g.flatten() for g in gradients)]).mul_(self.share)
        dist.all_reduce(flat)
        anywhere, *sums = flat.split([len(weights), *(p.numel() for p in weights)])
        for weight, gradient, total, share in zip(weights, gradients, sums, anywhere, strict=True):
            if weight.grad is not None or share:
                weight.grad = gradient.copy_(total.view(weight.shape))


def _weighted_sum(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's plain mean would be wrong when 10 sequences are dealt to 8 processes."""
    work = dist.all_reduce(bucket.buffer().mul_(group.share), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


Unlabeled = list[Tensor] | None
#: The share of "one_cycle" in which the rate rises.
WARM_UP = 0.15


def rate_factor(schedule: str, step: int, n_steps: int) -> float:
    """For "one_cycle": a linear rise to 1, then a cosine towards 0."""
    if schedule == "constant":
        return 1.0
    progress = (step + 0.5) / n_steps
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


class Trainer:
    """Calls the algorithm's own `update`, as DomainBed does. A subclass overrides `update`."""

    settings = JobSettings()
    #: How many independent batches a step takes.
    n_batches: ClassVar[int] = 1

    def __init__(self, algorithm: Any, hparams: Hparams, device: torch.device, group: Group):
        self.algorithm, self.hparams, self.device, self.group = algorithm, hparams, device, group
        #: The length of the schedule.
        self.n_steps = self.settings.steps or 1

    def step(self, step: int, batches: list[Batch], unlabeled: Unlabeled) -> Mapping[str, Any]:
        """What the algorithm reports, over all processes."""
        settings, group = self.settings, self.group
        group.share = batches[0].share
        factor = rate_factor(settings.lr_schedule, step, self.n_steps)
        if self.graphed:
            with autocast(settings.precision, self.device):
                return self.graphed(batches[0], factor)
        with autocast(settings.precision, self.device), scaled_rates(factor):
            losses = self.update(batches, unlabeled) or {}
        if group.size == 1:
            return losses
        return {name: group.total(value * group.share) for name, value in losses.items()}

    def close(self) -> None:
        """The training is over."""
        if graphed := vars(self).get("graphed"):  # It is made by the first step.
            graphed.close()

    @cached_property
    def graphed(self) -> graphs.GraphedStep | None:
        if not self.settings.cuda_graph:
            return None
        if type(self) is not GradientTrainer:
            reason: str | None = "the algorithm has an update or a trainer of its own"
        elif self.group.size > 1:
            reason = "the job has several processes"
        else:
            reason = graphs.why_not(self.algorithm, self.device)
        if reason:
            graphs.say_why_not(reason, self.settings)
        return None if reason else graphs.GraphedStep(self.algorithm)

    def update(self, batches: list[Batch], unlabeled: Unlabeled) -> Mapping[str, Any] | None:
        with self.group.pooling_gradients(self.algorithm):
            return own_update(self.algorithm, batches[0], unlabeled)


class GradientTrainer(Trainer):
    """Descends a `Method`'s loss. A subclass may override `descend`."""

    def __init__(self, algorithm: Any, hparams: Hparams, device: torch.device, group: Group):
        if not steps_by_its_loss(algorithm):
            name = type(algorithm).__name__
            raise UserError(f"{type(self).__name__} would pass over the update that {name} has.")
        super().__init__(algorithm, hparams, device, group)

    def update(self, batches: list[Batch], unlabeled: Unlabeled) -> Mapping[str, Any]:
        losses = self.algorithm.backward(batches[0], self._shared if self.group.size > 1 else None)
        self.descend()
        return losses

    def descend(self) -> None:
        """The gradients are there, summed over passes and processes."""
        self.algorithm.optimizer.step()

    def close(self) -> None:
        super().close()
        if vars(self).pop("_replica", None) is not None:
            gc.collect()  # It refers to itself, and would keep the group's threads running.

    def _shared(self, part: Batch, is_last: bool) -> Loss:
        # Processes may make unequal numbers of passes, so only the last may meet the others.
        with nullcontext() if is_last else self._replica.no_sync():
            return self._replica(part)

    @cached_property
    def _replica(self) -> Any:
        """Its backward pass exchanges gradients while it computes the others."""
        replica = DistributedDataParallel(_Objective(self.algorithm))
        replica.register_comm_hook(self.group, _weighted_sum)
        return replica


class _Objective(nn.Module):
    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, batch: Batch) -> Loss:
        return self.method.loss(batch)


class BilevelTrainer(Trainer):
    """For an `update` that also takes `outer`, a second batch."""

    n_batches = 2

    def update(self, batches: list[Batch], unlabeled: Unlabeled) -> Mapping[str, Any] | None:
        return self.algorithm.update(batches[0], unlabeled, outer=batches[1])


def trainer_class(entry: AlgorithmEntry) -> type[Trainer]:
    usual = "gradient" if steps_by_its_loss(entry.load()) else "update"
    return registry.find("trainer", entry.trainer or registry.built_in(usual)).load()
