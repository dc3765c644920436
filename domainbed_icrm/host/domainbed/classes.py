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


class _CudaMeans(TorchFunctionMode):
    """Sends a hard-coded `.cuda()` to the job's own device."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return args[0].to(self.device) if func is Tensor.cuda else func(*args, **(kwargs or {}))


#: A repair is a mixin, whose `super()` is the host's class.
Repair: Any = object


class _OnAnyDevice(Repair):
    def __init__(self, *args: Any) -> None:
        with _CudaMeans("cpu"):
            super().__init__(*args)

    def update(self, minibatches: Any, unlabeled: Any = None) -> Any:
        with _CudaMeans(minibatches[0][0].device):
            return super().update(minibatches, unlabeled)


class _TRM(_OnAnyDevice):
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


class _ARM(Repair):
    def __init__(self, input_shape: Shape, *rest: Any) -> None:
        image_channels(input_shape, "ARM")
        super().__init__(input_shape, *rest)

    def predict(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        if self.training:
            return super().predict(x)
        # The host's would take the other queries as the support.
        context = x[:0] if context is None else context
        return ARM_CML.answer(self, x, context, [len(context)])[0]


class _URM(Repair):
    def __init__(self, shape: Shape, n_classes: int, n_domains: int, hparams: Hparams) -> None:
        if hparams.get(registry.built_in("backbone"), hparams.get("backbone", "host")) != "host":
            raise UserError('URM accepts only DomainBed\'s own networks: set backbone to "host".')
        super().__init__(shape, n_classes, n_domains, hparams)


class _Fishr(Repair):
    def __init__(self, *args: Any) -> None:
        try:
            super().__init__(*args)
        except AssertionError as error:
            raise UserError(f"Fishr cannot run: {error}") from error


class _PastFrozen(Repair):
    """For those that differentiate with respect to every parameter that their network lists."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.hparams.get("freeze_backbone"):
            self.network.parameters = partial(_trainable, self.network)


def _trainable(network: nn.Module) -> Iterator[nn.Parameter]:
    return (weight for weight in nn.Module.parameters(network) if weight.requires_grad)


class _WithoutUnlabeled(Repair):
    def update(self, minibatches: Any, unlabeled: Any = None) -> Any:
        if unlabeled is not None:
            raise UserError(f"{type(self).__name__}.update takes no unlabeled examples.")
        return super().update(minibatches)


#: name -> its repair, and the names that DomainBed's constructor uses. A fork's may be another.
_REPAIRS: dict[str, tuple[type, set[str]]] = {
    "TRM": (_TRM, {"alpha", "clist", "featurizer"}),
    "RDM": (_OnAnyDevice, set()),
    "ARM": (_ARM, {"context_net", "support_size"}),
    "URM": (_URM, set()),
    "Fishr": (_Fishr, set()),
    **dict.fromkeys(("MLDG", "ANDMask", "SANDMask", "IGA"), (_PastFrozen, set())),
}


@cache
def repaired(kind: Any) -> Any:
    if not (isinstance(kind, type) and hasattr(kind, "predict")):
        return kind
    host_class: Any = kind
    repair, marks = _REPAIRS.get(kind.__name__, (None, set()))
    used = getattr(getattr(host_class.__init__, "__code__", None), "co_names", ())
    is_as_known = marks <= set(used) and "context" not in signature(kind.predict).parameters
    repairs = [repair] if repair and is_as_known else []
    try:
        signature(host_class.update).bind("self", "minibatches", "unlabeled")
    except TypeError:  # As in DomainBed before 2021.
        repairs.append(_WithoutUnlabeled)
    return type(kind.__name__, (*repairs, kind), {"__module__": __name__}) if repairs else kind
