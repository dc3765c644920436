"""Saving and restoring all that an algorithm holds, and the random generators."""

import copy
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import choose_device

State = dict[str, Any]
AnyModule = TypeVar("AnyModule", bound=nn.Module)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"hparams", "task"}
_MAX_DEPTH = 6


def capture(algorithm: nn.Module) -> State:
    """A copy that later updates do not touch, and that loads with `weights_only=True`.

    `state_dict` is not enough: DomainBed's algorithms also keep optimizers, counters and whole
    layers in ordinary attributes.
    """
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
    present = {name.partition(".")[0] for name in algorithm.state_dict()} | {"learnt"}
    try:
        algorithm.load_state_dict({k: v for k, v in weights.items() if k.split(".")[0] in present})
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(
            f"The saved weights do not fit {type(algorithm).__name__}: {cause}"
        ) from None


def copy_module(model: AnyModule, memo: Mapping[int, Any] | None = None) -> AnyModule:
    """`deepcopy`, which itself refuses a computed tensor, as `weight_norm` and `prune` keep one."""
    held = (value for layer in model.modules() for value in tree_leaves(vars(layer)))
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(model, {**computed, **(memo or {})})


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
    if depth < _MAX_DEPTH and not callable(value):
        packed = {key: _pack(item, depth + 1) for key, item in _members(value).items()}
        if type(value) in (list, tuple):
            return type(value).__name__, list(packed.values())
        if isinstance(value, dict) or _is_plain_object(value):
            return "dict" if isinstance(value, dict) else "object", packed
    return "kept", None


def _members(value: Any) -> dict[Any, Any]:
    """What a value holds that may be state. `capture` and `Snapshot` both follow it."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | set | deque):
        return dict(enumerate(value))
    return vars(value) if _is_plain_object(value) else {}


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
def preserve_state(model: nn.Module | None = None) -> Iterator[None]:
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


#: Their objects hold files, threads and connections, which must not go back in time.
_REPORTERS = ("wandb", "tensorboard", "mlflow", "tqdm", "loguru", "torch.utils.tensorboard")
_PLAIN_MODULES = ("types", "argparse")
UNGUARDED = ContextVar("unguarded", default=False)


class Snapshot:
    """All that can be reached from an object's attributes, and the global random generators.

    Unlike `capture`, it restores in place, and also undoes added and replaced attributes.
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
            if nn.parameter.is_lazy(value) or _is_broadcast(value):
                return []
            grad = value.grad if value.is_leaf else None
            self._tensors.append(
                (value, value.data, value.detach().clone(), value.requires_grad, grad)
            )
            return [grad]
        if access := _state_access(value):
            self._generators.append((*access, access[0]()))
            return []
        if isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append((value, value.copy()))
        members = _members(value)
        if isinstance(value, list | set | deque):
            self._containers.append((value, list(value)))
        elif isinstance(value, dict) or _is_plain_object(value):
            self._containers.append((members, dict(members)))
        return list(members.values())

    def drew_random_numbers(self) -> bool:
        return not all(_same(get(), saved) for get, _, saved in self._generators)

    def change_outside(self, device: torch.device) -> str | None:
        """What has happened since that is not work on the device's own tensors and generator."""
        for get, put, saved in self._generators:
            generator = getattr(put, "__self__", None)
            if getattr(generator, "device", None) != device and not _same(get(), saved):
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


@contextmanager
def preserve_process(device: str = "cpu", progress: bool | None = None) -> Iterator[torch.device]:
    with ExitStack() as stack, notices.with_progress(progress):
        stack.callback(notices.forget)
        before = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        place = choose_device(device)
        if place.type == "cuda":
            stack.callback(torch.cuda.set_device, before)
        with preserve_state(), torch.inference_mode(False):
            yield place
