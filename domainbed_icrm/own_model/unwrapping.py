"""A user's module without what was put around it for speed."""

import copy
import sys
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


def without_optimizers(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`. An optimizer's state is twice the size of the weights."""
    held = (value for module in model.modules() for value in vars(module).values())
    return {id(value): None for value in held if isinstance(value, Optimizer)}


@torch.inference_mode(False)
def plain_copy(model: nn.Module) -> nn.Module:
    """Uncompiled, and in float32 or better: half precision rounds an adapter's steps away.

    It shares the weights that need no conversion.
    """
    kept = without_optimizers(model)
    for tensor in chain(model.parameters(), model.buffers()):
        kept[id(tensor)] = tensor
        if tensor.dtype in (torch.float16, torch.bfloat16):
            precise = tensor.detach().float()
            kept[id(tensor)] = (
                nn.Parameter(precise) if isinstance(tensor, nn.Parameter) else precise
            )
    plain = copy.deepcopy(model, kept)
    for module in list(plain.modules()):
        # Such a function would go on calling the original's layers.
        if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
            del module.forward
        for name, child in module.named_children():
            if (inner := unwrapped(child)) is not child:
                setattr(module, name, inner)
    return plain


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code skips the hooks that are added later."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()
