"""Backbones, their weights, and the fast convolutions."""

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import domainbed_icrm as icrm
from domainbed_icrm.errors import UserError
from domainbed_icrm.networks import small
from domainbed_icrm.networks.backbone import build_backbone
from domainbed_icrm.networks.layers import batch_norms
from domainbed_icrm.networks.small import WithSmallMovements
from domainbed_icrm.registry import backbones
from tests.builders import build, inputs, minibatches
from tests.helpers import records, train

COLOUR = (3, 32, 32)


@settings(max_examples=12)
@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([3, 5]), st.sampled_from([1, 3, 6]))
def test_fast_convolutions_equal_the_plain_one(height, width, size, n_out):
    layer = small.SameConv2d(64, n_out, size).double()
    x = inputs(small.CHUNK + 3, shape=(64, height, width)).double().requires_grad_()
    results = []
    for y in (layer(x), F.conv2d(x, layer.weight, layer.bias, padding=size // 2)):
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", backbones.FROM_SCRATCH)
def test_small_backbones_give_their_stated_width(name):
    for shape in [(6, 64), (9,)] if "conv1d" in name else [(1, 28, 28), COLOUR]:
        backbone = build_backbone(shape, {"backbone": name})
        assert backbone(inputs(2, shape=shape)).shape == (2, backbone.n_outputs)


def test_small_movements_are_magnified_whatever_the_signals_level():
    wave = torch.tensor([1.0, -1.0]).repeat(8)
    x = torch.stack([0.01 * wave, 0.01 * wave + 5, wave])[None, :, None]
    kept, (sway, raised_sway, swing) = WithSmallMovements()(x)[0].chunk(2)
    assert torch.equal(kept, x[0])
    torch.testing.assert_close(sway, raised_sway, atol=1e-4, rtol=0)
    assert 0.1 < sway.max() / swing.max() < 0.11  # From 0.01.


def test_feature_dropout_acts_in_training_only_and_is_refused_where_it_would_not_act():
    plain, dropping = (build("ERM", feature_dropout=rate).featurizer for rate in (0, 0.5))
    x = inputs(64)
    kept = (dropping(x) / plain(x))[plain(x) > 0]
    assert set(kept.round(decimals=3).tolist()) == {0, 2}
    dropping.load_state_dict(plain.state_dict())
    assert torch.equal(dropping.eval()(x), plain.eval()(x))
    for chosen in ({"feature_dropout": 1}, {"feature_dropout": 0.1, "backbone": "resnet18"}):
        with pytest.raises(UserError, match="feature_dropout"):
            build("ERM", **chosen)


@pytest.mark.parametrize(
    ("chosen", "rate"),
    [({"preset": "quick"}, 0.2), ({"preset": "quick", "backbone": "resnet18"}, 0), ({}, 0)],
)
def test_only_the_quick_rare_group_preset_drops_features(chosen, rate):
    for name in ("ICRM", "ERM"):
        hparams = icrm.default_hparams(name, "RareGroupRotatedMNIST", **chosen)
        assert hparams["feature_dropout"] == rate


@pytest.mark.parametrize(("name", "width"), [("resnet18", 512), ("resnet50", 2048)])
@pytest.mark.parametrize("side", [32, 64, 96, 224])
def test_resnets_take_each_size(name, width, side):
    backbone = build_backbone((3, side, side), {"backbone": name, "weights": "none"}).eval()
    assert backbone(inputs(1, shape=(3, side, side))).shape == (1, width) == (1, backbone.n_outputs)


def test_weights_come_from_a_file_and_icrm_freezes_batch_norm(tmp_path):
    weights = timm.create_model("resnet18").state_dict()
    torch.save(weights, tmp_path / "r18.pth")
    model = build("ICRM", COLOUR, backbone="resnet18", weights=str(tmp_path / "r18.pth"))
    assert torch.equal(model.featurizer.layers[0].conv1.weight, weights["conv1.weight"])
    model.train().update(minibatches(envs=1, size=2, shape=COLOUR))
    assert not any(layer.running_mean.any() for layer in batch_norms(model))


def test_weights_that_cannot_be_had_are_an_error(tmp_path, monkeypatch):
    (tmp_path / "junk.pth").write_text("not weights")
    torch.save(timm.create_model("resnet10t").state_dict(), tmp_path / "other.pth")
    for name in ("junk.pth", "other.pth", "absent.pth"):
        with pytest.raises(UserError, match=name):
            build("ERM", COLOUR, backbone="resnet18", weights=str(tmp_path / name))

    def unreachable(*args, **kwargs):
        raise OSError("no route to the hub")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", unreachable)
    with pytest.raises(UserError, match="no route to the hub"):
        build("ERM", COLOUR, backbone="resnet34")


@pytest.mark.slow
def test_the_backbone_reaches_the_hosts_algorithms_and_the_record(host, tmp_path):
    train(tmp_path, "CORAL", "Debug28", backbone="resnet10t", weights="none", steps=1).ok()
    assert records(tmp_path)[0]["icrm"]["backbone"] == "resnet10t"
    model = icrm.load(tmp_path)
    assert type(model.algorithm).__module__ == "domainbed.algorithms"
    assert type(model.algorithm.featurizer.layers[0]).__module__ == "timm.models.resnet"


@pytest.mark.slow
def test_a_frozen_backbone_sees_each_image_once_and_the_model_still_takes_images(tmp_path):
    seen = []

    def count(module, given, _):
        if hasattr(module, "n_outputs"):
            seen.append(len(given[0]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        train(tmp_path, "ICRM", "RotatedDigits", steps=5, freeze_backbone=True).ok()
    assert sum(seen) == 12 * 5000
    model = icrm.load(tmp_path)
    x = model.preprocess(Image.new("RGB", (50, 40), "white"))
    assert torch.equal(x, torch.ones(1, 1, 28, 28))
    assert model.predict(x).shape == (1, 10)
