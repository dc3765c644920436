"""Devices and precision, and what torch 2.2 spells differently from today's torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import MAX_WORKERS, integer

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


def to_device(x: Tensor, device: torch.device | None) -> Tensor:
    """From pinned memory, a copy to a GPU overlaps its work."""
    if device is None or x.device == device:
        return x
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def blank_bytes(shape: Sequence[int], device: torch.device | None) -> Tensor:
    """On the CPU, and pinned already if it is bound for a GPU. Any thread may call it."""
    if device is None or device.type != "cuda":
        return torch.empty(shape, dtype=torch.uint8)
    with torch.cuda.device(device):
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)


@cache
def per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    """[channels, 1, 1]"""
    return to_device(torch.tensor(values).view(-1, 1, 1), device)


MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Resources:
    """How a job runs, as opposed to what it computes."""

    device: str = "auto"
    threads: int | None = None
    workers: int | None = None
    eval_batch_size: int | None = None
    #: Whether to show a bar. None: in a terminal or a notebook.
    progress: bool | None = None

    def __post_init__(self) -> None:
        rule = integer(0, MAX_WORKERS)
        if self.workers is not None and not rule.accepts(self.workers):
            raise UserError(f"workers must be {rule.expected}, not {self.workers!r}.")

    def workers_for(self, device: torch.device) -> int:
        """By default, the cores that the computation leaves free."""
        if self.workers is not None or device.type == "cpu":
            return self.workers or 0
        n_processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        from joblib import cpu_count

        return min(MAX_DEFAULT_WORKERS, (cpu_count() - 1) // n_processes)


def choose_device(name: str = "auto") -> torch.device:
    """CUDA, then MPS, then the CPU. Under torchrun, each process takes its own GPU."""
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        name = next((kind for kind, available in usable.items() if available), "cpu")
    kind, _, number = name.partition(":")
    if kind not in ("cpu", *usable) or (number and not number.isdigit()):
        raise UserError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    if kind in usable and not usable[kind]:
        raise UserError(f"--device {name}: torch finds no such device here. Use --device cpu.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"GPU {index} is needed, but {torch.cuda.device_count()} are visible.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    checks = (
        getattr(torch.cpu, f"_is_{unit}_supported", bool) for unit in ("avx512_bf16", "amx_tile")
    )
    return device.type == "cpu" and any(check() for check in checks)


def choose_precision(asked: str, device: torch.device) -> str:
    if asked in ("fp32", "bf16"):
        return asked
    is_wanted = asked == "auto" or device.type == "cuda"
    return "bf16" if is_wanted and has_fast_bf16(device) else "fp32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    if choose_precision(precision, device) == "fp32":
        return nullcontext()
    # An update may step its weights and use them again, so their casts must not be cached.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """On other devices, such as MPS under an older torch, even turning it off raises."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


@contextmanager
def repeatable_kernels(allow_tf32: bool) -> Iterator[None]:
    """As in the host, for the length of a job."""
    cudnn: Any = torch.backends.cudnn
    wanted: list[Any] = [(cudnn, "benchmark", False), (cudnn, "deterministic", True)]
    try:
        wanted.append((cudnn, "allow_tf32", cudnn.allow_tf32 and allow_tf32))
    except RuntimeError:  # The user has set torch's newer switch, and the two must not be mixed.
        if not allow_tf32:
            wanted.append((cudnn.conv, "fp32_precision", "ieee"))
    with ExitStack() as stack:
        for owner, name, value in wanted:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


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

    with before_step(scale), register_optimizer_step_post_hook(unscale):
        yield
