"""Listing a user's folders, and saying what was expected there."""

import os
import posixpath
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_icrm.errors import NoDataError, UserError, listing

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


def found_near(path: Path) -> str:
    """What the deepest existing part of `path` holds."""
    there = next(part for part in (path, *path.absolute().parents) if os.path.exists(part))  # noqa: PTH110
    try:
        names = sorted(entry.name for entry in there.iterdir() if not is_stray(entry.name))
    except NotADirectoryError:
        return f"the file {there}"
    except OSError as error:
        return f"{there}, which cannot be read ({error.strerror})"
    return f"{there} with {listing(names, 8)}" if names else f"{there}, which is empty"


def prepare_command(dataset: str, data_dir: Path) -> str:
    return f"domainbed-icrm prepare {dataset} --data_dir {shlex.quote(str(data_dir))}"


def missing_data(dataset: str, data_dir: Path, expected: str | Path) -> UserError:
    """`expected` is a path under `data_dir`, which may end in a pattern."""
    path = data_dir / expected
    return UserError(
        f"{dataset}: expected {path}, found {found_near(path)}. "
        f"Run: {prepare_command(dataset, data_dir)}"
    )


EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
#: A time stamp this recent may stay the same through another change: some clocks tick slowly.
SETTLING_NS = 2 * 10**9
UNSETTLED = (-1, -1, -1)


def stamp(path: str | bytes | Path) -> tuple[int, int, int]:
    """Changes when the file does, or when the folder gains or loses an entry.

    Copying tools put the time of modification back, but cannot put back the time of change.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return (0, 0, 0)
    return (status.st_mtime_ns, status.st_size, status.st_ctime_ns)


class LayoutError(NoDataError):
    """The images are not where this layout has them."""


@dataclass
class Scan:
    """Paths are text, relative to `root`, with forward slashes."""

    root: Path
    stamps: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    #: What the user should know about the data, though it can be used.
    notes: list[str] = field(default_factory=list)
    not_images: set[str] = field(default_factory=set)

    def watch(self, path: str) -> None:
        """Call before reading `path`, so that a change during the reading is noticed too."""
        if path not in self.stamps:
            found = stamp(self.root / path)
            settled = abs(time.time_ns() - found[0]) > SETTLING_NS
            self.stamps[path] = found if settled else UNSETTLED

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of the subfolders and the paths of the images, both sorted."""
        self.watch(folder)
        subfolders, images = [], []
        try:
            with os.scandir(self.root / folder) as found:
                for entry in found:
                    if is_stray(entry.name):
                        continue
                    if entry.is_dir():
                        subfolders.append(entry.name)
                    elif entry.name.lower().endswith(EXTENSIONS):
                        images.append(posixpath.join(folder, entry.name))
                    elif folder:
                        self.not_images.add(posixpath.join(folder, entry.name))
        except OSError as error:
            raise UserError(f"Cannot list {self.root / folder}: {error.strerror}.") from error
        return sorted(subfolders), sorted(images)

    def classes(self, folder: str) -> dict[str, list[str]]:
        """The images of each subfolder that has any. Deeper images are refused, not guessed at."""
        subfolders, loose = self.entries(folder)
        found = {}
        for name in subfolders:
            deeper, images = self.entries(f"{folder}/{name}")
            if deeper:
                raise self._misplaced(folder, f"the folder {folder}/{name}/{deeper[0]}")
            if images:
                found[name] = images
        if loose and not found:
            raise self._misplaced(folder, f"the image {loose[0]} in no class folder")
        if loose:
            self.notes.append(f"Left out, as they are in no class folder: {listing(loose)}.")
        return found

    def _misplaced(self, folder: str, found: str) -> LayoutError:
        return LayoutError(
            f"Expected {self.root / folder}/<class>/<image>, found {found}. "
            "Check that --data_dir is at the right level, or move it."
        )
