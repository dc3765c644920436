"""Columns that number the rows or repeat the label are no features. Others are."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from domainbed_icrm import Domains, UserError
from tests.noise import accuracy, fit, is_chance, noise, of_csv, of_frame, train_on_csv
from tests.report.sweeps import text

RNG = np.random.default_rng(0)
FEATURES = ["f0", "f1", "f2", "f3"]


def by_class():
    """Numbered while it was sorted by class, and then shuffled."""
    return noise().sort_values("label", ignore_index=True).sample(frac=1, random_state=0)


def within_domains(frame):
    return frame.sort_index().groupby("domain").cumcount()


LEFT_OUT = {
    "number": lambda f: f.index,
    "from one": lambda f: f.index + 1,
    "patient_id": lambda f: f.index // 4,
    "recordID": lambda f: [f"R{i}" for i in f.index],
    "Unnamed: 0": lambda f: f.index,
    "outcome": lambda f: f.label.map({0: "no", 1: "yes"}),
    "negated": lambda f: 1.5 - f.label,
    "filled in for the ill": lambda f: f.label.map({0: np.nan, 1: 1}),
}
REFUSED = {
    "from a million in tens": lambda f: 10**6 + 10 * f.index,
    "with gaps": lambda f: np.sort(RNG.choice(3000, 800, replace=False))[f.index],
    "within each domain": within_domains,
    "patient": lambda f: np.where(f.label, 10**3, 0) + f.index // 4,
    "collected": lambda f: pd.Timestamp("2020-01-01") + pd.to_timedelta(f.index, "D"),
    "with a gap": lambda f: f.label.map({0: "no", 1: "yes"}).mask(f.index == 3),
    "half known": lambda f: f.label.mask(f.index % 2 == 0),
    "with slips": lambda f: f.label.mask(f.index % 25 == 0, 1 - f.label),
    "measured in the ill": lambda f: f.f0.abs().mask(f.label == 0),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_leaking_column_is_left_out_with_a_note_unless_it_is_kept(tmp_path, name):
    frame = by_class().assign(**{name: LEFT_OUT[name]})
    for data in (of_frame(frame), of_csv(frame, tmp_path)):
        assert data.dataset.feature_names == FEATURES
        assert f"{name!r}" in data.dataset.notes[0]
    assert of_frame(frame, features=["f0", name]).dataset.feature_names == ["f0", name]
    assert of_frame(frame, keep=name).dataset.feature_names == [*FEATURES, name]


@pytest.mark.parametrize("name", REFUSED)
def test_a_column_that_all_but_gives_the_classes_is_refused_with_both_ways_on(tmp_path, name):
    frame = by_class().assign(**{name: REFUSED[name]})
    for read in (of_frame, lambda frame, **options: of_csv(frame, tmp_path, **options)):
        with pytest.raises(UserError, match=rf"{name!r}.*--drop.*--keep"):
            read(frame)
        assert read(frame, drop=[name]).dataset.feature_names == FEATURES
        assert read(frame, keep=[name]).dataset.feature_names == [*FEATURES, name]


def with_target(**columns):
    frame = noise().assign(label=lambda f: np.exp(2 + 0.5 * f.f0 + 0.3 * f.f1))
    return of_frame(frame.assign(**columns), task="regression")


@pytest.mark.parametrize(
    "copy",
    [
        lambda f: 32 - 1.8 * f.label,
        lambda f: f.label.round(),
        lambda f: (f.label / 5).round(),
        lambda f: np.log(f.label).round(2),
        lambda f: np.log1p(f.label).mask(f.index % 3 == 0),
    ],
)
def test_a_copy_of_the_target_is_left_out(copy):
    assert with_target(x=copy).dataset.feature_names == FEATURES


def test_another_function_of_the_target_is_refused():
    with pytest.raises(UserError, match="'x' orders the rows exactly as the target does"):
        with_target(x=lambda f: f.label.rank(pct=True))


@pytest.mark.parametrize(
    ("column", "effect"),
    [
        (lambda rows: rows % 24, lambda hour: 10 * np.sin(hour / 4)),
        (lambda rows: 1990 + rows % 20, lambda year: year - 1990),
        (lambda rows: 2.5 * (rows % 200), np.sqrt),
        (lambda rows: 1 + rows % 12, lambda quantity: 400 * quantity),
        (lambda rows: 1 + rows % 5, lambda grade: 1000 * grade),
    ],
)
def test_times_doses_and_strong_predictors_are_features(column, effect):
    x = column(np.arange(800))
    data = with_target(x=x, label=effect(x) + RNG.normal(size=800))
    assert (data.dataset.feature_names, data.dataset.notes) == ([*FEATURES, "x"], [])


def test_the_mark_of_one_class_among_several_is_a_feature():
    frame = noise().assign(label=np.arange(800) % 4, feathers=lambda f: f.label == 1)
    assert "feathers" in of_frame(frame.assign(flies=frame.label > 1)).dataset.feature_names


MEASUREMENTS = {
    "weight": lambda rng, f: rng.normal(70, 9, len(f)) + 30 * f.label,
    "age": lambda rng, f: rng.integers(18, 90, len(f)),
    "year": lambda rng, f: 2001 + f.index % 20,
    "dose": lambda rng, f: 5 * (f.index % 50),
    "income": lambda rng, f: rng.lognormal(10, 1, len(f)).round(),
}


@example(31, 1e-3, True)  # The noise never crosses half a step between doses.
@given(st.integers(0, 999), st.sampled_from([1e-3, 0.1, 2, 1000, -1]), st.booleans())
def test_neither_the_rows_order_nor_a_unit_changes_the_features(seed, factor, regression):
    rng, frame = np.random.default_rng(seed), noise(50, seed=seed).sort_values("label")
    frame = frame.reset_index(drop=True)
    frame = frame.assign(**{name: make(rng, frame) for name, make in MEASUREMENTS.items()})
    if regression:
        frame["label"] = frame.dose + frame.f0
    frame = frame.assign(n=frame.index, twice=2 * frame.label)
    changed = frame.sample(frac=1, random_state=seed)
    changed[list(MEASUREMENTS)] *= factor
    task = "regression" if regression else "classification"
    for table in (frame, changed):
        assert of_frame(table, task=task).dataset.feature_names == [*FEATURES, *MEASUREMENTS]


def test_a_column_cannot_be_both_dropped_and_kept():
    with pytest.raises(UserError, match="'f1' is both dropped and a feature"):
        of_frame(noise(), drop="f1", keep="F1")


def test_an_array_keeps_its_width_though_a_column_is_left_out():
    frame = by_class()
    x = np.c_[frame.index, frame[FEATURES]]
    data = Domains.from_arrays(x, frame.label, frame.domain, test="D")
    model = fit(data)
    assert is_chance(accuracy(model, data))
    assert model.predict(x).equal(model.predict(x * [0, 1, 1, 1, 1]))


@pytest.mark.parametrize("name", ["order", "split"])
def test_a_column_that_is_switched_off_is_no_feature(tmp_path, name):
    frame = by_class().assign(**{name: lambda f: f.label + RNG.random(800)})
    for data in (
        of_frame(frame, **{name: False}),
        of_csv(frame, tmp_path, **{f"{name}_column": False}),
    ):
        assert data.dataset.feature_names == FEATURES


@pytest.mark.parametrize(
    "column",
    [
        lambda f: RNG.integers(18, 90, len(f)),
        lambda f: RNG.choice(10**6, len(f), replace=False),
        lambda f: RNG.integers(0, 5000, len(f)),
        lambda f: np.sort(RNG.normal(size=len(f))),
        lambda f: 40 * f.label + RNG.integers(20, 60, len(f)),
        lambda f: f.label ^ (RNG.random(len(f)) < 0.15),
        lambda f: f.index == 5,
        lambda f: 7,
    ],
)
def test_an_ordinary_column_stays(column):
    assert "x" in of_frame(noise().assign(x=column)).dataset.feature_names


def test_the_tables_say_what_was_left_out(tmp_path):
    train_on_csv(noise(30).assign(outcome=lambda f: f.label == 1), tmp_path).ok()
    assert "The column 'outcome' repeats the label, so it is left out" in text(tmp_path / "job")


def test_real_tables_lose_no_column_and_no_row(real_data):
    for path in sorted((real_data / "suite").glob("*.npz")):
        file = np.load(path)
        if "label" in file:
            data = Domains.from_arrays(file["x"], file["label"], file["domain"])
            assert (data.dataset.input_shape, data.dataset.notes) == (file["x"].shape[1:], []), path
    heart = Domains.from_frame(*(pd.read_csv(real_data / "heart.csv.gz"), "label", "domain"))
    assert not heart.dataset.notes


def test_columns_that_all_repeat_the_label_train_nothing_but_may_be_scored():
    y = np.arange(120) % 2
    data = Domains.from_arrays(np.eye(2)[y], y, np.arange(120) // 60, test=1)
    assert accuracy(torch.nn.Identity(), data) == 100
    with pytest.raises(UserError, match="has no feature: '0' repeats the label"):
        fit(data)


@pytest.mark.parametrize("repeated", [0, 30])
def test_a_class_with_one_row_is_no_sign_that_a_column_repeats_the_label(repeated):
    y = np.concatenate([np.arange(400), np.arange(repeated)])
    x = RNG.normal(size=(len(y), 4))
    data = Domains.from_arrays(x, y, np.arange(len(y)) % 2, task="classification")
    assert data.dataset.input_shape == (4,)
