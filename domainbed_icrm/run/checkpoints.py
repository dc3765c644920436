"""Reading and writing a job's model files and resume point. Nothing here executes pickled code."""

import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from domainbed_icrm import records, registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import atomic_write
from domainbed_icrm.records import Record
from domainbed_icrm.run.job_data import JobData
from domainbed_icrm.run.unpickling import load_plain

FORMAT = 1


def save(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would hide a full disk behind an error about zip offsets.
    torch.save(contents, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    try:
        contents = load_plain(path)
        version = contents.get(records.KEY, {}).get("format", FORMAT)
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
        "model_num_domains": len(data.indices("train")),
        "model_hparams": record["hparams"],
        "model_dict": algorithm.state_dict(),
        records.KEY: {
            "format": FORMAT,
            "record": record,
            "built_in": registry.is_built_in("algorithm", entry.base or entry.name),
            "class_names": [str(name) for name in dataset.class_names],
            "preprocessing": asdict(dataset.preprocessing) if dataset.preprocessing else None,
        },
    }
