"""What prediction costs: time, passes of the backbone, and memory."""

import time
from collections import Counter
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from domainbed_icrm import notices
from domainbed_icrm.data.splits import Split
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.methods.inputs import like_weights
from domainbed_icrm.methods.snapshot import unguarded
from domainbed_icrm.records import Cost, Record
from domainbed_icrm.train.footprint import PeakMemory
from domainbed_icrm.train.job_data import JobData

#: Test environments are taken until there are so many queries, and none gives more.
QUERIES = 512


def cost_of(evaluator: Evaluator, data: JobData, size: int, scenario: Scenario | None) -> Record:
    """The part of a record's details. A method that cannot be watched loses only that."""
    try:
        return {"cost": _measure(evaluator, data, size, scenario)}
    except Exception as error:
        notices.warn(f"The cost of prediction could not be measured, so it is left out: {error!r}")
        return {}


def _measure(evaluator: Evaluator, data: JobData, size: int, scenario: Scenario | None) -> Cost:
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
