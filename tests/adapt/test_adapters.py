"""Each test-time method on cases that can be worked out by hand, and its traps."""

import math
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import UserError, notices
from domainbed_icrm.adapt.sar import SAR
from domainbed_icrm.adapt.views import view
from domainbed_icrm.runtime import state
from tests import builders
from tests.builders import inputs, same, trained
from tests.helpers import cli, records, sampled
from tests.pictures import train_on, write_pictures
from tests.plugins import registered
from tests.report.sweeps import text

each_adapter = pytest.mark.parametrize("name", registered("adapter"))
LEFT, RIGHT = [1.0, -1.0], [-1.0, 1.0]


@pytest.fixture(autouse=True)
def _say_everything_again():
    notices.forget()


def scaled(by=1.0):
    """Logits of `by` times (1, -1) or (-1, 1). Its scales and shifts are all that it learns."""
    layer = nn.LayerNorm(2, eps=0).double()
    nn.init.constant_(layer.weight, by)
    return layer


def moved(adapted, network="network"):
    scale, shift = getattr(adapted.adapter, network).parameters()
    return [*scale.tolist(), *shift.tolist()]


def identity_head():
    head = nn.Linear(2, 2).double()
    head.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    return head


def sure(gap):
    return 1 / (1 + math.exp(-gap))


def two_class_entropy(gap):
    return -sure(gap) * math.log(sure(gap)) - sure(-gap) * math.log(sure(-gap))


def slope(gap):
    """Of the entropy, in the gap between the two logits."""
    return -gap * sure(gap) * sure(-gap)


def widened(by, amount):
    """The weights after a step that widens the gap of the row LEFT through all four."""
    return pytest.approx([by + amount, by + amount, amount, -amount])


@pytest.mark.parametrize("layer", [scaled(), nn.GroupNorm(1, 2, eps=1e-12).double()])
def test_tent_descends_the_entropy_and_reports_the_logits_from_before(layer):
    adapted = icrm.adapt(layer, "TENT", tent_steps=1, tent_lr=0.5)
    assert adapted.step([LEFT]).tolist() == [pytest.approx(LEFT)]
    assert moved(adapted) == widened(1, -0.5 * slope(2))


def test_eata_weights_confident_rows_and_drops_those_like_earlier_ones(printed):
    adapted = icrm.adapt(scaled(2), "EATA", eata_optimizer="sgd", eata_lr=1, eata_fisher_weight=0)
    adapted.observe([LEFT])
    amount = -math.exp(0.4 * math.log(2) - two_class_entropy(4)) * slope(4)
    assert moved(adapted) == widened(2, amount)
    adapted.observe([LEFT])
    assert moved(adapted) == widened(2, amount)
    adapted.observe([RIGHT])
    assert adapted.outcomes == {"batches": 3, "idle": 1}
    assert adapted.adapter.running_mean[1].item() == pytest.approx(0.9 * sure(-4) + 0.1 * sure(4))
    assert printed.readouterr().err == ""


def test_eatas_penalty_is_the_squared_gradient_on_the_training_inputs(printed):
    def second_step(**more):
        adapted = icrm.adapt(
            scaled(2), "EATA", eata_optimizer="sgd", eata_lr=1, eata_similarity=2, **more
        )
        return moved(adapted.observe([LEFT]))[2], moved(adapted.observe([LEFT]))[2]

    drift, free = second_step(eata_fisher_weight=0)
    held = second_step(eata_fisher_weight=100, source=[LEFT] * 6)[1]
    assert free - held == pytest.approx(100 * sure(-4) ** 2 * 2 * drift)
    assert printed.readouterr().err == ""
    assert second_step()[1] == free
    assert "without its Fisher penalty" in printed.readouterr().err


def test_sar_steps_with_the_gradient_at_the_sharpest_neighbour():
    adapted = icrm.adapt(scaled(2), "SAR", sar_lr=1, sar_reset_below=0).observe([LEFT])
    # The four equal slopes each move by 0.05 / 2, against the gap.
    assert moved(adapted) == widened(2, -slope(4 - 4 * 0.025))
    assert adapted.adapter.running_loss == pytest.approx(two_class_entropy(3.9))


@pytest.mark.parametrize(
    ("name", "scale", "words"),
    [
        ("SAR", 2, "reset itself in 1 of 1"),
        ("SAR", 0.1, "kept no example"),
        ("EATA", 0.1, "kept no example"),
    ],
)
def test_an_adapter_that_changes_nothing_says_so(name, scale, words, printed):
    assert moved(icrm.adapt(scaled(scale), name).observe([LEFT, RIGHT])) == [scale, scale, 0, 0]
    assert f"warning: {name} {words}" in printed.readouterr().err


def test_sar_leaves_the_top_of_a_network_alone():
    model = nn.ModuleDict({n: nn.Sequential(nn.LayerNorm(2)) for n in ("layer3", "layer4")})
    model.update(
        {
            "blocks": nn.ModuleList(nn.Sequential(nn.LayerNorm(2)) for _ in range(12)),
            "norm": nn.LayerNorm(2),
        }
    )
    assert len(SAR.moving(model)) == 2 * (1 + 9)


def test_cottas_student_follows_the_teachers_mean_over_views():
    settings = {"cotta_optimizer": "sgd", "cotta_lr": 1, "cotta_restore": 0, "cotta_momentum": 0.9}
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), scaled())
    x = torch.tensor([LEFT], dtype=torch.float64)[..., None, None].expand(1, 2, 8, 8)
    adapted = icrm.adapt(model, "CoTTA", cotta_views=2, **settings)
    signs = iter([1, -1])
    adapted.adapter.view = lambda x: next(signs) * x
    assert adapted.step(x).tolist() == [[0, 0]]  # Its confidence of 0.88 is under 0.92.
    assert moved(adapted) == widened(1, 0.5 - sure(2))
    assert moved(adapted, "teacher") == widened(1, 0.1 * (0.5 - sure(2)))
    assert icrm.adapt(model, "CoTTA", cotta_confidence=0.8).step(x).tolist() == [LEFT]


def test_cotta_restores_the_share_of_weights_that_it_is_told_to():
    model = nn.Sequential(nn.Flatten(), nn.Linear(400, 50))
    adapted = icrm.adapt(model, "CoTTA", cotta_restore=0.25, cotta_views=2).observe(inputs(8))
    unmoved = next(adapted.adapter.network.parameters()) == model[1].weight
    assert unmoved.float().mean() == pytest.approx(0.25, abs=0.01)


def test_roid_trains_on_the_diverse_row_drifts_back_and_scales_by_the_prior(printed):
    adapted = icrm.adapt(scaled(), "ROID", roid_optimizer="sgd", roid_lr=1)
    adapted.adapter.running_mean = torch.tensor([0.1, 0.9], dtype=torch.float64)
    logits = adapted.step([LEFT, RIGHT, RIGHT])
    # Only LEFT is kept. Its loss is -(2p - 1) gap, and all rows are as certain: a weight of 1.
    p = sure(2)
    amount = 0.99 * (2 * p - 1 + 4 * p * (1 - p)) / 3
    assert moved(adapted) == pytest.approx([1 + amount, 1 + amount, amount, -amount], rel=1e-3)
    shares = np.array([2 - p, 1 + p]) / 3
    smoothing = 0.5 / shares[1]
    assert logits[0].tolist() == pytest.approx((shares + smoothing) / (1 + 2 * smoothing) * LEFT)
    assert "ROID runs without its augmentation" in printed.readouterr().err


@pytest.mark.parametrize(
    ("supports", "template"), [(1, [0.8, 0.6]), (2, [1.8, 0.6]), (None, [2.6, 1.2])]
)
def test_t3a_averages_the_most_certain_supports(supports, template):
    # For class 0, the gaps are 2, then 1 for the head's own row, then 0.1.
    adapted = icrm.adapt(identity_head(), "T3A", t3a_supports=supports).observe(
        [[8, 6], [0.4, 0.3]]
    )
    assert adapted.predict([[1, 2]]).tolist() == [
        pytest.approx([np.dot(template, [1, 2]) / math.hypot(*template), 2])
    ]


def test_lame_links_each_row_to_its_nearest_in_both_directions():
    x = np.array([[3.0, 0.0], [2.0, 0.5], [0.0, 0.5]])
    affinity, prior = np.array([[0, 1, 0], [1, 0, 0.5], [0, 0.5, 0]]), np.exp(x)
    expected = prior / prior.sum(1, keepdims=True)
    for _ in range(200):
        expected = prior * np.exp(affinity @ expected)
        expected /= expected.sum(1, keepdims=True)
    found = icrm.adapt(identity_head(), "LAME", lame_neighbours=1).step(x)
    assert found.exp().numpy() == pytest.approx(expected, abs=1e-4)


def test_lame_reaches_the_fixed_point_of_its_update():
    x = np.array([[3.0, 0.0], [0.0, 0.5]])
    # Two unit features are a root of 2 apart, and that is sigma.
    affinity, prior = np.exp(-0.5 * (1 - np.eye(2))), np.exp(x)
    expected = prior / prior.sum(1, keepdims=True)
    for _ in range(200):
        expected = prior * np.exp(affinity @ expected)
        expected /= expected.sum(1, keepdims=True)
    adapted = icrm.adapt(identity_head(), "LAME", lame_affinity="rbf")
    assert adapted.step(x).exp().numpy() == pytest.approx(expected, abs=1e-6)
    assert adapted.predict(x[1:], context=x[:1]).exp().numpy() == pytest.approx(
        expected[1:], abs=1e-6
    )


@each_adapter
@pytest.mark.parametrize("rows", [[0], [0, 0, 0], [0, 1]])
def test_a_single_row_or_identical_rows_never_give_nan(name, rows):
    adapted, x = builders.adapted(trained("ERM").network, name), inputs(2)
    for _ in range(3):
        assert adapted.step(x[rows]).isfinite().all()
    assert adapted.predict(inputs(3)).isfinite().all()
    assert all(weight.isfinite().all() for weight in adapted.adapter.network.parameters())


@each_adapter
def test_a_stream_draws_no_global_random_number_and_leaves_what_observing_would(name):
    network, x, before = trained("ERM").network, inputs(6), state.random_state()
    stepped, observed = (builders.adapted(network, name) for _ in range(2))
    observed.observe(x)
    stepped.step(x)
    assert_close(stepped.predict(inputs(3, 1)), observed.predict(inputs(3, 1)))
    assert same(state.random_state(), before)


@pytest.mark.parametrize(
    ("name", "model", "words"),
    [
        ("T3A", nn.LayerNorm(2), "ends in a linear layer"),
        ("LAME", nn.Sequential(nn.Linear(2, 2), nn.Tanh()), "output of a linear layer"),
        ("SAR", nn.Linear(2, 2), "LayerNorm"),
        ("EATA", nn.BatchNorm1d(2, track_running_stats=False), "track their statistics"),
    ],
)
def test_a_model_that_lacks_what_an_adapter_needs_is_refused(name, model, words):
    with pytest.raises(UserError, match=words):
        icrm.adapt(model, name).observe([LEFT, RIGHT])


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_view_keeps_the_range_and_treats_all_rows_alike(channels):
    x = inputs(1, shape=(channels, 12, 16)).expand(2, -1, -1, -1)
    found = view(x, np.random.default_rng(0), "reflect", blur_and_noise=False)
    assert found.shape == x.shape
    assert_close(found[0], found[1])
    assert x.min() - 1e-5 <= found.min() < found.max() <= x.max() + 1e-5
    assert (found - x).abs().mean() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("base", sampled(["ERM", "VREx_MAP", "ICRM"], 3))
def test_every_adapter_applies_to_any_checkpoint_and_idle_ones_are_reported(base, host, tmp_path):
    write_pictures(tmp_path / "data", domains="abc")
    train_on(tmp_path / "data", tmp_path / "job", base).ok()
    flags = ("evaluate", "--input_dir", tmp_path / "job", "--algorithms", *registered("adapter"))
    flags += ("--hparams", '{"sar_margin": 0, "cotta_views": 2, "adapter_search": false}')
    assert "warning: SAR kept no example in" in cli(*flags).ok().err
    cli(*flags, "--scenario", "continual").ok()
    (own,) = icrm.load(tmp_path / "job").record["icrm"]["metrics"]["nll"].values()
    scored = records(tmp_path / "job", "evaluations.jsonl")
    assert len(scored) == 2 * len(registered("adapter"))
    for record in scored:
        (nll,) = record["icrm"]["metrics"]["nll"].values()
        assert nll[0] == pytest.approx(own[0], rel=1e-4)
        needs_labels = record["args"]["algorithm"] == "FineTune"
        assert (nll[1] == pytest.approx(own[0], rel=1e-4)) == needs_labels
    assert re.search(r"SAR.*: kept no example in \d+ of", text(tmp_path / "job"))
