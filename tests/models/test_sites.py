"""Predicting for many sites in one call, and noticing a site that is unlike all of training."""

import pickle
import warnings
from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm.core.predictor import Predictor
from tests.builders import of_patients, patients
from tests.helpers import cold_python

FRAME = patients().assign(day=np.arange(180) // 12)  # Each hospital has two patients a day.
NAMES = ["ICRM", "ContextNorm", "ARM_CML", "ICRM_Gaussian", "adapted"]


@cache
def model_of(name, order=None, size=5):
    data = of_patients(FRAME, order=order)
    if name == "adapted":
        return icrm.adapt(model_of("ERM", order), "ICRM_Gaussian", source=data, gaussian_trust=1)
    return icrm.fit(name, data, steps=20, context_sizes=[size], gaussian_trust=1)


def has_context(model, outputs, query, context):
    """In any order, which matters a little to ICRM."""
    orders = (context.iloc[list(order)] for order in permutations(range(len(context))))
    return any(outputs.allclose(model.predict(query, own)[0], 1e-4, 1e-5) for own in orders)


def close(first, second):
    assert_close(first, second, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_rows_context_is_the_other_rows_of_its_own_site(name):
    model, few = model_of(name), FRAME[:25]
    together = model.predict(few, domain="hospital")
    for row in (0, 7, 24):
        others = few[few.hospital == few.hospital[row]].drop(row)
        assert has_context(model, together[row], few[row : row + 1], others)
    assert not together.allclose(model.predict(few, domain=False), atol=1e-3)
    close(model.predict(few[:6], domain=few.hospital[:6]), model.predict(few[:6]))


@settings(max_examples=10)
@given(st.permutations(range(180)))
def test_neither_the_order_of_rows_nor_other_sites_change_a_sites_outputs(rows):
    model, shuffled = model_of("ICRM"), FRAME.iloc[list(rows)]
    own = shuffled[shuffled.hospital != "h0"]
    close(model.predict(own, domain="hospital"), model.predict(FRAME, domain="hospital")[own.index])


@pytest.mark.parametrize("name", NAMES)
def test_with_an_order_the_context_is_only_the_latest_of_the_earlier_rows(name):
    model = model_of(name, "day")
    together = model.predict(FRAME, domain="hospital")  # It finds the column that it knows.
    for row in (0, 6, 12, 30):
        past = FRAME[(FRAME.hospital == "h0") & (FRAME.day < FRAME.day[row])]
        assert has_context(model, together[row], FRAME[row : row + 1], past)
    changed = FRAME.assign(pressure=FRAME.pressure + 9 * (FRAME.day >= 8))
    close(model.predict(changed, domain="hospital")[:96], together[:96])
    with pytest.raises(icrm.UserError, match="give each row's order"):
        model.predict(FRAME.drop(columns="day"), domain="hospital")


@pytest.mark.parametrize("name", ["ContextNorm", "CentredLinear"])
@settings(max_examples=10)
@given(seed=st.integers(0, 2**16), n_days=st.sampled_from([1, 4, 400]), typo=st.integers(0, 9))
def test_shared_windows_give_what_each_context_gives_alone(name, seed, n_days, typo):
    model, rng = model_of(name, "day", 20), np.random.default_rng(seed)
    frame = FRAME.sample(300, replace=True, random_state=seed, ignore_index=True)
    frame = frame.assign(day=rng.integers(n_days, size=300), pressure=rng.normal(120, 9, 300))
    frame.loc[rng.integers(300, size=3), "pressure"] *= 10.0**typo
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore", icrm.IcrmWarning)
        shared, shared_conditions = model._predict(frame)
        patch.setattr(type(model.method), "answer_among", Predictor.answer_among)
        alone, conditions = model._predict(frame)
    close(shared, alone)
    assert shared_conditions.tolist() == conditions.tolist()


def test_probabilities_and_labels_are_numpy_in_the_users_own_words():
    model = model_of("ICRM")
    chances = model.predict_proba(FRAME, domain="hospital")
    np.testing.assert_allclose(chances.sum(1), 1)
    labels = model.predict_labels(FRAME, domain="hospital")
    assert labels.tolist() == np.array(model.class_names)[chances.argmax(1)].tolist()
    numbered = icrm.fit("LinearModel", of_patients(FRAME.replace({"ill": "7", "well": "3"})))
    assert set(numbered.predict_labels(FRAME).tolist()) == {"3", "7"}


def test_an_adapted_estimator_of_ones_own_takes_many_sites():
    columns = ["age", "pressure"]
    fitted = LogisticRegression().fit(FRAME[columns], FRAME.outcome)
    source = of_patients(FRAME, features=columns)
    adapted = icrm.adapt(fitted, "ICRM_Gaussian", source=source, gaussian_trust=1)
    right = adapted.predict_labels(FRAME, domain="hospital") == FRAME.outcome
    assert right.mean() > fitted.score(FRAME[columns], FRAME.outcome)


@pytest.mark.parametrize("name", ["ICRM", "adapted"])
def test_sites_are_never_pooled_as_one_context_unasked(name):
    model, first, second = model_of(name), FRAME[::6], FRAME[1::6]
    stream = model.stream()
    stream.predict(first[:2])
    for call in (
        lambda: model.predict(first, FRAME),
        lambda: model.predict(FRAME, first),
        lambda: stream.predict(second.iloc[0]),
        lambda: model.observe(first).observe(second),
        lambda: model.predict(second),
    ):
        with pytest.raises(icrm.UserError, match=r"several domains \(h0, h1"):
            call()
    stream.reset()
    assert stream.predict(second.iloc[0]).shape == (2,)
    assert len(model.reset().predict(second, FRAME.drop(columns="hospital"))) == 30


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"domain": "clinic"}, "no column 'clinic'"),
        ({"domain": ["a"] * 3}, "3 rows, but x has 180"),
        ({"domain": [None, *"a" * 179]}, "row 0: no domain"),
        ({"order": "day", "domain": False}, "give each row's domain"),
        ({"domain": "hospital", "context": FRAME}, "or else a context"),
    ],
)
def test_bad_domains_are_refused(given, cause):
    with pytest.raises(icrm.UserError, match=cause):
        model_of("ICRM").predict(FRAME, **given)


@pytest.mark.parametrize("name", NAMES[:4])
def test_what_was_observed_is_read_once_and_serves_as_the_context(name):
    model, own = pickle.loads(pickle.dumps(model_of(name))), FRAME[::6]
    expected, alone = model.predict(own[:3], own[-5:]), model.predict(own[:3])
    close(model.observe(own[-9:-2]).observe(own[-2:]).predict(own[:3]), expected)
    close(model.reset().predict(own[:3]), alone)


def test_a_column_in_other_units_is_named_also_by_a_saved_model(tmp_path):
    model_of("ERM").save(tmp_path / "m")
    model, new = icrm.load(tmp_path / "m"), patients(seed=1).assign(pressure=FRAME.pressure)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(new, domain="hospital")
    assert model.shifted(new).empty
    wrong = new.assign(age=new.age * np.where(new.hospital == "h2", 365, 1))
    assert model.shifted(wrong)[["domain", "feature"]].to_numpy().tolist() == [["h2", "age"]]
    assert model.shifted(wrong).training_max[0] == pytest.approx(FRAME.age.max(), abs=2)
    with pytest.warns(icrm.IcrmWarning, match="'h2' lies far outside .* in 'age'"):
        model.predict_proba(wrong, domain="hospital")
    with pytest.warns(icrm.IcrmWarning, match="x lies far outside .* in 'age'"):
        model.predict(wrong[2:3])
    assert "in 'age'" in "".join(icrm.evaluate(model, of_patients(wrong)).attrs["notes"])


@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_channel_around_zero_is_named_by_its_spread(factor):
    x = torch.randn(60, 3, 20, generator=torch.Generator().manual_seed(0))
    model = icrm.fit("ERM", icrm.Domains.from_arrays(x, [0, 1] * 30, [0, 1, 2] * 20), steps=1)
    assert model.shifted(x).empty
    assert model.shifted(x * torch.tensor([[1], [factor], [1]])).feature.tolist() == ["channel 1"]


def test_on_heart_age_in_days_is_named_and_no_real_hospitals_age_is(real_data):
    frame = pd.read_csv(real_data / "heart.csv.gz")
    for name, own in frame.groupby("domain"):
        model = icrm.fit(
            "LinearModel", icrm.Domains.from_frame(frame, "label", "domain", test=name)
        )
        assert "age" not in model.shifted(frame).feature.tolist()
        assert "age" in model.shifted(own.assign(age=own.age * 365)).feature.tolist()


@pytest.mark.slow
def test_loading_and_predicting_import_only_what_the_model_needs(tmp_path):
    model_of("ICRM").save(tmp_path / "m")
    code = (
        "import sys, domainbed_icrm as icrm;"
        "row = {'age': [50], 'pressure': [99], 'ward': ['east']};"
        "icrm.load('m').predict(row, row); print(*sys.modules)"
    )
    loaded = set(cold_python("-c", code, cwd=tmp_path).ok().out.split())
    assert "domainbed_icrm.methods.icrm" in loaded
    slow = {
        "transformers",
        "timm",
        "torchvision",
        "sklearn",
        "scipy",
        "torch._dynamo",
        "matplotlib",
    }
    assert not loaded & {*slow, "domainbed_icrm.api", "domainbed_icrm.train.loop"}
