"""A dataset as a pretrained or frozen backbone reads it: preprocessed, or as its features."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm import notices
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.cache import Arrays, cached_arrays
from domainbed_icrm.data.contents import in_chunks
from domainbed_icrm.data.environment import Converting, Derived, Environment, Split, Table
from domainbed_icrm.data.folders import stamp
from domainbed_icrm.data.loading import Loader, room_on
from domainbed_icrm.data.preprocessing import Preprocessing, imitating
from domainbed_icrm.data.readers import OfTensors, Pixels, Reader, Resized, Scaling
from domainbed_icrm.data.texts import TextEnvironment, Tokens
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.hub import from_hub, transform_of
from domainbed_icrm.networks.clip import towers
from domainbed_icrm.networks.encoders import build_encoder, revision_in_use
from domainbed_icrm.registry.backbones import (
    CLIP,
    encoder_of,
    is_frozen_encoder,
    is_timms,
    own_modules,
    timm_of,
)
from domainbed_icrm.runtime.devices import without_autocast
from domainbed_icrm.runtime.hashing import fingerprint, weights_digest
from domainbed_icrm.runtime.state import copy_module, preserve_state
from domainbed_icrm.settings import Hparams, JobSettings, StoredRules

EXAMPLES_AT_ONCE, EXAMPLES_PER_PASS = 256, 32


def for_backbone(
    dataset: EnvironmentDataset, hparams: Hparams, stored: Sequence[Reader] | None = None
) -> EnvironmentDataset:
    """`stored` are a trained model's readers, which then serve in place of new ones."""
    dataset = dataset if stored is None else _as_in_training(dataset.read_as(stored), stored)
    kept: dict[type, Any] = {type(reader): reader for reader in stored or ()}
    are_pictures = all(env.pipeline for env in dataset.datasets)
    settings = JobSettings(hparams)
    faithful = StoredRules(hparams).faithful_backbones
    module = own_modules.get(settings.backbone)
    if are_pictures and stored is None and (transform := transform_of(module)):
        return _with_preprocessing(dataset, imitating(transform, settings.backbone))
    if not (name := encoder_of(hparams)):
        name = timm_of(hparams) if faithful and settings.weights != "none" else None
        if name and are_pictures and dataset.preprocessing and dataset.input_shape[0] == 3:
            # It is fine-tuned, so it can have the dataset's size.
            own = replace(own_preprocessing(name), size=dataset.preprocessing.size)
            return _with_preprocessing(dataset, own)
        return dataset
    if are_pictures:
        dataset = _with_preprocessing(dataset, own_preprocessing(name, faithful))
    elif not isinstance(dataset[0], TextEnvironment) and Pixels not in map(type, dataset.readers):
        resized = kept.get(Resized) or _resized(dataset, name, faithful)
        dataset = _read_with(dataset, resized)
    if not is_frozen_encoder(hparams):
        return dataset
    if any(env.pipeline and env.pipeline.augmentation for env in dataset.datasets):
        raise UserError("freeze_backbone caches features: set data_augmentation to false.")
    frozen = kept.get(Frozen) or Frozen(
        dataset.input_shape, name, settings.weights, faithful=faithful
    )
    steps = (dataset.preprocessing, [reader.to_store() for reader in dataset.readers])
    encode = frozen.to_store()
    features = Features(dataset, lambda x: encode(x, "The data"), lambda: (frozen.contents, steps))
    dataset = copy.copy(dataset)
    dataset.datasets, dataset.input_shape = features.environments, (frozen.width,)
    dataset.readers = [*dataset.readers, frozen]
    return dataset


def _as_in_training(dataset: EnvironmentDataset, stored: Sequence[Reader]) -> EnvironmentDataset:
    """Data without a reader of its own, such as pictures, for a model of other data."""
    if dataset.readers or not stored:
        return dataset
    first, are_pictures = stored[0], all(env.pipeline for env in dataset.datasets)
    if isinstance(first, Pixels) and are_pictures:
        return _with_preprocessing(dataset, first.preprocessing)
    if isinstance(first, Pixels | Resized | Frozen | Tokens):
        return dataset
    if are_pictures:
        if not (isinstance(first, Scaling) and first.white):
            return dataset
        channels, side = first.shape[:2]
        dataset = _with_preprocessing(dataset, Preprocessing(side, channels, (0.0,), (1.0,)))
    return _read_with(dataset, first)


@lru_cache(maxsize=4)
def own_preprocessing(name: str, faithful: bool = True) -> Preprocessing:
    """What the encoder's makers do to a picture."""
    if is_timms(name):
        from domainbed_icrm.networks.timm_models import timm_transform

        return imitating(timm_transform(name), name)
    if name.startswith(CLIP):
        return imitating(towers(name.removeprefix(CLIP)).transform, name)
    processor = from_hub("AutoImageProcessor", name)
    return imitating(processor, name) if faithful else _from_sizes_alone(processor, name)


def _from_sizes_alone(processor: Any, name: str) -> Preprocessing:
    given, cut = (_lengths(getattr(processor, key, None)) for key in ("size", "crop_size"))
    if not (side := given.get("shortest_edge") or given.get("height")):
        raise UserError(f"The image processor of {name} states no size.")
    size, zoom = side, 1.0
    if getattr(processor, "do_center_crop", False) and cut:
        size, zoom = cut["height"], max(1.0, side / cut["height"])
    elif getattr(processor, "crop_pct", None) and side < 384:  # ConvNeXt's and ResNet's.
        zoom = int(side / processor.crop_pct) / side
    normalizes = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalizes else (0, 1)
    mean, std = (tuple(np.broadcast_to(values, 3).tolist()) for values in (mean, std))
    crop = "shortest_edge" in given
    return Preprocessing(size, 3, mean, std, False, crop, zoom, int(processor.resample))


def _lengths(size: object) -> dict[str, int]:
    keys = ("shortest_edge", "height")
    get = size.get if isinstance(size, dict) else partial(getattr, size)
    return {key: length for key in keys if (length := get(key, None))}


def _with_preprocessing(source: EnvironmentDataset, own: Preprocessing) -> EnvironmentDataset:
    dataset = copy.copy(source)
    dataset.datasets = list(map(copy.copy, source.datasets))
    for env in dataset.datasets:
        env.pipeline = env.pipeline and replace(env.pipeline, preprocessing=own)
    dataset.preprocessing, dataset.input_shape = own, (own.channels, own.size, own.size)
    return dataset


def _resized(dataset: EnvironmentDataset, name: str, faithful: bool) -> Resized:
    shape, known = tuple(dataset.input_shape), dataset.preprocessing
    if len(shape) != 3 or shape[0] > 3:
        raise UserError(
            f"The backbone {name} takes texts, or images of up to 3 channels, but this dataset's "
            f"inputs have shape {shape}."
        )
    if known and known.invert:
        gain, offset = [-std for std in known.std], [1 - mean for mean in known.mean]
    elif known:
        gain, offset = list(known.std), list(known.mean)
    else:
        env = next((env for env in dataset.datasets if env.role == "train"), dataset[0])
        sample = env.load(np.arange(min(len(env), EXAMPLES_AT_ONCE)))
        low, high = float(sample.min()), float(sample.max())
        if low < -0.01 or high > 255:
            raise UserError(
                f"The backbone {name} normalises images itself, so it needs them from 0 to 1 or "
                f"from 0 to 255, not from {low:.3g} to {high:.3g}."
            )
        gain, offset = [1 / 255 if high > 1.01 else 1.0], [0.0]
    own = own_preprocessing(name, faithful)
    return Resized(shape, gain, offset, own.size, own.mean, own.std, own.bgr)


def _read_with(source: EnvironmentDataset, reader: Reader) -> EnvironmentDataset:
    dataset = copy.copy(source)
    dataset.datasets = [ReadEnvironment(env, reader) for env in source.datasets]
    dataset.input_shape = tuple(dataset[0][0][0].shape)
    dataset.readers = [*source.readers, reader]
    return dataset


class ReadEnvironment(Derived):
    def __init__(self, source: Environment, reader: Reader) -> None:
        super().__init__(source)
        self.reader, self.in_memory = reader, source.in_memory

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return self.reader(self.source.load(indices, seeds), "The data")

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return self.source.stored(indices)


class Features:
    """A frozen network's features of a whole dataset, computed at first use.

    With a `key`, which gives all that they depend on but the examples, jobs share them on disk.
    """

    def __init__(
        self,
        dataset: EnvironmentDataset,
        encode: Callable[[Tensor], Tensor],
        key: Callable[[], tuple[object, ...]] | None = None,
    ) -> None:
        self.sources, self.encode, self.key = dataset.datasets, encode, key
        self.starts = np.cumsum([0, *map(len, self.sources)])
        self.device: torch.device | None = None
        self.workers = 0
        self.environments: list[Environment] = [
            FrozenEnvironment(self, index) for index in range(len(self.sources))
        ]

    @cached_property
    def rows(self) -> np.ndarray:
        if not self.key or None in (contents := [_content(env.original()) for env in self.sources]):
            return self._compute()["features"]
        key = (*self.key(), contents)
        return np.asarray(cached_arrays("features", key, self._compute)["features"])

    def _compute(self) -> Arrays:
        rows = np.empty((self.starts[-1], 0), np.float32)
        bar = notices.progress_bar("Encoding", len(rows), unit=" examples")
        is_slow = len(self.sources[0].load(np.arange(1)).shape) > 2 and not room_on(self.device)
        width = EXAMPLES_PER_PASS if is_slow else EXAMPLES_AT_ONCE
        # Features that are kept need their pictures only once.
        with bar, Loader(self.sources, self.workers, self.device, not self.key) as loader:
            for env, start in zip(self.sources, self.starts, strict=False):
                for places, x in loader.passes(Split.whole(env), width):
                    found = self.encode(x).cpu()
                    rows = rows if rows.size else np.empty((len(rows), found.shape[1]), np.float32)
                    rows[start + places] = found
                    bar.update(len(x))
        return {"features": rows}


def through_frozen(dataset: EnvironmentDataset, backbone: nn.Module) -> EnvironmentDataset:
    """For a method whose own backbone is frozen, so that each input passes it once in a job."""

    def encode(x: Tensor) -> Tensor:
        with torch.no_grad(), without_autocast(x):
            return torch.cat([backbone(part) for part in x.split(2 * EXAMPLES_PER_PASS)])

    found = copy.copy(dataset)
    found.datasets = Features(dataset, encode).environments
    return found


def _content(env: Environment) -> str | None:
    if files := env.files():
        return fingerprint(files, list(map(stamp, files)))
    if env.in_memory:
        return fingerprint([fingerprint(rows) for _, rows in in_chunks(env)])
    return None


class FrozenEnvironment(Derived):
    def __init__(self, features: Features, index: int) -> None:
        super().__init__(features.sources[index])
        self.features, self.start = features, features.starts[index]

    def work_on(self, device: torch.device | None, workers: int) -> None:
        self.features.device, self.features.workers = device, workers

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return self.features.rows[self.start + indices]

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return torch.from_numpy(self.stored(indices))

    def table(self) -> Table:
        return Table(self.stored, Converting(Tensor.float))


@dataclass
class Frozen(OfTensors):
    """A frozen encoder's features. A model file names the encoder, and has only its digest."""

    encoder: str
    weights: str
    digest: str | None = None
    #: As `StoredRules.faithful_backbones`.
    faithful: bool = True
    #: The hub's commit, which is loaded again whatever has been published since.
    revision: str | None = None

    @property
    def width(self) -> int:
        return self._built[1]

    @property
    def contents(self) -> tuple[str, bool]:
        """All that its features depend on."""
        network, _, digest = self._built
        if not self.faithful:  # Its digest leaves the buffers out.
            digest = weights_digest(network.state_dict().values())
        return digest, self.faithful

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
        with torch.no_grad(), without_autocast(x):
            for rows in order.split(EXAMPLES_PER_PASS) if len(x) else ():
                features[rows] = network(x[rows])
        return features

    def traceable(self) -> nn.Module:
        return copy_module(self._built[0]).cpu()

    @cached_property
    def _built(self) -> tuple[nn.Module, int, str]:
        with preserve_state():
            torch.default_generator.manual_seed(0)  # For "weights": "none".
            name = self.encoder
            if self.revision and self.revision != revision_in_use(name, self.weights):
                name = f"{name.partition('@')[0]}@{self.revision}"
            shape = tuple(self.shape)
            network, width = build_encoder(name, shape, self.weights, False, self.faithful)
        digest = weights_digest(
            network.state_dict().values() if self.faithful else network.parameters()
        )
        if self.digest not in (None, digest):
            raise UserError(
                f"The frozen encoder {self.encoder} has other weights than this model was trained "
                "on. Restore those, or train again."
            )
        return network, width, digest
