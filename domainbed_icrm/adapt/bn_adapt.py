"""Test-time BatchNorm statistics (Li et al. 2016; Schneider et al. 2020)."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt import layers
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.adapt.layers import has_no_variance
from domainbed_icrm.core.predictor import Blockwise, Shape, like_weights
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.settings import Hparams, JobSettings, Setting, number


class BN_Adapt(Adapter, isolates=True):
    """Normalises with the statistics of the batch that it observed last."""

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        if not batch_norms(model):
            raise layers.missing_layers_error(cls.__name__, "BatchNorm", hparams)
        layers.check_statistics(cls.__name__, model)

    @classmethod
    def weight(cls, n_observed: int, hparams: Hparams) -> float:
        """The weight of the observed statistics, against the trained ones."""
        return 1.0

    def blockwise(self, shape: Shape) -> Blockwise | None:
        if type(self) not in (BN_Adapt, Bayesian_BN_Adapt):  # A subclass may do more.
            return None
        return statistics_by_block(self.source, shape, partial(self.weight, hparams=self.hparams))

    def observe(self, x: Tensor) -> None:
        layers.blend_statistics(self.network, self.source, x, self.weight(len(x), self.hparams))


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


def statistics_by_block(
    model: nn.Module, shape: Shape, weight: Callable[[int], float]
) -> Blockwise | None:
    """None unless each layer runs once, with a row for each input."""

    def given(queries: Tensor, context: Tensor) -> Tensor:
        n_blocks, size = context.shape[:2]

        def restate(layer: Any, inputs: tuple[Tensor]) -> Tensor:
            return _renormalised(layer, inputs[0], n_blocks, size, weight(size))

        with _before_batch_norms(model, restate) if size else ExitStack():
            logits = model(torch.cat([context, queries], 1).flatten(0, 1))
        return logits.unflatten(0, (n_blocks, -1))[:, size:]

    def answer(queries: Tensor, context: Tensor, sizes: Sequence[int], _: object) -> Tensor:
        return torch.stack([given(queries, context[:, :size]) for size in sizes])

    plain = all(
        _rows_seen(model, shape, n) == dict.fromkeys(batch_norms(model), (n,)) for n in (1, 2)
    )
    return Blockwise(lambda x: x, answer, math.prod(shape)) if plain else None


def _renormalised(layer: Any, x: Tensor, n_blocks: int, size: int, weight: float) -> Tensor:
    """An input on which the trained statistics do what each block's own would do on x.

    So the layer itself still runs, with whatever a subclass adds, as timm's activations.
    """
    if weight == 1 and has_no_variance(x[:size]):
        return x
    blocks = x.unflatten(0, (n_blocks, -1))
    per_channel = (-1, *[1] * (x.ndim - 2))
    old_mean, old_var = layer.running_mean.view(per_channel), layer.running_var.view(per_channel)
    seen = blocks[:, :size].to(old_mean.dtype)
    var, mean = torch.var_mean(seen, [1, *range(3, seen.ndim)], correction=0, keepdim=True)
    scale = ((old_var + layer.eps) / (old_var.lerp(var, weight) + layer.eps)).sqrt()
    shift = old_mean - old_mean.lerp(mean, weight) * scale
    return (blocks * scale).add_(shift).flatten(0, 1)


def _rows_seen(model: nn.Module, shape: Shape, count: int) -> dict[nn.Module, tuple[int, ...]]:
    rows: dict[nn.Module, tuple[int, ...]] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        rows[layer] = (*rows.get(layer, ()), len(inputs[0]))

    with _before_batch_norms(model, note):
        model(like_weights(model).new_zeros(count, *shape))
    return rows


@contextmanager
def _before_batch_norms(model: nn.Module, hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in batch_norms(model):
            hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield
