"""A trained model, ready to predict."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from typing_extensions import Self

from domainbed_icrm.core.predictor import (
    NO_LABELS,
    Predictor,
    Stream,
    as_inputs,
    check_outputs,
    evaluating,
    features_and_outputs,
    latest,
    like_weights,
    no_labels,
)
from domainbed_icrm.core.task import Task
from domainbed_icrm.data.readers import Pixels, Reader
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.predictors import WithoutContext, as_predictor
from domainbed_icrm.methods.base import Wrapper
from domainbed_icrm.models.sites import Deployed, TrainedOn, count_known
from domainbed_icrm.runtime.state import copy_module
from domainbed_icrm.settings import MAX_CONTEXT, JobSettings
from domainbed_icrm.storage.info import ModelInfo

if TYPE_CHECKING:
    from pandas import DataFrame

    from domainbed_icrm.core.calibration import Calibration, Condition


class Observed(NamedTuple):
    inputs: Tensor
    labels: Tensor
    n_labels: int
    #: From encoded queries to their outputs after those.
    answer: Callable[[Tensor], Tensor]


class TrainedModel(nn.Module, Deployed):
    """What `fit` and `load` give. Inputs are tensors on any device, or arrays, or lists."""

    settings = JobSettings()
    method: Any
    _has_ready_inputs = False
    _observed: Observed | None = None

    def __init__(
        self, algorithm: Any, info: ModelInfo, history: Sequence[dict[str, Any]] = ()
    ) -> None:
        super().__init__()
        self.algorithm, self.info = algorithm, info
        self.args, self.hparams, self.record = info.args, info.hparams, info.record
        self.input_shape, self.feature_names = info.input_shape, info.feature_names
        self.task, self.class_names = info.task, info.class_names
        self.readers, self.preprocessing, self.seen = info.readers, info.preprocessing, info.seen
        #: A line of `history` for each checkpoint.
        self.checkpoints = list(history)
        date_order = self.readers[0].date_order if self.readers else None
        self.trained_on = TrainedOn(info.headings, info.ranges, date_order)
        # Not a submodule, or `state_dict` would list every weight twice.
        vars(self)["method"] = as_predictor(algorithm, self.input_shape, self.task)
        if info.integer_inputs:
            self.method.takes_integers = True
        if info.ranges:
            self.method.outlier_rule = info.ranges.outlier_rule(self.input_shape[0])
        self.eval()
        self.method.eval()

    def __repr__(self) -> str:
        step = f", step {self.record['step']}" if self.record else ""
        return f"TrainedModel({self.args['algorithm']} on {self.args['dataset']}{step})"

    @property
    def history(self) -> DataFrame:
        """A row for each checkpoint: losses, and validation and test accuracies in percent."""
        import pandas as pd

        return pd.DataFrame(self.checkpoints)

    def save(self, path: str | PathLike[str]) -> None:
        """One safetensors file, which `load` opens."""
        from domainbed_icrm.storage import model_file

        model_file.write(Path(path).expanduser(), self.contents())

    def contents(self) -> dict[str, Any]:
        from domainbed_icrm.storage.model_file import contents_of

        return contents_of(self.info, self.algorithm.state_dict()) | {"history": self.checkpoints}

    def preprocess(self, *images: Image.Image | str | PathLike[str]) -> Tensor:
        """Pictures or image files -> a batch, prepared as the dataset prepared its own."""
        from domainbed_icrm.data.pictures import open_image

        if self.preprocessing is None:
            raise UserError(f"{self.args['dataset']} has no image preprocessing; pass tensors.")
        opened = (i if isinstance(i, Image.Image) else open_image(Path(i)) for i in images)
        return torch.stack([self.preprocessing(image) for image in opened])

    @property
    def _lacks_context(self) -> bool:
        return self.method.uses_context and not self.method.uses_labels and not self._observed

    @property
    def _observed_counts(self) -> Condition:
        return (self._observed.n_labels, len(self._observed.inputs)) if self._observed else (0, 0)

    @property
    def calibration(self) -> Calibration | None:
        return self.info.calibration

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        self.info.calibration = calibration

    def _outputs(self, x: Any, context: Any, labels: Tensor | None) -> Tensor:
        inputs, method = self.inputs(x, "x"), self.method
        method.check_inputs(inputs, "x")
        if context is None and self._observed:
            self._one_domain(x, known=self._observed_domains)
            with evaluating(method):
                outputs = self._observed.answer(method.encode(inputs))
        elif context is not None and len(context) and method.uses_context:
            self._one_domain(x, context)
            outputs = method.predict(inputs, self._read_context(context, "context", method), labels)
        else:
            outputs = method.predict(inputs)
        self._warn_if_far({"x": inputs})
        return self.task.in_units(check_outputs(outputs, {"x": inputs}))

    @torch.no_grad()
    def observe(self, x: Any, labels: Any = None) -> Self:
        """Reads inputs once, with any labels. The latest are then the context of `predict`."""
        known, method = self._labels_of(x, labels), self.method
        if not (len(x) and method.uses_context):
            return self
        domains = self._one_domain(x, known=self._observed_domains)
        inputs = self._read_context(x, "x", method)
        known = no_labels(inputs) if known is None else known
        if self._observed:
            window = max(len(inputs), method.default_window())
            known = torch.cat([self._observed.labels, known])
            kept = latest(known, max(window, min(count_known(known), MAX_CONTEXT)))
            inputs, known = torch.cat([self._observed.inputs, inputs])[kept], known[kept]
        n_labels = count_known(known)
        with evaluating(method):
            answer = method.with_context(inputs, known if n_labels else None)
        self._observed = Observed(inputs, known, n_labels, answer)
        self._observed_domains = domains
        return self

    def reset(self) -> Self:
        """Forget all that was observed, as when the domain changes."""
        self._observed, self._observed_domains = None, frozenset()
        return self

    def predictor(self, inputs: Tensor) -> Predictor:
        return self.method

    def task_of(self, n_outputs: int) -> Task:
        return self.task

    forward = Deployed.predict

    @torch.no_grad()
    def features(self, x: Any) -> Tensor:
        """What the last linear layer reads [n, width], without context."""
        inputs = self.inputs(x, "x")
        self.method.check_inputs(inputs, "x")
        with self.method.guarded():
            found = features_and_outputs(WithoutContext(self.method), inputs)[0]
        return found if isinstance(x, Tensor) else found.cpu()

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        """For inputs that arrive one by one: each has the up to `window` before it as context."""
        stream = self.method.stream(window, stride)
        stream.read = self.reading_for(stream, self.one_or_many) if self.all_readers else None
        stream.read_labels = self._targets
        return stream

    def attention(self, query: Any, context: Any) -> Tensor:
        """One input's weights [layers, heads, len(context) + 1] on its context, then on itself."""
        x = self.one_or_many(query, "query").reshape(1, *self.input_shape)
        return torch.stack(self._attend(x, context)[1])[:, :, 0]

    def embed(self, x: Any, context: Any = None) -> Tensor:
        """The GPT-2's last hidden states [n, n_embd]."""
        return self._attend(self.inputs(x, "x"), context)[0]

    def export(self) -> nn.Module:
        """A copy of the bare algorithm; a wrapper's layers are folded into its weights."""
        wrapped = isinstance(self.algorithm, Wrapper)
        return self.algorithm.export() if wrapped else copy_module(self.algorithm)

    def without_readers(self) -> TrainedModel:
        """The same model, for inputs that a job's dataset has read already."""
        model = copy.copy(self)
        model.readers, model._has_ready_inputs = [], True
        if self.readers:
            model.preprocessing = None
        return model

    @property
    def all_readers(self) -> list[Reader]:
        """With the one that takes a model of pictures from raw pixels."""
        if self.preprocessing is None or self._has_ready_inputs:
            return self.readers
        return [Pixels(self.preprocessing), *self.readers]

    def one_or_many(self, x: Any, name: str) -> Tensor:
        if not (self.all_readers and self.all_readers[0].is_one(x)):
            return self.inputs(x, name)
        return self.inputs(x[None] if isinstance(x, Tensor | np.ndarray) else [x], name)[0]

    def inputs(self, x: Any, name: str) -> Tensor:
        """Raw data, as the method takes it."""
        if self.preprocessing:
            from domainbed_icrm.data.pictures import are_pictures

            x = self.preprocess(*x) if are_pictures(x) else x
        for number, reader in enumerate(self.all_readers):
            x = reader(x.to(like_weights(self).device) if number else x, name)
        found = as_inputs(x, name, self, self.method.takes_integers)
        return found[:, None] if found.ndim == 1 and self.input_shape == (1,) else found

    @torch.no_grad()
    def _attend(self, x: Tensor, context: Any) -> tuple[Tensor, list[Tensor]]:
        context = x[:0] if context is None or not len(context) else self.inputs(context, "context")
        self.method.check_inputs(x, "x")
        self.method.check_inputs(context, "context")
        self.method.check_context_size(len(context))
        return self.method.attend(x, context)

    def _targets(self, labels: Any) -> Tensor:
        from domainbed_icrm.reading.names import plain

        if not (self.method.uses_labels or self.method.takes_labels):
            raise UserError(NO_LABELS)
        return self.task.targets(labels, plain).to(like_weights(self).device)
