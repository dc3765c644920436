"""Finding the logits in whatever a user's module gives."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd

from domainbed_icrm.errors import UserError

_SQUASHINGS = (partial(F.softmax, dim=1), partial(F.log_softmax, dim=1), torch.sigmoid)
_WAY_ON = "Wrap it in a module whose forward gives the logits alone, as [examples, classes]."


@dataclass(frozen=True)
class Output:
    """Where a module's logits are."""

    #: Their place in a tuple or a mapping.
    key: int | str | None = None
    #: The layer that gives them, if the module goes on to a softmax or a sigmoid.
    layer: str | None = None
    #: True if there are only probabilities.
    probabilities: bool = False

    def logits(self, module: nn.Module, run: Callable[[], Any]) -> Tensor:
        """[examples, classes], in float32 or better."""
        layers = {self.layer: module.get_submodule(self.layer)} if self.layer is not None else {}
        with _watching(layers) as seen:
            given = run()
        found = _rows(_parts(given)[self.key] if self.layer is None else seen[self.layer][1])
        if self.probabilities:
            found = found if found.shape[1] > 1 else torch.cat([1 - found, found], 1)
            return found.clamp_min(torch.finfo(found.dtype).tiny).log()
        return found if found.shape[1] > 1 else F.pad(found, (1, 0))


def find_output(module: nn.Module, run: Callable[[], Any], n_rows: int) -> Output:
    """By one run on `n_rows` examples."""
    heads = {n: m for n, m in module.named_modules() if isinstance(m, nn.Linear | _ConvNd)}
    with _watching(heads) as seen:
        parts = _parts(given := run())
    scores = {key: part for key, part in parts.items() if _are_scores(part, n_rows)}
    if not scores:
        what = f"{given.dtype} of shape {tuple(given.shape)}" if None in parts else "no such"
        raise UserError(
            f"The model must give a score for each class, and for {n_rows} examples it gives "
            f"{what if isinstance(given, Tensor) else type(given).__name__}. {_WAY_ON}"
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
            raise UserError(f"Any of the model's outputs {shapes} may be its logits. {_WAY_ON}")
    key, part = keys[0], scores[keys[0]]
    if made_by(part, Tensor.clone) is not None:
        return Output(key)
    if (layer := made_by(part, *_SQUASHINGS)) is not None:
        return Output(key, layer)
    rows = _rows(part)
    sum_to_one = rows.shape[1] == 1 or _same(rows.sum(1), part.new_ones(n_rows))
    return Output(key, probabilities=sum_to_one and bool(((rows >= 0) & (rows <= 1)).all()))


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
def _watching(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Each layer's latest input and output, in the order of running."""
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def note(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen.pop(name, None)
        seen[name] = (*inputs, output[:0])[0], output.clone()  # The next layer may overwrite it.

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        yield seen
