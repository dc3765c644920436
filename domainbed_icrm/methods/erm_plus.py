"""ERM+: ICRM's architecture without context (section 6.2)."""

from collections.abc import Sequence

from torch import Tensor

from domainbed_icrm.methods.icrm import ICRM, ICRMNetwork, UnextendedSettings


class ERMPlusNetwork(ICRMNetwork):
    """Each example is a sequence of its own."""

    can_extend = False

    def read(self, tokens: Tensor, y: Tensor) -> Tensor:
        return self.head(tokens.flatten(0, 1)[:, None])[:, 0].unflatten(0, y.shape)


class ERM_Plus(ICRM, stateless=True):
    settings = UnextendedSettings()
    network_class = ERMPlusNetwork
    uses_context = False
    uses_positions = False

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        return self.network.head(queries[:, None])[:, 0].expand(len(sizes), -1, -1)
