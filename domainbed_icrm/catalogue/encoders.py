"""Backbones from Hugging Face: a name with a slash, a folder, or `hf:` and a name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from domainbed_icrm.catalogue import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams

MARK = "hf:"


def encoder_of(hparams: Hparams) -> str | None:
    name: str = hparams.get("backbone", "host").removeprefix(registry.PREFIX)
    if not ("/" in name or name.startswith(MARK)) or registry.plugin_entry("backbone", name):
        return None
    name = name.removeprefix(MARK)
    return str(Path(name).expanduser()) if name.startswith("~") else name


def is_frozen_encoder(hparams: Hparams) -> bool:
    """Then a job's inputs are the encoder's features, whatever its algorithm."""
    return bool(encoder_of(hparams) and hparams.get("freeze_backbone"))


def from_hub(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained`. It never runs code that comes with a model."""
    import transformers

    try:
        with _quietly():
            auto = getattr(transformers, kind)
            return auto.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"Cannot load the {kind.removeprefix('Auto')} of the backbone {name!r}: {cause} "
            "Name a model on the Hugging Face hub, or a folder that holds one."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Its report lists every head that an encoder leaves out. What matters of it, we check."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging._tqdm_active = False  # The public switch would also hide the download's bar.
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging._tqdm_active = bars
