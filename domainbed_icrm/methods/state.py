"""Everything that an algorithm's next update depends on, as tensors and plain values.

`state_dict` is not enough: DomainBed's algorithms also keep optimizers, counters and whole
layers in ordinary attributes.
"""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm.errors import UserError

State = dict[str, Any]
_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"hparams"}
_MAX_DEPTH = 6


def capture(algorithm: nn.Module) -> State:
    """A copy that later updates do not touch, and that loads with `weights_only=True`."""
    return {
        "weights": copy.deepcopy(algorithm.state_dict()),  # Keeps shared tensors shared.
        "attributes": {
            path: {k: _pack(v, 0) for k, v in vars(owner).items() if k not in _MODULE_INTERNALS}
            for path, owner in algorithm.named_modules()
            if not path or callable(getattr(type(owner), "update", None))
        },
    }


def restore(algorithm: nn.Module, state: State) -> None:
    """Return to a captured state, which may share memory with the algorithm afterwards."""
    load_weights(algorithm, state["weights"])
    device = next(algorithm.parameters()).device
    for path, attributes in state["attributes"].items():
        _unpack(algorithm.get_submodule(path), ("object", attributes), device)


def load_weights(algorithm: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, allowing for GroupDRO's growing buffer and Fish's throw-away clone."""
    for name, buffer in algorithm.named_buffers():
        if name in weights and 0 in (buffer.numel(), weights[name].numel()):
            buffer.resize_(weights[name].shape)
    present = {name.partition(".")[0] for name in algorithm.state_dict()}
    try:
        algorithm.load_state_dict({k: v for k, v in weights.items() if k.split(".")[0] in present})
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(
            f"The saved weights do not fit {type(algorithm).__name__}: {cause}"
        ) from None


def _pack(value: Any, depth: int) -> tuple[str, Any]:
    if isinstance(value, np.generic):
        return "plain", value.item()
    if value is None or type(value) in (bool, int, float, str):
        return "plain", value
    if isinstance(value, Tensor):
        return "cpu" if value.is_cpu else "device", value.detach().clone()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "numpy", torch.tensor(value)
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return "state_dict", _unpack(None, _pack(value.state_dict(), 0), None)
    if depth < _MAX_DEPTH:
        if type(value) in (list, tuple):
            return type(value).__name__, [_pack(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return "dict", {key: _pack(item, depth + 1) for key, item in value.items()}
        if hasattr(value, "__dict__") and not callable(value):
            return "object", {key: _pack(item, depth + 1) for key, item in vars(value).items()}
    return "kept", None


def _unpack(current: Any, packed: tuple[str, Any], device: torch.device | None) -> Any:
    """The value to hold in place of `current`. Layers, optimizers and objects change in place."""
    kind, value = packed
    if kind == "plain":
        return value
    if kind in ("cpu", "device"):
        on_device = isinstance(current, Tensor) and not current.is_cpu
        return value.to(device) if kind == "device" or on_device else value
    if kind == "numpy":
        return value.numpy()
    if kind in ("list", "tuple"):
        old = current if isinstance(current, list | tuple) else ()
        items = [_unpack(old[i] if i < len(old) else None, v, device) for i, v in enumerate(value)]
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        held = current if isinstance(current, dict) else {}
        items_by_key = {key: _unpack(held.get(key), item, device) for key, item in value.items()}
        held.clear()  # In place, since it may be a defaultdict.
        held.update(items_by_key)
        return held
    if current is not None and kind == "state_dict":
        is_optimizer = isinstance(current, torch.optim.Optimizer)
        current.load_state_dict(_for_this_torch(value, current) if is_optimizer else value)
    if current is not None and kind == "object":
        for key, item in value.items():
            vars(current)[key] = _unpack(_held(current, key), item, device)
    return current


def _held(owner: object, key: str) -> Any:
    """An optimizer may be made on first use."""
    is_lazy = isinstance(getattr(type(owner), key, None), cached_property)
    return getattr(owner, key) if is_lazy else vars(owner).get(key)


def _for_this_torch(saved: State, optimizer: torch.optim.Optimizer) -> State:
    """The torch that saved it may have had other options, or a kernel that this one lacks."""
    kernels = {k: v for k, v in optimizer.defaults.items() if k in ("fused", "foreach")}
    return saved | {
        "param_groups": [optimizer.defaults | g | kernels for g in saved["param_groups"]]
    }


def random_state() -> State:
    name, keys, *rest = np.random.get_state()  # noqa: NPY002 (the host draws from it)
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def set_random_state(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    if state["mps"] is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    # Only what `random_state` covers: `torch.manual_seed` would reach idle GPUs too.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def leaving_no_trace(model: nn.Module | None = None) -> Iterator[None]:
    """Afterwards the random state and the model's buffers are what they were."""
    state = random_state()
    buffers = [(buffer, buffer.clone()) for buffer in (model.buffers() if model else ())]
    try:
        yield
    finally:
        set_random_state(state)
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)
