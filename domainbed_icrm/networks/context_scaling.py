"""Normalisation that follows the context, of inputs or inside a backbone (the paper's section 5).

Such a layer knows an example's context only by the sums of its moments, which `context_sums` gives.
So a context is read once, and then a query costs one pass.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.errors import UserError

#: For each layer as it runs, the count, the means and the mean squares that are summed over every
#: prefix of a context, from the empty one: [3, ..., length + 1, channels].
Sums = Sequence[Tensor]
Network = Callable[[Tensor], Tensor]

_lookup: ContextVar[Network] = ContextVar("context_sums")


def context_sums(moments: Tensor) -> Tensor:
    """From each example's own moments [3, examples, channels] to their sums over its context."""
    return _lookup.get(torch.zeros_like)(moments)


def read_in_turn(
    network: Network, x: Tensor, shape: Sequence[int], before: Sums = ()
) -> tuple[Tensor, Sums]:
    """Each example of the sequences x [*shape, *input_shape] has those before it as context.

    They go on from the context that gave `before`.
    """
    sums: list[Tensor] = []

    def earlier(moments: Tensor) -> Tensor:
        running = nn.functional.pad(moments, (0, 0, 1, 0)).cumsum(-2)
        sums.append(running + before[len(sums)][..., -1:, :] if before else running)
        return sums[-1][..., :-1, :]

    return _run(network, x, shape, earlier), sums


def read_after(
    network: Network, x: Tensor, shape: Sequence[int], sums: Sums, lengths: Tensor
) -> Tensor:
    """Each of the queries x [*shape, *input_shape] has the first `lengths` of a context."""
    remaining = iter(sums)

    def prefixes(moments: Tensor) -> Tensor:
        if not sums:
            return torch.zeros_like(moments)
        return next(remaining).gather(-2, lengths[..., None].expand_as(moments))

    return _run(network, x, shape, prefixes)


def _run(network: Network, x: Tensor, shape: Sequence[int], lookup: Network) -> Tensor:
    rows = x.flatten(0, len(shape) - 1)

    def flat(moments: Tensor) -> Tensor:
        if moments.shape[1] != rows.shape[0]:
            raise UserError("extended_inputs needs BatchNorm layers with a row for each example.")
        return lookup(moments.unflatten(1, shape)).flatten(1, -2)

    token = _lookup.set(flat)
    try:
        return network(rows).unflatten(0, shape)
    finally:
        _lookup.reset(token)


#: A context counts as if so many average training examples came before it.
PRIOR_EXAMPLES = 4
#: In deviations of the training data. A feature may be constant in one domain.
FLOOR = 0.1


class ContextScaling(nn.Module):
    """For each feature of a vector, or each channel of a signal or an image.

    Tensors are [..., examples, *input_shape]. Moments are sums over examples, so they add up.
    """

    def __init__(self, input_shape: Shape) -> None:
        super().__init__()
        self.n_positional = len(input_shape) - 1
        #: The axis of the examples.
        self.axis = -1 - len(input_shape)
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.zeros(input_shape[0], *[1] * self.n_positional))
        self.register_buffer("std", torch.ones_like(self.mean))

    def fit_statistics(self, sample: Callable[[], Tensor]) -> None:
        if not (x := sample()).is_floating_point():
            raise UserError(
                "A context's mean is taken of numbers, and these inputs are ids. For texts, set "
                '"freeze_backbone": true, and it is taken of their features.'
            )
        std, mean = torch.std_mean(x.transpose(0, 1).flatten(1), 1, correction=0)
        self.mean.view(-1).copy_(mean)
        self.std.view(-1).copy_(std.where(std > 1e-6 * mean.abs(), 1))

    def moments(self, x: Tensor) -> Tensor:
        """[3, ..., examples, channels, 1, ...]: each example's count, mean and mean square."""
        z = (x - self.mean) / self.std
        found = torch.stack([torch.ones_like(z), z, z * z])
        return found.mean(tuple(range(-self.n_positional, 0)), True) if self.n_positional else found

    def forward(self, x: Tensor, moments: Tensor) -> Tensor:
        """Without a context, this is x as the training data's statistics standardise it."""
        count, total, squares = moments
        mean = total / (count + PRIOR_EXAMPLES)
        variance = (squares + PRIOR_EXAMPLES) / (count + PRIOR_EXAMPLES) - mean**2
        return ((x - self.mean) / self.std - mean) / self.spread(variance)

    def spread(self, variance: Tensor) -> Tensor:
        return (variance.clamp_min(0).sqrt() + FLOOR) / (1 + FLOOR)

    def by_context(self, x: Tensor, context: Tensor) -> Tensor:
        return self(x, self.moments(context).sum(self.axis, keepdim=True))

    def by_prefixes(self, x: Tensor, context: Tensor, lengths: Tensor) -> Tensor:
        """Each example by the first `lengths` [..., examples] of the context."""
        running = self.running(context)
        places = lengths[(..., *[None] * (-self.axis - 1))]
        return self(
            x, running.gather(self.axis, places.expand(3, *lengths.shape, *self.mean.shape))
        )

    def by_subsets(self, x: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        """Each example by its `visible` [examples, rows] rows."""
        moments = self.moments(rows).nan_to_num()  # A hidden outlier's square may be infinite.
        sums = visible.to(moments.dtype) @ moments.flatten(2)
        return self(x, sums.unflatten(2, self.mean.shape))

    def running(self, x: Tensor) -> Tensor:
        """The moments of each prefix, from the empty one to the whole."""
        padding = (0, 0) * (-self.axis - 1) + (1, 0)
        return nn.functional.pad(self.moments(x), padding).cumsum(self.axis)


#: How many examples a prior is worth before training.
FIRST_WORTH = 16
#: Adam moves every weight at about one rate, and the worth must move by orders of magnitude.
WORTH_RATE = 10


class ContextBatchNorm(_BatchNorm):
    """BatchNorm whose statistics are a prior, which the context and the example itself then move.

    Each channel learns how many examples its prior is worth, so deep layers, which would take a
    context of few classes for a shift, can ignore it.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum or 0.1)
        for name in ("weight", "bias", "running_mean", "running_var"):
            if getattr(layer, name) is not None:
                setattr(self, name, getattr(layer, name))
        self.worth = nn.Parameter(torch.zeros(layer.num_features))
        self.after = nn.Sequential(*layer.children())  # timm keeps the activation in the layer.
        self.train(layer.training)

    def forward(self, x: Tensor) -> Tensor:
        moments = _moments(x.to(self.worth.dtype))
        total = context_sums(moments) + moments
        worth = torch.exp(math.log(FIRST_WORTH) + WORTH_RATE * self.worth)
        mean, square = (worth * self._prior(moments)[:, None] + total[1:]) / (worth + total[0])
        scale = self.weight * ((square - mean**2).clamp_min(0) + self.eps).rsqrt()
        per_channel = (..., *[None] * (x.ndim - 2))
        shift, scale = ((v.to(x.dtype))[per_channel] for v in (self.bias - mean * scale, scale))
        return self.after(torch.addcmul(shift, x, scale))

    def _prior(self, moments: Tensor) -> Tensor:
        """The mean and the mean square: the batch's in training, as in BatchNorm."""
        if not self.training:
            return torch.stack([self.running_mean, self.running_var + self.running_mean**2])
        prior = moments[1:].mean(1)
        mean, square = prior.detach()
        self.running_mean.lerp_(mean, self.momentum or 0)
        self.running_var.lerp_(square - mean**2, self.momentum or 0)
        return prior


def _moments(x: Tensor) -> Tensor:
    mean, square = x, x * x
    if positions := tuple(range(2, x.ndim)):
        # The gradient of `mean` would be written out in full, and not in the channels-last layout.
        count = math.prod(x.shape[2:])
        mean, square = mean.sum(positions) / count, square.sum(positions) / count
    return torch.stack([torch.ones_like(mean), mean, square])


def follow_context(backbone: nn.Module) -> None:
    """Makes each of its BatchNorm layers a `ContextBatchNorm`, with the same weights."""
    places = [
        (parent, name, layer)
        for parent in backbone.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, _BatchNorm)
    ]
    if not places:
        raise UserError(
            "For pictures and signals, extended_inputs acts on BatchNorm layers, and this backbone "
            "has none. Set it to false, or choose a backbone such as colour_convnet or resnet18."
        )
    for parent, name, layer in places:
        setattr(parent, name, ContextBatchNorm(layer))
