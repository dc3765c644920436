"""Dates and times are features, however they are typed or written."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.reading import dates
from tests.noise import of_csv, of_frame

FORMATS = {
    "%Y-%m-%d %H:%M:%S": None,
    "%Y-%m-%dT%H:%M:%S+02:00": None,
    "%Y/%m/%d %I:%M %p": None,
    "%d.%m.%Y %H:%M": "DMY",
    "%m/%d/%y %H:%M": "MDY",
    "%d-%b-%y %H:%M": None,
    "%A, %B %d, %Y %H:%M": None,
    "%d%b%Y:%H:%M:%S": None,
}


def sales(n=1200):
    """Two years in which sales grow, and follow the season, the weekend and the hour."""
    rng = np.random.default_rng(0)
    when = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(17520, size=n), "h"))
    season, hour = np.cos(when.dt.day_of_year / 58.1), np.sin(when.dt.hour / 3.82)
    week, trend = (
        np.cos((when.dt.day_of_week + when.dt.hour / 24 - 5.5) / 1.114),
        when.rank(pct=True),
    )
    label = 5 * (season + hour + week + trend) + rng.normal(size=n)
    return pd.DataFrame({"when": when, "other": rng.random(n), "label": label}).assign(
        domain=np.resize(list("ABCD"), n)
    )


def linear(frame, **options):
    return icrm.fit("LinearModel", of_frame(frame, task="regression", **options))


def error(model, frame):
    return (model.predict_labels(frame) - frame.label).std()


@given(st.datetimes(datetime(1960, 1, 1), datetime(2039, 1, 1)), st.sampled_from(sorted(FORMATS)))
def test_a_written_time_is_read_back(moment, form):
    moment = moment.replace(second=0, microsecond=0)
    seconds, _ = dates.read([moment.strftime(form)], FORMATS[form], str)
    assert seconds[0] == (moment - datetime(1970, 1, 1)).total_seconds()


@given(st.text("0123-/.: TZjanpm+", max_size=22))
def test_any_text_is_a_date_or_is_refused(text):
    try:
        outcome = np.isfinite(dates.read([text], None, str)[0][0]) and dates.are_dates([text])[0]
    except UserError as refusal:
        outcome = "which is no date" in str(refusal) or "swapped" in str(refusal)
    assert outcome


def test_the_trend_and_the_cycles_are_learnt_and_saved(tmp_path):
    frame = sales()
    linear(frame).save(tmp_path / "model")
    model = icrm.load(tmp_path / "model")
    assert error(model, frame) < 1.3
    last = model.inputs(frame.assign(when=frame.when.max()), "x")
    later = model.inputs(frame.assign(when=pd.Timestamp("2040-01-01")), "x")
    assert float(later[0, 1]) == pytest.approx(float(last[0, 1]), abs=0.01)


@pytest.mark.parametrize("form", FORMATS)
def test_typed_and_written_dates_are_one_dataset(tmp_path, form):
    frame = sales(200)
    frame.loc[5, "when"] = pd.NaT
    typed = of_frame(frame, task="regression").dataset
    frame["when"] = frame.when.dt.strftime(form)
    for data in (of_frame(frame, task="regression"), of_csv(frame, tmp_path, task="regression")):
        assert data.dataset[0].load(np.arange(50)).equal(typed[0].load(np.arange(50)))


def test_a_day_and_month_that_could_be_swapped_are_refused_unless_training_showed_which():
    frame = sales()
    written = frame.assign(when=frame.when.dt.strftime("%d/%m/%Y %H:%M"))
    early = frame.when.dt.day <= 12
    with pytest.raises(UserError, match=r"row \d+: the column 'when'.*swapped.*date_order"):
        linear(written[early])
    assert error(linear(written[early], date_order="DMY"), frame) < 1.3
    model = linear(written)
    assert model.predict(written[early]).equal(model.predict(frame[early]))
    with pytest.raises(UserError, match="swapped"):
        linear(frame).predict(written[early])


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["2024-02-30", *(f"2024-03-{day}" for day in range(10, 20))], "'2024-02-30', which is no"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "'01/15/2024', which is no date"),
        (["13-01-24", "14-01-25"], "swapped"),
        (["13/01/38", "13/01/41"], "century"),
    ],
)
def test_doubtful_dates_are_refused_with_their_row(texts, words):
    with pytest.raises(UserError, match=words):
        linear(sales(60).assign(when=np.resize(texts, 60)))


@pytest.mark.parametrize(
    ("values", "n_inputs"),
    [
        (pd.date_range("2001", periods=20, freq="YS"), 3),
        (pd.date_range("2024", periods=20, freq="D"), 3),
        (pd.date_range("2024", periods=20, freq="min"), 1),
        (pd.date_range("2024", periods=20, freq="h", tz="Asia/Tokyo"), 3),
        (pd.date_range("2024", periods=20, freq="h").time, 3),
        (pd.date_range("2024", periods=20, freq="D").date, 3),
        (pd.period_range("2024-01", periods=20, freq="M"), 5),
        (pd.to_timedelta(range(20), "D"), 1),
    ],
)
def test_only_the_cycles_that_vary_are_inputs(values, n_inputs):
    frame = sales(400).assign(
        when=pd.Series(values).sample(400, replace=True, random_state=0).array
    )
    assert of_frame(frame, task="regression").dataset.input_shape == (1 + n_inputs,)


def test_an_order_of_dates_gives_its_cycles_and_keep_adds_its_trend():
    frame = sales()
    assert 1.6 < error(linear(frame, order="when"), frame) < 2
    assert error(linear(frame, order="when", keep="when"), frame) < 1.3
    assert linear(frame, order="when", drop="when").feature_names == ["other"]


def test_an_order_of_numbers_is_said_to_be_no_feature():
    frame = sales(200).assign(when=lambda f: f.when.dt.day_of_year)
    data = Domains.from_frame(frame, "label", "domain", order="when", task="regression")
    shown = " ".join(str(icrm.compare(data, ["LinearModel"], jobs=1)).split())
    assert "'when' is the order" in shown
    assert linear(frame, order="when", keep=["when"]).feature_names == ["when", "other"]
