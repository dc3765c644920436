"""Invariant risk minimisation (Arjovsky et al. 2019): the stand-in for DomainBed's."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.data.batch import Minibatches
from domainbed_icrm.methods.penalised import PenalisedERM, PenaltySettings


class IRMSettings(PenaltySettings):
    prefix, usual_weight = "irm", 1e2


class IRM(PenalisedERM, stateless=True):
    settings = IRMSettings()
    phase = PenalisedERM.is_warm

    def risk_and_penalty(self, outputs: Minibatches) -> tuple[Tensor, Tensor]:
        terms = [(F.cross_entropy(z, y), _squared_slope(z, y)) for z, y in outputs]
        risk, penalty = (torch.stack(term).mean() for term in zip(*terms, strict=True))
        return risk, penalty


def _squared_slope(logits: Tensor, y: Tensor) -> Tensor:
    """The risk's slope in a scale on the logits, squared without bias by using two halves."""
    scale = logits.new_ones((), requires_grad=True)
    halves = (F.cross_entropy(logits[start::2] * scale, y[start::2]) for start in (0, 1))
    even, odd = (torch.autograd.grad(risk, scale, create_graph=True)[0] for risk in halves)
    return even * odd
