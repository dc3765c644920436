"""Reading and writing a job's model files and resume point. Nothing here executes pickled code."""

import codecs
import copy
import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm.core import records
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import HAS_SAFE_GLOBALS
from domainbed_icrm.runtime.files import atomic_write
from domainbed_icrm.runtime.hashing import checksum

#: DomainBed's random hyperparameters are NumPy scalars, and it saves them with its weights.
_NUMPY: dict[str, Any] = {
    "numpy.core.multiarray.scalar": np.float64(0).__reduce__()[0],
    "numpy._core.multiarray.scalar": np.float64(0).__reduce__()[0],
    "numpy.dtype": np.dtype,
}
_ALLOWED = _NUMPY | {
    "_codecs.encode": codecs.encode,
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED[f"{module}.{name}"]


def numpy_scalars() -> list[Any]:
    """What `weights_only` must be told to allow for them."""
    kinds = ("float64", "float32", "int64", "int32", "bool")
    return [*((value, name) for name, value in _NUMPY.items()), *(type(np.dtype(k)) for k in kinds)]


def load_plain(path: Path) -> Any:
    if HAS_SAFE_GLOBALS:
        known = torch.serialization.get_safe_globals()  # Leaving the block would remove them.
        with torch.serialization.safe_globals([g for g in numpy_scalars() if g not in known]):
            return torch.load(path, map_location="cpu", weights_only=True)
    # An older `weights_only` takes no additions, and runs code from files in other formats.
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        scripted = any(name.endswith("constants.pkl") for name in archive.namelist())
        if scripted or file.read(4) != b"PK\x03\x04":
            raise pickle.UnpicklingError("not a file of torch.save")
    restricted = SimpleNamespace(__name__="restricted", Unpickler=_Unpickler)
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)


FORMAT = 1
_MARK = b"icrm crc32 "


def save(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would hide a full disk behind an error about zip offsets.
    torch.save(contents, buffer)
    # The checksum is the zip archive's comment, whose length is in an archive's last two bytes.
    body = buffer.getbuffer()[:-2]
    comment = _comment(checksum([body]))
    with atomic_write(path) as file:
        file.write(body)
        file.write(len(comment).to_bytes(2, "little") + comment)


def on_cpu(contents: Any) -> Any:
    """With tensors that were shared still shared. Writing them then needs nothing of the device."""
    moved: dict[object, Tensor] = {}

    def move(value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_cpu:
            place = (value.data_ptr(), value.shape, value.stride(), value.dtype)
            return moved[place] if place in moved else moved.setdefault(place, value.cpu())
        if isinstance(value, dict):
            same_kind = copy.copy(value)  # A `state_dict` has its layers' versions in an attribute.
            same_kind.update({key: move(item) for key, item in value.items()})
            return same_kind
        return type(value)(map(move, value)) if type(value) in (list, tuple) else value

    return move(contents)


def _comment(crc: int) -> bytes:
    return _MARK + b"%08x" % crc


def _is_intact(path: Path) -> bool:
    """By our checksum; in a file without one, by those that the archive has for its members."""
    contents, size = memoryview(path.read_bytes()), len(_comment(0))
    if contents[-size:][: len(_MARK)] == _MARK:
        return contents[-size:] == _comment(checksum([contents[: -size - 2]]))
    if not zipfile.is_zipfile(path):  # From before torch 1.6, or not loadable at all.
        return True
    with zipfile.ZipFile(path) as archive:
        return not any(member.CRC for member in archive.infolist()) or not archive.testzip()


def load(path: Path) -> dict[str, Any]:
    try:
        if not _is_intact(path):
            raise zipfile.BadZipFile
        contents = load_plain(path)
        version = contents.get(records.KEY, {}).get("format", FORMAT)
    except zipfile.BadZipFile as error:
        raise UserError(
            f"{path} is damaged: its checksum does not fit, so it was not loaded. Restore it from "
            "a copy, or move the job's folder away to train again."
        ) from error
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__}), so it was not loaded."
        ) from error
    if version > FORMAT:
        raise UserError(f"{path} is from a newer domainbed-icrm (format {version}). Upgrade it.")
    return contents
