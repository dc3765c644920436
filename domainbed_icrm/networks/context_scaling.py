"""Standardising inputs by their context's mean and deviation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.errors import UserError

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

    def running(self, x: Tensor) -> Tensor:
        """The moments of each prefix, from the empty one to the whole."""
        padding = (0, 0) * (-self.axis - 1) + (1, 0)
        return nn.functional.pad(self.moments(x), padding).cumsum(self.axis)
