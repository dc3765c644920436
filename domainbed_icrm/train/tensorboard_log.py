"""TensorBoard logging: a plugin on the checkpoint hook, turned on by `"tensorboard": true`."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from domainbed_icrm import records
from domainbed_icrm.catalogue.hparam_owners import for_plugins
from domainbed_icrm.errors import import_extra
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.settings import BOOLEAN, Hparam, Hparams


@hookimpl
def domainbed_hparams() -> Mapping[str, Hparam]:
    return {"tensorboard": Hparam(False, rule=BOOLEAN)}


@hookimpl
def domainbed_check_hparams(hparams: Hparams) -> None:
    if hparams["tensorboard"]:
        import_extra("tensorboard", "tensorboard")


@hookimpl
def domainbed_checkpoint(job_dir: Path, record: Mapping[str, Any]) -> None:
    if not for_plugins(record["hparams"]).get("tensorboard"):
        return
    from torch.utils.tensorboard import SummaryWriter

    details = record[records.KEY]
    scalars = {
        f"train/{name}": value
        for name, value in record.items()
        if isinstance(value, float) and not name.endswith("_acc")
    }
    if (score := records.validation_value(record)) is not None:
        scalars["validation"] = score
    by_size = zip(*details["context_acc"].values(), strict=True)
    for size, accuracies in zip(details["context_sizes"], by_size, strict=True):
        scalars[f"test_avg/context_{size}"] = fmean(accuracies)
        scalars[f"test_worst/context_{size}"] = min(accuracies)
    with SummaryWriter(str(job_dir / "tensorboard")) as writer:
        for name, value in scalars.items():
            writer.add_scalar(name, value, record["step"])
