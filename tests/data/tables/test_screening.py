"""Columns that number the rows or repeat the label are no features. Others are."""

import numpy as np
import pandas as pd
import pytest
import torch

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


LEAKS = {
    "number": lambda f: f.index,
    "from a million in tens": lambda f: 10**6 + 10 * f.index,
    "with gaps": lambda f: np.sort(RNG.choice(3000, 800, replace=False))[f.index],
    "within each domain": within_domains,
    "patient_id": lambda f: f.index // 4,
    "patient": lambda f: np.where(f.label, 10**3, 0) + f.index // 4,
    "Unnamed: 0": lambda f: f.index,
    "outcome": lambda f: f.label.map({0: "no", 1: "yes"}),
    "negated": lambda f: 1.5 - f.label,
    "filled in for the ill": lambda f: f.label.map({0: np.nan, 1: 1}),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leaking_column_is_left_out_with_a_note_unless_it_is_listed(tmp_path, name):
    frame = by_class().assign(**{name: LEAKS[name]})
    for data in (of_frame(frame), of_csv(frame, tmp_path)):
        assert data.dataset.feature_names == FEATURES
        assert f"{name!r}" in data.dataset.notes[0]
    assert of_frame(frame, features=["f0", name]).dataset.feature_names == ["f0", name]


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
        lambda f: f.label.map({0: "no", 1: "yes"}).mask(f.index == 3),
        lambda f: f.label.mask(f.index % 2 == 0),
        lambda f: f.label.mask(f.index % 25 == 0, 1 - f.label),
        lambda f: f.f0.abs().mask(f.label == 0),
    ],
)
def test_a_near_copy_of_the_label_is_refused_with_the_option(column):
    frame = noise().assign(outcome=column)
    with pytest.raises(UserError, match=r"'outcome' nearly repeats the label.*feature_columns"):
        of_frame(frame)
    assert "outcome" in of_frame(frame, features=["f0", "outcome"]).dataset.feature_names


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
    y = np.arange(120) % 3
    data = Domains.from_arrays(np.eye(3)[y], y, np.arange(120) // 60, test=1)
    assert accuracy(torch.nn.Identity(), data) == 100
    with pytest.raises(UserError, match="has no feature: '0' repeats the label"):
        fit(data)


@pytest.mark.parametrize("repeated", [0, 30])
def test_a_class_with_one_row_is_no_sign_that_a_column_repeats_the_label(repeated):
    y = np.concatenate([np.arange(400), np.arange(repeated)])
    x = RNG.normal(size=(len(y), 4))
    data = Domains.from_arrays(x, y, np.arange(len(y)) % 2, task="classification")
    assert data.dataset.input_shape == (4,)
