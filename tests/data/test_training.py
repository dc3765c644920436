"""The image datasets from folder to table."""

import csv
import io

import numpy as np
import pytest
import torch

from domainbed_icrm.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from domainbed_icrm.methods.icrm import ICRM
from tests.data import layouts, wilds_layouts
from tests.helpers import cli, records, train

SMALL = {"image_size": 16, "context_length": 4, "batch_size": 5, "checkpoint_freq": 10}


def prepared(name, real_data, folder):
    if name == "ImageDomains":
        return real_data / "PACS"
    source = real_data
    if name == "CIFAR10C":
        sample = np.load(real_data / "cifar10_subset.npz")
        parts = (
            (sample[f"{p}_images"][::10], sample[f"{p}_labels"][::10]) for p in ("train", "test")
        )
        source = layouts.clean_cifar(folder, *parts)
    cli("prepare", name, "--data_dir", folder, "--source", source, "--examples", 2).ok()
    return folder


@pytest.mark.release
@pytest.mark.parametrize("name", ["CIFAR10C", "TinyImageNetC", "ImageDomains"])
def test_real_samples_train_and_collect(tmp_path, real_data, name):
    flags = ("--data_dir", prepared(name, real_data, tmp_path / "data"), "--workers", 0)
    for algorithm in ("ERM", "ICRM"):
        train(tmp_path / "runs" / algorithm, algorithm, name, *flags, steps=1, **SMALL).ok()
    table = cli("collect", "--input_dir", tmp_path / "runs", "--format", "csv").ok()
    scored = [row for row in csv.DictReader(io.StringIO(table.out)) if row["mean"]]
    assert {(row["algorithm"], row["context"]) for row in scored} >= {("ERM", "0"), ("ICRM", "4")}
    assert ("variant 'remade'" in table.err) == (name != "ImageDomains")


def test_every_context_comes_from_its_querys_hospital(tmp_path, monkeypatch):
    """A patch's green channel is its hospital, and its blue channel its number there."""
    seen = {"update": [], "answer": []}
    update, encode, answer = ICRM.update, ICRM.encode, ICRM.answer

    def identities(x):
        pixels = x[:, :, 0, 0] * x.new_tensor(IMAGENET_STD) + x.new_tensor(IMAGENET_MEAN)
        return (255 * pixels[:, 1:]).round()

    def spy_on_update(self, minibatches, unlabeled=None):
        seen["update"] += [set(identities(x)[:, 0].tolist()) for x, _ in minibatches]
        return update(self, minibatches, unlabeled)

    def tag(self, x):
        features = encode(self, x)
        return features if self.training else torch.cat([identities(x), features], dim=1)

    def spy_on_answer(self, queries, context, *rest):
        seen["answer"].append([set(map(tuple, t[:, :2].tolist())) for t in (queries, context)])
        return answer(self, queries[:, 2:], context[:, 2:], *rest)

    for name, spy in {"update": spy_on_update, "encode": tag, "answer": spy_on_answer}.items():
        monkeypatch.setattr(ICRM, name, spy)
    monkeypatch.setattr(ICRM, "blockwise", lambda self: None)  # As for a subclass's own `answer`.
    flags = ("--data_dir", wilds_layouts.camelyon17(tmp_path), "--workers", 0)
    train(tmp_path / "job", "ICRM", "Camelyon17", *flags, steps=2, **SMALL).ok()

    assert seen["update"] == [{0}, {3}, {4}] * 2
    hospitals = set()
    for queries, context in seen["answer"]:
        [hospital] = {hospital for hospital, _ in queries | context}
        assert context
        assert not queries & context
        hospitals.add(hospital)
    assert hospitals == {0, 1, 2, 3, 4}
    details = records(tmp_path / "job")[-1]["icrm"]
    assert details["official"]["acc_avg"] == pytest.approx(details["context_acc"]["4"])
