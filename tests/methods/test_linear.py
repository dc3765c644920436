"""The baselines that a careful practitioner tries first."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

import domainbed_icrm as icrm
from domainbed_icrm import domains
from tests.builders import of_patients, patients


def rmse(predicted, targets):
    return np.sqrt(np.mean((predicted - targets) ** 2))


@pytest.mark.filterwarnings("error::domainbed_icrm.IcrmWarning")
def test_a_constant_is_the_training_mean_or_the_classes_shares():
    frame = patients()
    mean = icrm.fit("Constant", of_patients(frame, "dose"))
    np.testing.assert_allclose(mean.predict_labels(frame), frame.dose.mean(), 1e-6)
    shares = icrm.fit("Constant", of_patients(frame))
    np.testing.assert_allclose(
        shares.predict_proba(frame)[:, 0], (frame.outcome == "ill").mean(), 1e-5
    )


@pytest.mark.parametrize("n_domains", [1, 2, 6])
@pytest.mark.parametrize("noise", [0.01, 1])
def test_the_penalty_suits_a_wide_table_as_well_as_ridgecvs(n_domains, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 100))
    y = 0.07 * x @ rng.normal(size=100) + noise * rng.normal(size=600)
    data = icrm.Domains.from_arrays(x[:240], y[:240], np.arange(240) % n_domains, task="regression")
    ours = icrm.fit("LinearModel", data).predict_labels(x[240:])
    theirs = RidgeCV(np.logspace(-3, 4, 15)).fit(x[:240], y[:240]).predict(x[240:])
    assert rmse(ours, y[240:]) < 1.05 * rmse(theirs, y[240:])


def test_the_penalty_is_chosen_on_whole_domains_and_not_on_rows():
    rng, person = np.random.default_rng(0), np.arange(800) // 40
    x = rng.normal(size=(20, 30))[person] + 0.1 * rng.normal(size=(800, 30))
    y = rng.integers(2, size=20)[person]
    data = icrm.Domains.from_arrays(x[:480], y[:480], person[:480])
    sure, chosen = (icrm.fit("LinearModel", data, linear_penalty=p) for p in (0.03, None))
    assert sure.predict_proba(x[480:]).max(1).mean() > 0.85
    assert chosen.predict_proba(x[480:]).max(1).mean() < 0.7


@pytest.mark.parametrize(("gain", "divides"), [(0, 0), (1, 1)])
def test_centring_undoes_an_offset_and_scaling_is_added_where_gains_differ(gain, divides):
    rng, site = np.random.default_rng(0), np.arange(1200) // 150
    clean = rng.normal(size=(1200, 3)) * (1 if gain else np.linspace(0.5, 2, 8)[site, None])
    x = (
        clean * np.exp(0.5 * gain * rng.normal(size=(8, 3)))[site]
        + 2 * rng.normal(size=(8, 3))[site]
    )
    y = clean.sum(1)
    data = icrm.Domains.from_arrays(x, y, site, test=[3, 4], task="regression")
    models = [icrm.fit(name, data) for name in ("CentredLinear", "LinearModel")]
    centred, plain = (
        icrm.evaluate(model, data, [100], metrics="rmse").value.mean() for model in models
    )
    assert models[0].method.scaling.divides == divides
    assert centred < 0.4 * plain


def test_in_ordered_data_centring_is_trained_on_the_past_as_it_is_used():
    rng, site, time = np.random.default_rng(0), np.arange(4000) % 4, np.arange(4000)
    y = rng.normal(size=4000)
    x = (y + 3 * np.sin(time / 1500 + site))[:, None]
    data = icrm.Domains.from_arrays(x, y, site, order=time, test=3, task="regression")
    assert (
        icrm.evaluate(icrm.fit("CentredLinear", data), data, [100], metrics="rmse").value[0] < 0.45
    )


@pytest.mark.parametrize(
    ("name", "n_sites", "more", "n_rows"),
    [
        ("LinearModel", 1, {}, 50),
        ("ERM", 4, {}, 200),
        ("ICRM_Gaussian", 4, {}, 200),
        ("ERM", 1, {}, 40),  # The pilot stops early on them.
        ("ERM", 4, {"preset": "quick"}, 160),  # They choose the checkpoint.
        ("T3A", 4, {}, 160),  # They choose its settings.
        ("ERM", 4, {"train_holdout": True}, 160),
        ("ERM", 4, {"holdout_fraction": 0.1}, 180),
    ],
)
def test_a_fit_keeps_rows_back_only_where_they_choose_something(
    monkeypatch, name, n_sites, more, n_rows
):
    made, divided = [], domains.divided
    monkeypatch.setattr(domains, "divided", lambda *given: made.append(divided(*given)) or made[-1])
    icrm.fit(name, of_patients(patients(n_sites, 50)), steps=1, **more)
    assert len(made[0].targets("train")) == n_rows
