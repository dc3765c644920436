"""Reading and writing a job's model files and resume point. Nothing here executes pickled code."""

import copy
import io
import zipfile
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_icrm import records
from domainbed_icrm.catalogue import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import atomic_write
from domainbed_icrm.records import Record
from domainbed_icrm.train import stored_readers
from domainbed_icrm.train.job_data import JobData, has_integer_inputs
from domainbed_icrm.train.unpickling import load_plain

FORMAT = 1
_MARK = b"icrm crc32 "


def save(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would hide a full disk behind an error about zip offsets.
    torch.save(contents, buffer)
    # The checksum is the zip archive's comment, whose length is in an archive's last two bytes.
    body = buffer.getbuffer()[:-2]
    comment = _comment(zlib.crc32(body))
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


def _comment(checksum: int) -> bytes:
    return _MARK + b"%08x" % checksum


def _is_intact(path: Path) -> bool:
    """By our checksum; in a file without one, by those that the archive has for its members."""
    contents, size = memoryview(path.read_bytes()), len(_comment(0))
    if contents[-size:][: len(_MARK)] == _MARK:
        return contents[-size:] == _comment(zlib.crc32(contents[: -size - 2]))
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


def model_file(algorithm: nn.Module, data: JobData, record: Record) -> dict[str, Any]:
    """DomainBed's `model.pkl`, plus what it takes to use the model without its dataset."""
    dataset, entry = data.dataset, registry.algorithm(record["args"]["algorithm"])
    return {
        "args": record["args"],
        "model_input_shape": tuple(dataset.input_shape),
        "model_num_classes": dataset.num_classes,
        "model_num_domains": len(data.parts("train", "in")),
        "model_hparams": record["hparams"],
        "model_dict": algorithm.state_dict(),
        records.KEY: {
            "format": FORMAT,
            "record": record,
            "integer_inputs": has_integer_inputs(dataset),
            "built_in": registry.is_built_in("algorithm", entry.base or entry.name),
            "class_names": [str(name) for name in dataset.class_names],
            "feature_names": dataset.feature_names,
            "seen": data.seen.stored(),
            "readers": stored_readers.described(dataset.readers),
            "preprocessing": asdict(dataset.preprocessing) if dataset.preprocessing else None,
        },
    }
