"""Test-time BatchNorm statistics (Li et al. 2016; Schneider et al. 2020)."""

from torch import Tensor, nn

from domainbed_icrm.adapt import layers
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.settings import Hparams, JobSettings, Setting, number


class BN_Adapt(Adapter, isolates=True):
    """Normalises with the statistics of the batch that it observed last."""

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        missing = None if batch_norms(model) else "BatchNorm"
        layers.check_norms(cls.__name__, model, hparams, missing)

    def weight(self, n_observed: int) -> float:
        """The weight of the observed statistics, against the trained ones."""
        return 1.0

    def observe(self, x: Tensor) -> None:
        layers.blend_statistics(self.network, self.source, x, self.weight(len(x)))


class PriorSettings(JobSettings):
    bn_prior_strength = Setting(16, number(0))


class Bayesian_BN_Adapt(BN_Adapt, isolates=True):
    """The training statistics are a prior that is worth `bn_prior_strength` examples."""

    settings = PriorSettings()
    grid = (("bn_prior_strength", (4, 16, 64, 256)),)
    presets_as_published = ("paper", "release")

    def weight(self, n_observed: int) -> float:
        return n_observed / (n_observed + self.settings.bn_prior_strength)
