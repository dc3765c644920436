"""Adapters whose answer is a function of the context's rows, some of which may have labels."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt.base import Adapter, AdapterSettings
from domainbed_icrm.core.predictor import (
    Blockwise,
    Labelled,
    Shape,
    Traceable,
    features_and_outputs,
    latest,
    no_labels,
)
from domainbed_icrm.core.task import ANY_TASK
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import without_autocast
from domainbed_icrm.settings import MAX_CONTEXT, Setting, integer


class LabelSettings(AdapterSettings):
    #: How many of a context's rows show their labels in an evaluation.
    labels = Setting(0, integer(0, MAX_CONTEXT))


class Rows(NamedTuple):
    """Their features [..., rows, dims], and the model's outputs for them."""

    features: Tensor
    outputs: Tensor


class Examples(NamedTuple):
    features: Tensor
    outputs: Tensor
    labels: Tensor
    domains: Tensor

    def where(self, mask: Tensor) -> "Examples":
        return Examples(*(values[mask] for values in self))


class FromRows(Adapter):
    """A subclass defines `answer`, and a `learn` that gives a "centre" and maybe a "basis"."""

    settings = LabelSettings()
    tasks = ANY_TASK
    takes_labels = learns = True
    changes_network = False
    saved = ("observed", "labels")
    #: How many observed rows it keeps.
    window = 1000

    def answer(
        self, queries: Rows, context: Rows, counted: Tensor, labels: Tensor | None
    ) -> Tensor:
        """Outputs [contexts, queries, n]. `counted` and `labels` are [contexts, rows].

        A row that is not counted, such as a repeat, has no label. A missing label is NaN.
        """
        raise NotImplementedError

    @staticmethod
    def read(model: nn.Module, x: Tensor, regresses: bool) -> tuple[Tensor, Tensor]:
        """The features and the outputs."""
        return features_and_outputs(model, x)

    @classmethod
    def examples(cls, model: nn.Module, batches: Iterable[Labelled]) -> Examples | None:
        parts = [
            (*(own.float().cpu() for own in cls.read(model, x, y.is_floating_point())), y, domains)
            for x, y, domains in batches
        ]
        return Examples(*map(torch.cat, zip(*parts, strict=True))) if parts else None

    @property
    def regresses(self) -> bool:
        return "regresses" in self.learnt

    def reset(self) -> None:
        self.observed, self.labels = torch.empty(0), torch.empty(0)

    def observe(self, x: Tensor, labels: Tensor | None = None) -> None:
        rows = self._encode(x)
        labels = torch.cat([self.labels.to(rows), no_labels(x) if labels is None else labels])
        kept = latest(labels, max(len(x), self.window))
        self.observed, self.labels = torch.cat([self.observed.to(rows), rows])[kept], labels[kept]

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        if not len(self.observed):
            return self.network(x)
        queries = self._encode(x)
        labels = None if self.labels.isnan().all() else self.labels.to(queries)[None]
        return self._outputs(queries[None], self.observed.to(queries)[None], labels)[0]

    def blockwise(self, shape: Shape) -> Blockwise | None:
        def answer(
            queries: Tensor, context: Tensor, sizes: Sequence[int], y: Tensor | None
        ) -> Tensor:
            found = (
                self._outputs(queries, context[:, :size], y if y is None else y[:, :size])
                for size in sizes
            )
            return torch.stack(list(found))

        is_ours = type(self).__module__.startswith(str(__package__))  # A subclass may do more.
        if not (is_ours and self.learnt):
            return None
        n_outputs = 1 if self.regresses else len(self.learnt["classes"])
        return Blockwise(self._encode, answer, 1 + self._dims + n_outputs, 1 / 64, n_outputs / 640)

    def traceable(self) -> Traceable | None:
        def answer(x: Tensor, context: Tensor, count: Tensor, y: Tensor | None = None) -> Tensor:
            queries, rows = self._rows(self._encode(x)[None]), self._encode(context)[None]
            labels = None if y is None else y[None]
            keys, places = _keys(rows, labels)[..., None], torch.arange(rows.shape[1])
            repeats = ((keys == keys.mT) & (places < places[:, None])).any(-1)
            found = self._counting(queries, self._rows(rows), ~repeats & (places < count), labels)
            return found.where(count > 0, queries.outputs)[0]

        return answer

    @property
    def _dims(self) -> int:
        return self.learnt.get("basis", self.learnt["centre"]).shape[-1]

    @torch.no_grad()
    def _encode(self, x: Tensor) -> Tensor:
        """A number that tells the input from others, its coordinates, and the model's outputs."""
        if not self.learnt:
            raise UserError(
                f"{type(self).__name__} must first learn from labelled training domains: use "
                "`fit`, or `adapt` with source=data."
            )
        features, outputs = self.read(self.network, x, self.regresses)
        with without_autocast(x):
            z = features.float() - self.learnt["centre"]
            z = z @ self.learnt["basis"] if "basis" in self.learnt else z
            flat = x.flatten(1).float().nan_to_num()
            key = (flat * torch.arange(1, flat.shape[1] + 1, device=x.device).sin()).sum(1, True)
            return torch.cat([key, z, outputs], 1)

    def _rows(self, encoded: Tensor) -> Rows:
        return Rows(encoded[..., 1 : 1 + self._dims].float(), encoded[..., 1 + self._dims :])

    def _outputs(self, queries: Tensor, context: Tensor, labels: Tensor | None) -> Tensor:
        if not context.shape[1]:
            return self._rows(queries).outputs
        counted = is_new(_keys(context, labels))
        return self._counting(self._rows(queries), self._rows(context), counted, labels)

    def _counting(self, queries: Rows, context: Rows, counted: Tensor, y: Tensor | None) -> Tensor:
        with without_autocast(counted):
            labels = None if y is None else y.float().masked_fill(~counted, math.nan)
            return self.answer(queries, context, counted, labels)


def _keys(encoded: Tensor, labels: Tensor | None) -> Tensor:
    """Equal inputs with different labels are different examples."""
    return encoded[..., 0] if labels is None else encoded[..., 0] + (labels + 0.5).nan_to_num()


def is_new(keys: Tensor) -> Tensor:
    """A repeat in a context says nothing new."""
    keys, order = keys.sort(stable=True)
    first = keys.diff(prepend=keys[:, :1] - math.inf) > 0
    return first.scatter(1, order, first)


def one_hot(labels: Tensor, n_classes: int) -> Tensor:
    """A row without a label is all 0."""
    return (labels[..., None] == torch.arange(n_classes, device=labels.device)).float()


def mean_of_labelled(values: Tensor) -> Tensor:
    """[contexts, rows] with NaN -> [contexts, 1, 1], which is 0 where none has a label."""
    count = (~values.isnan()).sum(1).clamp_min(1)
    return (values.nan_to_num().sum(1) / count)[:, None, None]
