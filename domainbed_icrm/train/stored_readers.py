"""The readers that a model file holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm.catalogue.encoders import CLIP, is_timms
from domainbed_icrm.catalogue.hub import revision_of
from domainbed_icrm.data.base import fingerprint
from domainbed_icrm.data.readers import OfTensors, Reader, Resized, Scaling
from domainbed_icrm.data.texts import Tokens
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.state import leaving_no_trace
from domainbed_icrm.networks.encoders import build_encoder
from domainbed_icrm.settings import JOB_FORMAT

FORMAT = 2
EXAMPLES_PER_PASS = 32


@dataclass
class Frozen(OfTensors):
    """A frozen encoder's features. A model file names the encoder, and has only its digest."""

    encoder: str
    weights: str
    digest: str | None = None
    #: Of the rules by which an encoder gives features; `restored` gives older files theirs.
    version: int = JOB_FORMAT
    #: The hub's commit, which is loaded again whatever has been published since.
    revision: str | None = None

    @property
    def width(self) -> int:
        return self._built[1]

    @property
    def contents(self) -> tuple[str, int]:
        """All that its features depend on."""
        return _digest(self._built[0].state_dict().values()), self.version

    def to_store(self) -> "Frozen":
        self.digest = self._built[2]
        self.revision = self.revision or revision_in_use(self.encoder, self.weights)
        return self

    def __call__(self, x: Any, name: str) -> Tensor:
        of_text = len(self.shape) == 1
        x = x if of_text else self.checked(x, name)
        network, features = self._built[0].to(x.device), x.new_empty(len(x), self.width).float()
        # Texts of like length go together, since a pass is as long as its longest.
        order = (x >= 0).sum(1).argsort(stable=True) if of_text else torch.arange(len(x))
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            for rows in order.split(EXAMPLES_PER_PASS) if len(x) else ():
                features[rows] = network(x[rows])
        return features

    @cached_property
    def _built(self) -> tuple[nn.Module, int, str]:
        with leaving_no_trace():
            torch.default_generator.manual_seed(0)  # For "weights": "none".
            name = self.encoder
            if self.revision and self.revision != revision_in_use(name, self.weights):
                name = f"{name.partition('@')[0]}@{self.revision}"
            shape = tuple(self.shape)
            network, width = build_encoder(name, shape, self.weights, False, self.version)
        digest = _digest(
            network.state_dict().values() if self.version > 1 else network.parameters()
        )
        if self.digest not in (None, digest):
            raise UserError(
                f"The frozen encoder {self.encoder} has other weights than this model was trained "
                "on. Restore those, or train again."
            )
        return network, width, digest


def _digest(tensors: Iterable[Tensor]) -> str:
    """By value alone: transformers renames and reorders layers between its versions."""
    return fingerprint(sorted(fingerprint(t.detach().cpu().numpy()) for t in tensors))


def revision_in_use(name: str, weights: str) -> str | None:
    """The hub's commit of a backbone that has been loaded from there."""
    if weights != "pretrained":
        return None
    if is_timms(name):
        from domainbed_icrm.networks.pretrained import on_the_hub

        return (repository := on_the_hub(name)) and revision_of(repository)
    return revision_of(name.removeprefix(CLIP))


def described(readers: Sequence[Reader]) -> dict[str, Any] | None:
    stored: list[Any] = [reader.to_store() for reader in readers]
    steps = [{"kind": type(reader).__name__} | asdict(reader) for reader in stored]
    return {"format": FORMAT, "steps": steps} if steps else None


def restored(stored: Mapping[str, Any] | None) -> list[Reader]:
    if not stored:
        return []
    if stored["format"] > FORMAT:
        raise UserError(
            f"This model's preprocessing is from a newer domainbed-icrm (format "
            f"{stored['format']}). Upgrade it."
        )
    from domainbed_icrm.data.tables.columns import Columns  # It takes pandas.

    kinds = {kind.__name__: kind for kind in (Columns, Scaling, Tokens, Resized, Frozen)}
    steps = [{"version": 1} | s if s["kind"] == "Frozen" else dict(s) for s in stored["steps"]]
    return [kinds[step.pop("kind")](**step) for step in steps]
