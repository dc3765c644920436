"""No row that a model trained on is reported as its test."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from tests.builders import data_of, experiment_of
from tests.data.layouts import settle
from tests.helpers import cli, records, sweep, train
from tests.noise import accuracy, fit, is_chance, noise, of_csv, of_frame, train_on_csv
from tests.pictures import train_on, write_pictures
from tests.report.sweeps import means, text


def splits_of(data, **hparams):
    return data_of(experiment_of(data, "ERM", hparams))


def rows_in(splits):
    return {row.tobytes() for split in splits for row in split.env.stored(split.indices)}


def oversampled(frame):
    rare = frame.assign(label=(frame.index % 10 == 0).astype(int))
    both = pd.concat([rare, *[rare[rare.label == 1]] * 8]).sample(frac=1, random_state=0)
    return both.assign(split=np.resize(["test", *["train"] * 4], len(both)))


@pytest.mark.parametrize("digits", [None, 0])
def test_copies_of_test_rows_leave_training_and_those_of_held_out_rows_join_them(digits):
    frame = noise(250, 20)
    data = splits_of(of_frame(oversampled(frame if digits is None else frame.round(digits))))
    trained, held, tested = (
        rows_in(data.parts(*part)) for part in (("train", "in"), ("train", "out"), ("test", "in"))
    )
    assert len(trained | held | tested) == len(trained) + len(held) + len(tested)
    assert sum(map(len, data.parts("test", "in"))) == 360
    assert sum(split.labels.sum() for split in data.parts("train", "in")) > 50


def test_the_tables_count_the_copies(tmp_path):
    frame = oversampled(noise(250, 30))
    test, rest = (frame[(frame.split == "test") == wanted] for wanted in (True, False))
    train_on_csv(frame, tmp_path, steps=200, batch_size=32).ok()
    assert f"{rest.f0.isin(test.f0).sum()} copies of examples that are scored" in text(
        tmp_path / "job"
    )
    assert means(tmp_path / "job", metric="avg", context=0)["ERM"] < 61


@pytest.mark.parametrize("labels", [lambda x: x.sum(1) > 3, lambda x: np.arange(len(x)) % 2])
@pytest.mark.parametrize("columns", [1, 4, 10, 18])
def test_rows_that_are_equal_by_chance_stay(columns, labels):
    x = np.random.default_rng(0).integers(2 if columns > 1 else 300, size=(2000, columns))
    y = labels(x if columns > 4 else 2 * x)
    data = Domains.from_arrays(x, y, np.arange(2000) // 500, test=3)
    assert len(np.unique(x, axis=0)) < 2000
    assert splits_of(data).n_copies == 0


def checklist(rng, slips):
    """Each illness has its usual symptoms, so the columns depend on each other."""
    illness = rng.integers(6, size=1500)
    symptoms = (rng.random((6, 24)) < 0.4)[illness] ^ (rng.random((1500, 24)) < slips)
    return symptoms, illness


def products(rng, label):
    specifications = rng.normal(size=(30, 3))[rng.integers(30, size=1500)]
    return specifications, label(specifications[:, 0] + 0.1 * rng.normal(size=1500))


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: checklist(rng, 0.01),
        lambda rng: checklist(rng, 0.05),
        lambda rng: products(rng, lambda price: price),
        lambda rng: products(rng, lambda price: price > 0),
        lambda rng: (x := products(rng, abs)[0], x[:, 0] > 0),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_things_that_recur_are_no_copies(make, seed):
    x, y = make(np.random.default_rng(seed))
    task = "regression" if y.dtype == float else "classification"
    data = Domains.from_arrays(x, y, np.arange(1500) % 5, test=4, task=task)
    assert len(np.unique(x, axis=0)) < 1200
    assert splits_of(data).n_copies == 0


def test_real_pupils_who_are_alike_stay_and_their_schools_are_still_known(real_data):
    file = np.load(real_data / "suite" / "school.npz")
    x, y, school = file["x"], file["target"] > 20, file["domain"]
    at_random = np.resize(["train", "train", "test"], len(x))
    assert splits_of(Domains.from_arrays(x, y, school, at_random)).n_copies == 0
    old, new = school < 100, school >= 100
    model = fit(Domains.from_arrays(x[old], y[old], school[old]), steps=5)
    assert accuracy(model, Domains.from_arrays(x[new], y[new], school[new])) > 0
    with pytest.raises(UserError, match="trained or chosen on"):
        accuracy(model, Domains.from_arrays(x[:150], y[:150], ["other"] * 150))


def test_a_split_that_stays_gets_a_second_figure(tmp_path):
    train_on_csv(
        oversampled(noise(250, 30)), tmp_path, steps=300, batch_size=32, drop_copies=False
    ).ok()
    with_them, without = (
        means(tmp_path / "job", metric=name, context=0)["ERM"]
        for name in ("avg", "avg_unshared_accuracy")
    )
    assert "average unshared_accuracy" in text(tmp_path / "job")
    model = icrm.load(tmp_path / "job")
    frame = pd.read_csv(tmp_path / "t.csv")
    test = frame[frame.split == "test"]
    right = model.predict(test).argmax(1).numpy() == test.label
    own = ~test.f0.isin(frame.f0[frame.split == "train"])
    assert with_them == pytest.approx(100 * right.groupby(test.domain).mean().mean())
    assert without == pytest.approx(100 * right[own].groupby(test.domain).mean().mean(), abs=1e-3)


def test_a_published_split_stays_as_it_is(host, tmp_path):
    write_pictures(tmp_path / "PACS", 5, "abcd")
    shutil.copy(tmp_path / "PACS/a/dark/0.png", tmp_path / "PACS/d/dark/0.png")
    train(
        tmp_path / "job", "ERM", "PACS", "--data_dir", tmp_path, steps=1, backbone="small_convnet"
    ).ok()
    details = records(tmp_path / "job")[-1]["icrm"]
    assert (details["overlap"]["examples"], details["caveats"]) == (1, [])
    assert "unshared_accuracy" in details["metrics"]


def test_ordered_rows_hold_out_a_later_stretch_after_a_gap():
    x = np.random.default_rng(0).normal(size=(2000, 3))
    data = splits_of(
        Domains.from_arrays(
            x, np.arange(2000) % 2, np.arange(2000) // 1000, order=np.arange(2000), test=1
        )
    )
    [trained], [held] = (data.parts("train", part) for part in ("in", "out"))
    assert (trained.indices.tolist(), held.indices.tolist()) == ([*range(750)], [*range(800, 1000)])


@settings(max_examples=20)
@given(
    st.sets(st.sampled_from(["numbers", "saved index", "copies", "order", "outcome"]), min_size=1),
    st.integers(0, 999),
)
def test_coin_flips_stay_at_chance_whatever_is_added(added, seed):
    frame = noise(300, 12, seed).sort_values("label", ignore_index=True)
    if "numbers" in added:
        frame["n"] = frame.index
    if "outcome" in added:
        frame["outcome"] = frame.label.map({0: "no", 1: "yes"})
    if "order" in added:  # Each row becomes a run of three that are nearly alike.
        frame = frame.sample(frac=1, random_state=seed)
        frame = frame.loc[frame.index.repeat(3)].assign(order=range(3600))
        frame["f0"] += np.random.default_rng(seed).normal(0, 0.01, 3600)
    if "copies" in added:
        others = frame.assign(domain=frame.domain.map(dict(zip("ABCD", "DCBA", strict=True))))
        frame = pd.concat([frame, others.sample(frac=0.3, random_state=seed)])
    if "saved index" in added:
        frame = frame.reset_index(names="Unnamed: 0")
    if "numbers" in added and added & {"order", "copies"}:  # They no longer count the rows.
        with pytest.raises(UserError, match="'n' sorts the rows by class"):
            of_frame(frame)
        frame = frame.drop(columns="n")
    model = fit(of_frame(frame), steps=150, checkpoint="last")
    last = model.history.iloc[-1]
    assert is_chance(last["test@0"])
    assert 36 < last["validation"] < 64


@pytest.fixture(scope="module")
def memorised():
    frame = noise(100, 50)
    return frame, fit(of_frame(frame, val="C"), steps=200, checkpoint="last")


@pytest.mark.parametrize(
    "make",
    [
        lambda f, _: of_frame(f, test="A"),
        lambda f, _: of_frame(f, test="C"),
        lambda f, _: of_frame(f, test=None),
        lambda f, _: of_frame(f[:100].assign(domain="D").sample(frac=1).iloc[:, ::-1]),
        lambda f, _: of_frame(pd.concat([f[:1].assign(domain="D"), f[300:]])),
        lambda f, folder: of_csv(f, folder, test="B"),
        lambda f, _: Domains.from_arrays(f.iloc[:9, :50].to_numpy("f4"), f.label[:9], [0] * 9),
    ],
)
def test_evaluate_refuses_training_rows_however_they_come(memorised, make, tmp_path):
    frame, model = memorised
    model.save(tmp_path / "m")
    for scored in (model, icrm.load(tmp_path / "m"), icrm.adapt(model, "LAME")):
        with pytest.raises(UserError, match=r'trained or chosen on.*seen="mark"'):
            icrm.evaluate(scored, make(frame, tmp_path))


def test_seen_rows_are_marked_or_skipped_on_request(memorised):
    frame, model = memorised
    honest = accuracy(model, of_frame(frame, val="C"))
    marked = icrm.evaluate(model, of_frame(frame, test=None), [0], None, "accuracy", seen="mark")
    assert marked.seen.tolist() == [True, True, True, False]
    assert marked.value[0] > 95
    mixed = of_frame(frame.assign(domain="D"))
    assert accuracy(model, mixed, seen="skip") == accuracy(model, of_frame(frame[300:])) == honest


def test_training_pictures_are_known_under_other_names_and_as_arrays(tmp_path):
    rows = write_pictures(tmp_path / "data", domains="abc")
    model = fit(Domains.from_folder(tmp_path / "data", test="c"), steps=1)
    for new, old in (("x", "a"), ("y", "c")):
        shutil.copytree(tmp_path / "data" / old, tmp_path / "new" / new)
    pixels = np.stack([np.asarray(Image.open(tmp_path / "data" / path))[None] for path, *_ in rows])
    arrays = Domains.from_arrays(pixels[:10], [label for _, label, _ in rows[:10]], ["x"] * 10)
    for data in (Domains.from_folder(tmp_path / "new"), arrays):
        with pytest.raises(UserError, match=r"trained or chosen on x \(10"):
            icrm.evaluate(model, data)


def test_a_longer_job_is_not_tested_on_what_the_shorter_one_trained_on(tmp_path):
    frame, constant = noise(20), {"lr_schedule": "constant"}
    train_on_csv(frame, tmp_path, "--test_envs", 2, job="short", **constant).ok()
    longer = ("--continue_from", tmp_path / "short")
    train_on_csv(frame, tmp_path, *longer, steps=5, **constant).refused("--test_envs 2")
    assert not (tmp_path / "job").exists()
    train_on_csv(frame, tmp_path, *longer, "--test_envs", 2, steps=5, **constant).ok()


def test_images_that_are_overwritten_in_place_are_noticed(tmp_path):
    data, rng = tmp_path / "data", np.random.default_rng(0)
    for name in (f"{d}/{c}/{i:03}.bmp" for d in "AB" for c in "xy" for i in range(100)):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype="uint8")).save(data / name)
    settle(data)
    train_on(data, tmp_path / "job").ok()
    shutil.copy2(data / "A/x/001.bmp", data / "B/x/001.bmp")  # Its size and time stay.
    assert os.stat(data / "B/x").st_mtime == 1e9  # noqa: PTH116
    assert "1 of B in A" in cli("prepare", "ImageDomains", "--data_dir", data).ok().err
    train_on(data, tmp_path / "job").refused("was trained on data with files")
    cli("evaluate", "--input_dir", tmp_path / "job").refused("was trained on data with files")


def test_a_finished_job_gives_the_error_of_a_file_that_was_replaced(tmp_path, in_process):
    flags = ("--datasets", "TableDomains", "--data_dir", tmp_path / "t.csv", "--algorithms", "ERM")
    train_on_csv(noise(20), tmp_path).ok()
    sweep(tmp_path / "sweep", *flags, "--single_test_envs").ok()
    broken = noise(30).assign(label=lambda f: f.label.mask(f.index == 4))
    train_on_csv(broken, tmp_path).refused("row 6: the label is missing")
    sweep(tmp_path / "sweep", *flags, "--single_test_envs").refused("row 6")
    (tmp_path / "t.csv").unlink()
    again = train(tmp_path / "job", "ERM", "TableDomains", "--data_dir", tmp_path / "t.csv")
    assert "done already" in again.ok().out


def test_a_module_of_ones_own_gets_the_values_as_they_were_given():
    frame = noise(50).assign(f0=lambda f: 100 + f.label, f1=lambda f: f.index)
    module = torch.nn.Linear(4, 2)
    module.weight.data, module.bias.data = (
        torch.eye(4)[[0, 0]] * torch.tensor([[0], [1]]),
        torch.tensor([100.5, 0]),
    )
    assert accuracy(module, of_frame(frame)) == 100
