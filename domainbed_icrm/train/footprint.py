"""The most memory that a job's tensors take at once, found by running it on shapes alone."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from domainbed_icrm import notices
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.evaluation.passes import default_width
from domainbed_icrm.methods.base import Method
from domainbed_icrm.methods.predictor import evaluating
from domainbed_icrm.methods.scoring import as_method, predict_of
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.networks.layers import Shape
from domainbed_icrm.settings import Hparams, JobSettings

META = torch.device("meta")
N_CLASSES = 10


@dataclass(frozen=True)
class Footprint:
    n_bytes: float
    #: False if the update needs real values, so that a plain pass stood in for it.
    whole: bool = True

    def __str__(self) -> str:
        size = max(0.1, self.n_bytes / 2**30)
        return f"{'about' if self.whole else 'at least'} {size:.{1 if size < 10 else 0}f} GB"


class PeakMemory(TorchDispatchMode):
    """Counts the storages that operations make, until they are freed."""

    def __init__(self, device: torch.device = META) -> None:
        super().__init__()
        self.device = device
        self.peak = self.held = 0
        self._live: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(func, args, kwargs or {})
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if tensor.device == self.device and (key := id(storage)) not in self._live:
                self._live[key] = weakref.finalize(storage, self._free, key, storage.nbytes())
                self.held += storage.nbytes()
        self.peak = max(self.peak, self.held)
        return result

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _free(self, key: int, n_bytes: int) -> None:
        del self._live[key]
        self.held -= n_bytes


#: What each call gave. torch works out most shapes in Python, and networks repeat themselves.
_results: dict[str, Any] = {}


class _OnShapes(PeakMemory):
    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        if torch.Tag.inplace_view in func.tags or func.is_view or not args or "out" in kwargs:
            return func(*args, **kwargs)
        if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor):
            return args[0] if any(t.is_meta for t in _tensors(args)) else func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default and args[0].is_meta:
            target = torch.device(kwargs.get("device") or META)
            return func(
                torch.ones(args[0].shape, dtype=args[0].dtype) if target != META else args[0],
                **kwargs,
            )
        key = repr((func, _described(args), _described(list(kwargs.items()))))
        if key in _results:
            return _blank(_results[key])
        result = func(*args, **kwargs)
        given = {id(tensor.untyped_storage()) for tensor in _tensors(args)}
        made = list(_tensors(result))
        if made and all(t.is_meta and id(t.untyped_storage()) not in given for t in made):
            _results[key] = _described(result)
        return result


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Layout(tuple(value.shape), value.stride(), value.dtype, value.is_meta)
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else value


def _blank(value: Any) -> Any:
    if isinstance(value, _Layout):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=META)
    return tuple(map(_blank, value)) if isinstance(value, tuple) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.layout is torch.strided:
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def footprint(entry: AlgorithmEntry, shape: Shape, n_train: int, hparams: Hparams) -> Footprint:
    """Of a training step and a pass of evaluation on a GPU, in fp32."""
    settings, kind = JobSettings(hparams), entry.load()
    n_minibatches = min(settings.envs_per_step or n_train, n_train)
    hparams = hparams | {"compile": False} | _without_download(shape, hparams)
    with leaving_no_trace(), notices.held(), _OnShapes() as memory:
        with META:
            algorithm = kind(shape, N_CLASSES, n_train, hparams).to(META)
        method, whole = as_method(algorithm, shape), False
        vars(method)["fused_adam"] = False
        x = _blank_inputs(method, n_minibatches, int(settings.batch_size))
        y = x.new_zeros(x.shape[:2], dtype=torch.int64)
        with suppress(RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            algorithm.update(list(zip(x, y, strict=True)))
            whole = True
        if not whole:
            predict_of(algorithm)(x.flatten(0, 1)).sum().backward()
        # The optimizer makes its moments after the first step's peak, and keeps them.
        memory.peak += 2 * sum(p.nbytes for p in algorithm.parameters() if p.requires_grad)
        with suppress(RuntimeError), torch.no_grad(), evaluating(method):
            _evaluate(method, max(settings.context_sizes))
    return Footprint(memory.peak, whole)


def _evaluate(method: Method, size: int) -> None:
    x = _blank_inputs(method, default_width(method.input_shape, META))
    if not method.stateless:
        predict_of(getattr(method, "algorithm", method))(x)
        return
    labels = x.new_zeros(size, dtype=torch.int64)
    method.predict(x, x.new_zeros(size, *method.input_shape), labels)


def _blank_inputs(method: Method, *counts: int) -> Tensor:
    method.takes_integers = any(getattr(part, "takes_tokens", False) for part in method.modules())
    kind = torch.int64 if method.takes_integers else None
    return torch.zeros(*counts, *method.input_shape, dtype=kind, device=META)


def _without_download(shape: Shape, hparams: Hparams) -> Hparams:
    if hparams["backbone"] != "host":
        return {"weights": "none"}
    if shape[1:] != (224, 224):
        return {}
    alike = "resnet18" if hparams.get("resnet18") else "resnet50"
    return {
        "backbone": "vit_base_patch14_dinov2" if hparams.get("vit") else alike,
        "weights": "none",
    }
