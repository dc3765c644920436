"""Variance risk extrapolation (Krueger et al. 2021): the stand-in for DomainBed's."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.data.batch import Minibatches
from domainbed_icrm.methods.penalised import PenalisedERM, PenaltySettings


class VRExSettings(PenaltySettings):
    prefix, usual_weight = "vrex", 1e1


class VREx(PenalisedERM, stateless=True):
    settings = VRExSettings()
    phase = PenalisedERM.is_warm

    def risk_and_penalty(self, outputs: Minibatches) -> tuple[Tensor, Tensor]:
        risks = torch.stack([F.cross_entropy(logits, y) for logits, y in outputs])
        mean = risks.mean()
        return mean, (risks - mean).square().mean()
