"""What a model's file holds, and the safetensors file that `save` writes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from domainbed_icrm import registry
from domainbed_icrm.core import records
from domainbed_icrm.core.calibration import Calibration
from domainbed_icrm.core.task import Classification, Regression, Task
from domainbed_icrm.data.features import Frozen
from domainbed_icrm.data.leaks import Seen
from domainbed_icrm.data.preprocessing import Preprocessing
from domainbed_icrm.data.ranges import Ranges
from domainbed_icrm.data.readers import Reader, Resized, Scaling
from domainbed_icrm.data.texts import Tokens
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.files import atomic_write
from domainbed_icrm.runtime.hashing import checksum
from domainbed_icrm.settings import Hparams
from domainbed_icrm.storage import checkpoints, migrate
from domainbed_icrm.storage.info import ModelInfo

FORMAT = 3
#: The tensor that has the hashes of the training examples. Format 1 lacks it.
SEEN = "icrm.seen"


def write(path: Path, saved: dict[str, Any]) -> None:
    """`saved` is what a job's model.pkl holds."""
    tensors: dict[str, Tensor] = {}
    first_names: dict[object, str] = {}
    stored_as = {}
    for name, value in saved["model_dict"].items():
        if not isinstance(value, Tensor):
            raise UserError(f"The model's state {name} is no tensor, so {path} cannot hold it.")
        # A layer may be there under two names.
        place = (value.data_ptr(), value.shape, value.stride(), value.dtype)
        stored_as[name] = first_names.setdefault(place, name)
        if stored_as[name] == name:
            tensors[name] = value.detach().to("cpu", copy=True).contiguous()
    if seen := saved.get(records.KEY, {}).get("seen"):
        tensors[SEEN] = seen["keys"]
        saved = saved | {records.KEY: saved[records.KEY] | {"seen": seen | {"keys": None}}}
    text = json.dumps(saved | {"model_dict": stored_as})
    about = {"format": str(FORMAT), records.KEY: text, "checksum": _checksum(tensors, text)}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, about))


def read(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or is not a file that `save` wrote ({error}). "
            "For a job's model, name the job's folder."
        ) from error
    if records.KEY not in about:
        raise UserError(f"{path} holds weights, but was not written by `save`.")
    if about.get("format") not in [str(number) for number in range(1, FORMAT + 1)]:
        raise UserError(
            f"{path} is from a newer domainbed-icrm (format {about.get('format')}). Upgrade it."
        )
    if about.get("checksum") != _checksum(tensors, about[records.KEY]):
        raise UserError(f"{path} is damaged: its checksum does not fit, so it was not loaded.")
    saved = json.loads(about[records.KEY])
    if SEEN in tensors:
        saved[records.KEY]["seen"]["keys"] = tensors[SEEN]
    return saved | {"model_dict": {k: tensors[name] for k, name in saved["model_dict"].items()}}


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    parts: list[Any] = [text.encode()]
    for name, tensor in sorted(tensors.items()):
        parts.append(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        parts += [tensor.reshape(-1).view(torch.uint8).numpy().data] if tensor.numel() else []
    return f"{checksum(parts):08x}"


READERS_FORMAT = 3


def described(readers: Sequence[Reader]) -> dict[str, Any] | None:
    stored: list[Any] = [reader.to_store() for reader in readers]
    steps = [{"kind": type(reader).__name__} | asdict(reader) for reader in stored]
    return {"format": READERS_FORMAT, "steps": steps} if steps else None


def restored(stored: Mapping[str, Any] | None) -> list[Reader]:
    if not stored:
        return []
    if stored["format"] > READERS_FORMAT:
        raise UserError(
            f"This model's preprocessing is from a newer domainbed-icrm (format "
            f"{stored['format']}). Upgrade it."
        )
    from domainbed_icrm.reading.columns import Columns  # It takes pandas.

    kinds = {kind.__name__: kind for kind in (Columns, Scaling, Tokens, Resized, Frozen)}
    steps = map(migrate.reader, stored["steps"])
    return [kinds[step.pop("kind")](**step) for step in steps]


def contents_of(info: ModelInfo, weights: Mapping[str, Any]) -> dict[str, Any]:
    """DomainBed's `model.pkl`, with the rest under one more key."""
    task = info.task
    return {
        "args": info.args,
        "model_input_shape": info.input_shape,
        "model_num_classes": task.n_outputs,
        "model_num_domains": info.n_domains,
        "model_hparams": registry.for_checkout(info.hparams),
        "model_dict": weights,
        records.KEY: {
            "format": checkpoints.FORMAT,
            "record": info.record,
            "integer_inputs": info.integer_inputs,
            "built_in": info.built_in,
            "unregistered": info.unregistered,
            "class_names": info.class_names,
            "class_values": list(task.class_values) if isinstance(task, Classification) else [],
            "regression": asdict(task) if isinstance(task, Regression) else None,
            "feature_names": info.feature_names,
            "headings": info.headings,
            "ranges": info.ranges and asdict(info.ranges),
            "seen": info.seen and info.seen.stored(),
            "calibration": info.calibration and asdict(info.calibration),
            "readers": described(info.readers),
            "preprocessing": info.preprocessing and asdict(info.preprocessing),
        },
    }


def info_of(saved: Mapping[str, Any], hparams: Hparams) -> ModelInfo:
    """A file of the host's has only DomainBed's keys."""
    own = saved.get(records.KEY, {"built_in": False})
    names = own.get("class_names", [str(i) for i in range(saved["model_num_classes"])])
    task: Task = Classification.of(names, own.get("class_values", ()))
    if own.get("regression"):
        task = Regression(**own["regression"])
    if steps := own.get("preprocessing"):
        steps = Preprocessing(**steps | {key: tuple(steps[key]) for key in ("mean", "std")})
    plain = ("record", "built_in", "unregistered", "integer_inputs", "feature_names")
    return ModelInfo(
        args=saved["args"],
        hparams=hparams,
        input_shape=tuple(saved["model_input_shape"]),
        n_domains=saved["model_num_domains"],
        task=task,
        class_names=names,
        readers=restored(own.get("readers")),
        preprocessing=steps,
        headings=migrate.headings(own.get("headings", {})),
        ranges=own.get("ranges") and Ranges(**migrate.ranges(own["ranges"])),
        seen=own.get("seen") and Seen.restored(own["seen"]),
        calibration=own.get("calibration") and Calibration(**own["calibration"]),
        **{name: own[name] for name in plain if name in own},
    )
