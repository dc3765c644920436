"""The linear model and the trees predict in torch what scikit-learn's do."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import domainbed_icrm as icrm

TREES = {"max_iter": 100, "max_depth": 12, "early_stopping": False}
X = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32)
SCORE, SITE = X[:, 0] * X[:, 1] + X[:, 2], np.arange(400) // 200


def fitted(name, y, task, **hparams):
    data = icrm.Domains.from_arrays(X, y, SITE, task=task, standardize=False)
    return icrm.fit(name, data, linear_penalty=3, **hparams)


@pytest.mark.parametrize("cuts", [[0], [-1, 0, 1]])
@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("LinearModel", make_pipeline(StandardScaler(), LogisticRegression(C=1 / 3))),
        ("BoostedTrees", HistGradientBoostingClassifier(**TREES)),
    ],
)
def test_probabilities(name, theirs, cuts):
    y = np.digitize(SCORE, cuts)
    found = fitted(name, y, "classification").predict_proba(1.1 * X)
    np.testing.assert_allclose(found, theirs.fit(X, y).predict_proba(1.1 * X), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("LinearModel", make_pipeline(StandardScaler(), Ridge(3))),
        ("BoostedTrees", HistGradientBoostingRegressor(**TREES)),
    ],
)
def test_amounts(name, theirs):
    y = (SCORE - SCORE.mean()) / SCORE.std()
    found = fitted(name, y, "regression").predict_labels(X)
    np.testing.assert_allclose(found, theirs.fit(X, y).predict(X), atol=1e-3)


@pytest.mark.parametrize("name", ["LinearModel", "ERM"])
def test_class_balanced_finds_more_of_a_rare_class(name):
    y = X[:, 2] + X[::-1, 3] > 2.2
    plain, balanced = (
        fitted(name, y, "classification", class_balanced=on, steps=60).predict_labels(X)[y].mean()
        for on in (False, True)
    )
    assert balanced > plain + 0.3


def test_a_class_that_only_the_test_domain_has_is_never_predicted():
    y = np.where(SITE == 1, np.arange(400) % 3, 2 * (SCORE > 0))
    for name in ("LinearModel", "BoostedTrees"):
        model = icrm.fit(name, icrm.Domains.from_arrays(X, y, SITE, test=1))
        assert set(model.predict_labels(X)) == {0, 2}
