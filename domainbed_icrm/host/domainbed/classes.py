"""The host's algorithms, datasets and featurizer for a routed job, repaired where they need it."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from inspect import signature
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from domainbed_icrm import registry
from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.errors import UserError
from domainbed_icrm.host.domainbed import checkout, patches
from domainbed_icrm.methods.arm_cml import ARM_CML
from domainbed_icrm.networks.layers import image_channels
from domainbed_icrm.registry import NO_HOST, for_checkout
from domainbed_icrm.settings import Hparams


def host_module(name: str) -> ModuleType:
    found = checkout.find()
    if found is None:
        raise UserError(NO_HOST)
    module = found.module(name)
    if (networks := sys.modules.get("domainbed.networks")) and found.has("networks"):
        patches.add_backbones(networks)  # The start-up hook may be off.
    return module


class _Lookup:
    def __init__(self, load: Callable[[str], Any]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return self._load(name)


def _algorithm(name: str) -> Any:
    host_class = repaired(_class("algorithms", name))
    return patches.converting(host_class, for_checkout) if patches.has_contest() else host_class


def _class(module: str, name: str) -> Any:
    loaded = host_module(module)
    if name in vars(loaded):
        return vars(loaded)[name]
    try:  # A fork may keep its classes in a registry of its own.
        return getattr(loaded, f"get_{module[:-1]}_class")(name)
    except (AttributeError, LookupError, NotImplementedError, ValueError):
        raise UserError(f"{loaded.__file__} lists {name}, but has no such class.") from None


algorithms = _Lookup(_algorithm)
datasets = _Lookup(lambda name: _class("datasets", name))


def host_backbone(input_shape: tuple[int, ...], hparams: Hparams) -> Any:
    found = checkout.find()
    if found is None or not found.has("networks"):
        cause = f"{found.root} has no networks.Featurizer." if found else NO_HOST
        raise UserError(f'The backbone "host" is DomainBed\'s. {cause} Or choose another backbone.')
    view = for_checkout(hparams | {"backbone": "host"})
    return host_module("networks").Featurizer(input_shape, view)


def preload() -> None:
    host_module("algorithms")
    host_module("datasets")


class _CudaMeans(TorchFunctionMode):
    """Sends a hard-coded `.cuda()` to the job's own device."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return args[0].to(self.device) if func is Tensor.cuda else func(*args, **(kwargs or {}))


def _on_any_device(host_class: Any) -> Any:
    class OnAnyDevice(host_class):
        def __init__(self, *args: Any) -> None:
            with _CudaMeans("cpu"):
                super().__init__(*args)

        def update(self, minibatches: Any, unlabeled: Any = None) -> Any:
            with _CudaMeans(minibatches[0][0].device):
                return super().update(minibatches, unlabeled)

    return OnAnyDevice


def _trm(host_class: Any) -> Any:
    on_any_device = _on_any_device(host_class)

    class TRM(on_any_device):  # type: ignore[misc, valid-type]
        def train(self, mode: bool = True) -> Any:
            self.training = mode
            self.featurizer.train(mode)
            return self

        def eval(self) -> Any:
            return self.train(False)

        def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
            """`to` must also move what the host keeps in plain attributes."""
            self.alpha: Tensor = fn(self.alpha)
            for classifier in self.clist:
                classifier._apply(fn)
            return super()._apply(fn, recurse)

    return TRM


def _arm(host_class: Any) -> Any:
    class ARM(host_class):
        def __init__(self, input_shape: Shape, *rest: Any) -> None:
            image_channels(input_shape, "ARM")
            super().__init__(input_shape, *rest)

        def predict(self, x: Tensor, context: Tensor | None = None) -> Tensor:
            if self.training:
                return super().predict(x)
            # The host's would take the other queries as the support.
            context = x[:0] if context is None else context
            return ARM_CML.answer(self, x, context, [len(context)])[0]

    return ARM


def _urm(host_class: Any) -> Any:
    class URM(host_class):
        def __init__(self, shape: Shape, n_classes: int, n_domains: int, hparams: Hparams) -> None:
            backbone = hparams.get(registry.built_in("backbone"), hparams.get("backbone", "host"))
            if backbone != "host":
                raise UserError(
                    'URM accepts only DomainBed\'s own networks: set backbone to "host".'
                )
            super().__init__(shape, n_classes, n_domains, hparams)

    return URM


def _fishr(host_class: Any) -> Any:
    class Fishr(host_class):
        def __init__(self, *args: Any) -> None:
            try:
                super().__init__(*args)
            except AssertionError as error:
                raise UserError(f"Fishr cannot run: {error}") from error

    return Fishr


def _past_a_frozen_backbone(host_class: Any) -> Any:
    """These differentiate with respect to every parameter that their network lists."""

    class PastFrozen(host_class):
        def __init__(self, *args: Any) -> None:
            super().__init__(*args)
            if self.hparams.get("freeze_backbone"):
                self.network.parameters = partial(_trainable, self.network)

    return PastFrozen


def _trainable(network: nn.Module) -> Iterator[nn.Parameter]:
    return (weight for weight in nn.Module.parameters(network) if weight.requires_grad)


def _without_unlabeled(host_class: Any) -> Any:
    class WithoutUnlabeled(host_class):
        def update(self, minibatches: Any, unlabeled: Any = None) -> Any:
            if unlabeled is not None:
                raise UserError(f"{host_class.__name__}.update takes no unlabeled examples.")
            return super().update(minibatches)

    return WithoutUnlabeled


#: name -> its repair, and the names that DomainBed's constructor uses. A fork's may be another.
_REPAIRS: dict[str, tuple[Callable[[Any], Any], set[str]]] = {
    "TRM": (_trm, {"alpha", "clist", "featurizer"}),
    "RDM": (_on_any_device, set()),
    "ARM": (_arm, {"context_net", "support_size"}),
    "URM": (_urm, set()),
    "Fishr": (_fishr, set()),
    **dict.fromkeys(("MLDG", "ANDMask", "SANDMask", "IGA"), (_past_a_frozen_backbone, set())),
}


@cache
def repaired(host_class: Any) -> Any:
    if not isinstance(host_class, type) or not hasattr(host_class, "predict"):
        return host_class
    result: Any = host_class
    repair, marks = _REPAIRS.get(host_class.__name__, (None, set()))
    used = getattr(getattr(result.__init__, "__code__", None), "co_names", ())
    if repair and marks <= set(used) and "context" not in signature(result.predict).parameters:
        result = repair(result)
    try:
        signature(result.update).bind("self", "minibatches", "unlabeled")
    except TypeError:  # As in DomainBed before 2021.
        result = _without_unlabeled(result)
    if result is not host_class:
        result.__name__ = result.__qualname__ = host_class.__name__
    return result
