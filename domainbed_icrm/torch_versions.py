"""What torch 2.2 spells differently from today's torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

#: A fused optimizer must be built on the GPU before this, and algorithms are built on the CPU.
HAS_FUSED_ADAM = torch.__version__ >= "2.4"
HAS_SAFE_GLOBALS = torch.__version__ >= "2.6"


def is_autocasting(device: torch.device) -> bool:
    if torch.__version__ >= "2.4":
        return device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.is_autocast_cpu_enabled() if device.type == "cpu" else torch.is_autocast_enabled()


def plain_attention() -> AbstractContextManager[Any]:
    """Attention without the fused kernels, which have no second derivative."""
    if torch.__version__ >= "2.3":
        from torch.nn.attention import SDPBackend, sdpa_kernel

        return sdpa_kernel(SDPBackend.MATH)
    return torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False)


def before_step(hook: Callable[..., None]) -> AbstractContextManager[Any]:
    """Call `hook(optimizer, ...)` before any optimizer's step."""
    if torch.__version__ < "2.4":  # Any `torch.compile` there strips the optimizers of their hooks.
        calls_hooks = Optimizer.profile_hook_step(print).__code__
        for kind in Optimizer.__subclasses__():
            step: Any = vars(kind).get("step")
            if getattr(step, "hooked", False) and step.__code__ is not calls_hooks:
                kind.step = Optimizer.profile_hook_step(step)  # type: ignore[method-assign, assignment]
    return register_optimizer_step_pre_hook(hook)
