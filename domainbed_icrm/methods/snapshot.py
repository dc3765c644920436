"""Undoing whatever a foreign method does to itself while it predicts."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import UninitializedBuffer, UninitializedParameter

#: Their objects hold files, threads and connections, which must not go back in time.
_REPORTERS = ("wandb", "tensorboard", "mlflow", "tqdm", "loguru", "torch.utils.tensorboard")
_PLAIN_MODULES = ("types", "argparse")
UNGUARDED = ContextVar("unguarded", default=False)


class Snapshot:
    """All that can be reached from an object's attributes, and the global random generators.

    Unlike `state.capture`, it restores in place, and also undoes added and replaced attributes.
    """

    def __init__(self, root: object) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor, bool, Tensor | None]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []
        seen: set[int] = set()
        queue = [] if UNGUARDED.get() else [root, *_global_generators()]
        while queue:
            value = queue.pop()
            if id(value) not in seen and not isinstance(value, int | float | str | None):
                seen.add(id(value))
                queue += self._keep(value)

    def _keep(self, value: Any) -> list[Any]:
        """Remember one value, and give what it holds."""
        if isinstance(value, Tensor):
            # Neither a lazy layer's placeholder nor a broadcast view can be written to.
            if isinstance(value, UninitializedBuffer | UninitializedParameter) or _is_broadcast(
                value
            ):
                return []
            grad = value.grad if value.is_leaf else None
            self._tensors.append(
                (value, value.data, value.detach().clone(), value.requires_grad, grad)
            )
            return [grad]
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
            return list(value.values())
        if isinstance(value, list | set | deque):
            self._containers.append((value, list(value)))
        if isinstance(value, list | set | deque | tuple):
            return list(value)
        if isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append((value, value.copy()))
        elif access := _state_access(value):
            self._generators.append((*access, access[0]()))
        elif _is_plain_object(value):
            return [vars(value)]
        return []

    def drew_random_numbers(self) -> bool:
        return not all(_same(get(), saved) for get, _, saved in self._generators)

    def change_outside(self, device: torch.device) -> str | None:
        """What has happened since that is not work on the device's own tensors and generator."""
        for get, put, saved in self._generators:
            if getattr(getattr(put, "__self__", None), "device", None) != device and not _same(
                get(), saved
            ):
                return "it draws random numbers on the CPU"
        others = [(now, then) for now, _, then, *_ in self._tensors if now.device != device]
        unchanged = (
            all(len(now) == len(then) and not _changed(now, then) for now, then in self._containers)
            and all(now.data_ptr() == storage.data_ptr() for now, storage, *_ in self._tensors)
            and all(now.tobytes() == then.tobytes() for now, then in self._arrays)
            and all(torch.equal(now, then) for now, then in others)
        )
        return None if unchanged else "it changes Python values, which a replay would not"

    def reseed(self, seed: int) -> None:
        """Every generator, so that a prediction's noise can be made a function of its input."""
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        for _, put, _ in self._generators:
            if isinstance(generator := getattr(put, "__self__", None), torch.Generator):
                generator.manual_seed(seed)

    def restore(self) -> None:
        for container, items in self._containers:
            if len(container) != len(items) or (items and _changed(container, items)):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        for tensor, storage, saved, requires_grad, grad in self._tensors:
            tensor.data = storage
            storage.copy_(saved)
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad).grad = grad
        for array, values in self._arrays:
            array[...] = values
        for _, put, state in self._generators:
            put(state)


@contextmanager
def unguarded(root: object) -> Iterator[None]:
    """For timing a method as its own user would run it: it is put back once, and not checked."""
    snapshot, token = Snapshot(root), UNGUARDED.set(True)
    try:
        yield
    finally:
        UNGUARDED.reset(token)
        snapshot.restore()


def _changed(container: Any, items: Any) -> bool:
    if isinstance(container, dict):
        return any(key not in container or container[key] is not items[key] for key in items)
    return any(map(operator.is_not, container, items))


def _is_broadcast(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 1 and 0 in tensor.stride()


def _global_generators() -> list[Any]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    on_mps = [torch.mps] if torch.backends.mps.is_available() else []
    return [random, np.random, torch.default_generator, *on_gpus, *on_mps]


def _state_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    if value is random or type(value) is random.Random:
        return value.getstate, value.setstate
    if value is np.random or isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return (value.get_rng_state, value.set_rng_state) if value is torch.mps else None


def _is_plain_object(value: object) -> bool:
    module = type(value).__module__
    standard = module.partition(".")[0] in sys.stdlib_module_names and module not in _PLAIN_MODULES
    if standard or module.startswith(_REPORTERS) or isinstance(value, type | ModuleType):
        return False
    return hasattr(value, "__dict__")


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, tuple) and isinstance(first[0], str):  # numpy's, with an array inside
        return first[2:] == second[2:] and np.array_equal(first[1], second[1])
    return bool(first == second) if isinstance(first, tuple) else repr(first) == repr(second)
