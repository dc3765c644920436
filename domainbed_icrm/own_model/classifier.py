"""A user's torch module or scikit-learn classifier, as a module from inputs to logits."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.inputs import like_weights
from domainbed_icrm.methods.predictor import evaluating
from domainbed_icrm.methods.scoring import ForeignMethod
from domainbed_icrm.methods.snapshot import Snapshot
from domainbed_icrm.networks.layers import Shape
from domainbed_icrm.own_model.outputs import Output, find_output
from domainbed_icrm.own_model.pictures import Transform, transform_of
from domainbed_icrm.own_model.unwrapping import plain_copy, uncompiled, unwrapped

PROBED_ROWS = 4
_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError)


@dataclass
class Call:
    """How to get a module's logits. It is found on the first inputs, and all copies share it."""

    name: str
    takes_integers: bool = False
    output: Output | None = None
    n_classes: int = 0

    def __deepcopy__(self, memo: object) -> "Call":
        return self


class Classifier(nn.Module):
    """`settle` must see some inputs first."""

    def __init__(
        self, model: Any, to_adapt: bool = False, transform: Transform | None = None
    ) -> None:
        super().__init__()
        #: In a function, since a transform may be a module, which is no part of the model.
        self.transform = cache(lambda: transform or transform_of(self.module))
        if isinstance(model, nn.Module):
            model = unwrapped(model)
            # An older torch would compile our hooks into such a part, and miss them afterwards.
            has_wrapped_parts = any(unwrapped(part) is not part for part in model.modules())
            self.module = plain_copy(model) if to_adapt or has_wrapped_parts else model
        elif hasattr(model, "fit") and hasattr(model, "predict"):
            self.module = Estimator(model)
        else:
            raise UserError(
                "model must be a torch module or a scikit-learn classifier, not "
                f"{type(model).__name__}."
            )
        offered = [name for name in ("predict", "forward") if _takes_one(self.module, name)]
        with_context = [name for name in offered if "context" in _parameters(self.module, name)]
        self.takes_context, self.offered = bool(with_context), with_context or offered
        if not offered:
            raise UserError(f"{type(self.module).__name__} has no forward that takes one input.")
        self.call = Call(self.offered[0])

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self._logits(self.call, x, context)

    def settle(self, x: Tensor) -> None:
        """Find the call that gives logits. A `predict` serves only where `forward` does not."""
        if self.call.output or not len(x):
            return
        x = x[torch.arange(PROBED_ROWS) % len(x)]
        working: list[tuple[Call, Tensor]] = []
        errors: list[Exception] = []
        with torch.no_grad(), evaluating(self):
            snapshot = Snapshot(self.module)
            for name in self.offered:
                for as_integers in (False, True)[: 1 + bool((x == x.long()).all())]:
                    try:
                        working.append(self._tried(Call(name, as_integers), x))
                        break
                    except (UserError, *_FAILURES) as error:
                        errors += [] if as_integers else [error]
                    finally:
                        snapshot.restore()
        if not working and isinstance(errors[-1], UserError):
            raise errors[-1]
        if not working:
            raise UserError(
                f"The model cannot take inputs of shape (n, {', '.join(map(str, x.shape[1:]))}): "
                f"{errors[-1]}"
            ) from errors[-1]
        (first, logits), (last, others) = working[0], working[-1]
        agree = logits.shape == others.shape and logits.argmax(1).equal(others.argmax(1))
        vars(self.call).update(vars(last if agree else first))

    def _tried(self, call: Call, x: Tensor) -> tuple[Call, Tensor]:
        if x.is_floating_point() and not call.takes_integers:
            # Logits of one kind of input, such as indicators, might pass for probabilities.
            x = torch.cat([x, x / 2]) if not isinstance(self.module, Estimator) else x
        with uncompiled():
            call = replace(call, output=find_output(self.module, self._run(call, x), len(x)))
        logits = self._logits(call, x)
        return replace(call, n_classes=logits.shape[1]), logits

    def _logits(self, call: Call, x: Tensor, context: Tensor | None = None) -> Tensor:
        assert call.output
        with uncompiled():
            return call.output.logits(self.module, self._run(call, x, context))

    def _run(self, call: Call, x: Tensor, context: Tensor | None = None) -> Callable[[], Any]:
        like = like_weights(self.module)
        dtype = torch.int64 if call.takes_integers else like.dtype
        x, given = x.to(like.device, dtype), {}
        if self.takes_context:
            given["context"] = context if context is None else context.to(x)
        if call.takes_integers and "attention_mask" in _parameters(self.module, call.name):
            x = x[:, : int((x >= 0).sum(1).max())]  # Texts end in -1.
            padding = getattr(getattr(self.module, "config", None), "pad_token_id", None) or 0
            x, given["attention_mask"] = x.where(x >= 0, padding), (x >= 0).long()
        function = self.module if call.name == "forward" else self.module.predict
        return lambda: function(x, **given)  # type: ignore[operator]


class Estimator(nn.Module):
    """A scikit-learn classifier."""

    def __init__(self, estimator: Any) -> None:
        super().__init__()
        if not hasattr(estimator, "classes_"):
            raise UserError(f"{type(estimator).__name__} is no fitted classifier.")
        # In a function, so that no guard copies it.
        self.estimator, self.class_names = lambda: estimator, list(estimator.classes_)
        self.register_buffer("like", torch.zeros((), dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.logits(x.flatten(1).cpu().numpy())).to(x.device)

    def logits(self, x: Any) -> np.ndarray:
        """Of an array, a frame or texts."""
        import pandas as pd

        estimator = self.estimator()
        if (names := getattr(estimator, "feature_names_in_", None)) is not None:
            x = x[names] if isinstance(x, pd.DataFrame) else pd.DataFrame(x, columns=names)
        elif isinstance(x, pd.DataFrame):
            x = x.to_numpy()
        if hasattr(estimator, "predict_proba"):
            return np.log(np.maximum(estimator.predict_proba(x), 1e-30))
        notices.caveat("The classifier gives no probabilities, so only its predictions count.")
        return np.where(estimator.predict(x)[:, None] == estimator.classes_, 0.0, np.log(1e-30))


class OwnMethod(ForeignMethod):
    """A `Classifier`, for the evaluator. Rows meet only in scenarios that are about batches."""

    def __init__(self, classifier: Classifier, input_shape: Shape) -> None:
        super().__init__(classifier, input_shape)
        self.uses_context = self.takes_context = classifier.takes_context

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        logits = super().answer(queries, context, sizes)
        if self._caught:
            notices.caveat(
                "The model's output for a row is random, or depends on the other rows of its "
                "batch, so each row is scored alone. To score it in batches of 100, as a loop of "
                'your own might, pass scenario="batch" and context_sizes=[100].'
            )
        return logits

    def answer_together(self, x: Tensor) -> Tensor:
        with self.guarded():
            return self._call(x, x)[0]

    def online(self) -> Callable[[Tensor], Tensor]:
        return super().online() if self.takes_context else self.answer_together


def _parameters(module: nn.Module, name: str) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(getattr(module, name)).parameters)
    except ValueError:  # TorchScript's have no signature.
        return {}


def _takes_one(module: nn.Module, name: str) -> bool:
    function = getattr(module, name, None)
    if function is None or getattr(function, "__func__", None) is nn.Module.forward:
        return False
    needed = [
        p
        for key, p in _parameters(module, name).items()
        if p.default is p.empty and p.kind < p.VAR_POSITIONAL and key != "context"
    ]
    return len(needed) <= 1
