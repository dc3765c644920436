"""The estimators, in scikit-learn's own tools."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_validate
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


WITH_SITE = X.assign(site=SITE)
BOTH = [("ContextClassifier", Y), ("ContextRegressor", FRAME.dose)]


@pytest.mark.parametrize(("kind", "y"), BOTH)
def test_a_domain_in_a_column_reaches_cross_val_predict_and_a_search_of_one_hyperparameter(kind, y):
    estimator = getattr(icrm, kind)("ContextNorm", hparams={"steps": 30}, groups="site")
    folds = list(GroupKFold(2).split(X, y, SITE))
    predicted, (train, test) = cross_val_predict(estimator, WITH_SITE, y, cv=folds), folds[0]
    alone = sklearn.clone(estimator).fit(WITH_SITE.iloc[train], y[train])
    assert (alone.predict(WITH_SITE.iloc[test]) == predicted[test]).all()
    search = GridSearchCV(estimator, {"hparams__lr": [1e-7, 1e-2]}, cv=folds).fit(WITH_SITE, y)
    assert search.best_estimator_.hparams == {"steps": 30, "lr": 1e-2}
    assert estimator.hparams == {"steps": 30}


@pytest.mark.parametrize("prefit", [True, False])
def test_mapies_split_conformal_wrappers_cover(prefit):
    classification = pytest.importorskip("mapie.classification")
    regression = pytest.importorskip("mapie.regression")
    train, check, test = (SITE.isin([f"h{n}" for n in range(k, 16, 3)]) for k in range(3))

    def conformal(wrapper, kind, y):
        estimator = kind("CentredLinear", groups="site")
        wrapped = wrapper(estimator, confidence_level=0.9, prefit=prefit)
        (estimator if prefit else wrapped).fit(WITH_SITE[train], y[train])
        return wrapped.conformalize(WITH_SITE[check], y[check])

    sets = conformal(classification.SplitConformalClassifier, icrm.ContextClassifier, Y)
    chosen = sets.predict_set(WITH_SITE[test])[1][..., 0]
    assert 0.8 < chosen[np.arange(test.sum()), (Y[test] == "well").astype(int)].mean() < 0.98
    intervals = conformal(regression.SplitConformalRegressor, icrm.ContextRegressor, FRAME.dose)
    low, high = intervals.predict_interval(WITH_SITE[test])[1][..., 0].T
    assert FRAME.dose[test].between(low, high).mean() > 0.6


@pytest.mark.parametrize("method", ["auto", "CentredLinear"])
def test_a_fit_without_groups_warns(method):
    with pytest.warns(icrm.IcrmWarning, match="`fit` got no groups.*column of X"):
        icrm.ContextClassifier(method).fit(X, Y)


def test_a_frames_values_signals_and_two_columns_of_groups_are_taken():
    x = X.assign(town=FRAME.index % 16 // 4, ward=[f"w{n % 4}" for n in FRAME.index])
    both = icrm.ContextClassifier("CentredLinear", groups=["town", "ward"]).fit(x, Y)
    one = icrm.ContextClassifier("CentredLinear").fit(X, Y, SITE)
    assert both.score(x, Y) == pytest.approx(one.score(X, Y, groups=SITE), abs=0.01)
    assert (both.predict_proba(x.to_numpy()) == both.predict_proba(x)).all()
    signals = X.to_numpy()[:, :, None].repeat(8, 2)
    fitted = icrm.ContextClassifier("CentredLinear").fit(signals, Y, SITE)
    assert fitted.score(signals, Y, groups=SITE) > 0.9


def test_scikit_learns_spellings_of_seeds_and_jobs(monkeypatch):
    fitted = icrm.ContextClassifier("LinearModel", random_state=np.int64(3)).fit(X, Y)
    assert fitted.model_.args["trial_seed"] == 3
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    two = icrm.ContextRegressor(n_jobs=-2, hparams={"steps": 1, "tree_rounds": 1})
    assert two.fit(X, FRAME.dose, FRAME.index % 2).method_ == "LinearModel"
    assert X.age[17].tobytes() not in pickle.dumps(two)
    with pytest.raises(icrm.UserError, match="Give random_state to the estimator"):
        icrm.ContextClassifier(hparams={"seed": 1}).fit(X, Y, SITE)


def test_notes_name_the_users_own_classes(caplog):
    y = Y.mask(FRAME.index % 160 == 0, "unknown")
    fitted = icrm.ContextClassifier("LinearModel").fit(X, y, SITE)
    assert "some domains lack: unknown" in caplog.text
    assert fitted.classes_.tolist() == ["ill", "unknown", "well"]
