"""`save` and `load`. They import little, so that a program that only predicts starts quickly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from domainbed_icrm import notices
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.core.devices import choose_device
from domainbed_icrm.core.hub import Transform
from domainbed_icrm.core.state import leaving_no_trace
from domainbed_icrm.errors import UserError
from domainbed_icrm.models import adaptation as adaptations
from domainbed_icrm.models.adaptation import Adaptation
from domainbed_icrm.models.trained import TrainedModel, restore_model
from domainbed_icrm.storage import model_file
from domainbed_icrm.storage.checkpoints import check_checkpoint_name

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
    with leaving_the_process_alone(str(device)) as place:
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
        from domainbed_icrm.jobs.rescoring import load_with_history

        return load_with_history(
            path, checkpoint, str(place), algorithm=algorithm, backbone=backbone
        )


@contextmanager
def leaving_the_process_alone(
    device: str = "cpu", progress: bool | None = None
) -> Iterator[torch.device]:
    with ExitStack() as stack:
        stack.callback(notices.forget)
        stack.enter_context(notices.with_progress(progress))
        before = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        place = choose_device(device)
        if place.type == "cuda":
            stack.callback(torch.cuda.set_device, before)
        stack.enter_context(leaving_no_trace())
        stack.enter_context(torch.inference_mode(False))
        yield place
