"""Files of the Hugging Face hub. What is in the cache is used without asking the network.

A name may end in `@` and a revision, and may also be a folder.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from domainbed_icrm.errors import UserError, one_line

TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "spiece.model")


def split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return (name, None) if Path(name).is_dir() else (repository, revision or None)


def from_hub(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained`. It never runs code that comes with a model."""
    import transformers

    repository, revision = split_revision(name)
    options |= {"trust_remote_code": False, "revision": revision}
    # Without its files, a tokenizer would load all the same, with no vocabulary.
    may_be_cached = kind != "AutoTokenizer" or cached(name, *TOKENIZER_FILES)
    try:
        with quietly():
            auto = getattr(transformers, kind)
            if may_be_cached:
                with suppress(Exception):
                    return auto.from_pretrained(repository, local_files_only=True, **options)
            return auto.from_pretrained(repository, **options)
    except Exception as error:
        cause = one_line(error)
        raise UserError(
            f"Cannot load the {kind.removeprefix('Auto')} of the backbone {name!r}: {cause} "
            "Name a model on the Hugging Face hub, or a folder that holds one."
        ) from error


def cached(name: str, *files: str) -> Path | None:
    """The first of the files that is on this machine."""
    found = (_in_cache(name, file) for file in files)
    return next((path for path in found if isinstance(path, Path)), None)


def hub_file(name: str, *files: str) -> Path | None:
    """The first of the files that the model has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    if path := cached(name, *files):
        return path
    repository, revision = split_revision(name)
    for file in (file for file in files if _in_cache(name, file) is None):
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except Exception as error:
            is_offline = isinstance(error, LocalEntryNotFoundError)
            if is_offline or not isinstance(error, EntryNotFoundError):
                cause = one_line(error)
                raise UserError(f"Cannot get {file} of the backbone {name!r}: {cause}") from error
    return None


def revision_of(name: str) -> str | None:
    """The commit of a model that has been loaded. A folder has none."""
    if Path(name).is_dir():
        return None
    path = cached(name, "config.json", "model.safetensors", "open_clip_config.json")
    return path.parent.name if path else None


def _in_cache(name: str, file: str) -> Path | bool | None:
    """False if the model is known to lack the file, and None if only the hub can say."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else False
    repository, revision = split_revision(name)
    with suppress(ValueError):  # It is no repository's name.
        found = try_to_load_from_cache(repository, file, revision=revision)
        if found is not None:
            return Path(found) if isinstance(found, str) else False
    return None


@contextmanager
def quietly() -> Iterator[None]:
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


Transform = Callable[[Image.Image], Any]


def transform_of(module: Any) -> Transform | None:
    """The one that it comes with, as timm's and Hugging Face's models do."""
    if getattr(module, "pretrained_cfg", None):
        from timm.data import create_transform, resolve_model_data_config

        return create_transform(**resolve_model_data_config(module))
    if name := getattr(module, "name_or_path", None):
        return from_hub("AutoImageProcessor", name)
    return None
