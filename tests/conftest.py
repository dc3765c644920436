import contextlib
import os
import shlex
from pathlib import Path

import pytest
from hypothesis import settings

from domainbed_icrm import notices
from domainbed_icrm.jobs.launchers import local
from tests.forks import write_fork
from tests.helpers import ROOT, cli, forget_host

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Test processes run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DOMAINBED_ICRM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _warnings_stay_pythons(monkeypatch):
    """A benchmark's script prints them for the rest of its process, and some tests run one here."""
    monkeypatch.setattr(notices, "_shows", notices._shows.copy())


@pytest.fixture(scope="session")
def checkout():
    """The path of a real DomainBed checkout."""
    places = [os.environ.get("DOMAINBED_DIR"), ROOT.parent / "DomainBed", Path.home() / "DomainBed"]
    for place in filter(None, places):
        if (Path(place) / "domainbed" / "algorithms.py").exists():
            return Path(place).resolve()
    pytest.skip("no DomainBed checkout in DOMAINBED_DIR, ../DomainBed or ~/DomainBed")


@pytest.fixture
def host(checkout, monkeypatch):
    """Makes the real checkout importable, in this process and its children, for one test."""
    monkeypatch.syspath_prepend(checkout)
    monkeypatch.setenv("PYTHONPATH", str(checkout))
    yield checkout
    forget_host()


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Writes a small fork, with the changes given, and works in it."""

    def make(changes=None):
        root = write_fork(tmp_path / "fork", changes)
        monkeypatch.chdir(root)
        monkeypatch.syspath_prepend(root)
        return root

    yield make
    forget_host()


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("ICRM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ICRM_TEST_DATA does not name a folder of real data samples")
    return Path(folder).resolve()


@pytest.fixture
def printed(capsys):
    """`capsys`, with notes and warnings printed as a command prints them."""
    notices.forget()
    with notices.printed():
        yield capsys


@pytest.fixture
def in_process(monkeypatch):
    """`local` without a new interpreter for each job. Gives the commands that it ran."""
    ran = []

    def launch(commands):
        ran.extend(commands)
        for command in commands:
            with contextlib.suppress(ValueError):  # A crash would end only the job's process.
                cli(*shlex.split(command)[3:])

    monkeypatch.setattr(local, "launch", launch)
    return ran
