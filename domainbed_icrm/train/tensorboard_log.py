"""TensorBoard logging: a plugin on the checkpoint hook, turned on by `"tensorboard": true`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from domainbed_icrm.catalogue.hparam_owners import for_plugins
from domainbed_icrm.errors import import_extra
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.settings import BOOLEAN, Hparam, Hparams
from domainbed_icrm.train.scalars import scalars_of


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

    with SummaryWriter(str(job_dir / "tensorboard")) as writer:
        for name, value in scalars_of(record).items():
            writer.add_scalar(name, value, record["step"])
