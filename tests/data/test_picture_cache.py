"""The cache of decoded pictures changes nothing but the time."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_icrm import UserError
from domainbed_icrm.data import cache as picture_cache
from domainbed_icrm.data.loading import Loader
from tests.data.layouts import open_dataset, put
from tests.pictures import write_pictures

ROWS = np.arange(10)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_ICRM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(picture_cache, "_allowance", 0)
    monkeypatch.setattr(picture_cache, "_full_until", 0)
    monkeypatch.setattr(picture_cache, "SECONDS_PER_LOOK", 0)
    write_pictures(tmp_path / "data")
    return tmp_path / "cache" / "pictures-v1"


@pytest.fixture
def load(cache, tmp_path, monkeypatch):
    """As a new job would. Checks the inputs, and gives the number of files that it decoded."""

    def load(number=0, seeds=None, workers=0, **hparams):
        chosen = {"image_size": 16, "data_augmentation": True} | hparams
        env, opened = open_dataset("ImageDomains", tmp_path / "data", **chosen)[number], []
        with monkeypatch.context() as patch, Loader([env], workers) as loader:
            patch.setattr(Image, "open", lambda p, real=Image.open: opened.append(p) or real(p))
            children = multiprocessing.active_children()
            found = loader.request(env, ROWS, seeds)()
            started = len(multiprocessing.active_children()) - len(children)
        assert torch.equal(found, env.load(ROWS, seeds))
        return len(set(opened)) + started

    return load


def test_a_picture_is_decoded_once_for_each_use(load):
    assert [load(), load(), load(seeds=ROWS), load(seeds=ROWS + 5)] == [10, 0, 10, 0]
    assert [load(1), load(image_size=20), load()] == [10, 10, 0]


@pytest.mark.slow
def test_workers_fill_it_and_a_warm_job_starts_none(load):
    assert [load(seeds=ROWS, workers=1), load(seeds=ROWS, workers=1), load(seeds=ROWS)] == [1, 0, 0]


def test_an_edited_or_truncated_file_is_read_again(load, tmp_path):
    load()
    put(tmp_path / "data" / "a" / "dark" / "1.png", (255, 0, 0))
    assert [load(), load()] == [1, 0]
    path = tmp_path / "data" / "a" / "dark" / "2.png"
    path.write_bytes(path.read_bytes()[:-40])
    assert [load(), load()] == [1, 1]


@pytest.mark.parametrize("suffix", [".index", ".pixels"])
@pytest.mark.parametrize("damage", ["flip", "cut", "noise", "delete"])
def test_damage_costs_only_decoding(suffix, damage, load, cache):
    load()
    (path,) = cache.glob(f"*{suffix}")
    whole = path.read_bytes()
    flipped, noise = (
        whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:],
        np.random.default_rng(0).bytes(999),
    )
    path.write_bytes({"flip": flipped, "cut": whole[:50]}.get(damage, noise))
    if damage == "delete":
        path.unlink()
    assert load() > 0 == load()


def test_it_stays_within_its_bound_and_drops_only_what_lies_unread(load, cache, monkeypatch):
    monkeypatch.setenv(picture_cache.LIMIT_VARIABLE, str(15 * 16 * 16 * 3 / 2**30))
    assert [load(0), load(1), load(0), load(1)] == [10, 10, 0, 5]
    assert sum(path.stat().st_size for path in cache.glob("*.pixels")) == 15 * 16 * 16 * 3
    for path in cache.iterdir():
        os.utime(path, (1e9, 1e9))
    assert [load(1), load(1)] == [5, 0]
    assert len(list(cache.iterdir())) == 2


def test_it_can_be_turned_off_or_be_unwritable(load, cache, monkeypatch):
    monkeypatch.setenv(picture_cache.LIMIT_VARIABLE, "0")
    assert [load(), load(), cache.exists()] == [10, 10, False]
    for wrong in ("-1", "ten", "nan", "inf"):
        monkeypatch.setenv(picture_cache.LIMIT_VARIABLE, wrong)
        with pytest.raises(UserError, match=picture_cache.LIMIT_VARIABLE):
            load()
    monkeypatch.delenv(picture_cache.LIMIT_VARIABLE)
    cache.write_text("")
    assert [load(), load()] == [10, 10]
