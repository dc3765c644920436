"""Putting published archives in place: from an address, a mirror or a file."""

import hashlib
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from domainbed_icrm import __version__
from domainbed_icrm.data.folders import found_near, is_stray
from domainbed_icrm.errors import UserError, one_line
from domainbed_icrm.runtime.files import subfolders, writing
from domainbed_icrm.sources.unpack import gunzip, unpack

LOCK, STAGING = ".domainbed-icrm.lock", ".domainbed-icrm.partial"


@contextmanager
def staging_area(data_dir: Path) -> Iterator[Path]:
    """An empty folder on the same disk, for one process at a time. It is removed afterwards."""
    staging = data_dir / STAGING
    with writing(data_dir):
        data_dir.mkdir(parents=True, exist_ok=True)
        lock = FileLock(data_dir / LOCK)
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another `prepare` in {data_dir}.", file=sys.stderr)
            held = lock.acquire()
        with held:
            shutil.rmtree(staging, ignore_errors=True)  # A killed run leaves it behind.
            staging.mkdir()
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)


def check_free(target: Path, expected: str) -> None:
    """Refuse if the user has anything at `target`."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(
            f"Expected {expected} in {target}, found {found_near(target)}. "
            "It is left as it is: complete it, or move it away and run the command again."
        )


def publish(made: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    made.rename(target)


DRIVE = "https://drive.google.com/uc?id="
#: How often a download that breaks off is resumed, and the seconds of silence that break it.
RETRIES, TIMEOUT = 8, 60


def is_address(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def download(address: str, path: Path, limit: int) -> None:
    """It starts again, once, if the server cannot give the rest of the same file."""
    import gdown

    def check_size(received: int, total: int | None) -> None:
        if max(received, total or 0) > limit:
            raise UserError(f"{address} is larger than the limit of {limit:,} bytes.")

    # Drive wants gdown's own user agent, and Zenodo refuses it.
    user_agent = None if "google.com/" in address else f"domainbed-icrm/{__version__}"
    for _ in range(2):
        with TemporaryDirectory(dir=path.parent) as folder:
            whole = Path(folder, "download")
            try:
                gdown.download(
                    address,
                    str(whole),
                    retries=RETRIES,
                    timeout=TIMEOUT,
                    progress=check_size,
                    use_cookies=False,
                    user_agent=user_agent,
                )
            except UserError:
                raise
            except (gdown.DownloadError, OSError, ValueError) as error:
                cause = one_line(error)
            else:
                whole.replace(path)
                return
    raise UserError(f"Cannot download {address}: {cause}.")


GB = 10**9
SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip")
#: How many folders deep an archive may wrap its content.
MAX_WRAPPING = 4


@dataclass(frozen=True)
class Archive:
    #: Its name on a mirror, and when placed in the data folder by hand.
    filename: str
    #: None if it must be fetched by hand; `origin` then says from where.
    address: str | None
    #: Where its content goes, under the data folder; then other places where users may have it.
    places: tuple[str, ...]
    #: Patterns that all match in that folder. Without any, the archive is one gzipped file.
    holds: tuple[str, ...] = ()
    #: "algorithm:digest"
    checksum: str | None = None
    #: For the download, and again for what it unpacks to.
    limit: int = 50 * GB
    origin: str = ""
    #: Other names under which it circulates.
    aliases: tuple[str, ...] = ()

    def copy_in(self, folder: Path) -> Path | None:
        packed = (f"{Path(place).name}{suffix}" for place in self.places for suffix in SUFFIXES)
        paths = (folder / name for name in (self.filename, *packed, *self.aliases))
        return next(filter(Path.is_file, paths), None)

    def is_at(self, path: Path) -> bool:
        return holds_all(path, self.holds) if self.holds else path.is_file()

    def is_in(self, data_dir: Path) -> bool:
        return any(self.is_at(data_dir / place) for place in self.places)


def holds_all(folder: Path, patterns: Sequence[str]) -> bool:
    return all(any(folder.glob(pattern)) for pattern in patterns)


def install(
    archives: Sequence[Archive],
    data_dir: Path,
    given: Sequence[str] = (),
    mirror: str | None = None,
    other_way: str = "",
) -> None:
    """Add what `data_dir` lacks. With nothing lacking it writes nothing and needs no network."""

    def lacking() -> list[Archive]:
        return [archive for archive in archives if not archive.is_in(data_dir)]

    if not lacking():
        return
    with staging_area(data_dir) as staging:
        for archive in lacking():
            check_free(data_dir / archive.places[0], ", ".join(archive.holds) or "a file")
        for number, location in enumerate(given):
            name = PurePosixPath(urlsplit(location).path).name
            named = [archive for archive in archives if archive.filename == name]
            if candidates := [archive for archive in named or archives if archive in lacking()]:
                _install_one(location, candidates, data_dir, staging / f"given{number}")
        locations = {archive: _location(archive, data_dir, mirror) for archive in lacking()}
        for number, (archive, location) in enumerate(locations.items()):
            if archive.is_in(data_dir):
                continue
            try:
                _install_one(location, [archive], data_dir, staging / str(number))
            except UserError as error:
                raise UserError(
                    f"{error} Nothing was installed. If you have another copy, put it at "
                    f"{data_dir / archive.filename}, unpack it as {data_dir / archive.places[0]}, "
                    f"or give it with --archive or --mirror.{other_way}"
                ) from error


def _location(archive: Archive, data_dir: Path, mirror: str | None) -> str:
    folders = [data_dir]
    if mirror and not is_address(mirror):
        folders.append(Path(mirror).expanduser())
    if placed := next(filter(None, map(archive.copy_in, folders)), None):
        return str(placed)
    if mirror:
        return f"{mirror.rstrip('/')}/{archive.filename}"
    if archive.address:
        return archive.address
    target = data_dir / archive.places[0]
    raise UserError(
        f"Expected {target}, found {found_near(target)}. It has no address to download from: "
        f"get it from {archive.origin}, and put it there or give its archive with --archive."
    )


def _install_one(location: str, candidates: list[Archive], data_dir: Path, work: Path) -> None:
    """Install each of the `candidates` that the file at `location` turns out to hold."""
    work.mkdir()
    limit = max(archive.limit for archive in candidates)
    file = _fetch(location, work / "download", limit)
    if len(candidates) == 1:
        _verify(file, candidates[0], location, data_dir)
    unpacked = work / "unpacked"
    if len(candidates) == 1 and not candidates[0].holds:
        gunzip(file, unpacked, limit, location)
        publish(unpacked, data_dir / candidates[0].places[0])
        return
    unpack(file, unpacked, limit, location)
    found = {archive: at for archive in candidates if (at := _find(archive, unpacked))}
    if not found:
        expected = " or ".join(", ".join(a.holds) or a.filename for a in candidates)
        inside = found_near(unpacked / "_").replace(str(unpacked), "an archive")
        raise UserError(f"{location}: expected an archive with {expected}, found {inside}.")
    for archive, folder in found.items():
        if len(candidates) > 1:
            _verify(file, archive, location, data_dir)
        if folder.exists() and not archive.is_in(data_dir):
            publish(folder, data_dir / archive.places[0])
    (work / "download").unlink(missing_ok=True)


def _fetch(location: str, scratch: Path, limit: int) -> Path:
    file = scratch if is_address(location) else Path(location).expanduser()
    if is_address(location):
        download(location, file, limit)
    try:
        with file.open("rb") as opened:
            start = opened.read(512).removeprefix(b"\xef\xbb\xbf").lstrip()
    except OSError as error:
        raise UserError(f"Cannot read {shlex.quote(location)}: {error.strerror}.") from error
    if start.startswith(b"<"):
        raise UserError(f"{location} is a web page, not an archive: the link is dead or limited.")
    return file


def file_digest(path: Path, algorithm: str) -> bytes:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.digest()


def _verify(file: Path, archive: Archive, location: str, data_dir: Path) -> None:
    if not archive.checksum:
        return
    algorithm, _, expected = archive.checksum.partition(":")
    found = file_digest(file, algorithm).hex()
    if found == expected:
        return
    if is_address(location):  # It may have taken hours.
        file = file.replace(data_dir / f"{archive.filename}.bad-checksum-{found[:8]}")
    raise UserError(
        f"{location}: expected the {algorithm} {expected}, found {found}. "
        f"It is kept as {file}; to use it all the same, unpack it yourself."
    )


def _find(archive: Archive, unpacked: Path) -> Path | None:
    """The shallowest folder with the archive's content, however it was wrapped."""
    level = [unpacked] if unpacked.is_dir() else []
    for _ in range(MAX_WRAPPING + 1):
        if match := next(filter(archive.is_at, level), None):
            return match
        level = [p for folder in level for p in subfolders(folder) if not is_stray(p.name)]
    return None
