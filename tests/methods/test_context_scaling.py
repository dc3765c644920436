"""ContextNorm, and ICRM's extended inputs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.networks.context_scaling import ContextScaling
from tests.builders import all_logits, build, inputs, labels, split_of, trained

VECTOR = (5,)
EXTENDED = {"backbone": "tuned_mlp", "extended_inputs": True}


@given(st.sampled_from([(3,), (2, 4), (2, 3, 3)]), st.integers(0, 9))
def test_a_context_counts_beside_four_average_examples(shape, size):
    x, scaling = 3 * inputs(10, shape=shape) + 2, ContextScaling(shape)
    values = x[:size].reshape(size, shape[0], np.prod(shape[1:], dtype=int))
    mean = values.mean(2).sum(0) / (size + 4)
    std = ((values.square().mean(2).sum(0) + 4) / (size + 4) - mean**2).sqrt()
    expected = ((x[size].movedim(0, -1) - mean) * 1.1 / (std + 0.1)).movedim(-1, 0)
    assert_close(scaling.by_context(x[size:], x[:size])[0], expected)
    assert_close(scaling.by_earlier(x)[size], expected)


def test_context_norm_is_its_network_without_context():
    model, x = build("ContextNorm").eval(), inputs(5)
    model.scaling.fit_statistics(lambda: 3 * inputs(50) + 7)
    assert_close(model.predict(x), model.network(x))


@pytest.mark.parametrize("name", ["ICRM", "ICRM_Mix", "ICRM_Supervised"])
def test_extended_inputs_are_at_test_time_what_they_are_in_training(name):
    model = trained(name, shape=VECTOR, **EXTENDED).eval()
    x, y = inputs(8, shape=VECTOR) + 2, labels(8)
    in_training, stream = model.network(x[None], y[None])[0], model.stream(window=7)
    assert_close(stream.predict(x, y if model.uses_labels else None), in_training)
    (split := split_of(x, y)).env.ordered = True
    assert_close(all_logits(model, split, [0, 7])[1], in_training)
    if name != "ICRM_Supervised":
        assert_close(model.network.head.read_out(model.attend(x[7:], x[:7])[0]), in_training[7:])


def test_images_cannot_be_extended():
    with pytest.raises(UserError, match="extended_inputs is for vectors"):
        build("ICRM", extended_inputs=True)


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
