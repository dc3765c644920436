"""TENT (Wang et al. 2021)."""

import torch
from torch import Tensor

from domainbed_icrm.adapt.bn_adapt import BN_Adapt
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.settings import JobSettings, Setting, integer, number, one_of

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


class TENTSettings(JobSettings):
    tent_steps = Setting(10, integer(1, 1000))
    tent_lr = Setting[float](lambda hparams: hparams["lr"], number(0))
    tent_optimizer = Setting("sgd", one_of(*OPTIMIZERS), release="adam")


class TENT(BN_Adapt, isolates=True):
    """Lowers the entropy of its predictions through BatchNorm's scales and shifts."""

    settings = TENTSettings()

    def reset(self) -> None:
        super().reset()
        self.layers = [layer.requires_grad_() for layer in batch_norms(self.network)]
        self.affine = [p for layer in self.layers for p in layer.parameters(recurse=False)]
        self.optimizer = OPTIMIZERS[self.settings.tent_optimizer](
            self.affine, self.settings.tent_lr
        )

    @torch.enable_grad()
    def observe(self, x: Tensor) -> None:
        for layer in self.layers:
            layer.train()
        # BatchNorm refuses a single value; a second copy has the same statistics.
        batch = x if len(x) > 1 else torch.cat([x, x])
        for _ in range(self.settings.tent_steps):
            logits = self.network(batch)
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
            self.optimizer.zero_grad()
            entropy.backward(inputs=self.affine)
            self.optimizer.step()
        self.blend_statistics(x, weight=1.0)
