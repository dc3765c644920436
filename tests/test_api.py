"""The Python API."""

import gc
import io
import os
import random
import re
import signal
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.errors import DivergedError
from domainbed_icrm.runtime import state
from domainbed_icrm.train.training import Training
from tests.builders import same
from tests.helpers import TINY, cli, records, train
from tests.pictures import write_pictures
from tests.plugins import ALGORITHMS, WRAPPED
from tests.report.sweeps import tidy

QUICK = TINY | {"steps": 3}


def sites(count=6, each=30, shape=(2,), seed=0):
    rng = np.random.default_rng(seed)
    domain, y = np.repeat(np.arange(count), each), rng.integers(2, size=count * each)
    x = rng.normal(size=(count * each, *shape))
    return (x.T + 3 * y + rng.normal(0, 4, count)[domain]).T, y, domain


@pytest.fixture(scope="module")
def data():
    return Domains.from_arrays(*sites(), test=[4, 5], val=3)


@pytest.fixture(scope="module")
def model(data):
    return icrm.fit("ICRM", data, **QUICK | {"steps": 30, "checkpoint_freq": 10})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ICRM", "VREx_MAP"])
def test_fit_and_train_give_the_same_weights_with_or_without_a_folder(name, tmp_path):
    flags = ("--seed", 5, "--trial_seed", 2, "--hparams_seed", 1)
    train(tmp_path / "command", name, "GaussianShift", *flags, checkpoint_freq=1).ok()
    data = Domains.from_name("GaussianShift")
    job = QUICK | {"seed": 5, "trial_seed": 2, "hparams_seed": 1, "checkpoint_freq": 1}
    for checkpoint in ("selected", "last"):
        expected = icrm.load(tmp_path / "command", checkpoint)
        for folder in (None, tmp_path / "call"):
            found = icrm.fit(name, data, checkpoint=checkpoint, output_dir=folder, **job)
            assert same(found.state_dict(), expected.state_dict())
            assert found.record["icrm"]["context_acc"] == expected.record["icrm"]["context_acc"]
            assert found.history.loss.tolist() == [r["loss"] for r in records(tmp_path / "command")]


def test_a_folder_of_images_gives_the_commands_job_and_scores(tmp_path):
    write_pictures(tmp_path / "data", domains="abc")
    flags = ("--data_dir", tmp_path / "data", "--test_envs", 1)
    train(tmp_path / "job", "ICRM", "ImageDomains", *flags).ok()
    stored, data = icrm.load(tmp_path / "job"), Domains.from_folder(tmp_path / "data", test="b")
    assert same(icrm.fit("ICRM", data, **QUICK).state_dict(), stored.state_dict())
    for given_data in (data, Domains.from_folder(tmp_path / "data")):
        scores = icrm.evaluate(stored, given_data, metrics="accuracy")
        assert set(scores.environment) == {"b"}
        assert list(scores.value / 100) == pytest.approx(stored.record["icrm"]["context_acc"]["1"])
    chosen = icrm.fit("ERM", Domains.from_folder(tmp_path / "data", test="a", val="c"), **QUICK)
    assert chosen.record["icrm"]["roles"] == ["test", "train", "val"]


def test_scoring_a_training_domain_is_refused(tmp_path, printed):
    write_pictures(tmp_path, domains="abc")
    model = icrm.fit("ERM", Domains.from_folder(tmp_path), **QUICK)
    assert "The test domain is the first, 'a'" in printed.readouterr().err
    with pytest.raises(UserError, match="trained or chosen on c"):
        icrm.evaluate(model, Domains.from_folder(tmp_path, test="c"))


def test_evaluate_gives_the_logged_accuracies_in_percent(model, data):
    scores = icrm.evaluate(model, data)
    assert list(scores.columns) == ["environment", "scenario", "context", "metric", "value"]
    assert set(scores.scenario) == {"iid"}
    accuracy = scores[scores.metric == "accuracy"].pivot(
        index="environment", columns="context", values="value"
    )
    logged = list(model.record["icrm"]["context_acc"].values())
    assert list(accuracy.index) == ["4", "5"]
    assert accuracy.to_numpy() == pytest.approx(100 * np.array(logged))
    best = model.history.loc[model.history.validation.idxmax()]
    assert model.history.step.tolist() == [0, 10, 20, 29]
    assert (best.step, best["test@4"]) == (model.record["step"], pytest.approx(accuracy[4].mean()))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ALGORITHMS, *WRAPPED])
def test_a_saved_model_predicts_the_same(name, tmp_path):
    x, y, domain = sites(3, 8, (1, 16, 16))
    model = icrm.fit(name, Domains.from_arrays(x, y, domain, test=2), **QUICK | {"steps": 1})
    icrm.save(model, tmp_path / "m.safetensors")
    loaded = icrm.load(tmp_path / "m.safetensors")
    assert os.listdir(tmp_path) == ["m.safetensors"]
    labels = y[3:7] if model.method.uses_labels else None
    assert torch.equal(*(m.predict(x[:3], x[3:7], labels) for m in (model, loaded)))
    assert loaded.history.equals(model.history)
    assert (loaded.class_names, loaded.hparams) == (["0", "1"], model.hparams)


def test_a_damaged_or_foreign_file_is_refused(model, tmp_path):
    model.save(path := tmp_path / "m.safetensors")
    whole = path.read_bytes()
    for content, words in (
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (whole.replace(b"quick", b"paper"), "checksum"),
        (whole[:100], "damaged"),
        (whole.replace(b'"format":"3"', b'"format":"4"'), "newer"),
    ):
        path.write_bytes(content)
        with pytest.raises(UserError, match=words):
            icrm.load(path)


def test_predict_takes_arrays_of_any_type_and_names_a_bad_one(model):
    x = np.arange(12).reshape(6, 2)
    expected = model.predict(torch.tensor(x).float(), torch.tensor(x[:3]).float())
    for given_x in (
        x,
        x.astype(np.float16),
        x.astype(">f8"),
        x.tolist(),
        torch.tensor(x).double(),
        x[::-1][::-1],
    ):
        assert torch.equal(model.predict(given_x, context=given_x[:3]), expected)
    for arguments, words in (
        ((x * np.nan,), "x holds NaN"),
        ((x, [[0, 0], [np.inf, 0]]), "context, row 1.*no finite number"),
        ((x[:, :1],), "x has 1 columns, but the model takes 2"),
        ((x, [["a", "b"]]), "context, row 0.*no finite number"),
    ):
        with pytest.raises(UserError, match=words):
            model.predict(*arguments)


def process_state():
    cudnn = torch.backends.cudnn
    flags = [cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32, torch.is_grad_enabled()]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    rest = [torch.get_num_threads(), torch.initial_seed(), gc.isenabled(), gc.get_freeze_count()]
    return [state.random_state(), flags, handlers, rest, sys.stdout, sys.stderr, dict(os.environ)]


@pytest.mark.parametrize("folder", [None, "job"])
def test_no_call_changes_the_process_or_writes_unasked(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("It set a signal's handler."))
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("It tuned the allocator."))
    icrm.fit("ICRM", Domains.from_arrays(*sites()), **QUICK)  # Libraries set variables on import.
    random.seed(1), torch.manual_seed(2)
    with torch.no_grad():
        before = process_state()
        data = Domains.from_name("GaussianShift")
        model = icrm.fit("VREx_MAP", data, output_dir=folder, **QUICK)
        icrm.evaluate(model, data)
        assert os.listdir() == [folder] * bool(folder)
        model.save("m")
        icrm.load("m")
        with pytest.raises(DivergedError):
            icrm.fit("ERM", data, **QUICK | {"lr": 1e30, "steps": 20})
        assert same(process_state(), before)


def test_a_call_with_a_folder_resumes_and_its_results_are_collected(data, tmp_path, monkeypatch):
    job, step = QUICK | {"steps": 6, "checkpoint_freq": 2, "checkpoint": "last"}, Training.step

    def interrupted(training, number):
        if number == 4:
            raise KeyboardInterrupt
        return step(training, number)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            icrm.fit("ICRM", data, output_dir=tmp_path, **job)
    other = Domains.from_arrays(*sites(seed=1), test=[4, 5], val=3)
    for _ in range(2):  # Unfinished, and then done.
        with pytest.raises(UserError, match="data"):
            icrm.fit("ICRM", other, output_dir=tmp_path, **job)
        resumed = icrm.fit("ICRM", data, output_dir=tmp_path, **job)
    assert "Resuming after 3 steps" in (tmp_path / "out.txt").read_text()
    assert same(resumed.state_dict(), icrm.fit("ICRM", data, **job).state_dict())
    table = icrm.results(tmp_path)
    assert table.astype(str).to_dict("records") == tidy(tmp_path)
    assert "one trial" in " ".join(table.attrs["notes"])
    cli("evaluate", "--input_dir", tmp_path).refused("given in Python")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_in_a_terminal_and_not_in_a_pipe(data, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel.iostream", raising=False)
    for stream, chosen, shown in (
        (Terminal, None, True),
        (Terminal, False, False),
        (io.StringIO, None, False),
    ):
        monkeypatch.setattr(sys, "stderr", stream())
        icrm.fit("ERM", data, progress=chosen, preset="quick", steps=3)
        assert bool(re.search(r"ERM: .*1/3.*val \d", sys.stderr.getvalue())) == shown


X, Y, DOMAIN = sites(3, 10)


def changed(values, value):
    return [*values[:7], value, *values[8:]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y": Y[:-1]}, "y has 29 rows, but x has 30"),
        ({"domain": DOMAIN[:2]}, "domain has 2 rows"),
        ({"x": changed(X[:, None], [[0, np.nan]])}, "x holds NaN .* row 7"),
        ({"x": X[:, None] * 1e300}, "x holds NaN or infinity"),
        ({"x": changed(X, [0])}, "x must be numbers"),
        ({"x": ["a"] * 30}, "x must be numbers"),
        ({"x": []}, "x must have a row"),
        ({"x": np.zeros((30, 32, 32, 3))}, "x has the shape .* channels"),
        ({"y": changed(Y, np.nan)}, "row 7: the label is missing"),
        ({"y": changed(["cat"] * 30, np.nan)}, "label is missing"),
        ({"y": X[:, 0]}, "If they are measurements"),
        ({"y": np.eye(2)[Y]}, "y must have one value"),
        ({"y": [1] * 30}, "y has only the class '1'"),
        ({"domain": changed(DOMAIN, None)}, "domain is missing"),
        ({"domain": "site"}, "domain must have one value"),
        ({"split": ["training"] * 29 + ["holdout"]}, "split must be .* 'holdout'"),
        ({"split": ["test"] * 30}, "data has no training domain"),
        ({"split": ["train"] * 30, "test": 1}, "leave out test"),
        ({"test": "3"}, "test names the domain '3'"),
        ({"test": 1, "val": [1.0]}, "test and val both"),
        ({"domain": [0] * 30, "test": 0}, "no training domain"),
        ({"order": ["May"] * 30}, "the order holds 'May'"),
    ],
)
def test_bad_arrays_are_refused_by_the_name_of_their_argument(changes, words):
    with pytest.raises(UserError, match=words):
        icrm.fit(
            "ERM", Domains.from_arrays(**{"x": X, "y": Y, "domain": DOMAIN} | changes), steps=1
        )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, d: icrm.fit("ICRM", X), "data must be Domains"),
        (lambda m, d: icrm.fit("IRCM", d), "Unknown algorithm"),
        (lambda m, d: icrm.fit("ICRM", d, n_layers=2), "'n_layer'"),
        (lambda m, d: icrm.fit("ICRM", d, lr=object()), "lr must be"),
        (lambda m, d: icrm.fit("ICRM", d, seed=-1), "seed must be"),
        (lambda m, d: icrm.fit("ICRM", d, holdout_fraction=2), "holdout_fraction must be"),
        (lambda m, d: icrm.fit("ICRM", d, tensorboard=True), "output_dir"),
        (lambda m, d: icrm.evaluate(m, d, [-1]), "context_sizes must be"),
        (lambda m, d: icrm.evaluate(m, d, scenario="otter"), "'other'"),
        (lambda m, d: icrm.evaluate(m, d, metrics="acuracy"), "'accuracy'"),
        (lambda m, d: icrm.evaluate("model", d), "model must be"),
        (
            lambda m, d: icrm.evaluate(m, Domains.from_arrays(X[:, 0], Y, DOMAIN)),
            "data has 1 columns",
        ),
        (
            lambda m, d: icrm.evaluate(m, Domains.from_arrays(X, Y + 1, DOMAIN)),
            "data has the classes 2",
        ),
        (lambda m, d: icrm.adapt(m, "BN_Adapt"), "BatchNorm"),
        (lambda m, d: icrm.adapt(m, "TENT", tent_step=1), "'tent_steps'"),
        (lambda m, d: icrm.load("nowhere"), "There is no nowhere"),
        (lambda m, d: icrm.results(".", selection="best"), "selection must be"),
        (lambda m, d: Domains.from_name("FEMNIST"), "needs data_dir"),
        (lambda m, d: Domains.from_name("GaussianShift", test="+7.2"), "leave out test"),
    ],
)
def test_bad_calls_are_refused_by_name(model, data, call, words):
    with pytest.raises(UserError, match=words):
        call(model, data)


def test_one_domain_trains_and_has_nothing_to_test(tmp_path):
    data = Domains.from_arrays(X, Y, ["only"] * 30)
    model = icrm.fit("ICRM", data, **QUICK)
    assert model.history.validation.between(0, 100).all()
    for call in (
        lambda: icrm.evaluate(model, data),
        lambda: icrm.fit("ERM", data, output_dir=tmp_path / "job"),
    ):
        with pytest.raises(UserError, match="data has no test domain"):
            call()
    assert not (tmp_path / "job").exists()


def test_labels_may_be_texts_and_new_data_may_lack_a_class(printed):
    x, y, domain = sites()
    names = np.array(["well", "ill"])[y]
    names[-1] = "odd"
    model = icrm.fit("ERM", Domains.from_arrays(x, names, domain, test=5), preset="quick", steps=50)
    assert model.class_names == ["ill", "odd", "well"]
    assert re.search(r"warning: .*odd", printed.readouterr().err)
    well = x[names == "well"]
    scores = icrm.evaluate(
        model,
        Domains.from_arrays(well, ["well"] * len(well), [0] * len(well)),
        [0],
        metrics="accuracy",
        seen="mark",
    )
    assert scores.value.item() == pytest.approx(
        100 * (model.predict(well).argmax(1) == 2).float().mean().item()
    )
    assert scores.value.item() > 20


@given(
    st.lists(
        st.tuples(
            st.integers(8, 11),
            st.sampled_from("abc"),
            st.sampled_from(["train", "Test "]),
            st.integers(0, 4),
        ),
        min_size=1,
    )
)
def test_every_row_lands_once_in_its_own_environment_with_its_own_label(rows):
    y, domain, split, order = zip(*rows, strict=True)
    dataset = Domains.from_arrays(
        np.arange(len(rows)), y, domain, split, order, standardize=False, features=0
    ).dataset
    assert dataset.class_names == [str(label) for label in sorted(set(y))]
    numbers = [[int(x) for x, _ in env] for env in dataset]
    assert sorted(n for part in numbers for n in part) == list(range(len(rows)))
    for env, own in zip(dataset, numbers, strict=True):
        assert {(domain[n], split[n].strip().lower()) for n in own} == {(env.name, env.role)}
        assert [int(dataset.class_names[label]) for label in env.labels] == [y[n] for n in own]
        assert [order[n] for n in own] == sorted(order[n] for n in own)


def test_numpy_torch_lists_and_frames_are_the_same_data():
    split = np.array(["train", "val", "test"])[DOMAIN]
    frame = pd.DataFrame(
        {"a": X[:, 0], "y": Y.astype(float), "b": X[:, 1], "site": DOMAIN, "split": split}
    )
    frame.index = frame.index[::-1]
    forms = [
        Domains.from_arrays(X, Y, DOMAIN, split),
        Domains.from_arrays(
            torch.tensor(X), torch.tensor(Y)[:, None], list(torch.tensor(DOMAIN)), test=2, val=1
        ),
        Domains.from_arrays(X.tolist(), Y.tolist(), list(map(str, DOMAIN)), split=list(split)),
        Domains.from_frame(frame, label="y", domain="site", split="split"),
        Domains.from_frame(frame.astype({"site": "category", "y": "Int64"}), "y", "site", "split"),
    ]
    prints = [data.dataset.fingerprint for data in forms]
    assert (len(set(prints[:3])), len(set(prints[3:]))) == (1, 1)
    model = icrm.fit("ERM", forms[3], **QUICK)
    assert torch.equal(model.predict(frame[frame.columns[::-1]]), model.predict(X))
    reordered = Domains.from_frame(frame, "y", "site", "split", features=["b", "a"])
    assert icrm.evaluate(model, reordered).equals(icrm.evaluate(model, forms[3]))
    for changes, words in (
        ({"label": "yy"}, "label names 'yy'.*'y'"),
        ({"categorical": "c"}, "categorical_columns names 'c'"),
        ({"features": ["a", "y"]}, "names 'y', which is none of the features"),
        ({"frame": frame.assign(b=np.inf)}, "row 29: the column 'b' holds 'inf'"),
    ):
        with pytest.raises(UserError, match=words):
            Domains.from_frame(
                **{"frame": frame, "label": "y", "domain": "site", "split": "split"} | changes
            )


@pytest.mark.slow
def test_an_adaptation_and_a_plain_module_are_scored_as_the_commands_score(tmp_path):
    write_pictures(tmp_path / "data", domains="abc")
    train(tmp_path / "job", "ERM", "ImageDomains", "--data_dir", tmp_path / "data", steps=9).ok()
    flags = ("--algorithms", "TENT", "--hparams", '{"tent_lr": 0.5}')
    cli("evaluate", "--input_dir", tmp_path / "job", *flags).ok()
    (logged,) = records(tmp_path / "job", "evaluations.jsonl")
    model, data = icrm.load(tmp_path / "job"), Domains.from_folder(tmp_path / "data")
    scores = icrm.evaluate(icrm.adapt(model, "TENT", tent_lr=0.5), data, metrics="accuracy")
    assert list(scores.value / 100) == pytest.approx(logged["icrm"]["context_acc"]["0"])
    plain = torch.nn.Linear(2, 2)
    found = icrm.evaluate(plain, Domains.from_arrays(X, Y, [0] * 30), [0], metrics="accuracy")
    right = plain(torch.tensor(X).float()).argmax(1).numpy() == Y
    assert found.value.item() == pytest.approx(100 * right.mean())
