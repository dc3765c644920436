"""TENT (Wang et al. 2021)."""

from torch import Tensor

from domainbed_icrm.adapt.descent import OPTIMIZERS, RATES, Descent, entropy
from domainbed_icrm.settings import JobSettings, Setting, integer, number, one_of


class TENTSettings(JobSettings):
    tent_steps = Setting(10, integer(1, 1000))
    tent_lr = Setting[float](lambda hparams: hparams["lr"], number(0))
    tent_optimizer = Setting("sgd", one_of(*OPTIMIZERS), release="adam")


class TENT(Descent, isolates=True):
    """Lowers the entropy of its predictions through the normalisations' scales and shifts."""

    settings, prefix = TENTSettings(), "tent"
    grid = (("tent_lr", RATES), ("tent_steps", (1, 10)))
    presets_as_published = ("paper", "release")

    def update(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        self.descend(entropy(logits).mean())
        return logits
