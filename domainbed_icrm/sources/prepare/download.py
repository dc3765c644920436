"""Fetching one file over HTTP or from Google Drive."""

import inspect
import re
import sys
from pathlib import Path
from typing import Any, BinaryIO

from domainbed_icrm.errors import UserError
from domainbed_icrm.version import __version__

DRIVE = "https://drive.google.com/uc?id="
#: What Drive's Share button and its address bar give.
_DRIVE_PAGE = re.compile(r"https://drive\.google\.com/(?:file/(?:u/\d+/)?d/|.*?[?&]id=)([\w-]+)")
#: Seconds after each attempt in a row that gained nothing.
PAUSES = (1, 5, 20)
TIMEOUT = 60
#: Of the client errors, only these may pass.
PASSING_STATUSES = (408, 429)


def direct(address: str) -> str:
    """The file behind a page of Google Drive; any other address as it is."""
    page = _DRIVE_PAGE.match(address)
    return DRIVE + page[1] if page else address


def is_address(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


class _Sink:
    """Writes a download up to `limit` bytes, and picks it up again where the server can."""

    def __init__(self, file: BinaryIO, address: str, limit: int) -> None:
        self.file, self.address, self.limit = file, address, limit
        self.resumable = False
        self.announced = 0
        #: The most bytes that it has held, and how many attempts in a row have not added to them.
        self.furthest = self.n_in_vain = 0

    def write(self, chunk: bytes) -> int:
        self._check_size(len(chunk))
        return self.file.write(chunk)

    def flush(self) -> None:
        self.file.flush()

    def restart(self) -> None:
        self.file.seek(0)
        self.file.truncate()

    def request_headers(self) -> dict[str, str]:
        rest = {"Range": f"bytes={self.file.tell()}-"} if self.resumable else {}
        # Zenodo refuses the libraries' own user agents.
        agent = f"domainbed-icrm/{__version__}"
        return {"Accept-Encoding": "identity", "User-Agent": agent, **rest}

    def count_failure(self) -> None:
        self.n_in_vain = 0 if self.file.tell() > self.furthest else self.n_in_vain + 1
        self.furthest = max(self.furthest, self.file.tell())

    def on_response(self, response: Any, **_: object) -> None:
        headers = response.headers
        if response.status_code == 200:
            self.restart()
            ranges = headers.get("Accept-Ranges") == "bytes"
            self.resumable = ranges and "Content-Encoding" not in headers
            if headers.get("Content-Length", "").isdecimal():
                self._check_size(int(headers["Content-Length"]))
                self.announced = int(headers["Content-Length"]) * (
                    "Content-Encoding" not in headers
                )

    def _check_size(self, more: int) -> None:
        if self.file.tell() + more > self.limit:
            raise UserError(f"{self.address} is larger than the limit of {self.limit:,} bytes.")


def download(address: str, path: Path, limit: int) -> None:
    import tenacity
    from requests import RequestException

    print(f"Downloading {address}", file=sys.stderr)
    with path.open("wb") as file:
        sink = _Sink(file, direct(address), limit)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda e: isinstance(e, RequestException) and _may_pass(e)
            ),
            after=lambda _: sink.count_failure(),
            stop=lambda retry_state: sink.n_in_vain > len(PAUSES),
            wait=lambda retry_state: (0, *PAUSES, 0)[sink.n_in_vain],
            before_sleep=lambda _: print("The download failed; trying again.", file=sys.stderr),
            reraise=True,
        )
        try:
            retrying(_attempt, sink)
        except RequestException as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"Cannot download {address}: {cause}.") from error


def _may_pass(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 500)
    return not isinstance(error, ValueError) and (
        status in PASSING_STATUSES or not 400 <= status < 500
    )


def _attempt(sink: _Sink) -> None:
    import pooch
    from requests import RequestException

    if sink.address.startswith(DRIVE):
        return _from_drive(sink)
    fetch = pooch.HTTPDownloader(
        progressbar=True,
        chunk_size=2**16,
        timeout=TIMEOUT,
        headers=sink.request_headers(),
        hooks={"response": sink.on_response},
    )
    fetch(sink.address, sink, None)
    if sink.file.tell() < sink.announced:  # urllib3 1 lets that pass.
        raise RequestException(f"it broke off after {sink.file.tell():,} bytes")


def _from_drive(sink: _Sink) -> None:
    """Whatever version of gdown is there: old ones take no timeout, and return None on failure."""
    import gdown
    from requests import RequestException

    fetch: Any = gdown.download
    patience = {"timeout": TIMEOUT} if "timeout" in inspect.signature(fetch).parameters else {}
    sink.restart()
    try:
        if fetch(sink.address, sink, use_cookies=False, **patience) is None:
            raise RuntimeError("no file came")
    except (OSError, UserError):
        raise
    except Exception as error:
        if type(error).__name__ == "DownloadError":  # A connection that broke off.
            raise RequestException(error) from error
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"Cannot download {sink.address} with gdown {gdown.__version__}: {cause}. "
            "Upgrade gdown, or fetch the file in a browser and give it with --archive."
        ) from error
