"""A trained model as one safetensors file, with its description in the file's metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from domainbed_icrm import records
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import atomic_write

FORMAT = 2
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
    if about.get("format") not in ("1", str(FORMAT)):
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
    checksum = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
