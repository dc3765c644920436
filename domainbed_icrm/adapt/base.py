"""What the test-time methods share."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from domainbed_icrm.core.predictor import (
    Blockwise,
    Labelled,
    Predictor,
    Shape,
    Traceable,
    like_weights,
)
from domainbed_icrm.core.records import Search
from domainbed_icrm.foreign.predictors import without_optimizers
from domainbed_icrm.runtime.state import copy_module
from domainbed_icrm.settings import BOOLEAN, Hparams, JobSettings, Setting, optional

#: What an adapter has learnt from the training domains.
Learnt = dict[str, Tensor]


class AdapterSettings(JobSettings):
    """What every adapter has besides its own."""

    #: Whether validation data chooses among the adapter's `grid`. None leaves it to the preset.
    adapter_search = Setting[bool | None](None, optional(BOOLEAN), test_time=True)


class Adapter:
    """Adapts a copy of any model from inputs to logits. A subclass defines `observe`.

    One that is declared with `isolates=True` promises that the rows of `predict` never meet, which
    spares the evaluator its checks. Its subclasses must promise for themselves.
    """

    settings = JobSettings()
    isolates: ClassVar[bool] = False
    #: Settings, each with the values that are tried on validation data.
    grid: ClassVar[Sequence[tuple[str, Sequence[object]]]] = ()
    #: Under these presets its defaults are a paper's, and so are not searched unasked.
    presets_as_published: ClassVar[Sequence[str]] = ()
    #: The tasks that it serves, and those in which unlabeled rows change its answer.
    tasks: ClassVar[Sequence[str]] = Predictor.tasks
    unlabeled_tasks: ClassVar[Sequence[str]] = Predictor.tasks
    #: True if `observe` also takes labels, with NaN for a row that has none.
    takes_labels: ClassVar[bool] = False
    #: False spares `reset` a new copy of the model.
    changes_network: ClassVar[bool] = True
    #: True if it defines `learn`, whose result it then has as `learnt`.
    learns: ClassVar[bool] = False
    learnt: Learnt = {}  # noqa: RUF012
    #: The tensors that hold all that it has observed, if some do. Only then can that be saved.
    saved: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls, isolates: bool = False, **more: Any) -> None:
        super().__init_subclass__(**more)
        cls.isolates = isolates

    def __init__(self, model: nn.Module, hparams: Hparams) -> None:
        self.check(model, hparams)
        self.source, self.hparams = model, hparams
        if not self.changes_network:
            self.network = working_copy(model)
        self.reset()

    @classmethod
    def check(cls, model: nn.Module, hparams: Hparams) -> None:
        """Raise `UserError` if the model lacks what this needs."""

    @classmethod
    def check_source(cls, n_domains: int) -> None:
        """Raise `UserError` if that many training domains are too few to learn from."""

    @classmethod
    def learn(
        cls, model: nn.Module, hparams: Hparams, train: Iterable[Labelled], val: Iterable[Labelled]
    ) -> tuple[Learnt, Search | None]:
        """What it needs of the labelled training domains, and how it chose its settings.

        `model` is in eval mode. `val` is from validation domains, and is empty if there are none.
        `hparams["ordered"]` says whether each domain's rows come in their order in time.
        """
        raise NotImplementedError

    def load_learnt(self, learnt: Learnt) -> Self:
        device = like_weights(self.source).device
        self.learnt = {name: value.to(device) for name, value in learnt.items()}
        return self

    def blockwise(self, shape: Shape) -> Blockwise | None:
        """The same logits for many contexts at once, if possible. `source` is in eval mode."""
        return None

    def traceable(self) -> Traceable | None:
        """As `Predictor.traceable`."""
        return None

    def reset(self) -> None:
        """Forget all that was observed: `network` is the trained model again, in eval mode."""
        if self.changes_network:
            self.network = working_copy(self.source)

    def observe(self, x: Tensor) -> None:
        """Adapt to unlabeled inputs, on top of what was observed since the last `reset`."""
        raise NotImplementedError

    def step(self, x: Tensor) -> Tensor:
        """The published form: adapt to a batch of a stream, and give its logits. Its rows meet."""
        self.observe(x)
        return self.predict(x)

    def settle(self, x: Tensor) -> None:
        """After `step(x)`: whatever it takes for `predict` to be as after `observe(x)`."""

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """Logits. It changes nothing, and no row may affect another's."""
        return self.network(x)


@torch.inference_mode(False)  # A tensor that is made in that mode can have no gradient.
def working_copy(model: nn.Module) -> nn.Module:
    """In eval mode."""
    return copy_module(model, without_optimizers(model)).eval().requires_grad_(False)
