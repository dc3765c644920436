"""Which library a backbone's name belongs to: Hugging Face, timm, or a CLIP's."""

import re
from pathlib import Path

from domainbed_icrm.catalogue import registry
from domainbed_icrm.settings import Hparams

MARK, TIMM, CLIP = "hf:", "timm/", "clip:"


def _name(hparams: Hparams) -> str | None:
    """None for a backbone that a plugin builds."""
    name: str = hparams.get("backbone", "host").removeprefix(registry.PREFIX)
    return None if name == "host" or registry.plugin_entry("backbone", name) else name


def timm_of(hparams: Hparams) -> str | None:
    """In the hub's spelling, however it was given."""
    name = re.sub(r"^hf([-_]hub)?:(?=timm/)", "", _name(hparams) or "")
    if not name or ":" in name or "/" in name.removeprefix(TIMM):
        return None
    return name if is_timms(name := TIMM + name.removeprefix(TIMM)) else None


def encoder_of(hparams: Hparams) -> str | None:
    """A backbone that decides the size of its inputs: any of timm's only while it is frozen."""
    if name := timm_of(hparams):
        return name if hparams.get("freeze_backbone") and hparams.get("job_format") != 1 else None
    if not (name := _name(hparams)):
        return None
    kind, name = CLIP * name.startswith(CLIP), name.removeprefix(CLIP).removeprefix(MARK)
    return kind + (str(Path(name).expanduser()) if name.startswith("~") else name)


def is_timms(encoder: str) -> bool:
    return encoder.startswith(TIMM) and not Path(encoder).is_dir()


def is_frozen_encoder(hparams: Hparams) -> bool:
    """Then a job's inputs are the encoder's features, whatever its algorithm."""
    return bool(encoder_of(hparams) and hparams.get("freeze_backbone"))
