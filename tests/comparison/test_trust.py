"""What labels buy, and how far to trust an answer: the range, sets and intervals."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.core.calibration import Calibration

rng = np.random.default_rng(0)
SITE = np.arange(100 * 40) // 40
A = rng.normal(size=len(SITE))
#: Every 20 sites have the same spread of offsets, so that no figure depends on their luck.
OFFSETS = np.resize(2 * stats.norm.ppf((np.arange(20) + 0.5) / 20), 100)
Y = A + OFFSETS[SITE] + rng.normal(0, 0.5, len(SITE))
FRAME = pd.DataFrame({"a": A, "site": SITE})
NEW = SITE >= 40
QUICK = {"folds": 2, "context": 20, "jobs": 1}


def covered(intervals, y):
    return ((intervals[:, 0] <= y) & (y <= intervals[:, 1])).mean()


@pytest.fixture(scope="module")
def found():
    data = Domains.from_frame(FRAME.assign(y=Y)[~NEW], "y", "site", task="regression")
    return icrm.compare(data, ["LinearModel"], labels=5, steps=100, **QUICK)


@pytest.fixture(scope="module")
def model(found):
    return found.fit()


def test_the_verdict_says_what_labels_buy(found, tmp_path):
    values = found.table[found.table.scenario == "labelled"].set_index("method").value
    assert values["ICRM_Gaussian"] < 0.7 < 1 < values["LabelsAlone"]
    assert found.best in ("ICRM_Gaussian", "FineTune")
    for words in ("With 5 labelled rows", "LabelsAlone has", f"Use {found.best} with labels, and"):
        assert words in found.verdict
    assert "With 5 labels" in found.to_html(tmp_path / "page.html").read_text()


def test_the_range_is_that_of_a_new_domain(found, model):
    low, high, chance = found.expected
    new = Domains.from_frame(FRAME.assign(y=Y)[NEW], "y", "site", task="regression")
    scores = icrm.evaluate(model, new, [20], metrics="rmse", labels=5)
    assert scores.value[scores.metric == "rmse"].between(low, high).mean() == pytest.approx(
        chance, abs=0.15
    )
    assert "At one new domain with those labels, expect rmse from" in found.verdict


def test_intervals_cover_new_sites_and_narrow_with_labels(model, tmp_path):
    x, y = FRAME[NEW], Y[NEW]
    few = np.where(np.arange(len(y)) % 40 < 6, y, np.nan)
    wide, narrow = model.predict_interval(x), model.predict_interval(x, labels=few)
    assert 0.85 < covered(wide, y) < 0.96
    assert 0.85 < covered(narrow, y) < 0.96
    assert np.diff(narrow).mean() < np.diff(wide).mean() / 2
    assert covered(model.predict_interval(x, level=0.5), y) == pytest.approx(0.5, abs=0.15)
    by_context = model.predict_interval(x[:40], x[:40], few[:40])
    assert np.diff(model.observe(x[:40], few[:40]).predict_interval(x[:40])) == pytest.approx(
        np.diff(by_context)
    )
    model.reset().save(tmp_path / "model.safetensors")
    assert (
        icrm.load(tmp_path / "model.safetensors").predict_interval(x, labels=few) == narrow
    ).all()


def test_sets_cover_new_sites():
    y = np.digitize(Y + 2 * A, [-1, 1])
    data = Domains.from_frame(FRAME.assign(y=y)[~NEW], "y", "site")
    model = icrm.compare(data, ["LinearModel"], **QUICK).fit("LinearModel")
    sets = model.predict_set(FRAME[NEW], level=0.7)
    assert sets[np.arange(len(sets)), y[NEW]].mean() == pytest.approx(0.7, abs=0.07)
    for call, words in [
        (lambda: model.predict_interval(FRAME), "predict_set"),
        (lambda: model.predict_set(FRAME, level=90), "level must be"),
        (lambda: icrm.fit("LinearModel", data).predict_set(FRAME), r"compare\(data\).fit"),
        (lambda: icrm.adapt(model, "ICRM_Gaussian", source=data).predict_set(FRAME), "compare"),
    ]:
        with pytest.raises(UserError, match=words):
            call()


@given(st.integers(1, 50), st.floats(0.01, 0.99))
def test_a_domain_counts_the_same_however_many_rows_it_has(copies, level):
    domains = list(np.random.default_rng(0).normal(np.arange(5)[:, None], 1, (5, 37)))
    plain, larger = (
        Calibration.of({(0, 0): own})
        for own in (domains, [domains[0].repeat(copies), *domains[1:]])
    )
    nothing = np.zeros((1, 2))
    assert larger.limit(nothing, level) == pytest.approx(plain.limit(nothing, level), abs=0.2)


def test_a_call_gets_the_limit_of_no_richer_a_context_than_it_has():
    limits = {(0, 0): 9, (0, 20): 8, (5, 5): 3, (5, 20): 2}
    calibration = Calibration.of({key: [np.array([limit])] * 2 for key, limit in limits.items()})
    given = np.array([[0, 0], [0, 19], [4, 100], [5, 5], [9, 19], [500, 500]])
    assert calibration.limit(given, 0.9).ravel().tolist() == [9, 9, 8, 3, 3, 2]


@pytest.mark.slow
def test_an_estimator_takes_labels_and_gives_intervals():
    pytest.importorskip("sklearn", "1.6")
    hparams = {"steps": 60, "context": 20}
    regressor = icrm.ContextRegressor(groups="site", labels=5, folds=2, n_jobs=1, hparams=hparams)
    regressor.fit(FRAME[~NEW], Y[~NEW])
    few = np.where(np.arange(len(Y)) % 40 < 6, Y, None)[NEW]
    assert np.std(regressor.predict(FRAME[NEW], labels=few) - Y[NEW]) < 0.7
    assert 0.8 < covered(regressor.predict_interval(FRAME[NEW], labels=few), Y[NEW]) < 0.98
