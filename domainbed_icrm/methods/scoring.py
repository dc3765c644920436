"""Any algorithm, seen as a `Method` whose queries cannot affect one another."""

import inspect
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm.methods.base import Method
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.networks.backbone import Shape
from domainbed_icrm.torch_versions import is_autocasting


def as_method(algorithm: Any, input_shape: Shape) -> Method:
    if getattr(algorithm, "takes_outer_batch", False):  # MAP's adapters sit in its base's layers.
        algorithm = algorithm.base
    return algorithm if isinstance(algorithm, Method) else ForeignMethod(algorithm, input_shape)


class ForeignMethod(Method):
    """The host's or a plugin's algorithm. It gets context if its `predict` has that parameter."""

    def __init__(self, algorithm: Any, input_shape: Shape) -> None:
        super().__init__(input_shape, 0, 0, getattr(algorithm, "hparams", {}))
        self.algorithm = algorithm
        self.uses_context = "context" in inspect.signature(self.algorithm.predict).parameters

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        if not self.uses_context:
            return self._isolated(queries).expand(len(sizes), -1, -1)
        given = [{"context": context[:size] if size else None} for size in sizes]
        return torch.stack([self._isolated(queries, **options) for options in given])

    def _isolated(self, x: Tensor, **options: Tensor | None) -> Tensor:
        """One batched call if a check shows that it is sound; otherwise a call per row."""
        before = torch.get_rng_state()
        with leaving_no_trace():
            logits = self.algorithm.predict(x, **options)
            is_random = not torch.equal(before, torch.get_rng_state())
            middle = slice(len(x) // 2, len(x) // 2 + 1)
            alone = self.algorithm.predict(x[middle], **options)
            rounding = 0.05 if is_autocasting(x.device) or x.is_cuda else 1e-4
            error = (alone - logits[middle]).abs().max() / logits[middle].abs().max().clamp_min(
                1e-2
            )
            if is_random or error > rounding:
                logits = torch.cat([self._alone(row, options) for row in x.split(1)])
        # The host reads a single output as the logit of class 1.
        return logits if logits.shape[1] > 1 else torch.cat([torch.zeros_like(logits), logits], 1)

    def _alone(self, row: Tensor, options: dict[str, Tensor | None]) -> Tensor:
        # MTL draws noise even in eval mode; seeding by content makes that a function of the row.
        seed = zlib.crc32(row.float().cpu().numpy().tobytes())
        (torch.default_generator.manual_seed if row.is_cpu else torch.manual_seed)(seed)
        return self.algorithm.predict(row, **options)
