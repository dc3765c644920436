"""Category codes and missing values mean what the user meant."""

import numpy as np
import pandas as pd
import pytest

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


@pytest.mark.parametrize("code", [-9999, -9])
def test_a_code_that_only_a_new_site_uses_is_a_gap_too(code):
    model = fit(of_frame(scores(np.nan)))
    coded, plain = (
        Domains.from_frame(scores(v, seed=1), "label", "domain") for v in (code, np.nan)
    )
    assert accuracy(model, coded) == accuracy(model, plain) > 80
    assert model.predict(scores(-9999)).equal(model.predict(scores(np.nan)))


def test_dates_are_one_category_in_a_frame_and_in_its_file(tmp_path):
    frame = noise(20).assign(day=pd.to_datetime(["2024-01-01", "2024-01-02"] * 40))
    assert of_csv(frame, tmp_path).dataset.fingerprint == of_frame(frame).dataset.fingerprint
