import json
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from domainbed_icrm import UserError
from domainbed_icrm.sources import femnist
from tests.data import layouts
from tests.data.layouts import leaf_file, open_dataset, put, role_counts
from tests.helpers import cli


@pytest.mark.parametrize("folder", ["femnist-data", "femnist"])
def test_writers_are_environments_with_bright_ink(tmp_path, folder):
    put(layouts.femnist(tmp_path, folder) / folder / "train" / "._shard.json", b"\0\5")
    dataset = open_dataset("FEMNIST", tmp_path)
    assert [(e.role, e.name) for e in dataset] == [("train", "f9"), ("val", "f8"), ("test", "f7")]
    x, y = dataset[2][0]
    assert (y, dataset.variant) == (2, None)
    assert torch.allclose(x, torch.full((1, 28, 28), 2 / 255), atol=1e-6)


def test_json_is_parsed_again_only_when_it_changes(tmp_path, monkeypatch):
    parsed, parse = [], femnist._parse
    monkeypatch.setattr(femnist, "_parse", lambda shards: parsed.append(1) or parse(shards))
    digest = open_dataset("FEMNIST", layouts.femnist(tmp_path)).fingerprint
    assert (open_dataset("FEMNIST", tmp_path).fingerprint, len(parsed)) == (digest, 1)
    leaf_file(tmp_path / "femnist-data/test/shard.json", {"f7": (np.zeros((2, 784)), [5, 5])})
    assert open_dataset("FEMNIST", tmp_path).fingerprint != digest


@given(arrays(np.uint8, (2, 784)), st.lists(st.integers(0, 61), min_size=2, max_size=2))
def test_leaf_pixels_and_labels_survive_exactly(tmp_path_factory, pixels, labels):
    path = leaf_file(tmp_path_factory.getbasetemp() / "leaf.json", {"w": (pixels, labels)})
    [(name, images, read)] = femnist.read_leaf(path)
    assert (name, read.tolist()) == ("w", labels)
    assert np.array_equal(images.reshape(2, 784), pixels)


def one_writer(x, y):
    return json.dumps({"users": ["w"], "user_data": {"w": {"x": x, "y": y}}})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"users": ["w"], "user_da', "Unterminated"),
        ("[]", "list indices"),
        ('{"users": ["w"], "user_data": {}}', "'w' is missing"),
        (one_writer([[0.5] * 783], [1]), "shape"),
        (one_writer([[255] * 784], [1]), "pixels outside"),
        (one_writer([[0.5] * 784], [62]), "labels outside"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, text, words):
    put(layouts.femnist(tmp_path) / "femnist-data/val/bad.json", text)
    with pytest.raises(UserError, match=f"bad.json.*{words}"):
        open_dataset("FEMNIST", tmp_path)


def test_a_writer_in_two_splits_is_refused(tmp_path):
    layouts.femnist(tmp_path)
    leaf_file(tmp_path / "femnist-data/test/more.json", {"f9": (np.zeros((1, 784)), [0])})
    with pytest.raises(UserError, match="f9 is in both"):
        open_dataset("FEMNIST", tmp_path)


def test_leaf_output_is_split_by_writer(tmp_path):
    for part, count in (("train", 3), ("test", 1)):
        writers = {f"w{i}": (np.full((count, 784), i), [i] * count) for i in range(20)}
        leaf_file(tmp_path / "femnist" / part / "all.json", writers)
    with pytest.raises(UserError, match="--generate"):
        open_dataset("FEMNIST", tmp_path)
    assert (
        "variant: leaf" in cli("prepare", "FEMNIST", "--data_dir", tmp_path, "--generate").ok().out
    )
    dataset = open_dataset("FEMNIST", tmp_path)
    assert role_counts(dataset) == [15, 3, 2]
    assert {e.name: e.labels.tolist() for e in dataset} == {f"w{i}": [i] * 4 for i in range(20)}
    for env in dataset:
        assert round(255 * (1 - env[3][0].mean().item())) == env.labels[0]
    cli("prepare", "FEMNIST", "--data_dir", tmp_path).ok()
    os.truncate(tmp_path / "femnist-leaf/images.uint8", 100)
    with pytest.raises(UserError, match=r"images.uint8 is damaged"):
        open_dataset("FEMNIST", tmp_path)


def test_the_real_leaf_excerpt(tmp_path, real_data):
    leaf = real_data / "femnist_leaf_excerpt"
    cli("prepare", "FEMNIST", "--data_dir", tmp_path, "--generate", "--source", leaf).ok()
    dataset = open_dataset("FEMNIST", tmp_path)
    total = sum(sum(json.loads(f.read_text())["num_samples"]) for f in leaf.glob("*/*.json"))
    assert (role_counts(dataset), sum(map(len, dataset))) == ([1, 1, 1], total)


def test_a_variant_is_not_generated_beside_the_published_data(tmp_path):
    result = cli("prepare", "FEMNIST", "--data_dir", layouts.femnist(tmp_path), "--generate")
    result.refused("published", "another --data_dir")
