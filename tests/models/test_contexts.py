"""What a deployed model takes as context, and what it keeps out or warns of."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import domainbed_icrm as icrm
from domainbed_icrm.core.outliers import OutlierRule

FEATURES = ["f0", "f1", "f2", "f3"]
METHODS = ["CentredLinear", "ContextNorm", "ICRM", "ARM_CML", "ARM_Plus", "ICRM_Gaussian"]


def sites(names, each=120, seed=0):
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(len(names)), each)
    label = rng.integers(2, size=len(site))
    x = (
        1.5 * label[:, None]
        + rng.normal(size=(len(site), 4))
        + rng.normal(size=(len(names), 4))[site]
    )
    return pd.DataFrame(5 + x, columns=FEATURES).assign(label=label, site=np.array(names)[site])


FRAME, NEW = sites(list("abcdef")), sites(["new"], seed=1)
DATA = icrm.Domains.from_frame(FRAME, "label", "site")


@cache
def trained(name):
    if name == "scikit-learn":
        own = LogisticRegression().fit(FRAME[FEATURES], FRAME.label)
        return icrm.adapt(own, "ICRM_Gaussian", source=DATA)
    if name in ("T3A", "TENT"):
        return icrm.adapt(trained("ERM"), name)
    return icrm.fit(name, DATA, steps=60)


def with_typo(frame, row=0, columns=FEATURES):
    changed = frame.copy()
    changed.loc[frame.index[row], columns] *= 1000
    return changed


@pytest.mark.parametrize("name", [*METHODS, "T3A", "scikit-learn"])
@given(st.integers(2, 999), st.integers(0, 99), st.sampled_from([FEATURES, ["f2"]]))
def test_one_row_a_thousand_times_too_large_changes_few_other_labels(name, seed, row, columns):
    model, site = trained(name), sites(["new"], 100, seed)
    others, typo = site.drop(index=row), with_typo(site, row, columns)
    found = model.predict_labels(others, typo)
    assert np.array_equal(found, model.predict_labels(others, others))
    # These change because the context has lost a good row.
    assert (found != model.predict_labels(others, site)).sum() <= 3


@pytest.mark.parametrize("name", METHODS)
def test_every_entrance_leaves_the_same_row_out(name):
    model, x, typo = trained(name), NEW[100:], with_typo(NEW[:30], 7)
    expected = model.predict(x, typo.drop(index=7))
    with pytest.warns(icrm.IcrmWarning, match="context has rows that lie far beyond the others: 7"):
        assert model.predict(x, typo).equal(expected)
    for row in range(30):
        model.observe(typo[row : row + 1])
    observed = model.predict(x)
    model.reset()
    torch.testing.assert_close(observed, expected)
    rows = pd.concat([typo, x[:1]])
    torch.testing.assert_close(model.stream().predict(rows)[-1], expected[0])
    torch.testing.assert_close(model.predict(rows, order=np.arange(31))[-1], expected[0])


def test_an_adaptation_leaves_it_out_also_row_by_row():
    one, other, typo = trained("T3A"), icrm.adapt(trained("ERM"), "T3A"), with_typo(NEW[:30], 7)
    for row in range(30):
        other.observe(typo[row : row + 1])
    torch.testing.assert_close(other.predict(NEW), one.predict(NEW, typo.drop(index=7)))


def test_evaluate_scores_a_site_as_it_would_be_predicted():
    def accuracy(site):
        data = icrm.Domains.from_frame(site, "label", "site")
        return icrm.evaluate(trained("ContextNorm"), data, [10, 100], metrics="accuracy").value

    with pytest.warns(icrm.Caveat, match="left out of contexts"):
        np.testing.assert_allclose(accuracy(with_typo(NEW)), accuracy(NEW), atol=2)


def test_no_row_within_the_training_ranges_is_left_out_and_no_whole_site():
    model = trained("ContextNorm")
    rule = model.method.outlier_rule
    extremes = pd.concat(
        [FRAME[FEATURES].median().to_frame().T] * 50 + [FRAME[FEATURES].max().to_frame().T]
    )
    for rows in (extremes, NEW[FEATURES] * 1000):
        assert not rule.outliers(rule.distances(model.inputs(rows, "x"))).any()
    for distances in ([0.0] * 50 + [1.0], [0.01, 1.0]):
        assert not OutlierRule().outliers(torch.tensor(distances)).any()


@pytest.mark.parametrize("name", ["ContextNorm", "T3A", "scikit-learn"])
def test_the_domains_column_gives_the_context_unless_it_is_turned_off(name):
    model, rows = trained(name), sites(["x", "y"], 30, 2)
    assert model.predict(rows).equal(model.predict(rows, domain="site"))
    assert model.predict(rows, domain=False).equal(model.predict(rows[FEATURES]))
    assert not model.predict(rows).allclose(model.predict(rows, domain=False))
    assert model.predict(rows[:1]).equal(model.predict(rows[:1], domain=False))


@pytest.mark.parametrize("name", ["ContextNorm", "T3A"])
def test_a_context_in_other_units_is_named(name):
    with pytest.warns(icrm.IcrmWarning, match="context lies far outside .* 'f1'"):
        trained(name).predict(NEW[:5], NEW.assign(f1=1000 * NEW.f1))


@pytest.mark.parametrize(
    ("value", "finding"), [(np.nan, "empty"), (5.5, "stuck"), (-9999, "stuck")]
)
def test_a_dead_column_is_named(value, finding):
    model, dead = trained("ContextNorm"), NEW.assign(f1=value)
    assert model.shifted(dead)[["domain", "feature", "finding"]].to_numpy().tolist() == [
        ["new", "f1", finding]
    ]
    for rows in ((dead,), (NEW[:3], dead)):
        with pytest.warns(icrm.IcrmWarning, match=f"'f1' \\({finding}"):
            model.predict(*rows)


def test_a_column_that_is_often_constant_in_training_is_not_dead():
    def extended(frame):
        return frame.assign(
            beds=frame.site.map(len) + frame.index // 120, rare=frame.index % 90 == 89
        )

    model = icrm.fit("LinearModel", icrm.Domains.from_frame(extended(FRAME), "label", "site"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(model.predict(extended(NEW)[:80])) == 80


@pytest.mark.parametrize("name", ["ERM", "ICRM", "T3A"])
def test_labels_that_a_model_cannot_use_are_refused(name):
    model = trained(name)
    for call in (model.predict, model.predict_proba, model.predict_labels):
        with pytest.raises(icrm.UserError, match=r"cannot use labels.*ICRM_Gaussian"):
            call(NEW[:5], NEW[5:], NEW.label[5:])
    with pytest.raises(icrm.UserError, match="cannot use labels"):
        model.stream().predict(NEW[:5], NEW.label[:5])


def test_labels_reach_a_model_that_reads_them_through_every_call():
    model, x, context = trained("ICRM_Supervised"), NEW[:5], NEW[5:50]
    expected = model.predict(x, context, context.label)
    assert not expected.equal(model.predict(x, context, 1 - context.label))
    np.testing.assert_allclose(
        model.predict_proba(x, context, context.label), expected.softmax(1), 1e-5
    )


def test_a_saved_adaptation_knows_its_site_and_a_refused_observe_has_no_effect(tmp_path):
    adapted, other = icrm.adapt(trained("ERM"), "ICRM_Gaussian", source=DATA), NEW.assign(site="x")
    with pytest.raises(icrm.UserError, match="no finite number"):
        adapted.observe(other.assign(f0=np.inf))
    adapted.observe(NEW[:50]).save(tmp_path / "adapted")
    loaded = icrm.load(tmp_path / "adapted")
    assert loaded.predict(NEW).equal(adapted.predict(NEW))
    with pytest.raises(icrm.UserError, match="several domains"):
        loaded.predict(other)
