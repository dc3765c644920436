"""The estimators, in scikit-learn's own tools."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import domainbed_icrm as icrm
from tests.builders import patients

pytest.importorskip("sklearn", "1.6")
FRAME = patients(16, 50)
X, Y, SITE = FRAME[["age", "pressure"]], FRAME.outcome, FRAME.hospital
#: They allow 1e-7, and single precision rounds by more in a batch of another size.
EXEMPT_FOR_A_NETWORK = {"check_methods_subset_invariance", "check_methods_sample_order_invariance"}


def normed(**more):
    return icrm.ContextClassifier("ContextNorm", hparams={"steps": 100}, **more)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ContextClassifier", "ContextRegressor"])
@pytest.mark.parametrize("given", [{}, {"method": "ICRM", "hparams": {"steps": 40, "n_embd": 8}}])
def test_scikit_learns_own_checks_pass(kind, given):
    results = check_estimator(getattr(icrm, kind)(**given), on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 40
    assert failed.keys() <= (EXEMPT_FOR_A_NETWORK if given else set()), failed


def test_without_groups_a_networks_rows_never_meet():
    fitted = icrm.ContextRegressor("ICRM", hparams={"steps": 2}).fit(X, FRAME.dose, SITE)
    alone = [fitted.predict(X[row : row + 1])[0] for row in range(9)]
    np.testing.assert_allclose(fitted.predict(X[8::-1])[::-1], alone, 1e-6)


@pytest.mark.slow
def test_groups_are_routed_through_a_pipeline_a_search_and_cross_validation():
    grid = {"contextclassifier__method": ["LinearModel", "ContextNorm"]}
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline, folds = make_pipeline(StandardScaler(), normed()), GroupKFold(2)
        scores = cross_validate(pipeline, X, Y, cv=folds, params={"groups": SITE})["test_score"]
        search = GridSearchCV(pipeline, grid, cv=folds).fit(X, Y, groups=SITE)
        predicted = search.best_estimator_.predict(X, groups=SITE)
    linear, with_context = search.cv_results_["mean_test_score"]
    assert scores.mean() == pytest.approx(with_context)
    assert min(with_context, (predicted == Y).mean()) > linear + 0.15


def test_a_named_scorer_gets_the_context_from_a_column_and_without_one_it_warns():
    with_site, folds = X.assign(site=SITE), list(GroupKFold(2).split(X, Y, SITE))
    scores = cross_validate(normed(groups="site"), with_site, Y, cv=folds, scoring="roc_auc")
    assert scores["test_score"].min() > 0.95
    fitted = pickle.loads(pickle.dumps(normed().fit(X, Y, SITE)))
    assert fitted.score(X, Y, groups=SITE) > 0.9
    with pytest.warns(icrm.IcrmWarning, match="predicts without context"):
        assert fitted.score(X, Y) < 0.8


def test_classes_keep_their_type_and_order_and_frames_may_hold_texts_and_gaps():
    x, y = FRAME[["ward", "age"]].mask(FRAME.age > 78), np.digitize(FRAME.age, range(34, 80, 4)) * 2
    fitted = icrm.ContextClassifier("BoostedTrees", hparams={"tree_rounds": 9}).fit(x, y)
    assert fitted.classes_.tolist() == list(range(0, 26, 2))
    assert fitted.score(x, y) > 0.9
    assert (fitted.classes_[fitted.predict_proba(x).argmax(1)] == fitted.predict(x)).all()


@pytest.mark.slow
def test_auto_takes_the_method_with_the_best_mean_on_held_out_groups():
    options = {"hparams": {"steps": 60}, "folds": 2, "n_jobs": 1}
    classifier = icrm.ContextClassifier(**options).fit(X, Y, SITE)
    assert classifier.method_ in classifier.comparison_.with_context
    regressor = icrm.ContextRegressor(**options).fit(X, FRAME.dose, SITE)
    assert regressor.method_ == "LinearModel"
    assert regressor.score(X, FRAME.dose, groups=SITE) > 0.99
