import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from domainbed_icrm import UserError
from domainbed_icrm.data.cache import cached_arrays
from domainbed_icrm.reading.images import layouts as image_layouts
from tests.data import layouts
from tests.data.layouts import open_dataset, put, settle


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_ICRM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_parallel_jobs_build_once(cache):
    built = []

    def build():
        built.append(1)
        time.sleep(0.1)  # Lets the others arrive while it builds.
        return {"a": np.arange(3)}

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cached_arrays("x", 0, build)["a"], range(4)))
    assert built == [1]
    assert all(isinstance(a, np.memmap) and a.tolist() == [0, 1, 2] for a in results)


def test_a_damaged_entry_is_built_again(cache):
    cached_arrays("x", 0, lambda: {"a": np.zeros(100)})
    os.truncate(next(cache.glob("*/a.npy")), 200)
    assert cached_arrays("x", 0, lambda: {"a": np.ones(100)})["a"].sum() == 100


def test_an_entry_with_zeroed_blocks_is_built_again(cache):
    cached_arrays("x", 0, lambda: {"a": np.ones(10_000)})
    path = next(cache.glob("*/a.npy"))
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0"))
    assert cached_arrays("x", 0, lambda: {"a": np.ones(10_000)})["a"].all()


def test_a_cache_that_cannot_be_written_names_the_remedy(cache):
    put(cache, "a file")
    with pytest.raises(UserError, match="DOMAINBED_ICRM_CACHE"):
        cached_arrays("x", 0, dict)


def test_files_are_listed_once_until_a_folder_changes(tmp_path, monkeypatch):
    listed, real = [], image_layouts.plain_folders
    monkeypatch.setattr(image_layouts, "plain_folders", lambda s: listed.append(1) or real(s))
    settle(layouts.domains(tmp_path))
    first, second = (open_dataset("ImageDomains", tmp_path) for _ in range(2))
    assert (len(listed), first.fingerprint) == (1, second.fingerprint)
    put(tmp_path / "art/cat/new.png")
    assert len(open_dataset("ImageDomains", tmp_path)[0]) == len(first[0]) + 1


def test_an_edited_manifest_is_read_again(tmp_path):
    rows = "path,label,domain\nart/cat/0.png,{},art\nphoto/dog/0.png,m,photo\n"
    manifest = put(layouts.domains(tmp_path) / "list.csv", rows.format("a"))
    settle(tmp_path)
    assert open_dataset("ImageDomains", manifest)[0].labels.tolist() == [0]
    put(manifest, rows.format("z"))
    assert open_dataset("ImageDomains", manifest)[0].labels.tolist() == [1]
