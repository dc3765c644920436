"""Training draws, splits and loading."""

import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.data.feed import DistinctFeed, Feed, PooledFeed, shard
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.runtime.devices import scaled_rates
from domainbed_icrm.train.trainers import rate_factor
from domainbed_icrm.train.training import Training
from tests.builders import same
from tests.helpers import tiny

SIZES = st.lists(st.integers(1, 30), min_size=1, max_size=6)


def numbered(sizes):
    """Each example's input and label both say which it is."""
    ids = [100 * env + np.arange(size) for env, size in enumerate(sizes)]
    return [Split.whole(ArrayEnvironment("e", "train", rows[:, None], rows)) for rows in ids]


@given(SIZES, st.integers(1, 20), st.integers(0, 7), st.sampled_from([Feed, DistinctFeed]))
def test_a_minibatch_is_of_one_environment_and_repeats_only_if_it_must(sizes, batch, envs, feed):
    draws = feed(numbered(sizes), 0, batch, envs).draw(5)
    chosen = [draw.splits[0] for draw in draws]
    assert chosen == sorted(set(chosen))
    assert len(chosen) == min(envs or len(sizes), len(sizes))
    for draw, env in zip(draws, chosen, strict=True):
        assert set(draw.splits) == {env}
        assert len(set(draw.rows)) == min(batch, sizes[env])
        assert len(draw) == (batch if feed is Feed else len(set(draw.rows)))


class Negated(ArrayEnvironment):
    def load(self, indices, seeds=None):
        return -super().load(indices, seeds)


@given(SIZES, st.integers(0, 99), st.sampled_from(["none", "conversion", "class"]))
def test_a_pooled_minibatch_is_its_examples_loaded_one_by_one(sizes, step, odd_one_out):
    splits = [Split(split.env, "in", split.indices[::-1]) for split in numbered(sizes)]
    if odd_one_out == "conversion":
        splits[-1].env.convert = lambda x: 2.0 * x
    if odd_one_out == "class":
        splits[-1].env.__class__ = Negated
    feed = PooledFeed(splits, 0, 9)
    for draw, (x, y) in zip(feed.draw(step), feed.batch(step).minibatches(), strict=True):
        picks = zip((splits[number] for number in draw.splits), draw.rows, strict=True)
        inputs, labels = zip(*(split.env[split.indices[row]] for split, row in picks), strict=True)
        assert torch.equal(x, torch.stack(inputs))
        ids = 100 * draw.splits + np.array(sizes)[draw.splits] - 1 - draw.rows
        assert y.tolist() == list(labels) == ids.tolist()
        assert odd_one_out != "none" or x[:, 0].tolist() == ids.tolist()


def test_pooling_weighs_examples_and_class_balance_weighs_classes():
    (draw,) = PooledFeed(numbered([10, 90]), 0, 5000, 1).draw(0)
    assert abs(draw.splits.mean() - 0.9) < 0.02
    skewed = Split.whole(ArrayEnvironment("e", "train", np.zeros(100), np.arange(100) < 10))
    (draw,) = Feed([skewed], 0, 5000, class_balanced=True).draw(0)
    assert abs(skewed.labels[draw.rows].mean() - 0.5) < 0.03


@given(st.integers(3, 30), st.integers(1, 7), st.integers(1, 3))
def test_shards_share_out_a_step_exactly(batch, unit, n_ranks):
    draws = Feed(numbered([40, 40, 40]), 0, batch).draw(0)
    shares = [part for rank in range(n_ranks) for part in shard(draws, unit, rank, n_ranks)]

    def sequences(parts):
        ids = [(100 * part.splits + part.rows).tolist() for part in parts]
        return sorted(
            row[start : start + unit] for row in ids for start in range(0, len(row), unit)
        )

    assert sequences(shares) == sequences(draws)


def test_only_the_sampled_environments_load_and_no_process_starts(monkeypatch):
    args = JobArgs(dataset="GaussianShift", algorithm="ICRM", hparams=tiny(envs_per_step=3))
    training, loaded = Training(args.experiment(), torch.device("cpu"), workers=2), []
    children = multiprocessing.active_children()
    for env in training.data.environments:
        table = training.loader.resident.table(env)
        assert table.kind  # It reads the first row, once.
        vars(table)["read"] = lambda i, env=env: loaded.append(env) or env.rows[i]
    training.step(training.n_steps - 1)  # Any other would also load the steps after it.
    assert len(set(loaded)) == len(loaded) == 3
    assert multiprocessing.active_children() == children


@pytest.mark.parametrize("name", ["ICRM_Mix", "VREx_MAP"])
def test_loading_several_steps_at_once_changes_no_batch(name, monkeypatch):
    args = JobArgs(dataset="GaussianShift", algorithm=name, hparams=tiny(), steps=50)
    training, steps = Training(args.experiment(), torch.device("cpu")), [*range(40), 7, 7, 49]

    def batches():
        return [[feed.batch(step).minibatches() for feed in training.feeds] for step in steps]

    together = batches()
    monkeypatch.setattr("domainbed_icrm.data.feed.BYTES_AT_ONCE", 0)
    assert same(together, batches())
    assert not same(*together[:2])


def test_rotated_digits_never_trains_on_a_held_out_or_test_digit():
    args = JobArgs(dataset="RotatedDigits", algorithm="ERM", hparams=tiny())
    data = Training(args.experiment(), torch.device("cpu")).data
    held_out = {i for split in data.parts("train", "out") for i in split.indices}
    assert held_out.isdisjoint(i for split in data.parts("train", "in") for i in split.indices)
    upright = [data.environments[data.indices(role)[0]].rows for role in ("train", "val", "test")]
    assert len({image.tobytes() for rows in upright for image in rows}) == 5000


@pytest.mark.release
def test_rare_group_rotated_mnist_has_the_papers_sizes(real_data):
    dataset = icrm.get_dataset_class("RareGroupRotatedMNIST")(real_data, [], {})
    sizes = [len(env) for env in dataset]
    assert sizes[:14] == [7560] * 3 + [2160] * 3 + [648] * 3 + [324] * 3 + [108] * 2
    assert sizes[14:] == [6000] * 14 + [10000] * 14
    upright, turned = (dataset[i].load(np.arange(5)) for i in (28, 37))
    assert torch.equal(upright.rot90(1, (2, 3)), turned)


def test_a_schedule_scales_any_optimizer_for_one_step_only():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    with scaled_rates(0.25):
        optimizer = torch.optim.SGD([weight], lr=1)
        optimizer.step()
    optimizer.step()
    assert weight.item() == -1.25
    factors = [rate_factor("one_cycle", step, 100) for step in range(100)]
    assert factors[0] < 0.05 > factors[-1] > 0
    assert 0.99 < max(factors) <= 1
