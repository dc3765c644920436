"""Looking at a user's folders, and saying what was expected there."""

import os
import re
import shlex
import unicodedata
from pathlib import Path

from domainbed_icrm.errors import UserError

_STRAY = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "desktop.ini",
    "ehthumbs.db",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


def is_stray(name: str) -> bool:
    """True for hidden files and for what desktop systems leave behind."""
    return name.startswith(".") or name.lower() in _STRAY


def some(names: list[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def found_near(path: Path) -> str:
    """What the deepest existing part of `path` holds."""
    there = next(part for part in (path, *path.absolute().parents) if os.path.exists(part))  # noqa: PTH110
    try:
        names = sorted(entry.name for entry in there.iterdir() if not is_stray(entry.name))
    except NotADirectoryError:
        return f"the file {there}"
    except OSError as error:
        return f"{there}, which cannot be read ({error.strerror})"
    return f"{there} with {some(names, 8)}" if names else f"{there}, which is empty"


def prepare_command(dataset: str, data_dir: Path) -> str:
    return f"domainbed-icrm prepare {dataset} --data_dir {shlex.quote(str(data_dir))}"


def missing_data(dataset: str, data_dir: Path, expected: str | Path) -> UserError:
    """`expected` is a path under `data_dir`, which may end in a pattern."""
    path = data_dir / expected
    return UserError(
        f"{dataset}: expected {path}, found {found_near(path)}. "
        f"Run: {prepare_command(dataset, data_dir)}"
    )


def composed(text: str) -> str:
    """One spelling for accented letters, which macOS stores in another."""
    return unicodedata.normalize("NFC", text)


def tidy(name: str) -> str:
    return composed(" ".join(name.split()))


def check_text(text: str, what: str) -> None:
    """Half of a surrogate pair is left where an emoji was cut in two, and cannot be written."""
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise UserError(
            f"{what} holds the lone surrogate {half[0]!a}, which is no character. Remove it, as "
            'with text.encode(errors="ignore").decode().'
        )
