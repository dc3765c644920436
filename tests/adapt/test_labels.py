"""A few labels at a new site: in every call, for classes and for regression."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from tests.helpers import cli, sampled

NAME, TESTS = "ICRM_Gaussian", [16, 17, 18, 19]
rng = np.random.default_rng(0)
SITE = np.arange(20 * 60) // 60
#: A site moves its classes by as much as they are apart, so only labels tell which is which.
CLASS, OFFSET = rng.integers(3, size=len(SITE)), rng.normal(0, 2, 20)[SITE]
CENTRES = 2 * np.eye(3)[None, :, :2] + rng.normal(0, 1.5, (20, 3, 2))
X = CENTRES[SITE, CLASS] + rng.normal(0, 0.3, (len(SITE), 2))
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "site": SITE})
TARGETS = {
    "classification": np.array(["low", "mid", "top"], object)[CLASS],
    "regression": 100 + 10 * (X[:, 0] + OFFSET + rng.normal(0, 0.3, len(SITE))),
}
NEW = SITE == 16


def data_for(task, **more):
    frame = FRAME.assign(y=TARGETS[task], **({"time": range(len(SITE))} if more else {}))
    return Domains.from_frame(frame, "y", "site", test=TESTS, task=task, **more)


def first(labels, count):
    return [label if place < count else None for place, label in enumerate(labels)]


def score(model, data, **more):
    scores = icrm.evaluate(model, data, [40], metrics=data.task.metric, **more)
    return scores.value[scores.metric == data.task.metric].mean()


@pytest.fixture(scope="module", params=TARGETS)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def data(task):
    return data_for(task)


@pytest.fixture(scope="module")
def trained(data):
    return icrm.fit(NAME, data, steps=100, gaussian_trust=0.6)


@pytest.fixture(scope="module")
def erm(data):
    return icrm.fit("ERM", data, steps=100)


@pytest.fixture(scope="module")
def adapted(erm, data):
    return icrm.adapt(erm, NAME, source=data, gaussian_trust=0.6)


@pytest.fixture(params=["trained", "adapted"])
def model(request, task):
    return request.getfixturevalue(request.param).reset()


def test_more_labels_give_better_scores(model, data, task):
    none, few, many = (score(model, data, labels=count) for count in (0, 3, 20))
    if task == "regression":
        assert none > 10 > few > many
    else:
        assert none + 5 < few < many > 90


def test_fine_tuning_uses_labels_and_nothing_else(erm, data, task):
    tuned = icrm.adapt(erm, "FineTune", source=data)
    x, y = FRAME[NEW], TARGETS[task][NEW]
    assert tuned.predict(x, x).equal(erm.predict(x))
    if task == "regression":
        residual = (y - erm.predict_labels(x))[:5].mean()
        found = tuned.predict_labels(x, x, first(y, 5))
        assert found == pytest.approx(erm.predict_labels(x) + residual, abs=1e-3)
    else:
        assert score(tuned, data, labels=20) > score(erm, data) + 10


def test_every_way_to_give_labels_gives_the_same(model, task, tmp_path):
    x, context, y = FRAME[NEW][40:], FRAME[NEW][:40], first(TARGETS[task][NEW][:40], 6)
    expected = model.predict(x, context, y)
    assert not expected.allclose(model.predict(x, context), atol=0.1)
    close = {"atol": 2e-3, "rtol": 1e-3}
    assert_close(model.predict(x, context, [None] * 40), model.predict(x, context), **close)
    for gaps in (
        pd.Series(y),
        pd.Series(y).convert_dtypes(),
        pd.Series(y, dtype=object).fillna(""),
    ):
        assert_close(model.predict(x, context, gaps.array), expected)
    assert_close(model.predict(x, context.assign(y=y), "y"), expected)
    stream = model.stream()
    stream.predict(context, y)
    assert_close(stream.predict(x[:1]), expected[:1], **close)
    model.observe(context[:6], y[:6]).observe(context[6:])
    assert_close(model.predict(x), expected, **close)
    model.save(tmp_path / "model.safetensors")
    loaded = icrm.load(tmp_path / "model.safetensors")
    assert_close(loaded.predict(x, context, y), expected)
    if hasattr(model, "adapter"):
        assert_close(loaded.predict(x), expected, **close)


def test_unlabeled_rows_never_push_labelled_ones_out(erm, data, task):
    model = icrm.adapt(erm, NAME, source=data, gaussian_window=10, gaussian_trust=0.6)
    x, y = FRAME[NEW], TARGETS[task][NEW]
    expected = model.predict(x[50:51], x.iloc[np.r_[:4, 44:50]], first(y[:10], 4))
    stream = model.stream(window=10)
    assert_close(stream.predict(x[:51], first(y[:51], 4))[-1:], expected, atol=2e-3, rtol=1e-3)
    model.observe(x[:4], y[:4]).observe(x[40:45]).observe(x[45:50])
    assert_close(model.predict(x[50:51]), expected, atol=2e-3, rtol=1e-3)


@settings(max_examples=12, phases=[Phase.generate])
@given(st.integers(0, 119), st.integers(0, 3), st.sampled_from([0.1, 1]), st.booleans())
def test_a_querys_own_label_never_changes_its_prediction(adapted, task, row, other, share, in_time):
    x, known = FRAME[SITE >= 18], np.random.default_rng(row).random(120) < share
    y = np.where(known, TARGETS[task][SITE >= 18], None)
    changed = y.copy()
    changed[row] = [*np.unique(TARGETS[task])[:3], None][other]
    order = np.arange(120) // 2 if in_time else None
    adapted.reset()
    before, after = (adapted.predict(x, labels=own, order=order) for own in (y, changed))
    assert_close(after[row], before[row], atol=2e-3, rtol=1e-3)
    assert not before.allclose(adapted.predict(x, order=order), atol=0.1)
    if in_time:
        assert_close(after[:row], before[:row], atol=2e-3, rtol=1e-3)


def test_a_row_learns_from_all_other_labels_of_its_site(model, task):
    x, y = FRAME[SITE >= 18], TARGETS[task][SITE >= 18]
    found = model.predict(x.assign(y=y), domain="site", labels="y")
    assert_close(found[:1], model.predict(x[:1], x[1:60], y[1:60]), atol=2e-3, rtol=1e-3)


def test_in_time_only_the_first_rows_have_labels():
    data = data_for("regression", order="time")
    frame, y = FRAME[["a", "b"]], TARGETS["regression"]
    model = icrm.adapt(
        LinearRegression().fit(frame[SITE < 16], y[SITE < 16]), "FineTune", source=data
    )
    residuals = y[NEW] - model.predict_labels(frame[NEW])
    known = [residuals[: min(place, 3)].mean() if place else 0 for place in range(60)]
    scores = icrm.evaluate(model, data, [10], metrics="rmse", labels=3).set_index("environment")
    assert scores.value["16"] == pytest.approx(np.sqrt(np.mean((residuals - known) ** 2)), rel=1e-3)
    assert set(scores.labels) == {3}


def test_offsets_are_sized_on_sites_that_a_model_has_not_learnt_by_heart():
    """The trees know each training site by a column, so their own residuals show no offset."""
    frame, y = FRAME[["a", "b"]].assign(age=SITE * 7 % 20), TARGETS["regression"]
    trees = ExtraTreesRegressor(10, random_state=0).fit(frame[SITE < 16], y[SITE < 16])
    data = Domains.from_frame(
        frame.assign(y=y, site=SITE), "y", "site", test=TESTS, task="regression"
    )
    effects, mean = (icrm.adapt(trees, name, source=data) for name in (NAME, "FineTune"))
    assert score(effects, data, labels=5) < 1.05 * score(mean, data, labels=5) < score(trees, data)


def test_where_sites_do_not_differ_one_label_does_no_harm():
    y = X[:, 0] + np.random.default_rng(1).normal(size=len(X))
    data, module = (
        Domains.from_arrays(X, y, SITE, test=TESTS, task="regression"),
        nn.Linear(2, 1, bias=False),
    )
    module.weight.data = torch.tensor([[1.0, 0]])
    assert score(icrm.adapt(module, NAME, source=data), data, labels=1) < 1.01 * score(module, data)


def test_labels_follow_the_names_of_ones_own_outputs():
    names, module = ["top", "low", "mid"], nn.Linear(2, 3)
    model = icrm.adapt(module, NAME, source=data_for("classification"), class_names=names)
    y = TARGETS["classification"][NEW]
    assert (model.predict_labels(X[NEW][30:], X[NEW][:30], y[:30]) == y[30:]).mean() > 0.8


def test_labels_that_cannot_be_used_are_refused(model, erm, data, task):
    x, y = FRAME[NEW], TARGETS[task][NEW]
    for call, words in [
        (lambda: erm.predict(x, x, y), NAME),
        (lambda: erm.predict(x, labels=y), NAME),
        (lambda: erm.observe(x, y), NAME),
        (lambda: icrm.evaluate(erm, data, labels=5), NAME),
        (lambda: icrm.evaluate(model, data, labels=-1), "labels must be"),
        (lambda: icrm.evaluate(model, data, [9], "online", labels=5), "its own context"),
        (lambda: model.predict(x, x, y[:5]), "5 rows"),
        (lambda: model.predict(x, x, ["unsure"] * 60), "unsure"),
        (lambda: model.predict(x, x, labels=y), "or else a context"),
    ]:
        with pytest.raises(UserError, match=words):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("task", sampled(["regression", "classification"], 2), indirect=True)
def test_an_export_takes_labels(adapted, task, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    about = icrm.export(adapted, tmp_path / "model.onnx", labels=True)
    y = first(TARGETS[task][NEW], 6)
    numbers = [about["classes"].index(own) if about["classes"] and own else own for own in y]
    given = {"x": X[NEW], "context": X[NEW], "context_labels": np.array(numbers, np.float32)}
    [found] = runtime.InferenceSession(tmp_path / "model.onnx").run(None, given)
    assert found == pytest.approx(adapted.predict(FRAME[NEW], FRAME[NEW], y).numpy(), abs=0.02)


@pytest.mark.slow
def test_the_commands_mark_a_result_with_labels(tmp_path):
    np.savez(
        tmp_path / "d.npz",
        x=X,
        label=CLASS,
        domain=SITE,
        split=np.where(SITE < 16, "train", "test"),
    )
    flags = ("--dataset", "ArrayDomains", "--data_dir", tmp_path / "d.npz", "--steps", 20)
    for name, hparams in (("ERM", "{}"), (NAME, '{"labels": 4}')):
        cli(
            "train",
            "--algorithm",
            name,
            *flags,
            "--hparams",
            hparams,
            "--output_dir",
            tmp_path / name,
        ).ok()
    cli("evaluate", "--input_dir", tmp_path / "ERM", "--labels", 9).refused(NAME)
    for count in (0, 9):
        cli(
            "evaluate", "--input_dir", tmp_path / "ERM", "--algorithms", NAME, "--labels", count
        ).ok()
    rows = cli("collect", "--input_dir", tmp_path).ok().out.splitlines()
    marked = {row.split("  ")[0] for row in rows if row.startswith(NAME) and "(uses labels)" in row}
    assert len(marked) == 2
    assert not any("labels=0" in row for row in marked)
