"""ARM+: the GPT-2 attends to a coarse summary of the context (section 6.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.core.predictor import Traceable
from domainbed_icrm.methods.icrm import ICRM, ICRMNetwork, UnextendedSettings
from domainbed_icrm.networks.layers import sum_of_prefixes


class ARMPlusNetwork(ICRMNetwork):
    """Reads two tokens: the mean of the context's tokens (zero if it is empty), then the query."""

    can_extend = False

    def read(self, tokens: Tensor, y: Tensor) -> Tensor:
        counts = torch.arange(1, tokens.shape[1], device=tokens.device)[:, None]
        means = F.pad(tokens[:, :-1].cumsum(1) / counts, (0, 0, 1, 0))
        pairs = torch.stack([means, tokens], 2).flatten(0, 1)
        return self.head(pairs)[:, 1].unflatten(0, y.shape)


class ARM_Plus(ICRM, stateless=True):
    settings = UnextendedSettings()
    network_class = ARMPlusNetwork
    uses_positions = False
    blockwise = ICRM.blockwise

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        means = [context[..., :size, :].sum(-2, keepdim=True) / max(size, 1) for size in sizes]
        return torch.cat([self.network.answer(queries, mean, (), [1]) for mean in means])

    def traceable(self) -> Traceable | None:
        def answer(x: Tensor, context: Tensor, count: Tensor) -> Tensor:
            total = sum_of_prefixes(self.encode(context)[None], count.view(1, 1))[0]
            return self.answer(self.encode(x), total / count.clamp_min(1), [1])[0]

        return answer
