"""An adapter in a user's hands."""

from typing import Any

from torch import Tensor, nn
from typing_extensions import Self

from domainbed_icrm.adapt.adapted import Adapted, WithoutContext
from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.hparams import check_value
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.methods.base import Method
from domainbed_icrm.methods.inputs import as_inputs, blame_inputs, check_finite
from domainbed_icrm.methods.predictor import BatchFormSettings
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.settings import Hparams, rule_like


class Adaptation:
    """What `adapt` gives. Inputs are tensors, arrays or lists. The model itself never changes."""

    def __init__(self, model: nn.Module, method: Method | None, name: str, chosen: Hparams) -> None:
        """`method` is that of a trained model; a plain module has none."""
        self.model, self._method = model, method
        entry = registry.find("adapter", name)
        self.name, self._class = entry.name, entry.load()
        specs = self._class.settings.specs() | BatchFormSettings.specs()
        for key, value in chosen.items():
            if key not in specs:
                raise UserError(f"{self.name} has no setting {key!r}.{nearest(key, specs)}")
            check_value(key, value, specs[key].rule or rule_like(specs[key].default))
        self.hparams = dict(getattr(model, "hparams", {}) if method else {}) | chosen
        self._plain = WithoutContext(method or as_method(model, ()))
        self.adapter = self._class(self._plain, self.hparams)

    def __repr__(self) -> str:
        return f"Adaptation({self.name})"

    def reset(self) -> Self:
        """Forget all that was observed, as when the environment changes."""
        self.adapter.reset()
        return self

    def observe(self, x: Any) -> Self:
        """Adapt to a batch of unlabeled inputs."""
        if len(x):
            self.adapter.observe(check_finite(self._inputs(x, "x"), "x"))
        return self

    def predict(self, x: Any, context: Any = None) -> Tensor:
        """Logits, after all that was observed; or, with `context`, after that alone.

        It changes nothing.
        """
        adapter, inputs = self.adapter, self._inputs(x, "x")
        if context is not None:
            adapter = self._class(self._plain, self.hparams)
            if len(context):
                adapter.observe(check_finite(self._inputs(context, "context"), "context"))
        logits = blame_inputs(adapter.predict(inputs), {"x": inputs})
        return logits if isinstance(x, Tensor) else logits.cpu()

    __call__ = predict

    def as_method(self, base: Method) -> Adapted:
        return Adapted(base, self._class, self.hparams)

    def _inputs(self, x: Any, name: str) -> Tensor:
        if self._method is None:
            has_words = any(isinstance(layer, nn.Embedding) for layer in self.model.modules())
            return as_inputs(x, name, self.model, has_words)
        found = as_inputs(x, name, self.model, self._method.takes_integers)
        self._method.check_inputs(found, name)
        return found
