"""A user's torch module or scikit-learn estimator, as a module from inputs to outputs."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd

from domainbed_icrm import notices
from domainbed_icrm.core.predictor import Shape, evaluating, like_weights
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.hub import Transform, transform_of
from domainbed_icrm.foreign.predictors import ForeignPredictor, plain_copy, unwrapped
from domainbed_icrm.runtime.state import Snapshot

_SQUASHINGS = (partial(F.softmax, dim=1), partial(F.log_softmax, dim=1), torch.sigmoid)
_ADVICE = "Wrap it in a module whose forward gives the logits alone, as [examples, classes]."


@dataclass
class Call:
    """How to get a module's logits. It is found on the first inputs, and all copies share it."""

    #: "forward" or "predict"
    name: str
    takes_integers: bool = False
    #: True if the outputs are regression targets, which stay as they are.
    regression: bool = False
    #: The logits' place in a tuple or a mapping.
    key: int | str | None = None
    #: The layer that gives them, if the module goes on to a softmax or a sigmoid.
    layer: str | None = None
    #: True if there are only probabilities.
    probabilities: bool = False
    #: 0 until it is found.
    n_classes: int = 0

    def __deepcopy__(self, memo: object) -> "Call":
        return self


def _with_output(call: Call, module: nn.Module, run: Callable[[], Any], n_rows: int) -> Call:
    """Finds where the logits are, by one run on `n_rows` examples."""
    heads = {n: m for n, m in module.named_modules() if isinstance(m, nn.Linear | _ConvNd)}
    with _recording(heads) as seen:
        given = run()
    parts = _parts(given)
    scores = {key: part for key, part in parts.items() if _are_scores(part, n_rows)}
    if not scores:
        what = type(given).__name__
        if isinstance(given, Tensor):
            what = f"{given.dtype} of shape {tuple(given.shape)}"
        raise UserError(
            f"The model must give a score for each class, and for {n_rows} examples it gives "
            f"{what}. {_ADVICE}"
        )

    def made_by(part: Tensor, *steps: Callable[[Tensor], Tensor]) -> str | None:
        fitting = [(n, _rows(z)) for n, (_, z) in seen.items() if z.numel() == part.numel()]
        matches = [n for n, z in fitting for step in steps if _same(step(z), part)]
        return matches[-1] if matches else None

    keys = [key for key in scores if key in ("logits", "logit")] or list(scores)
    if len(keys) > 1:  # Features are what a further layer reads.
        read = [x for x, _ in seen.values()]
        keys = [
            key
            for key in keys
            if made_by(scores[key], Tensor.clone, *_SQUASHINGS) is not None
            and not any(_same(_rows(x), scores[key]) for x in read)
        ]
        # Such as logits with their probabilities, or with an auxiliary head's.
        if len({scores[key].shape for key in keys}) != 1:
            shapes = ", ".join(str(tuple(part.shape)) for part in scores.values())
            raise UserError(f"Any of the model's outputs {shapes} may be its logits. {_ADVICE}")
    call, part = replace(call, key=keys[0]), scores[keys[0]]
    if call.regression or made_by(part, Tensor.clone) is not None:
        return call
    if (layer := made_by(part, *_SQUASHINGS)) is not None:
        return replace(call, layer=layer)
    rows = _rows(part)
    sum_to_one = rows.shape[1] == 1 or _same(rows.sum(1), part.new_ones(n_rows))
    return replace(call, probabilities=sum_to_one and bool(((rows >= 0) & (rows <= 1)).all()))


def _parts(given: Any) -> Mapping[Any, Any]:
    if hasattr(given, "_asdict"):
        return given._asdict()
    if isinstance(given, tuple | list):
        return dict(enumerate(given))
    if isinstance(given, Mapping):
        return given
    return {"logits": given.logits} if hasattr(given, "logits") else {None: given}


def _are_scores(part: Any, n_rows: int) -> bool:
    is_float = isinstance(part, Tensor) and part.is_floating_point()
    return is_float and part.shape[:1] == (n_rows,) and part.squeeze().ndim <= 2


def _rows(x: Tensor) -> Tensor:
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    return precise.reshape(len(x) if x.ndim else 1, -1)


def _same(found: Tensor, given: Tensor) -> bool:
    """Up to the rounding of the type that was `given`."""
    rounding = max(1e-5, 4 * torch.finfo(given.dtype).eps)
    if found.numel() != given.numel():
        return False
    return found.flatten().allclose(given.flatten().to(found), rounding, rounding / 10)


@contextmanager
def _recording(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Each layer's latest input and output, in the order of running."""
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def note(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen.pop(name, None)
        x = inputs[0] if inputs else output[:0]
        seen[name] = x, output.clone()  # The next layer may overwrite it.

    with ExitStack() as hooks:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            # Compiled code skips the hooks that are added later.
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        yield seen


PROBED_ROWS = 4
#: What a module raises for inputs that it cannot take. A `UserError` is a `ValueError`.
_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError)


class OwnModel(nn.Module):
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
                "model must be a torch module or a scikit-learn estimator, not "
                f"{type(model).__name__}."
            )
        offered = [name for name in ("predict", "forward") if _takes_one(self.module, name)]
        with_context = [name for name in offered if "context" in _parameters(self.module, name)]
        self.takes_context = bool(with_context)
        self.offered = with_context or offered
        if not offered:
            raise UserError(f"{type(self.module).__name__} has no forward that takes one input.")
        self.call = Call(self.offered[0])

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        assert self.call.n_classes
        return self._logits(self.call, x, context)

    def settle(self, x: Tensor, regression: bool = False) -> None:
        """Find the call that gives logits. A `predict` serves only where `forward` does not."""
        if self.call.n_classes or not len(x):
            return
        x = x[torch.arange(PROBED_ROWS) % len(x)]
        kinds = (False, True) if (x == x.long()).all() else (False,)  # They may be token ids.
        working = []
        for name in self.offered:
            errors = []
            for takes_integers in kinds:
                try:
                    working.append(self._probe(Call(name, takes_integers, regression), x))
                    break
                except _FAILURES as error:
                    errors.append(error)
        if not working and isinstance(errors[0], UserError):
            raise errors[0]
        if not working:
            raise UserError(
                f"The model cannot take inputs of shape (n, {', '.join(map(str, x.shape[1:]))}): "
                f"{errors[0]}"
            ) from errors[0]
        (first, logits), (last, others) = working[0], working[-1]
        agree = logits.shape == others.shape and logits.argmax(1).equal(others.argmax(1))
        vars(self.call).update(vars(last if agree else first))

    def _probe(self, call: Call, x: Tensor) -> tuple[Call, Tensor]:
        takes_floats = x.is_floating_point() and not call.takes_integers
        if takes_floats and not isinstance(self.module, Estimator):
            # Logits of one kind of input, such as indicators, might pass for probabilities.
            x = torch.cat([x, x / 2])
        with torch.no_grad(), evaluating(self), ExitStack() as undo:
            undo.callback(Snapshot(self.module).restore)
            call = _with_output(call, self.module, partial(self._run, call, x), len(x))
            logits = self._logits(call, x)
        return replace(call, n_classes=logits.shape[1]), logits

    def _logits(self, call: Call, x: Tensor, context: Tensor | None = None) -> Tensor:
        """[examples, classes], in float32 or better."""
        layers = {} if call.layer is None else {call.layer: self.module.get_submodule(call.layer)}
        with _recording(layers) as seen:
            given = self._run(call, x, context)
        found = _rows(_parts(given)[call.key] if call.layer is None else seen[call.layer][1])
        if call.probabilities:
            found = found if found.shape[1] > 1 else torch.cat([1 - found, found], 1)
            return found.clamp_min(torch.finfo(found.dtype).tiny).log()
        return found if found.shape[1] > 1 or call.regression else F.pad(found, (1, 0))

    def _run(self, call: Call, x: Tensor, context: Tensor | None = None) -> Any:
        like = like_weights(self.module)
        dtype = torch.int64 if call.takes_integers else like.dtype
        x = x.to(like.device, dtype)
        given = {}
        if self.takes_context:
            given["context"] = context if context is None else context.to(x)
        if call.takes_integers and "attention_mask" in _parameters(self.module, call.name):
            x = x[:, : int((x >= 0).sum(1).max())]  # Texts end in -1.
            padding = getattr(getattr(self.module, "config", None), "pad_token_id", None) or 0
            given["attention_mask"] = (x >= 0).long()
            x = x.where(x >= 0, padding)
        function = self.module if call.name == "forward" else self.module.predict
        return function(x, **given)  # type: ignore[operator]


class Estimator(nn.Module):
    """A scikit-learn classifier or regressor."""

    def __init__(self, estimator: Any) -> None:
        super().__init__()
        from sklearn.base import is_regressor

        regresses = hasattr(estimator, "n_features_in_") and is_regressor(estimator)
        if not (regresses or hasattr(estimator, "classes_")):
            raise UserError(f"{type(estimator).__name__} is no fitted classifier or regressor.")
        self.estimator = lambda: estimator  # In a function, so that no guard copies it.
        self.class_names = [] if regresses else list(estimator.classes_)
        self.n_outputs = len(self.class_names) or 1
        self.register_buffer("like", torch.zeros((), dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.logits(x.flatten(1).cpu().numpy())).to(x.device)

    def logits(self, x: Any) -> np.ndarray:
        """`x` is an array, a frame or texts."""
        import pandas as pd

        estimator = self.estimator()
        if (names := getattr(estimator, "feature_names_in_", None)) is not None:
            x = x[names] if isinstance(x, pd.DataFrame) else pd.DataFrame(x, columns=names)
        elif isinstance(x, pd.DataFrame):
            x = x.to_numpy()
        if not self.class_names:
            return np.asarray(estimator.predict(x), float).reshape(len(x), -1)
        if hasattr(estimator, "predict_proba"):
            return np.log(np.maximum(estimator.predict_proba(x), 1e-30))
        notices.caveat("The classifier gives no probabilities, so only its predictions count.")
        return np.where(estimator.predict(x)[:, None] == estimator.classes_, 0.0, np.log(1e-30))


class OwnPredictor(ForeignPredictor):
    """An `OwnModel`, for the evaluator. Rows meet only in scenarios that are about batches."""

    def __init__(self, model: OwnModel, input_shape: Shape) -> None:
        super().__init__(model, input_shape)
        self.uses_context = self.takes_context = model.takes_context

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        logits = super().answer(queries, context, sizes)
        if self._sizes_scored_by_row:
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
    others = (p for p in _parameters(module, name).values() if p.name != "context")
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in others) <= 1
