"""ContextNorm, and ICRM's extended inputs."""

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.networks.context_scaling import (
    ContextBatchNorm,
    ContextScaling,
    context_sums,
    follow_context,
    read_in_turn,
)
from tests.builders import all_logits, build, inputs, labels, split_of, trained

SHAPES = {"tuned_mlp": (5,), "conv1d": (2, 12), "colour_convnet": (3, 16, 16)}


@given(st.sampled_from([(3,), (2, 4), (2, 3, 3)]), st.integers(0, 9))
def test_a_context_counts_beside_four_average_examples(shape, size):
    x, scaling = 3 * inputs(10, shape=shape) + 2, ContextScaling(shape)

    def summed(own):
        moments = scaling.moments(own)
        return context_sums(moments.flatten(2)).view_as(moments)

    values = x[:size].reshape(size, shape[0], np.prod(shape[1:], dtype=int))
    mean = values.mean(2).sum(0) / (size + 4)
    std = ((values.square().mean(2).sum(0) + 4) / (size + 4) - mean**2).sqrt()
    expected = ((x[size].movedim(0, -1) - mean) * 1.1 / (std + 0.1)).movedim(-1, 0)
    assert_close(scaling.by_context(x[size:], x[:size])[0], expected)
    in_turn, _ = read_in_turn(lambda own: scaling(own, summed(own)), x, [len(x)])
    assert_close(in_turn[size], expected)


def test_context_norm_is_its_network_without_context():
    model, x = build("ContextNorm").eval(), inputs(5)
    model.scaling.fit_statistics(lambda: 3 * inputs(50) + 7)
    assert_close(model.predict(x), model.network(x))


@pytest.mark.parametrize("name", ["ICRM", "ICRM_Mix", "ICRM_Supervised"])
@pytest.mark.parametrize(("backbone", "shape"), SHAPES.items())
def test_extended_inputs_are_at_test_time_what_they_are_in_training(name, backbone, shape):
    model = trained(name, shape=shape, backbone=backbone, extended_inputs=True).eval()
    x, y = inputs(8, shape=shape) + 2, labels(8)
    in_training, stream = model.network(x[None], y[None])[0], model.stream(window=7)
    assert_close(stream.predict(x, y if model.uses_labels else None), in_training)
    (split := split_of(x, y)).env.ordered = True
    assert_close(all_logits(model, split, [0, 7])[1], in_training)
    if name != "ICRM_Supervised":
        assert_close(model.network.head.read_out(model.attend(x[7:], x[:7])[0]), in_training[7:])


@given(st.integers(0, 7))
def test_batch_norm_follows_the_prior_the_context_and_the_example(size):
    x, layer = 3 * inputs(8, shape=(2, 4, 4)) + 2, ContextBatchNorm(torch.nn.BatchNorm2d(2).eval())
    seen = x[: size + 1].transpose(0, 1).flatten(2)
    mean = seen.mean(2).sum(1) / (size + 17)
    variance = (seen.square().mean(2).sum(1) + 16) / (size + 17) - mean**2
    expected = (x[size] - mean[:, None, None]) / (variance[:, None, None] + layer.eps).sqrt()
    assert_close(read_in_turn(layer, x, [8])[0][size], expected)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050"])
def test_a_backbone_that_ignores_its_context_is_what_it_was(name):
    """The second has its activations inside its BatchNorm layers."""
    backbone, x = timm.create_model(name, num_classes=0), inputs(4, shape=(3, 32, 32))
    backbone(x + 1)
    expected = backbone.eval()(x)
    follow_context(backbone)
    assert not backbone(x).allclose(expected, atol=1e-3)
    for key, weight in backbone.named_parameters():
        if key.endswith("worth"):
            weight.data.fill_(3)
    assert_close(read_in_turn(backbone, x, [4])[0], expected, atol=1e-4, rtol=1e-3)


def test_what_cannot_follow_the_context_is_refused():
    with pytest.raises(UserError, match="BatchNorm layers, and this backbone has none"):
        build("ICRM", backbone="mlp", extended_inputs=True)
    with pytest.raises(UserError, match="sequences_per_pass"):
        icrm.default_hparams("ICRM", "CIFAR10C", preset="tuned", examples_per_pass=8)


@pytest.mark.slow
def test_a_model_of_pictures_that_follows_its_context_saves_and_exports(tmp_path):
    site = np.arange(96) // 24
    x = inputs(96, shape=(3, 16, 16)).numpy() + site[:, None, None, None].astype("f4")
    data = Domains.from_arrays(x, np.arange(96) % 2, site, test=3)
    model = icrm.fit("ICRM", data, backbone="colour_convnet", steps=3, context_sizes=[0, 8])
    expected = model.predict(x[-4:], x[-20:-4])
    assert not expected.allclose(model.predict(x[-4:]), atol=1e-3)
    model.save(tmp_path / "model.safetensors")
    assert icrm.load(tmp_path / "model.safetensors").predict(x[-4:], x[-20:-4]).equal(expected)
    if torch.__version__ >= "2.8":
        icrm.export(model, tmp_path / "model.pt2")
        graph = torch.export.load(tmp_path / "model.pt2").module()
        assert_close(graph(torch.tensor(x[-4:]), torch.tensor(x[-20:-4])), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ContextNorm", "ICRM"])
def test_by_default_a_shift_beyond_all_training_domains_is_undone(name):
    rng, site, y = np.random.default_rng(0), np.arange(1200) // 200, np.arange(1200) % 2
    x = (y + np.array([0, 1, 2, 3, 4, 6])[site])[:, None] + rng.normal(0, 0.2, (1200, 3))
    model = icrm.fit(name, Domains.from_arrays(x, y, site, test=5), steps=250)
    new = x[site == 5]
    for context, least, most in ((None, 0, 0.7), (new[100:], 0.9, 1), (new.repeat(40, 0), 0.9, 1)):
        right = model.predict(new[:100], context).argmax(1).numpy() == y[:100]
        assert least <= right.mean() <= most
