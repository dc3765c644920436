"""`save` and `load`. They import little, so that a program that only predicts starts quickly."""

from os import PathLike
from pathlib import Path
from typing import Any

from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.core.records import check_checkpoint_name
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.hub import Transform
from domainbed_icrm.models import adaptation as adaptations
from domainbed_icrm.models.adaptation import Adaptation
from domainbed_icrm.models.restoring import restore_model
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.runtime.state import preserve_process
from domainbed_icrm.storage import model_file

Location = str | PathLike[str]


def save(model: TrainedModel | Adaptation, path: Location) -> None:
    """One safetensors file, which `load` opens."""
    if not isinstance(model, TrainedModel | Adaptation):
        kind = type(model).__name__
        raise UserError(f"model must come from `fit`, `adapt` or `load`, not be a {kind}.")
    model.save(path)


def load(
    job_dir: Location,
    checkpoint: str = "selected",
    device: str = "cpu",
    *,
    algorithm: type | None = None,
    backbone: Any = None,
    model: Any = None,
    adapter: type[Adapter] | None = None,
    transform: Transform | None = None,
) -> Any:
    """A file that `save` wrote, or a job's "selected" or "last" checkpoint, in eval mode.

    No pickled code is executed. So where `fit` had a class or a module of your own, give that
    `algorithm`, or a `backbone` with the same layers. Likewise for what `adapt` had: a `model` of
    your own with any `transform`, and an `adapter`.
    """
    check_checkpoint_name(checkpoint)
    path = Path(job_dir).expanduser()
    with preserve_process(str(device)) as place:
        if path.is_file():
            saved = model_file.read(path)
            if "args" in saved:
                model = restore_model(saved, None, algorithm, backbone).to(place)
            if adaptations.KEY not in saved:
                return model
            method = model.method if "args" in saved else None
            return Adaptation.restored(saved, model, method, adapter, transform)
        if not path.exists():
            raise UserError(f"There is no {path}. Name a saved model, or one job's folder.")
        from domainbed_icrm.jobs.rescoring import load_model

        return load_model(path, checkpoint, str(place), algorithm=algorithm, backbone=backbone)
