"""`prepare` against a loopback server. Every published address is replaced before it runs."""

import gzip
import hashlib
import io
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from domainbed_icrm import UserError, registry
from domainbed_icrm.sources import archives, unpack
from domainbed_icrm.sources.archives import Archive, install
from domainbed_icrm.sources.colored_mnist_shift import ColoredMNISTShift
from tests.data import layouts
from tests.data.layouts import put, snapshot
from tests.helpers import cli


def tar(files, mode="w"):
    """`files`: name -> bytes, or a link's target as text."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(str(name))
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(str(name), content)
    return packed.getvalue()


FILES = {"wrapper/set/a.txt": b"a" * 200_000, "wrapper/set/b.txt": b"b"}
GOOD = tar(FILES)
LONG = tar({"set/a.txt": b"a" * 2**21})
INSTALLED = {Path("set/a.txt"): b"a" * 200_000, Path("set/b.txt"): b"b"}


@pytest.fixture
def server(monkeypatch):
    """Gives its `replies` in turn and repeats the last: bytes, a status or (fault, bytes)."""
    state = SimpleNamespace(replies=[GOOD], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = state.replies[min(len(state.requests), len(state.replies) - 1)]
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            state.requests.append((self.path, start))
            if isinstance(reply, int):
                return self.send_error(reply)
            fault, whole = reply if isinstance(reply, tuple) else (None, reply)
            tag = f'"{hashlib.md5(whole).hexdigest()}"'
            if self.headers.get("If-Range", tag) != tag:
                start = 0
            body = whole[start : start + 1000] if fault == "short" else whole[start:]
            self.send_response(206 if start else 200)
            self.send_header("ETag", tag)
            self.send_header("Content-Length", str(len(body)))
            if start:
                last = start + len(body) - 1
                self.send_header("Content-Range", f"bytes {start}-{last}/{len(whole)}")
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        def log_message(self, *_):
            pass

    monkeypatch.setattr("random.uniform", lambda *_: 0)  # The pauses between retries.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{running.server_port}"
        state.archive = Archive("set.tar", f"{state.url}/set.tar", ("set",), ("a.txt",))
        classes = [entry.load() for _, entry in registry.owned_entries("dataset")]
        for kind, recipe in [(kind, kind.RECIPE) for kind in classes if hasattr(kind, "RECIPE")]:
            local = tuple(
                replace(archive, address=archive.address and f"{state.url}/{archive.filename}")
                for archive in recipe.archives
            )
            monkeypatch.setattr(kind, "RECIPE", replace(recipe, archives=local))
        yield state
        running.shutdown()


@pytest.mark.parametrize("body", [GOOD, tar(FILES, "w:gz"), zipped(FILES)], ids="tgz")
def test_parallel_and_later_runs_share_one_download(server, tmp_path, body):
    server.replies = [body]
    archive = replace(server.archive, checksum=f"sha256:{hashlib.sha256(body).hexdigest()}")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: install([archive], tmp_path), range(4)))
    assert (snapshot(tmp_path), len(server.requests)) == (INSTALLED, 1)


def test_it_retries_and_resumes(server, tmp_path):
    server.replies = [503, ("cut", LONG), LONG]
    install([server.archive], tmp_path)
    assert snapshot(tmp_path) == {Path("set/a.txt"): b"a" * 2**21}
    assert server.requests[2][1] > 0


@pytest.mark.parametrize(
    "replies",
    [[("cut", LONG), ("short", LONG), LONG], [("cut", LONG.replace(b"aa", b"bb")), LONG]],
    ids=["a short range", "a changed file"],
)
def test_only_the_whole_of_one_file_counts(server, tmp_path, replies):
    server.replies = replies
    archives.download(server.archive.address, tmp_path / "file", 10**9)
    assert server.requests[1][1] > 0
    assert snapshot(tmp_path) == {Path("file"): LONG}


FAILURES = {
    "server error": (500, {}, "500", 2),
    "not found": (404, {}, "404", 2),
    "always cut": (("cut", GOOD[:1]), {}, "Cannot download", 2 * (1 + archives.RETRIES)),
    "web page": (b"\n<!DOCTYPE html><title>Quota exceeded</title>", {}, "web page", 1),
    "empty": (b"", {}, "not an archive", 1),
    "cut in a file": (GOOD[:5000], {}, "cut short", 1),
    "cut between files": (GOOD[: GOOD.index(b"wrapper/set/b")], {}, "cut short", 1),
    "cut gzip": (gzip.compress(GOOD)[:-6], {}, "cut short", 1),
    "cut zip": (zipped(FILES)[:-30], {}, "cut short", 1),
    "other content": (tar({"x/y.txt": b"y"}), {}, "with a.txt, found an archive with x", 1),
    "large download": (GOOD, {"limit": 1000}, "limit of 1,000 bytes", 1),
    "large tar": (gzip.compress(GOOD), {"limit": 5000}, "expands past the limit of 5,000", 1),
    "large zip": (zipped(FILES), {"limit": 5000}, "expands past the limit of 5,000", 1),
    "parent": (tar({"../../../out.txt": b"x"}), {}, "outside its folder", 1),
    "zip parent": (zipped({"..\\..\\..\\out.txt": b"x"}), {}, "outside its folder", 1),
    "link": (tar({"up": "../../..", "up/out.txt": b"x"}), {}, "link", 1),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_failure_gives_one_error_and_keeps_nothing(server, tmp_path, case):
    reply, changes, words, attempts = FAILURES[case]
    server.replies = [reply]
    with pytest.raises(UserError, match=words):
        install([replace(server.archive, **changes)], tmp_path / "data")
    assert (snapshot(tmp_path), len(server.requests)) == ({}, attempts)


def test_a_download_goes_on_while_it_gains(server, tmp_path):
    body = tar({"set/a.txt": bytes(2**23)})
    server.replies = [("cut", body)] * 6 + [body]
    install([server.archive], tmp_path)
    assert ((tmp_path / "set/a.txt").stat().st_size, len(server.requests)) == (2**23, 7)


def test_a_download_with_another_checksum_is_kept_but_not_installed(server, tmp_path):
    with pytest.raises(UserError, match=r"expected the md5 00, found.*kept as"):
        install([replace(server.archive, checksum="md5:00")], tmp_path)
    kept = f"set.tar.bad-checksum-{hashlib.md5(GOOD).hexdigest()[:8]}"
    assert snapshot(tmp_path) == {Path(kept): GOOD}


def test_absolute_names_and_too_many_files_are_refused(server, tmp_path, monkeypatch):
    server.replies = [tar({tmp_path / "out.txt": b"x"}), GOOD]
    monkeypatch.setattr(unpack, "MAX_MEMBERS", 1)
    for words in ("outside its folder", "or 1 files"):
        with pytest.raises(UserError, match=words):
            install([server.archive], tmp_path / "data")
    assert snapshot(tmp_path) == {}


def test_what_the_user_put_there_is_left_alone(server, tmp_path):
    put(tmp_path / "set/mine.txt", "mine")
    with pytest.raises(UserError, match=r"found .* with mine.txt"):
        install([server.archive], tmp_path)
    assert (snapshot(tmp_path), server.requests) == ({Path("set/mine.txt"): b"mine"}, [])


@pytest.mark.parametrize("way", ["address", "mirror", "--archive", "placed"])
def test_prepare_takes_an_address_a_mirror_or_a_file(server, tmp_path, way):
    body, data = tar(snapshot(layouts.femnist(tmp_path / "source", "femnist"))), tmp_path / "data"
    server.replies = [body]
    copy = put(data / "femnist.tgz" if way == "placed" else tmp_path / "any name", body)
    flags, asked = {
        "address": ([], ["/femnist-data.tar.gz"]),
        "mirror": (["--mirror", f"{server.url}/m/"], ["/m/femnist-data.tar.gz"]),
        "--archive": (["--archive", copy], []),
        "placed": ([], []),
    }[way]
    first, second = (cli("prepare", "FEMNIST", "--data_dir", data, *flags).ok() for _ in range(2))
    digest = layouts.open_dataset("FEMNIST", tmp_path / "source").fingerprint
    assert f"test: 1 environments, 3 examples\nfingerprint: {digest}" in first.out
    assert (second.out, copy.read_bytes()) == (first.out, body)
    assert [path for path, _ in server.requests] == asked


def test_given_archives_are_told_apart_by_their_content(server, tmp_path):
    source = layouts.tiny_c(tmp_path / "source")
    flags = []
    for number, name in enumerate(["Tiny-ImageNet-C", "Tiny-ImageNet-C-new"]):
        flags += ["--archive", put(tmp_path / f"{number}.zip", zipped(snapshot(source / name)))]
    cli("prepare", "TinyImageNetC", "--data_dir", tmp_path / "data", *flags).ok()
    assert (snapshot(tmp_path / "data"), server.requests) == (snapshot(source), [])


def test_mnist_files_are_checked_and_unpacked(server, tmp_path):
    server.replies = [body := gzip.compress(b"digits")]
    cli("prepare", "ColoredMNISTShift", "--data_dir", tmp_path).refused("expected the md5")
    [kept] = tmp_path.glob("*bad-checksum*")
    kept.unlink()
    first = ColoredMNISTShift.RECIPE.archives[0]
    install([replace(first, checksum=f"md5:{hashlib.md5(body).hexdigest()}")], tmp_path)
    assert snapshot(tmp_path) == {Path("MNIST/raw/train-images-idx3-ubyte"): b"digits"}


def test_bad_requests_name_the_remedy(server, tmp_path):
    server.replies = [404]
    cli("prepare", "FEMNIST").refused("--data_dir")
    cli("prepare", "FEMNIST", "--data_dir", tmp_path).refused("404", "--mirror", "--generate")
    cli("prepare", "FEMNIST", "--data_dir", tmp_path, "--archive", tmp_path / "no").refused("read")
    cli("prepare", "FEMNIST", "--data_dir", put(tmp_path / "file", "")).refused("Cannot write")
    cli("prepare", "NICO", "--data_dir", tmp_path).refused("NICO", "--archive")
    cli("prepare", "ImageNetR", "--data_dir", tmp_path, "--generate").refused("cannot be generated")
