"""A trained model, ready to predict."""

from __future__ import annotations

import copy
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from domainbed_icrm import records
from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.declarations import plugin_specs
from domainbed_icrm.catalogue.hparam_owners import HOSTS, contested, for_plugins
from domainbed_icrm.catalogue.hparams import with_defaults
from domainbed_icrm.data.pictures import open_image
from domainbed_icrm.data.preprocessing import Preprocessing
from domainbed_icrm.data.readers import Pixels, Reader
from domainbed_icrm.data.seen import Seen
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.methods.inputs import as_inputs, blame_inputs
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.methods.state import leaving_no_trace, load_weights
from domainbed_icrm.methods.stream import Stream
from domainbed_icrm.methods.wrapper import Wrapper
from domainbed_icrm.own_model.pictures import are_pictures
from domainbed_icrm.records import Record
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train import model_file, stored_readers

if TYPE_CHECKING:
    from pandas import DataFrame


class TrainedModel(nn.Module):
    """What `fit` and `load` give. Inputs are tensors on any device, or arrays, or lists."""

    method: Any
    _has_ready_inputs = False

    def __init__(self, saved: dict[str, Any], overrides: Hparams | None = None) -> None:
        """From what a model file holds. `overrides` change settings that act at test time."""
        super().__init__()
        extra, name = saved.get(records.KEY, {}), _trained_by(saved)
        self.args: dict[str, Any] = saved["args"]
        self._described = _plain(saved | {"model_dict": None})
        stored = _stored_hparams(self._described) | (overrides or {})
        self.hparams = hparams = with_defaults(name, self.args["dataset"], stored)
        self.input_shape = tuple(saved["model_input_shape"])
        #: The record of this checkpoint; None for a model that the host saved.
        self.record: Record | None = extra.get("record")
        #: A line of `history` for each checkpoint.
        self.checkpoints: list[dict[str, Any]] = self._described.pop("history", [])
        n_classes = saved["model_num_classes"]
        self.class_names: list[str] = extra.get("class_names", [str(i) for i in range(n_classes)])
        #: For a model of a table: the columns that it reads, in order.
        self.feature_names: list[str] | None = extra.get("feature_names")
        #: What turns raw data into inputs, as it was fitted in training.
        self.readers = stored_readers.restored(extra.get("readers"))
        self.preprocessing = None
        if steps := extra.get("preprocessing"):
            self.preprocessing = Preprocessing(
                **steps | {k: tuple(steps[k]) for k in ("mean", "std")}
            )
        #: Hashes of the examples that it was trained or chosen on. Format 1 has none.
        self.seen = Seen.restored(extra["seen"]) if "seen" in extra else None
        sizes = (self.input_shape, n_classes, saved["model_num_domains"])
        # The saved weights replace pretrained ones, so fetch none; the host gives no such choice.
        blank = {} if hparams["backbone"] == "host" else {"weights": "none"}
        with leaving_no_trace():
            self.algorithm = registry.algorithm(name).load()(*sizes, hparams | blank)
        load_weights(self.algorithm, saved["model_dict"])
        # Not a submodule, or `state_dict` would list every weight twice.
        vars(self)["method"] = as_method(self.algorithm, self.input_shape)
        if extra.get("integer_inputs"):
            self.method.takes_integers = True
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
        contents = {"model_dict": self.algorithm.state_dict(), "history": self.checkpoints}
        model_file.write(Path(path).expanduser(), self._described | contents)

    def preprocess(self, *images: Image.Image | str | PathLike[str]) -> Tensor:
        """Pictures or image files -> a batch, prepared as the dataset prepared its own."""
        if self.preprocessing is None:
            raise UserError(f"{self.args['dataset']} has no image preprocessing; pass tensors.")
        opened = (i if isinstance(i, Image.Image) else open_image(Path(i)) for i in images)
        return torch.stack([self.preprocessing(image) for image in opened])

    @torch.no_grad()
    def predict(self, x: Any, context: Any = None, context_labels: Any = None) -> Tensor:
        """Logits [n, classes]. Each row sees the context and itself, never another row.

        `context_labels` are labels as the training data had them.
        """
        given = {"x": self.inputs(x, "x")}
        if context is not None and len(context):
            given["context"] = self.inputs(context, "context")
        labels = (
            None if context_labels is None else self._classes(context_labels).to(given["x"].device)
        )
        logits = blame_inputs(self.method.predict(*given.values(), context_labels=labels), given)
        return logits if isinstance(x, Tensor) else logits.cpu()

    forward = predict

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        """For inputs that arrive one by one: each has the up to `window` before it as context."""
        stream = self.method.stream(window, stride)
        stream.read = self._one_or_many if self.all_readers else None
        stream.read_labels = self._classes
        return stream

    def attention(self, query: Any, context: Any) -> Tensor:
        """One input's weights [layers, heads, len(context) + 1] on its context, then on itself."""
        x = self._one_or_many(query, "query").reshape(1, *self.input_shape)
        return torch.stack(self._attend(x, context)[1])[:, :, 0]

    def embed(self, x: Any, context: Any = None) -> Tensor:
        """The GPT-2's last hidden states [n, n_embd]."""
        return self._attend(self.inputs(x, "x"), context)[0]

    def export(self) -> nn.Module:
        """A copy of the bare algorithm; a wrapper's layers are folded into its weights."""
        wrapped = isinstance(self.algorithm, Wrapper)
        return self.algorithm.export() if wrapped else copy.deepcopy(self.algorithm)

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

    def _one_or_many(self, x: Any, name: str) -> Tensor:
        if not (self.all_readers and self.all_readers[0].is_one(x)):
            return self.inputs(x, name)
        return self.inputs(x[None] if isinstance(x, Tensor | np.ndarray) else [x], name)[0]

    def inputs(self, x: Any, name: str) -> Tensor:
        """Raw data, as the method takes it."""
        x = self.preprocess(*x) if self.preprocessing and are_pictures(x) else x
        for reader in self.all_readers:
            x = reader(x, name).to(next(self.parameters()).device)
        found = as_inputs(x, name, self, self.method.takes_integers)
        return found[:, None] if found.ndim == 1 and self.input_shape == (1,) else found

    @torch.no_grad()
    def _attend(self, x: Tensor, context: Any) -> tuple[Tensor, list[Tensor]]:
        context = x[:0] if context is None or not len(context) else self.inputs(context, "context")
        self.method.check_inputs(x, "x")
        self.method.check_inputs(context, "context")
        self.method.check_context_size(len(context))
        return self.method.attend(x, context)

    def _classes(self, labels: Any) -> Tensor:
        """A number is also a column of the logits, unless some class has another as its name."""
        from domainbed_icrm.data.tables.cells import as_name
        from domainbed_icrm.data.tables.names import plain

        column = {name: number for number, name in enumerate(self.class_names)}
        are_columns = all(n == str(i) for n, i in column.items() if n.lstrip("-").isdigit())
        given = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels, object)
        found = []
        for label in given.ravel().tolist():
            name = as_name(label)
            if (number := column.get(name, column.get(plain(name)))) is None:
                if not (are_columns and label in range(len(column))):
                    raise UserError(
                        f"context_labels holds {label!r}, which is none of the model's classes: "
                        f"{listing(self.class_names)}."
                    )
                number = int(label)
            found.append(number)
        return torch.tensor(found, dtype=torch.int64)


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


def _trained_by(saved: dict[str, Any]) -> str:
    """Here the name may mean a fork's method, or ours, where in training it meant the other."""
    name: str = saved["args"]["algorithm"]
    wrapper = registry.wrapper_of(name)
    inner = name.removesuffix(wrapper.suffix) if wrapper else name
    own = [e for owner, e in registry.owned_entries("algorithm") if owner == registry.DISTRIBUTION]
    if inner not in [entry.name for entry in own if not entry.stand_in]:
        return name
    if records.KEY in saved and saved[records.KEY].get("built_in", True):
        return registry.algorithm(registry.PREFIX + name).name
    if registry.is_built_in("algorithm", inner):
        raise UserError(f"This model's {name} is a fork's or a plugin's own. Load it beside that.")
    return name
