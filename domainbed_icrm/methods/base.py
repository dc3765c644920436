"""What the methods share: DomainBed's `update`, derived from a loss; and wrappers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from domainbed_icrm import registry
from domainbed_icrm.core.predictor import Predictor, Shape
from domainbed_icrm.core.task import ANY_TASK, Classification, Task
from domainbed_icrm.data.batch import Batch, Minibatches
from domainbed_icrm.data.environment import Split
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import HAS_FUSED_ADAM
from domainbed_icrm.runtime.state import copy_module
from domainbed_icrm.settings import Hparams, JobSettings, Setting

#: The objective, alone or under "loss" beside other numbers to record.
Loss = Tensor | Mapping[str, Tensor]
Losses = dict[str, float | Tensor]


class Method(Predictor):
    """A subclass defines `loss` and `answer`. It may define `encode`, or an `update` of its own."""

    #: The fused kernel is faster, but it rounds differently from DomainBed's optimizers.
    fused_adam: ClassVar[bool] = False
    #: Consecutive examples that must stay together when a step is shared out.
    sequence_length = 1

    def __init_subclass__(cls, **more: Any) -> None:
        super().__init_subclass__(**more)
        if vars(cls).keys() & {"loss", "update"} and "tasks" not in vars(cls):
            cls.tasks = Predictor.tasks  # A loss of its own may take classes for granted.

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, hparams)
        self._build_for(self.input_shape, num_classes)

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        """Makes a built-in method's layers, which spares it DomainBed's constructor."""

    def loss(self, batch: Batch) -> Loss:
        """The mean over the batch. Read no value off the device here: that stalls each step."""
        raise NotImplementedError

    def logits(self, batch: Batch) -> Tensor:
        """[examples, classes], as training sees them."""
        return self.predict(batch.x)

    def passes(self, batch: Batch) -> list[Batch]:
        """The parts of a batch whose gradients are accumulated, one call of `loss` each."""
        return [batch]

    def start_step(self) -> None:
        """Called once in each step, before its first `loss`."""

    def phase(self) -> Hashable:
        """For `cuda_graph`: it changes whenever `start_step` changes what `loss` does in Python.

        A class that has a `start_step`, if only by inheritance, is captured only if it defines it.
        """
        return None

    def frozen_backbone(self) -> torch.nn.Module | None:
        """If there is one, its features are computed once, and `loss` gets those as inputs."""
        return None

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """Made on first use, so that it has the layers that a subclass adds."""
        lr, decay = self.settings.lr, self.settings.weight_decay
        fused = ((self.fused_adam or self.settings.vector_inputs) and HAS_FUSED_ADAM) or None
        groups: dict[float, list[Tensor]] = {}
        for name, weight in self.named_parameters():
            # Decay would pull a normalisation's trust in its prior back to where it began.
            groups.setdefault(0 if name.endswith(".worth") else decay, []).append(weight)
        listed = [{"params": own, "weight_decay": rate} for rate, own in groups.items()]
        return torch.optim.Adam(listed, lr, weight_decay=decay, fused=fused)

    def update(self, minibatches: Minibatches | Batch, unlabeled: object = None) -> Losses:
        """DomainBed's step, on a list of (x, y) that are each from one environment."""
        losses = self.backward(Batch.of(minibatches))
        self.optimizer.step()
        return losses

    def backward(self, batch: Batch, loss: Callable[[Batch, bool], Loss] | None = None) -> Losses:
        """Set the gradients. A trainer's `loss` replaces ours, and is told which pass is last."""
        self.start_step()
        return {name: logged(total) for name, total in self.gradients(batch, loss).items()}

    def gradients(
        self, batch: Batch, loss: Callable[[Batch, bool], Loss] | None = None
    ) -> dict[str, Tensor]:
        """The part of `backward` that a graph can capture."""
        self.optimizer.zero_grad()
        totals: dict[str, Tensor] = {}
        parts = self.passes(batch)
        for part in parts:
            found = loss(part, part is parts[-1]) if loss else self.loss(part)
            terms = {"loss": found} if isinstance(found, Tensor) else found
            if len(parts) > 1:
                terms = {name: term * (len(part.y) / len(batch.y)) for name, term in terms.items()}
            terms["loss"].backward()
            for name, term in terms.items():
                totals[name] = totals[name] + term.detach() if name in totals else term.detach()
        return totals


def steps_by_its_loss(algorithm: Any) -> bool:
    """True for a `Method`, or its class, that has no `update` of its own."""
    update = getattr(algorithm, "update", None)
    return getattr(update, "__func__", update) is Method.update


def own_update(algorithm: Any, batch: Minibatches | Batch, unlabeled: object) -> Any:
    """Call `update`, with DomainBed's list unless it is known to take a `Batch`."""
    if isinstance(batch, Batch) and not steps_by_its_loss(algorithm):
        return algorithm.update(batch.minibatches(), unlabeled)
    return algorithm.update(batch, unlabeled)


def logged(value: Tensor) -> float | Tensor:
    """A loss to return from `update`. Reading it off an accelerator would stall each step."""
    return value.item() if value.is_cpu else value.detach()


class Wrapper(nn.Module):
    """The class of a `WrapperEntry`. A subclass defines `update` and `predict`."""

    settings = JobSettings()
    task: Task = Classification()
    base_name: ClassVar[str]
    #: Its base predicts for it.
    is_wrapper = True

    @classmethod
    @cache
    def around(cls, name: str, base_name: str) -> type["Wrapper"]:
        return type(name, (cls,), {"base_name": base_name, "__module__": cls.__module__})

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__()
        self.hparams = hparams
        self.input_shape = tuple(input_shape)
        base_class = registry.algorithm(self.base_name).load()
        self.base: Any = base_class(input_shape, num_classes, num_domains, hparams)

    def export(self) -> nn.Module:
        """A copy of the base that needs nothing of the wrapper."""
        return copy_module(self.base)


class AtOnceSettings(JobSettings):
    steps = Setting[int | None](1)
    early_stopping = Setting(False)
    env_augmentation = Setting(0.0)
    precision = Setting("fp32")


class FittedAtOnce(Method):
    """Its job's one step is `fit`, on all training examples."""

    settings = AtOnceSettings()
    tasks = ANY_TASK
    uses_context = False

    def update(self, minibatches: Minibatches | Batch, unlabeled: object = None) -> Losses:
        raise UserError(f"{type(self).__name__} takes no steps. Train it with `fit`, or in a job.")

    def fit(self, splits: Sequence[Split], seed: int) -> None:
        """There is a split for each training domain."""
        raise NotImplementedError

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        return self(queries.flatten(1)).expand(len(sizes), -1, -1)
