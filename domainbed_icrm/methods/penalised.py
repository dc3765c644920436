"""Stand-ins for DomainBed's IRM and VREx: a risk plus a penalty across environments."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.core.task import ANY_TASK, Task
from domainbed_icrm.data.batch import Batch, Minibatches
from domainbed_icrm.methods.base import Loss
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.registry.presets import is_quick_colored_mnist
from domainbed_icrm.settings import PRESETS, Hparam, JobSettings, number


class PenaltySettings(JobSettings):
    """`<prefix>_lambda` and `<prefix>_penalty_anneal_iters`, with DomainBed's values and draws."""

    prefix: ClassVar[str]
    usual_weight: ClassVar[float]

    @classmethod
    def specs(cls, dataset: str = "", preset: str = PRESETS[0]) -> dict[str, Hparam]:
        if is_quick_colored_mnist(dataset, preset):
            weight = Hparam(1e4, lambda r: 10 ** r.uniform(2, 5), number(0), firm=True)
            start = Hparam(200, rule=number(0), firm=True)
        else:
            weight = Hparam(cls.usual_weight, lambda r: 10 ** r.uniform(-1, 5), number(0))
            start = Hparam(500, lambda r: int(10 ** r.uniform(0, 4)), number(0))
        own = {f"{cls.prefix}_lambda": weight, f"{cls.prefix}_penalty_anneal_iters": start}
        return own | super().specs(dataset, preset)

    @property
    def weight(self) -> float:
        return self.hparams[f"{self.prefix}_lambda"]

    @property
    def warm_up(self) -> int:
        return self.hparams[f"{self.prefix}_penalty_anneal_iters"]


class PenalisedERM(ERM):
    settings = PenaltySettings()
    tasks = ANY_TASK
    update_count: Tensor

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        super()._build_for(input_shape, num_classes)
        # DomainBed's counter. Reading it would wait for the device, so `steps_begun` mirrors it.
        self.register_buffer("update_count", torch.tensor([0]))
        self.steps_begun = 0

    def risk_and_penalty(self, outputs: Minibatches) -> tuple[Tensor, Tensor]:
        """From each environment's (logits, labels)."""
        raise NotImplementedError

    def start_step(self) -> None:
        if self.steps_begun == self.settings.warm_up:  # Adam's moments do not suit the new scale.
            self.optimizer.state.clear()
        self.steps_begun += 1
        self.update_count += 1

    def is_warm(self) -> bool:
        return self.steps_begun - 1 >= self.settings.warm_up

    def loss(self, batch: Batch) -> Loss:
        outputs = zip(batch.groups(self.logits(batch)), batch.groups(batch.y), strict=True)
        risk, penalty = self.risk_and_penalty(list(outputs))
        weight = self.settings.weight if self.is_warm() else 1.0
        return {"loss": risk + weight * penalty, "nll": risk, "penalty": penalty}

    def _load_from_state_dict(self, *args: Any, **named: Any) -> None:
        super()._load_from_state_dict(*args, **named)
        self.steps_begun = int(self.update_count)


class IRMSettings(PenaltySettings):
    prefix, usual_weight = "irm", 1e2


class IRM(PenalisedERM, stateless=True):
    settings = IRMSettings()
    phase = PenalisedERM.is_warm

    def risk_and_penalty(self, outputs: Minibatches) -> tuple[Tensor, Tensor]:
        terms = [(self.task.loss(z, y), _squared_slope(self.task, z, y)) for z, y in outputs]
        risk, penalty = (torch.stack(term).mean() for term in zip(*terms, strict=True))
        return risk, penalty


def _squared_slope(task: Task, logits: Tensor, y: Tensor) -> Tensor:
    """The risk's slope in a scale on the logits, squared without bias by using two halves."""
    scale = logits.new_ones((), requires_grad=True)
    halves = (task.loss(logits[start::2] * scale, y[start::2]) for start in (0, 1))
    even, odd = (torch.autograd.grad(risk, scale, create_graph=True)[0] for risk in halves)
    return even * odd


class VRExSettings(PenaltySettings):
    prefix, usual_weight = "vrex", 1e1


class VREx(PenalisedERM, stateless=True):
    settings = VRExSettings()
    phase = PenalisedERM.is_warm

    def risk_and_penalty(self, outputs: Minibatches) -> tuple[Tensor, Tensor]:
        risks = torch.stack([self.task.loss(logits, y) for logits, y in outputs])
        mean = risks.mean()
        return mean, (risks - mean).square().mean()
