"""A trained model, ready to predict."""

import copy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from domainbed_icrm import records, registry
from domainbed_icrm.algorithms import MAP_SUFFIX
from domainbed_icrm.data.pictures import open_image
from domainbed_icrm.data.preprocessing import Preprocessing
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.hparam_owners import HOSTS, contested, for_plugins
from domainbed_icrm.hparams import plugin_specs, with_defaults
from domainbed_icrm.job_folder import JobFolder
from domainbed_icrm.methods.icrm import ICRMNetwork
from domainbed_icrm.methods.scoring import as_method
from domainbed_icrm.methods.state import leaving_no_trace, load_weights
from domainbed_icrm.methods.stream import Stream
from domainbed_icrm.networks.gpt2 import GPT2Head, Memory
from domainbed_icrm.records import Record
from domainbed_icrm.run import checkpoints
from domainbed_icrm.run.devices import choose_device


class TrainedModel(nn.Module):
    """What `domainbed_icrm.load` gives. Inputs are preprocessed tensors on any device."""

    def __init__(self, saved: dict[str, Any], name: str, hparams: Hparams) -> None:
        super().__init__()
        extra = saved.get(records.KEY, {})
        self.args: dict[str, Any] = saved["args"]
        self.hparams = hparams
        self.input_shape = tuple(saved["model_input_shape"])
        #: The record of this checkpoint; None for a model that the host saved.
        self.record: Record | None = extra.get("record")
        n_classes = saved["model_num_classes"]
        self.class_names: list[str] = extra.get("class_names", [str(i) for i in range(n_classes)])
        settings = extra.get("preprocessing")
        self.preprocessing = Preprocessing(**settings) if settings else None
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

    method: Any

    def preprocess(self, *images: Image.Image | str | PathLike[str]) -> Tensor:
        """Pictures or image files -> a batch, prepared as the dataset prepared its own."""
        if self.preprocessing is None:
            raise UserError(f"{self.args['dataset']} has no image preprocessing; pass tensors.")
        opened = (i if isinstance(i, Image.Image) else open_image(Path(i)) for i in images)
        return torch.stack([self.preprocessing(image) for image in opened])

    @torch.no_grad()
    def predict(
        self, x: Tensor, context: Tensor | None = None, context_labels: Tensor | None = None
    ) -> Tensor:
        """Logits [n, classes]. Each row sees the context and itself, never another row."""
        return self.method.predict(*map(self._here, (x, context, context_labels)))

    forward = predict

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        """For inputs that arrive one by one: each has the up to `window` before it as context."""
        return self.method.stream(window, stride)

    def attention(self, query: Tensor, context: Tensor) -> Tensor:
        """One input's weights [layers, heads, len(context) + 1] on its context, then on itself."""
        return torch.stack(self._look(query.reshape(1, *self.input_shape), context)[1])[:, :, 0]

    def embed(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The GPT-2's last hidden states [n, n_embd]."""
        return self._look(x, x[:0] if context is None else context)[0]

    def export(self) -> nn.Module:
        """A copy of the bare algorithm; MAP's adapters are folded into its weights."""
        wrapped = hasattr(self.algorithm, "export")
        return self.algorithm.export() if wrapped else copy.deepcopy(self.algorithm)

    @torch.no_grad()
    def _look(self, x: Tensor, context: Tensor) -> tuple[Tensor, list[Tensor]]:
        network = getattr(self.method, "network", None)
        if type(network) is not ICRMNetwork:
            raise UserError(f"{self.args['algorithm']} does not attend to unlabeled examples.")
        self.method.check_inputs(x, "x")
        self.method.check_inputs(context, "context")
        self.method.check_context_size(len(context))
        head: GPT2Head = network.head
        tokens = network.encode(torch.cat([self._here(x), self._here(context)]))
        return head.query(head.extend(Memory(), tokens[len(x) :])[1], tokens[: len(x)])

    def _here(self, x: Any) -> Any:
        return None if x is None else x.to(next(self.parameters()).device)


def model_path(folder: JobFolder, checkpoint: str) -> Path:
    if checkpoint not in ("selected", "last"):
        raise UserError(f'The checkpoint must be "selected" or "last", not {checkpoint!r}.')
    path = folder.selected_model if checkpoint == "selected" else folder.last_model
    if path.is_file():
        return path
    if folder.last_model.is_file():
        raise UserError(f'{folder.path} has only its last checkpoint; ask for checkpoint "last".')
    raise UserError(
        f"There is no {path}. Name the folder of one finished job, "
        "which must have run without --skip_model_save."
    )


def load_model(
    job_dir: str | PathLike[str],
    checkpoint: str = "selected",
    device: str = "cpu",
    as_algorithm: str | None = None,
    overrides: Hparams | None = None,
) -> TrainedModel:
    """With `as_algorithm`, ERM's weights go into a method that adapts them at test time."""
    saved = checkpoints.load(model_path(JobFolder(Path(job_dir)), checkpoint))
    args = saved["args"]
    name = _trained_by(saved) if as_algorithm in (None, args["algorithm"]) else str(as_algorithm)
    stored = {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in saved["model_hparams"].items()
    }
    if records.KEY not in saved:  # The checkout's own job: every name in it is the checkout's.
        theirs = contested(stored.keys() & plugin_specs())
        stored = {HOSTS * (key in theirs) + key: value for key, value in stored.items()}
        stored["backbone"] = "host"
    values = with_defaults(name, args["dataset"], for_plugins(stored) | (overrides or {}))
    return TrainedModel(saved, name, values).to(choose_device(device))


def _trained_by(saved: dict[str, Any]) -> str:
    """Here the name may mean a fork's method, or ours, where in training it meant the other."""
    name: str = saved["args"]["algorithm"]
    own = [e for owner, e in registry.owned_entries("algorithm") if owner == registry.DISTRIBUTION]
    if name.removesuffix(MAP_SUFFIX) not in [entry.name for entry in own if not entry.stand_in]:
        return name
    if records.KEY in saved and saved[records.KEY].get("built_in", True):
        return registry.algorithm(registry.PREFIX + name).name
    if registry.is_built_in("algorithm", name.removesuffix(MAP_SUFFIX)):
        raise UserError(f"This model's {name} is a fork's or a plugin's own. Load it beside that.")
    return name
