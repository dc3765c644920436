"""Test-time BatchNorm statistics (Li et al. 2016; Schneider et al. 2020)."""

from functools import partial

from torch import Tensor, nn

from domainbed_icrm.adapt import norms
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.adapt.bn_blocks import statistics_by_block
from domainbed_icrm.methods.blockwise import Blockwise
from domainbed_icrm.networks.layers import Shape, batch_norms
from domainbed_icrm.settings import Hparams, JobSettings, Setting, number


class BN_Adapt(Adapter, isolates=True):
    """Normalises with the statistics of the batch that it observed last."""

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        if not batch_norms(model):
            raise norms.lacking(cls.__name__, "BatchNorm", hparams)
        norms.check_statistics(cls.__name__, model)

    @classmethod
    def weight(cls, n_observed: int, hparams: Hparams) -> float:
        """Of the observed statistics, against the trained ones."""
        return 1.0

    @classmethod
    def blockwise(cls, model: nn.Module, shape: Shape, hparams: Hparams) -> Blockwise | None:
        if cls not in (BN_Adapt, Bayesian_BN_Adapt):  # A subclass may do more.
            return None
        return statistics_by_block(model, shape, partial(cls.weight, hparams=hparams))

    def observe(self, x: Tensor) -> None:
        norms.blend_statistics(self.network, self.source, x, self.weight(len(x), self.hparams))


class PriorSettings(JobSettings):
    bn_prior_strength = Setting(16, number(0))


class Bayesian_BN_Adapt(BN_Adapt, isolates=True):
    """The training statistics are a prior that is worth `bn_prior_strength` examples."""

    settings = PriorSettings()
    grid = (("bn_prior_strength", (4, 16, 64, 256)),)
    presets_as_published = ("paper", "release")

    @classmethod
    def weight(cls, n_observed: int, hparams: Hparams) -> float:
        return n_observed / (n_observed + PriorSettings(hparams).bn_prior_strength)
