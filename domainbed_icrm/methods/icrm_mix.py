"""ICRM-Mix: ICRM trained without environment labels (section D.2.2)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from domainbed_icrm.methods.base import Minibatches
from domainbed_icrm.methods.icrm import ICRM


class ICRM_Mix(ICRM):
    """Its sequences are drawn from the pooled environments."""

    #: The training loop draws from the whole pool and says so. Other callers give DomainBed's
    #: minibatch per environment, and those are mixed here.
    batches_are_pooled = False

    def erm_losses(self, minibatches: Minibatches) -> Iterator[Tensor]:
        if not self.batches_are_pooled:
            x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
            orders = torch.randperm(len(y)).split([len(labels) for _, labels in minibatches])
            minibatches = [(x[order], y[order]) for order in orders]
        return super().erm_losses(minibatches)
