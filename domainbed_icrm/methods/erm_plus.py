"""ERM+: ICRM's architecture without context (section 6.2)."""

from collections.abc import Sequence

from torch import Tensor

from domainbed_icrm.methods.icrm import ICRM, ICRMNetwork, UnextendedSettings


class ERMPlusNetwork(ICRMNetwork):
    """Each example is a sequence of its own."""

    can_extend = False

    def read(self, tokens: Tensor, y: Tensor) -> Tensor:
        return self.answer(tokens.flatten(0, 1), tokens, [0], None)[0].unflatten(0, y.shape)

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None
    ) -> Tensor:
        return self.head(queries[:, None])[:, 0].expand(len(sizes), -1, -1)


class ERM_Plus(ICRM, stateless=True):
    settings = UnextendedSettings()
    network_class = ERMPlusNetwork
    uses_context = False
    uses_positions = False
