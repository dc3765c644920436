"""`env_augmentation` and `context_variety`."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from domainbed_icrm import Domains, UserError, registry
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.data.feed import DistinctFeed, Feed, shard
from domainbed_icrm.data.transforms import DomainShifts, Shift, amplitude
from domainbed_icrm.hooks import TransformEntry, hookimpl
from domainbed_icrm.train.training import Training
from tests.builders import experiment_of
from tests.helpers import TINY, train
from tests.plugins import plugged_in

SHAPES = [(2, 16, 16), (6, 20), (5,)]
RNG = np.random.default_rng(0)


def shift(shape, seed=0, strength=1.0, device="cpu"):
    along = (shape[0], *[1] * (len(shape) - 1))
    found = (torch.full(along, value, device=device) for value in (0.0, 1.0, 0.3))
    shifts = torch.linspace(-1, 1, 3, device=device).view(3, *[1] * len(shape)).expand(3, *shape)
    domains = DomainShifts(shifts[1], shifts)
    first = torch.zeros(1, dtype=torch.int64, device=device)
    return Shift(np.random.default_rng(seed), strength, *found, lambda: domains, first)


@pytest.mark.parametrize("name", registry.names("transform"))
def test_a_transform_is_one_draw_for_all_rows_and_none_at_strength_0(name):
    transform, taken = registry.find("transform", name).load(), 0
    for shape in SHAPES:
        x = torch.rand(4, *shape)
        try:
            together = transform(x, shift(shape))
        except UserError:
            continue
        taken += 1
        alone = torch.cat([transform(row[None], shift(shape)) for row in x])
        torch.testing.assert_close(together, alone)
        others = (transform(x, shift(shape, seed=seed)) for seed in range(1, 5))
        assert not all(torch.allclose(together, other, atol=1e-3) for other in others)
        torch.testing.assert_close(transform(x, shift(shape, strength=0)), x, atol=1e-5, rtol=0)
        assert transform(x.to("meta"), shift(shape, device="meta")).shape == x.shape
    assert taken


def training(data, name="ICRM", **hparams):
    return Training(experiment_of(data, name, TINY | hparams), torch.device("cpu"))


def copies_of(example, n=64):
    return Domains.from_arrays(
        np.repeat(example[None], n, 0),
        np.arange(n) % 2,
        np.arange(n) // 16,
        test=3,
        standardize=False,
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("name", "length"), [("ICRM", 4), ("ERM", 8)])
def test_each_sequence_is_a_new_environment_and_a_step_repeats(shape, name, length):
    data = copies_of(RNG.random(shape))
    first, second = (training(data, name, env_augmentation=1, context_length=3) for _ in range(2))
    x = first.feeds[0].batch(5).x
    sequences = x.flatten(1).unflatten(0, (-1, length))
    torch.testing.assert_close(sequences, sequences[:, :1].expand_as(sequences))
    assert len(sequences[:, 0].unique(dim=0)) == len(sequences) == 24 // length
    assert not torch.equal(second.feeds[0].batch(4).x, x)
    assert torch.equal(second.feeds[0].batch(5).x, x)
    assert first.is_augmented


def test_processes_share_out_the_batch_of_one():
    data, options = copies_of(RNG.random(5)), {"env_augmentation": 1, "context_variety": 1}
    whole, *parts = (training(data, "ERM", **options).feeds[0] for _ in range(3))
    for rank, feed in enumerate(parts):
        feed.deal = lambda draws, rank=rank: shard(draws, 1, rank, 2)
        torch.testing.assert_close(feed.batch(0).x, whole.batch(0).x[rank::2])


def test_a_sensor_turns_in_its_own_units(tmp_path):
    x = RNG.normal(size=(40, 3, 20)) * [[1], [5], [0.1]] + [[0], [0], [9.8]]
    x *= 10 / np.linalg.norm(x, axis=1, keepdims=True)
    np.savez(tmp_path / "s.npz", x=x, label=np.arange(40) % 2, domain=np.arange(40) // 20)
    data = Domains.from_name("ArrayDomains", tmp_path, test=0)
    job = training(data, env_augmentation=1, env_transforms="rotation")
    [scaling] = job.data.dataset.readers
    raw = job.feeds[0].batch(0).x.numpy() * np.c_[scaling.std] + np.c_[scaling.mean]
    np.testing.assert_allclose(np.linalg.norm(raw, axis=1), 10, rtol=1e-4)
    assert np.abs(raw[:, None] - x[None]).max((2, 3)).min() > 0.1


def test_amplitude_scales_the_swings_and_keeps_gravity():
    x = torch.randn(4, 3, 20) + torch.tensor([[0], [0], [9.8]])
    new = amplitude(x, shift((3, 20), strength=1))
    torch.testing.assert_close(new.mean(-1), x.mean(-1))
    assert 0.05 < (new.std(-1) / x.std(-1)).log().abs().max() <= 0.5


def test_a_tables_categories_stay_as_they_are():
    frame = pd.DataFrame(
        {"dose": RNG.random(40), "kind": list("aabb") * 10, "site": 0, "y": [0, 1] * 20}
    )
    data = Domains.from_frame(frame, "y", "site")
    plain, new = (training(data, env_augmentation=k).feeds[0].batch(0).x for k in (0, 1))
    assert (plain == new).all(0).tolist() == [False, True, True]


def test_a_plugin_adds_a_transform_and_a_wrong_one_is_refused(tmp_path):
    class Plugin:
        @hookimpl
        def domainbed_transforms(self):
            return [TransformEntry("negate", lambda x, shift: -x * shift.strength)]

    with plugged_in(Plugin()):
        job = training(copies_of(np.ones(2)), env_augmentation=3, env_transforms="negate")
        assert job.feeds[0].batch(0).x.unique().tolist() == [-3]
    train(tmp_path, env_augmentation=1, env_transforms="afine").refused("'affine'")
    train(tmp_path, env_augmentation=1, env_transforms="gain+warp").refused("warp", "for images")
    assert "env_augmentation is 0" in train(tmp_path, env_transforms="gain").ok().err


def splits_of(sizes):
    return [
        Split.whole(ArrayEnvironment("e", "train", np.zeros((n, 1)), np.arange(n) % 4))
        for n in sizes
    ]


def test_variety_shifts_half_of_its_share_and_mixes_the_other():
    feed = Feed(splits_of([400] * 5), 0, 40, 1, variety=0.5)
    draws = [feed.draw(step)[0] for step in range(1000)]
    mixed = [d for d in draws if len(set(d.splits)) > 1]
    shifted = [d for d in draws if np.bincount(d.rows % 4, minlength=4).min() == 0]
    assert (len(mixed), len(shifted)) == pytest.approx((250, 240), abs=40)
    assert np.mean([np.bincount(d.splits).max() / 40 for d in mixed]) == pytest.approx(
        0.5, abs=0.03
    )
    assert all(len(set(d.shifts)) == 2 for d in mixed)


@pytest.mark.parametrize(("balanced", "share"), [(False, 0.1), (True, 0.5)])
def test_variety_leaves_each_class_as_common_as_it_was(balanced, share):
    labels = (np.arange(400) < 40).astype(int)
    split = Split.whole(ArrayEnvironment("a", "train", np.zeros((400, 1), np.float32), labels))
    feed = Feed([split], 0, 40, class_balanced=balanced, variety=1)
    shares = [labels[feed.draw(step)[0].rows].mean() for step in range(1000)]
    assert np.mean(shares) == pytest.approx(share, abs=0.04)
    assert np.std(shares) > 0.2


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(0, 99))
def test_labelled_context_never_holds_an_example_twice(sizes, step):
    for draw in DistinctFeed(splits_of(sizes), 0, 8, variety=1).draw(step):
        assert len(set(zip(draw.splits, draw.rows, strict=True))) == len(draw)
        assert (draw.rows < np.array(sizes)[draw.splits]).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_tuned_suits_the_shape_of_arrays(shape):
    x = RNG.random((128, *shape), np.float32)
    data = Domains.from_arrays(x, np.arange(128) % 2, np.arange(128) // 32, test=3)
    job = Training(experiment_of(data, "ICRM", {"preset": "tuned"}), torch.device("cpu"))
    assert job.hparams["backbone"] == "tuned_" + {3: "convnet", 2: "conv1d", 1: "mlp"}[len(shape)]
    assert job.hparams["env_transforms"] == ("domains" if len(shape) == 1 else "auto")
    assert np.isfinite(job.step(0)["loss"])


def test_new_domains_move_only_as_the_training_domains_do_and_not_as_their_class_shares():
    site = np.arange(900) // 300
    y = RNG.random(900) < np.array([0.1, 0.9, 0.5])[site]
    x = np.c_[5 * site, y] + RNG.normal(0, 0.01, (900, 2))
    data = Domains.from_arrays(x, y, site, test=2, standardize=False, drop_copies=False)
    feed = training(data, preset="tuned", context_variety=0, batch_size=40).feeds[0]
    groups = [group for step in range(100) for group in feed.batch(step).minibatches()]
    places = np.array([float(x[:, 0].mean()) for x, _ in groups])
    assert (abs(places - 2.5) < 1).mean() > 0.1
    assert places.min() < -3 < 8 < places.max()
    assert all(((x[:, 1] > 0.5) == y).all() for x, y in groups)
