"""Category codes and missing values mean what the user meant."""

import numpy as np
import pandas as pd
import pytest

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from tests.noise import accuracy, fit, noise, of_csv, of_frame


@pytest.mark.parametrize(
    "codes", [("250.1", "250.10"), ("7", "007"), ("", "None"), ("", "NA"), ("250", "250.0")]
)
def test_different_codes_are_different_categories(tmp_path, codes):
    frame = noise(50).assign(code=lambda f: np.array(codes)[f.label])
    data = of_csv(frame, tmp_path, categorical_columns="code")
    model = fit(data)
    assert model.readers[0].columns["code"]["categories"] == sorted(codes)
    assert accuracy(model, data) == 100
    # The new file says nothing of categories.
    noise(50, seed=1).assign(code=lambda f: np.array(codes)[f.label]).to_csv(tmp_path / "new.csv")
    assert accuracy(model, Domains.from_name("TableDomains", tmp_path / "new.csv")) == 100


def test_codes_that_came_as_numbers_are_found_unless_they_have_two_readings():
    frame = noise(50).assign(
        zip=lambda f: np.array(["01234", "250.10"])[f.label], sex=["M", "F"] * 100
    )
    model = fit(of_frame(frame, categorical="zip"), steps=5)
    spoilt = frame.assign(zip=frame.zip.astype(float), sex=frame.sex.str.lower())
    assert model.predict(spoilt).equal(model.predict(frame))
    model = fit(of_frame(frame.replace("250.10", "1234"), categorical="zip"), steps=5)
    with pytest.raises(UserError, match="'01234' or '1234'"):
        model.predict(frame.assign(zip=1234))


def scores(code, low=95, seed=0):
    rng, frame = np.random.default_rng(seed), noise(seed=seed)
    score = rng.normal(low + low / 4 * frame.label, low / 10)
    return frame.assign(f0=np.where(rng.random(len(frame)) < 0.05, code, score))


@pytest.mark.parametrize(
    ("code", "low"),
    [(-9999, 95), (999, 95), (-999.9, 95), (-9, 300), (99, 5), (-1, 40), (-32768, 5)],
)
def test_a_code_for_a_missing_value_is_a_gap(code, low):
    coded, plain = (of_frame(scores(value, low)) for value in (code, np.nan))
    assert coded.dataset.fingerprint == plain.dataset.fingerprint
    assert f"Read as missing: {code} in 'f0'" in coded.dataset.notes[0]
    model = fit(coded, steps=5)
    assert model.predict(scores(code, low)).equal(fit(plain, steps=5).predict(scores(np.nan, low)))


@pytest.mark.parametrize(
    "values", [range(100), range(-9, 30), range(-1, 5), (0, 99), range(0, 1000, 9)]
)
def test_the_same_numbers_among_their_like_are_measurements(values):
    data = of_frame(noise().assign(f0=np.random.default_rng(0).choice(values, 800)))
    assert not data.dataset.readers[0].columns["f0"]["has_gaps"]
    assert not data.dataset.notes


def test_missing_values_names_the_codes_or_none():
    def gaps(frame, codes):
        return of_frame(frame, missing_values=codes).dataset.readers[0].columns["f0"]["has_gaps"]

    assert gaps(scores(0), 0)
    assert not gaps(scores(-9999), [])


@pytest.mark.parametrize("code", [-9999, 999, 1e6])
def test_a_number_that_training_did_not_mark_stays_a_number(code):
    model = fit(of_frame(scores(np.nan)), steps=5)
    about = model.readers[0].columns["f0"]
    inputs = model.inputs(scores(np.nan)[:1].assign(f0=code), "x")[0]
    assert inputs[:2].tolist() == pytest.approx([(code - about["mean"]) / about["std"], 0])


def test_a_code_that_only_a_new_site_uses_is_named_and_can_be_declared():
    model = fit(of_frame(scores(np.nan)))
    coded, plain = (scores(value, seed=1) for value in (-9999, np.nan))
    notes = icrm.evaluate(model, of_frame(coded), [0]).attrs["notes"]
    assert any("numbers, as training does not repeat them: -9999 in 'f0'" in n for n in notes)
    declared = of_frame(coded, missing_values={"f0": -9999})
    assert accuracy(model, declared) == accuracy(model, of_frame(plain)) > 80


@pytest.mark.parametrize(
    "prices",
    [(2e5, 3e5, 4e5, 1e6), (149, 249, 299, 349, 999), (4.99, 9.99, 14.99, 99.99), (5, 10, 20, 99)],
)
def test_the_top_of_a_price_list_is_a_price(prices):
    data = of_frame(noise().assign(f0=np.resize(prices, 800)))
    assert data.dataset.readers[0].columns["f0"]["mean"] == pytest.approx(np.mean(prices))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_code_in_the_label_is_refused_at_every_entrance(tmp_path, task):
    pytest.importorskip("sklearn", "1.6")
    frame = noise(50).assign(label=lambda f: np.where(f.index % 70, f.index % 7, 999))
    x, kind = frame.filter(like="f"), "Regressor" if task == "regression" else "Classifier"
    estimator = getattr(icrm, f"Context{kind}")("LinearModel")
    for entrance in (
        lambda: of_frame(frame, task=task),
        lambda: of_csv(frame, tmp_path, task=task),
        lambda: Domains.from_arrays(x, frame.label, frame.domain, task=task),
        lambda: estimator.fit(x, frame.label, frame.domain),
    ):
        with pytest.raises(UserError, match=r"999.*missing_labels"):
            entrance()
    assert sum(map(len, of_frame(frame, task=task, missing_labels="drop").dataset)) == 197


@pytest.mark.parametrize("share", [0.02, 0.3, 0.8])
@pytest.mark.parametrize("spell", [lambda _: "<5", lambda v: f"<{v:.2f}", lambda v: f"{v:.1f} mg"])
def test_bounds_among_numbers_are_refused_however_many(share, spell):
    values = np.random.default_rng(0).lognormal(2, 1, 800)
    low = values < np.quantile(values, share)
    texts = [spell(v) if is_low else f"{v:.0f}" for v, is_low in zip(values, low, strict=True)]
    with pytest.raises(UserError, match=r"row \d+: the column 'crp' holds .*no finite number"):
        of_frame(noise().assign(crp=texts))


def test_a_few_counts_and_a_bound_are_categories():
    data = of_frame(noise().assign(children=np.resize(["0", "1", "2"] * 5 + ["3+"], 800)))
    assert data.dataset.readers[0].columns["children"]["categories"] == ["0", "1", "2", "3+"]


def test_a_huge_cell_is_named_in_training_and_in_prediction():
    frame = noise(50)
    spoilt = frame.assign(f1=frame.f1.mask(frame.index == 7, 1e25))
    model = fit(of_frame(frame), steps=1)
    for call in (lambda: of_frame(spoilt), lambda: model.predict(spoilt, domain="domain")):
        with pytest.raises(UserError, match=r"row 7: the column 'f1' holds .*too large"):
            call()
    with pytest.raises(UserError, match="row 7: the column 'label'"):
        of_frame(frame.assign(label=spoilt.f1), task="regression")


def test_declared_dates_are_one_category_in_a_frame_and_in_its_file(tmp_path):
    frame = noise(20).assign(day=pd.to_datetime(["2024-01-01", "2024-01-02"] * 40))
    file, typed = of_csv(frame, tmp_path, categorical="day"), of_frame(frame, categorical="day")
    assert file.dataset.fingerprint == typed.dataset.fingerprint
