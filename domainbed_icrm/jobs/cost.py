"""What a prediction costs in time, passes and memory."""

import time
import weakref
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from domainbed_icrm.core.predictor import like_weights
from domainbed_icrm.core.records import Cost
from domainbed_icrm.data.environment import Split
from domainbed_icrm.domains import Domains
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.runtime.state import unguarded

#: Test environments are taken until there are so many queries, and none gives more.
QUERIES = 512


class PeakMemory(TorchDispatchMode):
    """Counts the storages that operations make, until they are freed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.peak = self.held = 0
        self._live: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
            if is_dense and tensor.device == self.device:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._live:
            self._live[key] = weakref.finalize(storage, self._free, key, storage.nbytes())
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)

    def _free(self, key: int, n_bytes: int) -> None:
        del self._live[key]
        self.held -= n_bytes


def measure_cost(evaluator: Evaluator, data: Domains, size: int, scenario: Scenario | None) -> Cost:
    """Scores the sample twice: counting slows the first run, which also warms the second up."""
    splits: list[Split] = []
    rest = [split.sample(QUERIES) for split in data.parts("test", "in")]
    while rest and sum(map(len, splits)) < QUERIES:
        splits.append(rest.pop(0))
    own, n_queries = replace(evaluator, heartbeat=lambda: None), sum(map(len, splits))
    device = like_weights(evaluator.method).device
    passes: Counter[str] = Counter()

    def count(_: nn.Module, inputs: tuple[Tensor], output: object) -> None:
        if inputs and isinstance(output, Tensor):
            passes["forward"] += (rows := len(inputs[0]))
            if output.requires_grad:
                output.register_hook(lambda _: passes.update(backward=rows))

    score = partial(own.score_all, splits, [size], scenario, [*rest[:1], *data.spare()])
    with unguarded(evaluator.method):
        with _backbone(evaluator.method).register_forward_hook(count), PeakMemory(device) as memory:
            score()
        forward, backward, started = passes["forward"], passes["backward"], time.perf_counter()
        score()  # It ends by waiting for the device.
        seconds = time.perf_counter() - started
    return {
        "context": size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "seconds_per_query": float(f"{seconds / n_queries:.3g}"),
        "forward_per_query": round(forward / n_queries, 2),
        "backward_per_query": round(backward / n_queries, 2),
        "peak_bytes": memory.peak,
    }


def _backbone(method: nn.Module) -> nn.Module:
    """In a model without one, its last layer with weights."""
    layers = list(method.modules())
    named = [layer for layer in layers if "backbone_name" in vars(layer)]
    return (named or [m for m in reversed(layers) if list(m.parameters(recurse=False))])[0]
