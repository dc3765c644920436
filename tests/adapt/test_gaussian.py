"""ICRM_Gaussian on data that is drawn from its own model, and through every door."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.adapt.gaussians import Gaussians
from domainbed_icrm.adapt.icrm_gaussian import ICRM_Gaussian, outweighs_its_risk
from tests.builders import same
from tests.helpers import cli, records

NAME = "ICRM_Gaussian"
MEANS = np.array([[0, 0], [5, 0], [0, 5]])


def sites(n_sites=26, rows=120, shift=2.5):
    rng = np.random.default_rng(0)
    site, y = np.arange(n_sites * rows) // rows, rng.integers(3, size=n_sites * rows)
    moves = rng.normal(0, shift, (n_sites, 2))
    return (MEANS[y] + moves[site] + rng.normal(size=(len(y), 2))).astype("f4"), y, site


X, Y, SITE = sites()
TESTS = list(range(20, 26))
NEW = X[SITE == 20]


@pytest.fixture(scope="module")
def data():
    return Domains.from_arrays(X, Y, SITE, test=TESTS)


@pytest.fixture(scope="module")
def erm(data):
    return icrm.fit("ERM", data, steps=150)


@pytest.fixture
def adaptation(erm, data):
    return icrm.adapt(erm, NAME, source=data)


def nearest_mean(n_outputs=3):
    model = nn.Linear(2, n_outputs).requires_grad_(False)
    model.weight.zero_()[:3] = torch.tensor(MEANS) / 7
    model.bias.fill_(-3)[:3] = -torch.tensor(MEANS).square().sum(1) / 14
    return model


def means(model, data, metric="accuracy", **more):
    scores = icrm.evaluate(model, data, [0, 100], metrics=metric, **more)
    return scores[scores.metric == metric].groupby("context").value.mean().tolist()


def test_it_finds_how_far_the_classes_move_together_and_alone():
    rng = np.random.default_rng(0)
    site, y = np.arange(60_000) // 200, rng.integers(3, size=60_000)
    together, alone = rng.normal(0, 2, (300, 2)), rng.normal(0, 1, (300, 3, 2))
    z = 3 * (MEANS[y] + together[site] + alone[site, y] + rng.normal(size=(len(y), 2)))
    found = Gaussians.fit(*map(torch.tensor, (z, y, site)))
    assert found.shared.tolist() == pytest.approx([4, 4], rel=0.2)
    assert found.own.tolist() == pytest.approx([1, 1], rel=0.2)
    assert float(found.means[0].dist(found.means[1])) == pytest.approx(5, rel=0.05)


def test_context_takes_it_near_the_accuracy_of_a_known_shift(adaptation, erm, data):
    base, adapted = means(adaptation, data)
    assert base == means(erm, data)[0] < 85
    assert adapted > 95
    before, after = means(adaptation, data, "nll")
    assert after < before


@pytest.mark.parametrize("scenario", ["skewed", "label_shift"])
def test_a_skewed_context_is_not_taken_for_a_shift(scenario):
    data = Domains.from_arrays(*sites(shift=0.7), test=TESTS)
    adaptation = icrm.adapt(nearest_mean(), NAME, source=data, gaussian_trust=0.6)
    base, adapted = means(adaptation, data, scenario=scenario)
    assert adapted > base - 1


def test_without_context_or_trust_it_is_exactly_its_base(adaptation, erm, data):
    expected = erm.predict(NEW)
    assert adaptation.predict(NEW).equal(expected)
    assert adaptation.observe(NEW).predict(NEW, context=NEW[:0]).equal(expected)
    assert not adaptation.predict(NEW).allclose(expected)
    assert adaptation.reset().predict(NEW).equal(expected)
    assert icrm.adapt(erm, NAME, source=data, gaussian_trust=0).predict(NEW, NEW).equal(expected)


@settings(max_examples=8)
@given(st.lists(st.integers(10, 119), min_size=1, max_size=40), st.integers(0, 9))
def test_the_order_of_a_context_its_repeats_and_the_other_queries_change_nothing(
    erm, data, rows, i
):
    adaptation = icrm.adapt(erm, NAME, source=data, gaussian_trust=0.6)
    expected = adaptation.predict(NEW[:10], NEW[sorted(set(rows))])[i]
    assert_close(adaptation.predict(NEW[i : i + 1], NEW[rows])[0], expected, atol=2e-3, rtol=1e-3)


def test_no_outlier_costs_much_more_than_it_costs_the_base(adaptation, erm):
    far = 1000 * NEW[:20]
    found, base = adaptation.predict(far, NEW), erm.predict(far).log_softmax(1)
    assert found.exp().sum(1).tolist() == pytest.approx([1] * 20, abs=1e-3)
    assert (found > base - 2).all()


@pytest.mark.parametrize("scenario", ["iid", "natural"])
def test_batched_contexts_give_what_one_at_a_time_gives(adaptation, erm, data, scenario):
    class OneByOne(ICRM_Gaussian, isolates=True):
        pass

    small = Domains.from_arrays(X[-140:-100], Y[-140:-100], SITE[-140:-100])
    batched, plain = (
        icrm.evaluate(model, small, [0, 3, 10], scenario, "nll").value.tolist()
        for model in (adaptation, icrm.adapt(erm, OneByOne, source=data))
    )
    assert batched == pytest.approx(plain, rel=1e-3)


def test_no_test_row_reaches_what_it_learns(adaptation, erm):
    is_test = SITE >= 20
    other = Domains.from_arrays(X + 9 * is_test[:, None], np.where(is_test, 0, Y), SITE, test=TESTS)
    again = icrm.adapt(erm, NAME, source=other)
    assert same(again.source.learnt, adaptation.source.learnt)
    assert again.search == adaptation.search


def test_it_does_not_adapt_where_that_harms_the_validation_domains():
    """The classes are a disc and a ring around it, which no move of Gaussians describes."""
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=(2400, 2)), np.arange(2400) // 200
    data = Domains.from_arrays(x, np.square(x).sum(1) > 1.4, site, test=11, val=[8, 9, 10])

    class Radius(nn.Module):
        def forward(self, x):
            return (x.square().sum(1) - 1.4) / 10

    adaptation = icrm.adapt(Radius(), NAME, source=data)
    assert adaptation.search["chosen"] == {"gaussian_trust": 0}
    assert means(adaptation, data) == [100, 100]
    assert icrm.evaluate(adaptation, data).attrs["search"] == adaptation.search
    assert means(icrm.adapt(Radius(), NAME, source=data, gaussian_trust=1), data)[1] < 100


@pytest.mark.parametrize(
    ("usual", "worst", "adapts"), [(2, -8, False), (5, -8, True), (0, -1, True)]
)
def test_the_search_sees_the_worst_domains(usual, worst, adapts):
    """In the first case the mean gain is 0, which alone would keep the usual trust."""
    gains = torch.tensor([usual] * 8 + [worst] * 2) / 100
    assert outweighs_its_risk(gains, torch.arange(10)) == adapts


def test_too_few_domains_and_no_source_are_named(erm):
    def first(count):
        return Domains.from_arrays(*(a[count >= SITE] for a in (X, Y, SITE)), test=count)

    with pytest.raises(UserError, match="at least 2 training domains, and there is 1"):
        icrm.adapt(erm, NAME, source=first(1))
    with pytest.raises(UserError, match="at least 2 training domains"):
        icrm.fit(NAME, first(1))
    with pytest.warns(icrm.Caveat, match="With 2 training domains"):
        assert icrm.adapt(erm, NAME, source=first(2)).search is None
    for source in (None, X):
        with pytest.raises(UserError, match="source=data"):
            icrm.adapt(erm, NAME, source=source)


def test_rows_that_it_has_learnt_from_are_no_test_data(data):
    adaptation = icrm.adapt(nearest_mean(), NAME, source=Domains.from_arrays(X, Y, SITE))
    with pytest.raises(UserError, match="trained or chosen on"):
        icrm.evaluate(adaptation, data)


def test_a_class_that_the_source_lacks_keeps_its_probability(data):
    model = nearest_mean(4)
    found = icrm.adapt(model, NAME, source=data).predict(NEW[:9], NEW[9:])
    assert_close(found[:, 3], model(torch.tensor(NEW[:9])).log_softmax(1)[:, 3])


def test_trees_on_a_table_with_categories_can_be_its_base(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": np.resize(["u", "v"], len(X))})
    names = np.array(["low", "right", "up"])[Y]
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    trees = make_pipeline(encoder, ExtraTreesClassifier(20, min_samples_leaf=9, random_state=0))
    trees.fit(frame[SITE < 20], names[SITE < 20])
    data = Domains.from_frame(frame.assign(y=names, site=SITE), "y", "site", test=TESTS)
    adaptation, new = icrm.adapt(trees, NAME, source=data), frame[SITE == 20]
    base, adapted = means(adaptation, data)
    assert base == means(trees, data)[0] < adapted - 10
    stream = adaptation.stream()
    last = [stream.predict(row) for row in new[:6].to_dict("records")][-1]
    assert_close(last, adaptation.predict(new[5:6], new[:5])[0], atol=1e-3, rtol=1e-3)
    adaptation.save(path := tmp_path / "a.safetensors")
    assert icrm.load(path, model=trees).predict(new, new).equal(adaptation.predict(new, new))
    with pytest.raises(UserError, match="not the one"):
        icrm.load(path, model=LogisticRegression().fit(X, Y))


def test_a_saved_adaptation_has_its_model_and_all_that_it_has_observed(adaptation, data, tmp_path):
    icrm.save(adaptation.observe(NEW[:50]), path := tmp_path / "a.safetensors")
    loaded = icrm.load(path)
    assert loaded.search == adaptation.search
    for step in (lambda a: a, lambda a: a.observe(NEW[50:]), lambda a: a.reset()):
        assert step(loaded).predict(NEW).equal(step(adaptation).predict(NEW))
    assert means(loaded, data) == means(adaptation, data)
    loaded.model.save(path)
    assert icrm.load(path).predict(NEW).equal(adaptation.model.predict(NEW))


def test_a_module_of_ones_own_is_asked_for_and_checked(data, tmp_path):
    adaptation = icrm.adapt(nearest_mean(), NAME, source=data)
    adaptation.save(path := tmp_path / "a.safetensors")
    loaded = icrm.load(path, model=nearest_mean())
    assert loaded.predict(NEW, NEW).equal(adaptation.predict(NEW, NEW))
    assert_close(loaded.stream().predict(NEW[:6])[-1], adaptation.predict(NEW[5:6], NEW[:5])[0])
    for model, words in ((None, "model="), (nn.Linear(2, 3), "not the one")):
        with pytest.raises(UserError, match=words):
            icrm.load(path, model=model)


def test_what_another_adapter_has_observed_is_not_lost_in_silence(erm, tmp_path):
    adaptation = icrm.adapt(erm, "T3A", t3a_supports=3).observe(NEW)
    with pytest.raises(UserError, match="reset"):
        adaptation.save(path := tmp_path / "a.safetensors")
    adaptation.reset().save(path)
    assert icrm.load(path).predict(NEW, NEW).equal(adaptation.predict(NEW, NEW))


def test_it_keeps_the_latest_of_what_it_has_observed(erm, data):
    adaptation = icrm.adapt(erm, NAME, source=data, gaussian_window=30, gaussian_trust=0.6)
    latest = adaptation.predict(NEW, NEW[10:40])
    assert_close(adaptation.observe(NEW[:20]).observe(NEW[20:40]).predict(NEW), latest)


def test_a_stream_has_the_rows_before_each_as_its_context(adaptation):
    stream = adaptation.stream(window=4)
    found = torch.stack([stream.predict(row) for row in NEW[:7]])
    for j in (0, 3, 6):
        assert_close(found[j], adaptation.predict(NEW[j : j + 1], NEW[max(0, j - 4) : j])[0])


@pytest.mark.slow
def test_a_job_under_its_name_evaluate_and_adapt_all_agree(tmp_path):
    file, split = tmp_path / "d.npz", np.where(SITE < 20, "train", "test")
    np.savez(file, x=X, label=Y, domain=SITE, split=split)
    for name in ("ERM", NAME):
        flags = ("--dataset", "ArrayDomains", "--data_dir", file, "--steps", 100)
        cli("train", "--algorithm", name, *flags, "--output_dir", tmp_path / name).ok()
    cli("evaluate", "--input_dir", tmp_path / "ERM", "--algorithms", NAME).ok()
    [scored], trained = records(tmp_path / "ERM", "evaluations.jsonl"), records(tmp_path / NAME)[-1]
    assert scored["icrm"]["context_acc"] == trained["icrm"]["context_acc"]
    assert scored["icrm"]["evaluation"]["search"] == trained["icrm"]["search"]
    data = Domains.from_name("ArrayDomains", file)
    expected = icrm.adapt(icrm.load(tmp_path / "ERM"), NAME, source=data).predict(NEW, NEW)
    icrm.load(tmp_path / NAME).save(tmp_path / "m.safetensors")
    assert_close(icrm.load(tmp_path / "m.safetensors").predict(NEW, NEW), expected)
    assert NAME in cli("collect", "--input_dir", tmp_path).ok().out


def test_a_model_that_was_never_scored_with_context_can_still_use_it(data):
    model = icrm.fit(NAME, data, steps=20, context_sizes=[0], gaussian_trust=0.6)
    assert not torch.allclose(model.predict(NEW, NEW), model.predict(NEW))
