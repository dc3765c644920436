"""Predicting for many sites in one call, and telling when a site is unlike all of training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.core.predictor import Predictor, Stream, check_finite, check_outputs, no_labels
from domainbed_icrm.core.task import Classification, Task, as_name
from domainbed_icrm.data.environment import Split
from domainbed_icrm.data.ranges import Ranges, Shift
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.settings import Hparams, JobSettings

if TYPE_CHECKING:
    from pandas import DataFrame, Series

    from domainbed_icrm.core.calibration import Calibration, Condition

Reading = Callable[[Any, str], Tensor]
#: So many of a test domain's rows show whether it lies far from training.
SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class TrainedOn:
    """What a model knows of its training domains. A file of format 1 has none of it."""

    #: The headings of the "domain" columns, and of any "order".
    headings: Mapping[str, list[str]] = field(default_factory=dict)
    ranges: Ranges | None = None
    #: The order of day, month and year in its tables' dates, where that made a difference.
    date_order: str | None = None

    def column(self, x: Any, meaning: str) -> Series | None:
        """The rows' own domain or order, if they have the columns that training had."""
        headings = self.headings.get(meaning)
        return _named_column(x, headings) if headings else None


class Deployed(ABC):
    """What a trained model and an adaptation share."""

    hparams: Hparams
    trained_on = TrainedOn()
    #: The domain of what has been observed, if its rows named one.
    _observed_domains: frozenset[str] = frozenset()

    #: For sets and intervals. Only a model that a comparison has fitted has one.
    calibration: Calibration | None = None

    @abstractmethod
    def _outputs(self, x: Any, context: Any, labels: Tensor | None) -> Tensor:
        """After the `context`, or without one after what has been observed."""

    @property
    @abstractmethod
    def _observed_counts(self) -> Condition:
        """How many labels it has observed, and how many rows."""

    @property
    @abstractmethod
    def _lacks_context(self) -> bool:
        """True if the method could use unlabeled rows, and has observed none."""

    @abstractmethod
    def _targets(self, labels: Any) -> Tensor:
        """Labels as the user has them -> `Task.targets`. A model that reads none refuses."""

    @abstractmethod
    def inputs(self, x: Any, name: str) -> Tensor:
        """Raw data, as the network takes it."""

    @abstractmethod
    def predictor(self, inputs: Tensor) -> Predictor:
        """For inputs like these."""

    @abstractmethod
    def task_of(self, n_outputs: int) -> Task: ...

    def predict(
        self,
        x: Any,
        context: Any = None,
        context_labels: Any = None,
        *,
        domain: Any = None,
        order: Any = None,
        labels: Any = None,
    ) -> Tensor:
        """Logits [n, classes], or for regression [n, 1]. It changes nothing.

        A row's context is `context`, or else what has been observed. With `domain` it is other rows
        of its own domain, and with `order` too, earlier ones. A table's own domain column is the
        default where there is no other context; `domain=False` ignores it.

        `context_labels` are those of the context, and `labels` those of x, of which a row never
        sees its own. None or NaN marks a row without one. The keywords may name columns.
        """
        outputs, _ = self._predict(x, context, context_labels, domain, order, labels)
        return outputs if isinstance(x, Tensor) else outputs.cpu()

    @torch.no_grad()
    def _predict(
        self,
        x: Any,
        context: Any = None,
        context_labels: Any = None,
        domain: Any = None,
        order: Any = None,
        labels: Any = None,
    ) -> tuple[Tensor, np.ndarray]:
        """With the `Condition` of each row's context, or one for all."""
        if context_labels is not None and context is None:
            raise UserError("context_labels are the labels of a context, and none is given.")
        if domain is None and context is None and (self._lacks_context or labels is not None):
            domain = self.trained_on.column(x, "domain")
        if labels is not None or (domain is not None and domain is not False):
            if context is not None:
                raise UserError("Give domain, maybe with order and labels; or else a context.")
            return self._by_domain(x, domain, order, labels)
        if order is not None and order is not False:
            raise UserError("With order, give each row's domain too.")
        shown = self._labels_of(context, context_labels)
        counts = self._observed_counts if context is None else (count_known(shown), len(context))
        return self._outputs(x, context, shown), np.array([counts])

    def predict_set(self, x: Any, *context: Any, level: float = 0.9, **more: Any) -> np.ndarray:
        """Booleans [n, classes]. It takes what `predict` does.

        On average over new domains, though not at each, `level` of the sets hold the true class.
        """
        calibration, outputs, conditions = self._calibrated(x, *context, **more)
        if not isinstance(self.task_of(outputs.shape[1]), Classification):
            raise UserError("A regression gives no sets. Use predict_interval.")
        return calibration.sets(outputs, conditions, level)

    def predict_interval(
        self, x: Any, *context: Any, level: float = 0.9, **more: Any
    ) -> np.ndarray:
        """A regression's lower and upper ends [n, 2], with the promise of `predict_set`."""
        calibration, outputs, conditions = self._calibrated(x, *context, **more)
        if isinstance(self.task_of(outputs.shape[1]), Classification):
            raise UserError("A classifier gives no intervals. Use predict_set.")
        return calibration.intervals(outputs, conditions, level)

    def _calibrated(self, *given: Any, **more: Any) -> tuple[Calibration, np.ndarray, np.ndarray]:
        if not self.calibration:
            raise UserError(
                "Sets and intervals are calibrated on held-out domains, and this model has had "
                'none. Get one from `compare(data).fit()`, or an estimator with method="auto".'
            )
        outputs, conditions = self._predict(*given, **more)
        return self.calibration, outputs.float().cpu().numpy(), conditions

    def _labels_of(self, x: Any, labels: Any) -> Tensor | None:
        return None if labels is None else self._targets(_column(x, labels, "labels"))

    def predict_proba(self, x: Any, *context: Any, **more: Any) -> np.ndarray:
        """Probabilities [n, classes], in the order of `class_names`. Called as `predict` is."""
        outputs = self.predict(x, *context, **more)
        if not isinstance(self.task_of(outputs.shape[1]), Classification):
            raise UserError("A regression gives no probabilities. Use predict_labels.")
        return outputs.cpu().double().softmax(1).numpy()

    def predict_labels(self, x: Any, *context: Any, **more: Any) -> np.ndarray:
        """Each row's class as the data had it, or its target. It takes what `predict` does."""
        outputs = self.predict(x, *context, **more).float().cpu().numpy()
        task = self.task_of(outputs.shape[1])
        return task.labels(task.predictions(outputs))

    def shifted(self, x: Any, domain: Any = None) -> DataFrame:
        """A row for each feature in which a domain lies far outside all training domains."""
        import pandas as pd

        if not (ranges := self.trained_on.ranges):
            raise UserError(
                "This model does not know its training ranges. A model of a table or of signals "
                "does, if it was trained with this version."
            )
        inputs = self.inputs(x, "x").float().cpu().numpy()
        domain = self.trained_on.column(x, "domain") if domain is None else domain
        sites = {"": np.arange(len(inputs))}
        if domain is not None and domain is not False:
            sites, _ = self._sites(x, domain, None)
        rows = [
            (name, *shift) for name, own in sites.items() for shift in ranges.shifts(inputs[own])
        ]
        return pd.DataFrame(rows, columns=["domain", *Shift._fields])

    def _by_domain(self, x: Any, domain: Any, order: Any, labels: Any) -> tuple[Tensor, np.ndarray]:
        """Labelled rows that name no domain are all of one."""
        from domainbed_icrm.models.own_domain import predict_by_domain

        inputs = self.inputs(x, "x")
        method = self.predictor(inputs)
        method.check_inputs(inputs, "x")
        if method.uses_labels:
            raise UserError(
                "This model reads its context's labels, so give it those and a context."
            )
        known = no_labels(inputs) if labels is None else self._labels_of(x, labels)
        assert known is not None
        if order is None and method.uses_context and "order" in self.trained_on.headings:
            order = self.trained_on.column(x, "order")
            if order is None and len(inputs) > 1:
                raise UserError(
                    "This model was trained with the past as context, so give each row's order. "
                    "With order=False its context is drawn at random, from later rows too, and "
                    "with domain=False it has none."
                )
        if len(inputs) < 2:
            return self._outputs(x, [], None), np.zeros((1, 2))
        is_one = domain is None or domain is False
        sites, ranks = self._sites(x, np.zeros(len(inputs)) if is_one else domain, order)
        check_finite(inputs, "x")
        self._warn_if_far({f"The domain {name!r}": inputs[own] for name, own in sites.items()})
        self._warn_of_outliers(method, inputs, "x", sites.values())
        size = max(JobSettings(self.hparams).context_sizes)
        size = min(size, method.max_context or size)
        given = known.cpu().numpy(), sites.values(), ranks, size
        outputs, conditions = predict_by_domain(method, inputs, *given)
        return method.task.in_units(check_outputs(outputs, {"x": inputs})), conditions

    def reading_for(self, stream: Stream, read: Reading) -> Reading:
        """`read`, for a stream whose context must stay of one domain."""
        domains: frozenset[str] = frozenset()
        shape = stream.method.input_shape

        def checked(x: Any, name: str) -> Tensor:
            nonlocal domains
            if stream.method.uses_context:
                domains = self._one_domain(x, known=domains if len(stream) else frozenset())
            inputs = read(x, name)
            if inputs.shape[-len(shape) :] == shape:  # Otherwise the stream says what is wrong.
                self._warn_if_far({name: inputs.reshape(-1, *shape)})
            return inputs

        return checked

    def _warn_if_far(self, named: Mapping[str, Tensor | np.ndarray]) -> None:
        for sentence in far_sentences(self.trained_on.ranges, named):
            notices.warn(sentence)
            notices.forget()

    def _read_context(self, context: Any, name: str, method: Predictor | None) -> Tensor:
        """As inputs, with a warning of whatever is odd in it."""
        inputs = check_finite(self.inputs(context, name), name)
        if method:
            method.check_inputs(inputs, name)
            self._warn_if_far({name: inputs})
            self._warn_of_outliers(method, inputs, name, [np.arange(len(inputs))])
        return inputs

    def _warn_of_outliers(
        self, method: Predictor, inputs: Tensor, name: str, contexts: Iterable[np.ndarray]
    ) -> None:
        if not method.has_outliers:
            return
        rule = method.outlier_rule
        distances = rule.distances(inputs).cpu()
        found = [row for own in contexts for row in own[rule.outliers(distances[own]).numpy()]]
        if found:
            rows = listing(map(str, sorted(found)))
            notices.warn(
                f"{name} has rows that lie far beyond the others: {rows}. They are no part of any "
                "context. Check them for typos."
            )
            notices.forget()

    def _one_domain(self, *given: Any, known: frozenset[str] = frozenset()) -> frozenset[str]:
        """The domain that frames name in their column, which must be one and the same."""
        columns = (self.trained_on.column(x, "domain") for x in given)
        names = known.union(*(map(as_name, set(own)) for own in columns if own is not None))
        if len(names) > 1:
            raise UserError(
                f"These rows are from several domains ({listing(sorted(names))}), and a context is "
                "of one. Use predict(x) alone, or take one domain at a time, with reset() between "
                "them. To mix them on purpose, drop the domain's column."
            )
        return names

    def _sites(
        self, x: Any, domain: Any, order: Any
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Each domain's rows, and each row's rank in the order. Both may be headings."""
        from domainbed_icrm.reading.groups import rows_by_domain

        ranked = None if order is None or order is False else _column(x, order, "order")
        return rows_by_domain("x", _column(x, domain, "domain"), ranked, self.trained_on.date_order)


def count_known(labels: Tensor | None) -> int:
    return 0 if labels is None else int((~labels.isnan()).sum())


def note_far_domains(ranges: Ranges | None, splits: Sequence[Split]) -> None:
    if ranges:
        samples = (split.sample(SAMPLED_ROWS) for split in splits)
        named = {f"The domain {own.env.name!r}": own.env.load(own.indices) for own in samples}
        for sentence in far_sentences(ranges, named):
            notices.caveat(sentence)


def far_sentences(ranges: Ranges | None, named: Mapping[str, Tensor | np.ndarray]) -> list[str]:
    """One sentence, or none."""
    if not ranges:
        return []
    inputs = {k: x.float().cpu().numpy() if isinstance(x, Tensor) else x for k, x in named.items()}
    far = {name: shifts for name, x in inputs.items() if (shifts := list(ranges.shifts(x)))}
    if not far:
        return []
    name, shifts = next(iter(far.items()))
    more = f" So do {len(far) - 1:,} more; `shifted` lists them." if len(far) > 1 else ""
    return [
        f"{name} lies far outside all training domains in {listing(map(str, shifts), 3)}.{more} "
        "Check the units and the codes for a missing value before you trust these predictions."
    ]


def _named_column(x: Any, headings: Sequence[str]) -> Series | None:
    """None unless x has all of them. Several make one value together."""
    if isinstance(x, Tensor | np.ndarray):
        return None
    from domainbed_icrm.reading import frames  # It takes pandas, which tensors do not.

    return frames.named_column(x, headings)


def _column(x: Any, given: Any, meaning: str) -> Series:
    """`given` is a heading, for the domain maybe a list of them, or a value for each row."""
    from domainbed_icrm.reading import frames

    headings = [given] if isinstance(given, str) else given if meaning == "domain" else None
    if isinstance(headings, list | tuple) and all(isinstance(name, str) for name in headings):
        if (found := _named_column(x, headings)) is not None:
            return found
        if isinstance(given, str):
            raise UserError(f"x has no column {given!r}. Give the {meaning} of each row.")
    rows = x[next(iter(x))] if isinstance(x, Mapping) else frames.as_pandas(x)
    return frames.column_of(given, meaning, rows)
