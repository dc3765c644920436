"""T3A (Iwasawa and Matsuo 2021)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.adapt import layers
from domainbed_icrm.adapt.descent import entropy
from domainbed_icrm.networks.layers import linear_head
from domainbed_icrm.settings import JobSettings, Setting, integer, optional


class T3ASettings(JobSettings):
    t3a_supports = Setting[int | None](20, optional(integer(1)))


class T3A(layers.OnFeatures, isolates=True):
    """Replaces the linear head by the mean of each class's most certain features."""

    settings = T3ASettings()
    grid = (("t3a_supports", (1, 5, 20, 50, 100, None)),)

    def reset(self) -> None:
        super().reset()
        #: The features that were kept, and their logits.
        self.supports: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def step(self, x: Tensor) -> Tensor:
        layer, features, logits = linear_head(type(self).__name__, self.network, x)
        earlier = self.supports or (layer.weight, layer(layer.weight))
        vectors, scores = torch.cat([earlier[0], features]), torch.cat([earlier[1], logits])
        order = entropy(scores).argsort(stable=True)
        members = F.one_hot(scores[order].argmax(1), scores.shape[1])
        kept = (members.cumsum(0) * members).sum(1) <= (self.settings.t3a_supports or len(order))
        self.supports = vectors[order[kept]], scores[order[kept]]
        sums = members[kept].T.to(vectors.dtype) @ F.normalize(self.supports[0], dim=1)
        self.templates = F.normalize(sums, dim=1)
        return features @ self.templates.T

    def observe(self, x: Tensor) -> None:
        self.step(x)

    def predict(self, x: Tensor) -> Tensor:
        _, features, logits = linear_head(type(self).__name__, self.network, x)
        return logits if self.supports is None else features @ self.templates.T
