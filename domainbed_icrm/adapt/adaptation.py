"""An adapter in a user's hands."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from domainbed_icrm import notices
from domainbed_icrm.adapt.base import Adapter, AdapterSettings, Session
from domainbed_icrm.adapt.episodic import Episodic, WithoutContext
from domainbed_icrm.core import records, registry
from domainbed_icrm.core.hub import Transform
from domainbed_icrm.core.own_model import Classifier
from domainbed_icrm.core.predictor import Predictor, as_inputs, blame_inputs, check_finite
from domainbed_icrm.data.pictures import are_pictures, transformed
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.settings import Hparams


class Adaptation:
    """What `adapt` gives. Inputs are tensors, arrays or pictures. The model never changes."""

    def __init__(
        self,
        model: Any,
        method: Predictor | None,
        adapter: str | type[Adapter],
        chosen: Hparams,
        source: Any = None,
        transform: Transform | None = None,
    ) -> None:
        """`method` is that of a trained model; a user's own has none."""
        self.model, self._method, self.session = model, method, Session()
        self.classifier = None if method else Classifier(model, True, transform)
        if source is not None:
            self.session.source = partial(
                _batches, check_finite(self._inputs(source, "source"), "source")
            )
        entry = registry.entry_of("adapter", adapter)
        self.name, self._class, self.chosen = entry.name, entry.load(), chosen
        if not (isinstance(self._class, type) and issubclass(self._class, Adapter)):
            raise UserError(f"method must be a name or a subclass of Adapter, not {adapter!r}.")
        specs = self._class.settings.specs() | AdapterSettings.specs()
        for key, value in chosen.items():
            if key not in specs:
                raise UserError(f"{self.name} has no setting {key!r}.{nearest(key, specs)}")
            specs[key].check(key, value)
        self.hparams = dict(getattr(model, "hparams", {}) if method else {}) | chosen
        self._plain = self.classifier or WithoutContext(model.method)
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
            with self._watched():
                self.adapter.observe(check_finite(self._inputs(x, "x"), "x"))
        return self

    def step(self, x: Any) -> Tensor:
        """As published: adapt to a batch of a stream, and give its logits. Its rows meet."""
        inputs = check_finite(self._inputs(x, "x"), "x")
        if not len(inputs):
            raise UserError("x has no rows.")
        with self._watched():
            logits = self.adapter.step(inputs)
            self.adapter.settle(inputs)
        return logits if isinstance(x, Tensor) else logits.cpu()

    @property
    def outcomes(self) -> dict[str, int]:
        """How many "batches" it has stepped on, and of those how many were "idle" or a "reset"."""
        return dict(self.session.outcomes)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        with self.session.active(), torch.no_grad():
            yield
        if sentence := records.idle_sentence(self.session.outcomes):
            notices.warn(f"{self.name} {sentence}", about=f"{self.name} idle")

    def predict(self, x: Any, context: Any = None) -> Tensor:
        """Logits, after all that was observed; or, with `context`, after that alone.

        It changes nothing.
        """
        adapter, inputs = self.adapter, self._inputs(x, "x")
        if context is not None:
            adapter = self._class(self._plain, self.hparams)
            if len(context):
                with self._watched():
                    adapter.observe(check_finite(self._inputs(context, "context"), "context"))
        logits = blame_inputs(adapter.predict(inputs), {"x": inputs})
        return logits if isinstance(x, Tensor) else logits.cpu()

    __call__ = predict

    def episodic(self, base: Predictor) -> Episodic:
        return Episodic(base, self._class, self.hparams)

    def _inputs(self, x: Any, name: str) -> Tensor:
        if self._method:
            found = self.model.inputs(x, name)
            self._method.check_inputs(found, name)
            return found
        assert self.classifier
        if are_pictures(x):
            if not (transform := self.classifier.transform()):
                raise UserError("For pictures, give `adapt` the model's own transform.")
            x = torch.stack([transformed(p, transform) for p in x])
        found = as_inputs(x, name, self.classifier)
        self.classifier.settle(found)
        return found


def _batches(inputs: Tensor, count: int, size: int) -> Iterator[Tensor]:
    rows = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:count]
    return iter(inputs[rows].split(size))
