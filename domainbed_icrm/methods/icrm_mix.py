"""ICRM-Mix: ICRM trained without environment labels (section D.2.2)."""

from dataclasses import replace

import torch

from domainbed_icrm.data.batch import Batch
from domainbed_icrm.methods.icrm import ICRM


class ICRM_Mix(ICRM, stateless=True):
    """Its sequences are drawn from the pooled environments."""

    def passes(self, batch: Batch) -> list[Batch]:
        if not batch.pooled:  # Its feed's is. DomainBed's own loop gives one per environment.
            order = torch.randperm(len(batch.y))
            batch = replace(batch, x=batch.x[order], y=batch.y[order])
        return super().passes(batch)
