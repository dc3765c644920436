"""Trainers: one step of an algorithm, with its schedule, precision and processes."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from domainbed_icrm.catalogue import registry
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.base import Loss, Method, own_update, steps_by_its_loss
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.train import graphs
from domainbed_icrm.train.devices import autocast
from domainbed_icrm.train.distributed import Group
from domainbed_icrm.train.schedule import rate_factor, scaled_rates

Unlabeled = list[Tensor] | None


class Trainer:
    """Calls the algorithm's own `update`, as DomainBed does. A subclass overrides `update`."""

    settings = JobSettings()
    #: How many independent batches a step takes.
    n_batches: ClassVar[int] = 1

    def __init__(self, algorithm: Any, hparams: Hparams, device: torch.device, group: Group):
        self.algorithm, self.hparams, self.device, self.group = algorithm, hparams, device, group

    def step(self, step: int, batches: list[Batch], unlabeled: Unlabeled) -> Mapping[str, Any]:
        """What the algorithm reports, over all processes."""
        settings, group = self.settings, self.group
        group.share = batches[0].share
        factor = rate_factor(settings.lr_schedule, step, settings.steps or 1)
        if self.graphed:
            with autocast(settings.precision, self.device):
                return self.graphed(batches[0], factor)
        with autocast(settings.precision, self.device), scaled_rates(factor):
            losses = self.update(batches, unlabeled) or {}
        if group.size == 1:
            return losses
        return {name: group.total(value * group.share) for name, value in losses.items()}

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
            graphs.say_why_not(reason)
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

    def _shared(self, part: Batch, is_last: bool) -> Loss:
        # Processes may make unequal numbers of passes, so only the last may meet the others.
        with nullcontext() if is_last else self._replica.no_sync():
            return self._replica(part)

    @cached_property
    def _replica(self) -> Any:
        return self.group.replicate(_Objective(self.algorithm))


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
    return registry.find("trainer", entry.trainer or registry.PREFIX + usual).load()
