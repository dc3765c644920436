"""Data that DomainBed reads, a routed job reads too."""

import importlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import ConcatDataset

from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.torch_dataset import TorchEnvironment
from tests.data import wilds_layouts
from tests.helpers import cli, outcome, records, train


@pytest.fixture
def cut_jpegs(tmp_path):
    """PACS's layout, with a JPEG that lacks its end in each class folder."""
    rng = np.random.default_rng(0)
    for domain in "ACPS":
        for number in range(6):
            path = tmp_path / "PACS" / domain / ("dog", "horse")[number % 2] / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
            if number < 2:
                path.write_bytes(path.read_bytes()[:-200])
    return tmp_path / "PACS"


@pytest.mark.slow
def test_truncated_images_are_read_with_one_note(cut_jpegs, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    shown = [cli("prepare", "ImageDomains", "--data_dir", cut_jpegs, "--read_all")]
    for workers in (0, 2):
        flags = ("--data_dir", cut_jpegs, "--workers", workers)
        shown.append(train(tmp_path / str(workers), "ERM", "ImageDomains", *flags))
    assert [result.ok().err.count("truncated or damaged") for result in shown] == [1, 1, 1]
    assert outcome(tmp_path / "0") == outcome(tmp_path / "2")
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.slow
def test_the_hosts_datasets_read_truncated_images_in_workers_too(host, cut_jpegs, tmp_path):
    for workers in (0, 1):
        flags = ("--data_dir", tmp_path, "--workers", workers)
        train(
            tmp_path / str(workers), "ERM", "PACS", *flags, steps=1, backbone="small_convnet"
        ).ok()
    assert outcome(tmp_path / "0") == outcome(tmp_path / "1")


@pytest.mark.slow
def test_the_hosts_fmow_reads_mixed_time_stamps(host, tmp_path):
    wilds_layouts.fmow(tmp_path, countries=("FRA", "KEN", "CHN", "USA", "AUS", "ATA"))
    flags = ("--data_dir", tmp_path)
    train(tmp_path / "job", "ERM", "WILDSFMoW", *flags, steps=1, backbone="small_convnet").ok()
    assert records(tmp_path / "job")[0]["icrm"]["environments"][-1] == "region_5"


def test_a_dataset_that_cannot_be_pickled_is_loaded_without_workers():
    class Local(list):
        pass

    env = TorchEnvironment("a", Local([(torch.full((1,), 3.0), 0)]))
    with Loader([env], workers=2) as loader:
        assert loader.request(env, np.array([0]))().tolist() == [[3.0]]


def test_spawrious_labels_are_listed_without_decoding_an_image(host, tmp_path):
    folder_class = importlib.import_module("domainbed.datasets").CustomImageFolder
    for label, count in ((0, 2), (3, 1)):
        (tmp_path / str(label)).mkdir()
        for number in range(count):
            (tmp_path / f"{label}/{number}.png").write_bytes(b"no image")
    parts = [folder_class(str(tmp_path / str(label)), label) for label in (0, 3)]
    assert TorchEnvironment("e", ConcatDataset(parts)).labels.tolist() == [0, 0, 3]
