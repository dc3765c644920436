"""A trained model, ready to predict."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from typing_extensions import Self

from domainbed_icrm.core import hparams as hyperparameters
from domainbed_icrm.core import records, registry
from domainbed_icrm.core.backbones import MODULE, encoder_of, register_module
from domainbed_icrm.core.foreign import WithoutContext, as_predictor
from domainbed_icrm.core.hparams import plugin_specs, with_defaults
from domainbed_icrm.core.predictor import (
    Predictor,
    Stream,
    as_inputs,
    check_outputs,
    evaluating,
    features_and_outputs,
    like_weights,
)
from domainbed_icrm.core.records import Record
from domainbed_icrm.core.registry import HOSTS, contested, for_checkout, for_plugins
from domainbed_icrm.core.state import copy_module, leaving_no_trace, load_weights
from domainbed_icrm.core.task import Classification, Regression, Task
from domainbed_icrm.data.features import Frozen, own_preprocessing
from domainbed_icrm.data.leaks import Seen
from domainbed_icrm.data.pictures import are_pictures, open_image
from domainbed_icrm.data.preprocessing import Preprocessing
from domainbed_icrm.data.ranges import Ranges
from domainbed_icrm.data.readers import Pixels, Reader
from domainbed_icrm.data.texts import as_texts
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.base import Wrapper
from domainbed_icrm.methods.clip_zeroshot import CLIP_ZeroShot
from domainbed_icrm.models.sites import Deployed, TrainedOn
from domainbed_icrm.settings import Hparams, JobSettings
from domainbed_icrm.storage import migrate, model_file

if TYPE_CHECKING:
    from pandas import DataFrame


class TrainedModel(nn.Module, Deployed):
    """What `fit` and `load` give. Inputs are tensors on any device, or arrays, or lists."""

    settings = JobSettings()
    method: Any
    _has_ready_inputs = False
    #: The inputs that `observe` has had, and what answers after them.
    _observed: tuple[Tensor, Callable[[Tensor], Tensor]] | None = None

    def __init__(
        self,
        saved: dict[str, Any],
        overrides: Hparams | None = None,
        algorithm: type | None = None,
        backbone: Any = None,
    ) -> None:
        """From what a model file holds. `overrides` change settings that act at test time.

        No file holds code, so `algorithm` and `backbone` are those that `fit` was given as objects.
        """
        super().__init__()
        extra, entry = saved.get(records.KEY, {}), _trained_by(saved, algorithm)
        self.args: dict[str, Any] = saved["args"]
        self._described = _plain(saved | {"model_dict": None})
        self._described.pop("adaptation", None)
        stored = _stored_hparams(self._described) | (overrides or {})
        self.hparams = hparams = with_defaults(entry, self.args["dataset"], stored)
        hparams["backbone"] = _with_module(self.settings.backbone, backbone)
        self.input_shape = tuple(saved["model_input_shape"])
        #: The record of this checkpoint; None for a model that the host saved.
        self.record: Record | None = extra.get("record")
        #: A line of `history` for each checkpoint.
        self.checkpoints: list[dict[str, Any]] = self._described.pop("history", [])
        n_classes = saved["model_num_classes"]
        self.class_names: list[str] = extra.get("class_names", [str(i) for i in range(n_classes)])
        scale = extra.get("regression")
        self.task: Task = Classification.of(self.class_names, extra.get("class_values", ()))
        if scale:
            self.task = Regression(**scale)
        #: For a model of a table: the columns that it reads, in order.
        self.feature_names: list[str] | None = extra.get("feature_names")
        #: What turns raw data into inputs, as it was fitted in training.
        self.readers = model_file.restored(extra.get("readers"))
        self.preprocessing = None
        if steps := extra.get("preprocessing"):
            self.preprocessing = Preprocessing(
                **steps | {k: tuple(steps[k]) for k in ("mean", "std")}
            )
        #: Hashes of the examples that it was trained or chosen on. Format 1 has none.
        self.seen = Seen.restored(extra["seen"]) if "seen" in extra else None
        ranges = extra.get("ranges") and Ranges(**migrate.ranges(extra["ranges"]))
        headings = migrate.headings(extra.get("headings", {}))
        date_order = self.readers[0].date_order if self.readers else None
        self.trained_on = TrainedOn(headings, ranges, date_order)
        sizes = (self.input_shape, n_classes, saved["model_num_domains"])
        # The saved weights replace pretrained ones, so fetch none; the host gives no such choice.
        blank = {} if self.settings.backbone == "host" else {"weights": "none"}
        with leaving_no_trace():
            self.algorithm = entry.load()(*sizes, hparams | blank)
        load_weights(self.algorithm, saved["model_dict"])
        # Not a submodule, or `state_dict` would list every weight twice.
        vars(self)["method"] = as_predictor(self.algorithm, self.input_shape, self.task)
        if extra.get("integer_inputs"):
            self.method.takes_integers = True
        if ranges:
            self.method.outlier_rule = ranges.outlier_rule(self.input_shape[0])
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
        model_file.write(Path(path).expanduser(), self.contents())

    def contents(self) -> dict[str, Any]:
        weights = self.algorithm.state_dict()
        return self._described | {"model_dict": weights, "history": self.checkpoints}

    def preprocess(self, *images: Image.Image | str | PathLike[str]) -> Tensor:
        """Pictures or image files -> a batch, prepared as the dataset prepared its own."""
        if self.preprocessing is None:
            raise UserError(f"{self.args['dataset']} has no image preprocessing; pass tensors.")
        opened = (i if isinstance(i, Image.Image) else open_image(Path(i)) for i in images)
        return torch.stack([self.preprocessing(image) for image in opened])

    @property
    def _lacks_context(self) -> bool:
        return self.method.uses_context and not self.method.uses_labels and not self._observed

    def _outputs(self, x: Any, context: Any, labels: Any) -> Tensor:
        inputs, method = self.inputs(x, "x"), self.method
        method.check_inputs(inputs, "x")
        if labels is not None:
            method.check_reads_labels()
            labels = self._targets(labels).to(inputs.device)
        if context is None and self._observed:
            self._one_domain(x, known=self._observed_domains)
            with evaluating(method):
                outputs = self._observed[1](method.encode(inputs))
        elif context is not None and len(context) and method.uses_context:
            self._one_domain(x, context)
            outputs = method.predict(inputs, self._read_context(context, "context", method), labels)
        else:
            outputs = method.predict(inputs)
        self._warn_if_far({"x": inputs})
        return self.task.in_units(check_outputs(outputs, {"x": inputs}))

    @torch.no_grad()
    def observe(self, x: Any) -> Self:
        """Reads unlabeled inputs once. The latest of them are then the context of `predict`."""
        if len(x) and (method := self.method).uses_context:
            domains = self._one_domain(x, known=self._observed_domains)
            inputs = self._read_context(x, "x", method)
            window = max(len(inputs), method.default_window())
            if self._observed:
                inputs = torch.cat([self._observed[0], inputs])[-window:]
            with evaluating(method):
                self._observed = inputs, method.with_context(inputs, None)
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
        x = self.preprocess(*x) if self.preprocessing and are_pictures(x) else x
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
        from domainbed_icrm.data.tables.names import plain

        return self.task.targets(labels, plain)


def _plain(saved: dict[str, Any]) -> dict[str, Any]:
    """The host's draws may be numpy's numbers."""
    values = saved["model_hparams"].items()
    return saved | {
        "model_hparams": {k: v.item() if isinstance(v, np.generic) else v for k, v in values}
    }


def _stored_hparams(saved: dict[str, Any]) -> Hparams:
    stored = saved["model_hparams"]
    if records.KEY not in saved:  # The checkout's own job: every name in it is the checkout's.
        theirs = contested(stored.keys() & plugin_specs())
        stored = {HOSTS * (key in theirs) + key: value for key, value in stored.items()}
        stored["backbone"] = "host"
    return for_plugins(stored)


def _with_module(name: str, module: Any) -> str:
    if not name.startswith(MODULE):
        if module is not None:
            raise UserError(f"This model's backbone is {name}, so leave out backbone.")
        return name
    if module is None:
        raise UserError(
            f"This model's backbone is a {name.removeprefix(MODULE).partition('-')[0]} of your "
            "own. Load it in Python, with `icrm.load(path, backbone=a_module_like_it)`."
        )
    return register_module(module, name)


def _trained_by(saved: dict[str, Any], given: type | None) -> AlgorithmEntry:
    name = saved["args"]["algorithm"]
    own = name.rpartition(".")[2]
    if given is not None and getattr(given, "__name__", None) != registry.unmarked(own):
        raise UserError(f"This model was trained by {own}, not by {given!r}.")
    if not saved.get(records.KEY, {}).get("unregistered"):
        return registry.algorithm(_name_here(saved))
    if given is None:
        raise UserError(
            f"This model was trained by a class of your own. Load it in Python, with "
            f"`icrm.load(path, algorithm={own})`."
        )
    return registry.algorithm_of_class(given)


def _name_here(saved: dict[str, Any]) -> str:
    """Here the name may mean a fork's method, or ours, where in training it meant the other."""
    name: str = saved["args"]["algorithm"]
    wrapper = registry.wrapper_of(name)
    inner = name.removesuffix(wrapper.suffix) if wrapper else name
    own = [e for owner, e in registry.owned_entries("algorithm") if owner == registry.DISTRIBUTION]
    if inner not in [entry.name for entry in own if not entry.stand_in]:
        return name
    if records.KEY in saved and saved[records.KEY].get("built_in", True):
        return registry.algorithm(registry.built_in(name)).name
    if registry.is_built_in("algorithm", inner):
        raise UserError(f"This model's {name} is a fork's or a plugin's own. Load it beside that.")
    return name


def zero_shot_model(
    name: str, class_names: Sequence[str], template: str | list[str]
) -> TrainedModel:
    names = as_texts(class_names, "class_names")
    if len(set(names)) < max(2, len(names)):
        raise UserError("class_names must hold two or more names, each once.")
    algorithm, dataset = CLIP_ZeroShot.__name__, "ImageDomains"
    chosen = {registry.built_in("backbone"): name, registry.built_in("clip_template"): template}
    hparams = hyperparameters.resolve(
        registry.built_in(algorithm), registry.built_in(dataset), chosen
    )
    steps = own_preprocessing(encoder := str(encoder_of(hparams)))
    frozen = Frozen((3, steps.size, steps.size), encoder, "pretrained")
    method = CLIP_ZeroShot((frozen.width,), len(names), 0, hparams)
    method.meet_data(names, lambda: torch.empty(0))
    about = {"class_names": names, "preprocessing": asdict(steps)}
    return TrainedModel(
        {
            "args": {"algorithm": algorithm, "dataset": dataset, "trial_seed": 0, "hparams": None},
            "model_input_shape": method.input_shape,
            "model_num_classes": len(names),
            "model_num_domains": 0,
            "model_hparams": for_checkout(hparams),
            "model_dict": method.state_dict(),
            records.KEY: about | {"readers": model_file.described([frozen])},
        }
    )
