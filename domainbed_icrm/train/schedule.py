"""Learning-rate schedules for any algorithm, whatever optimizers it keeps or replaces."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step

from domainbed_icrm.core.devices import before_step

WARM_UP = 0.15


def rate_factor(schedule: str, step: int, n_steps: int) -> float:
    """For "one_cycle": a linear rise to 1, then a cosine towards 0."""
    if schedule == "constant":
        return 1.0
    progress = (step + 0.5) / n_steps
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


@contextmanager
def scaled_rates(factor: float) -> Iterator[None]:
    """Scale every optimizer's rate for the length of its `step`, so no state needs saving."""
    if factor == 1:
        yield
        return

    def scale(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("unscaled_lr", group["lr"]) * factor

    def unscale(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group.pop("unscaled_lr", group["lr"])

    with before_step(scale), after_step(unscale):
        yield
