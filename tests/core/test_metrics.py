"""Metrics, choosing by them, searches, saved logits and costs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import calibration, metrics

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.core.metrics import Condensed, average_precision
from domainbed_icrm.core.task import Classification
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation import scores
from domainbed_icrm.jobs.rescoring import reload_data
from tests.helpers import cli, records, train
from tests.pictures import train_on, write_pictures
from tests.report.sweeps import means, text, tidy


def value(name, logits, y):
    return registry.metric(name).load()(logits, y)


@pytest.mark.filterwarnings("ignore")
@given(st.integers(1, 80), st.integers(2, 6), st.integers(0, 999), st.sampled_from([0, 1, 6]))
def test_metrics_agree_with_scikit_learn(n, classes, seed, digits):
    rng = np.random.default_rng(seed)
    logits, y = (
        rng.normal(0, 2, (n, classes)).round(digits).astype(np.float32),
        rng.integers(classes, size=n),
    )
    said, p, present = logits.argmax(1), softmax(logits.astype(float), 1), np.unique(y)
    expected = {
        "accuracy": metrics.accuracy_score(y, said),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, said),
        "worst_class_accuracy": metrics.recall_score(y, said, labels=present, average=None).min(),
        "macro_f1": metrics.f1_score(y, said, labels=present, average="macro"),
        "nll": metrics.log_loss(y, p, labels=range(classes)),
        "auroc": metrics.roc_auc_score(y, p[:, 1].round(12))
        if classes == len(present) == 2
        else np.nan,
    }
    if digits == 6:  # Else a confidence may lie on the edge of a bin.
        right, sure = calibration.calibration_curve(said == y, p.max(1), n_bins=15, pos_label=True)
        counts = np.histogram(p.max(1), 15, (0, 1))[0]
        expected["ece"] = np.abs(right - sure) @ counts[counts > 0] / n
    elif classes == 2:
        expected["auroc"] = (
            metrics.roc_auc_score(y, logits[:, 1].astype(float) - logits[:, 0])
            if len(present) == 2
            else np.nan
        )
    if len(present) == 1:
        expected |= dict.fromkeys(("balanced_accuracy", "worst_class_accuracy", "macro_f1"), np.nan)
    found = {name: value(name, logits, y) for name in expected}
    assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)


def test_saved_logits_give_the_records_metrics_row_by_row(tmp_path):
    write_pictures(tmp_path / "data", domains="abc")
    train_on(tmp_path / "data", tmp_path / "job", "ICRM").ok()
    flags = ("evaluate", "--input_dir", tmp_path / "job", "--save_logits", tmp_path / "logits")
    for scenario in ("iid", "iid", "mixed"):
        cli(*flags, "--scenario", scenario).ok()
    assert len(list((tmp_path / "logits").iterdir())) == 2
    saved = np.load(next((tmp_path / "logits").glob("job-ICRM-mixed*")))
    details = records(tmp_path / "job", "evaluations.jsonl")[-1]["icrm"]
    assert (saved["format"], saved["context_sizes"].tolist(), set(saved["environment"])) == (
        1,
        [0, 4],
        {"a"},
    )
    assert [path.split("/")[-2] for path in saved["path"]] == list(
        saved["class_names"][saved["label"]]
    )
    assert len(details["metrics"]) == 7
    for name, by_env in details["metrics"].items():
        assert [value(name, z, saved["label"]) for z in saved["logits"]] == pytest.approx(
            by_env["0"], abs=1e-5
        )
    model = icrm.load(tmp_path / "job")
    assert model.predict(model.preprocess(*saved["path"])).numpy() == pytest.approx(
        saved["logits"][0], abs=1e-5
    )


@pytest.mark.slow
def test_any_metric_can_choose_the_checkpoint_for_the_job_and_the_tables(tmp_path):
    flags = ("--checkpoint_freq", 3)
    for metric in ("accuracy", "ece"):
        train(tmp_path / metric, "ERM", "GaussianShift", *flags, steps=30, select_by=metric).ok()
    model, logged = icrm.load(tmp_path / "ece"), records(tmp_path / "ece")
    best = min(logged, key=lambda record: record["icrm"]["selection"]["value"])
    assert model.record["step"] == best["step"] != icrm.load(tmp_path / "accuracy").record["step"]
    splits = reload_data(model.args, model.hparams).validation()
    logits = np.concatenate([model.predict(s.env.load(s.indices)) for s in splits])
    expected = value("ece", logits, np.concatenate([s.labels for s in splits]))
    assert best["icrm"]["selection"]["value"] == pytest.approx(expected, abs=1e-5)
    cli("evaluate", "--input_dir", tmp_path, "--algorithms", "T3A").ok()
    found = means(tmp_path, metric="avg", context=0)
    accuracy = 100 * np.mean([row[0] for row in best["icrm"]["context_acc"].values()])
    assert [found[f"{name} [select_by=ece]"] for name in ("ERM", "T3A")] == pytest.approx(
        [accuracy] * 2
    )
    assert "chosen by ece, not by accuracy" in text(tmp_path)
    assert icrm.default_hparams("ERM", "IWildCam")["select_by"] == "macro_f1"


def test_a_metric_that_cannot_choose_is_refused(tmp_path):
    train(tmp_path / "a", select_by="f1_macro").refused("'macro_f1'")
    assert not (tmp_path / "a").exists()
    train(tmp_path / "b", "ERM", "RotatedDigits", select_by="auroc").refused("undefined")


@pytest.mark.slow
def test_a_search_reads_only_validation_data_and_the_record_holds_it(tmp_path, monkeypatch):
    train(tmp_path, "ERM", steps=30, context_sizes=[0, 20]).ok()
    model, asked, score_all = icrm.load(tmp_path), [], Evaluator.score_all

    def spy(self, splits, sizes, scenario=None, spare=(), *rest, **more):
        asked.append({split.env.role for split in [*splits, *spare]})
        return score_all(self, splits, sizes, scenario, spare, *rest, **more)

    monkeypatch.setattr(Evaluator, "score_all", spy)
    flags = ("evaluate", "--input_dir", tmp_path, "--algorithms", "T3A", "--scenario", "mixed")
    cli(*flags, "--search", '{"t3a_supports": [1, 3, null]}').ok()
    assert asked[:3] == [{"val", "train"}] * 3
    (record,) = records(tmp_path, "evaluations.jsonl")
    search = record["icrm"]["evaluation"]["search"]
    assert len(set(search["scores"])) > 1
    best = [1, 3, None][np.argmax(search["scores"])]
    assert (
        search["chosen"]
        == {"t3a_supports": best}
        == {"t3a_supports": record["hparams"]["t3a_supports"]}
    )
    cli(*flags, "--hparams", json.dumps(search["chosen"])).ok()
    assert (
        records(tmp_path, "evaluations.jsonl")[1]["icrm"]["context_acc"]
        == record["icrm"]["context_acc"]
    )
    assert "settings searched on validation data" in text(tmp_path)
    assert len({row["algorithm"] for row in tidy(tmp_path)}) == 3

    data = icrm.Domains.from_name("GaussianShift")
    scores = icrm.evaluate(icrm.adapt(model, "T3A"), data, scenario="mixed", search=search["grid"])
    assert scores.attrs["search"] == search
    accuracy = scores.query("metric == 'accuracy' and context == 20").value / 100
    assert list(accuracy) == pytest.approx(
        [row[1] for row in record["icrm"]["context_acc"].values()]
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--algorithms", "ERM", "--search"], "none is scored"),
        (["--search", '{"t3a_support": [1]}'], "'t3a_supports'"),
        (["--search", '{"t3a_supports": 1}'], "list of values"),
        (["--search", '{"t3a_supports": [0]}'], "at least 1"),
        (["--search", json.dumps({"t3a_supports": list(range(1, 1002))})], "limit"),
        (
            ["--search", '{"t3a_supports": [1]}', "--hparams", '{"t3a_supports": 2}'],
            "no value beside",
        ),
    ],
)
def test_a_faulty_search_is_refused(flags, words, tmp_path):
    train(tmp_path, "ERM", steps=1).ok()
    cli("evaluate", "--input_dir", tmp_path, "--algorithms", "T3A", *flags).refused(words)


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["ours", "host"])
def test_the_cost_counts_each_pass_of_the_backbone_and_no_check(whose, tmp_path, request):
    if whose == "host":
        request.getfixturevalue("host")
    write_pictures(tmp_path / "data", domains="abc")
    train_on(tmp_path / "data", tmp_path / "job").ok()
    flags = ("--algorithms", "TENT", "--hparams", '{"tent_steps": 3}')
    for given_flags in ((), flags):
        cli("evaluate", "--input_dir", tmp_path / "job", "--cost", *given_flags).ok()
    assert "cost" not in records(tmp_path / "job")[-1]["icrm"]
    plain, tent = (r["icrm"]["cost"] for r in records(tmp_path / "job", "evaluations.jsonl"))
    assert (plain["context"], plain["forward_per_query"], plain["backward_per_query"]) == (4, 1, 0)
    # Eight queries go in eight blocks, each with a context of four: three steps, then statistics.
    assert (tent["forward_per_query"], tent["backward_per_query"]) == (1 + 4 * 4, 3 * 4)
    assert min(tent["seconds_per_query"], tent["peak_bytes"], plain["peak_bytes"]) > 0


@given(st.integers(0, 99))
def test_average_precision_is_scikit_learns_also_with_ties(seed):
    rng = np.random.default_rng(seed)
    logits, labels = rng.integers(5, size=(40, 2)).astype(float), np.arange(40) % 7 // 6
    expected = metrics.average_precision_score(labels, logits[:, 1] - logits[:, 0])
    assert average_precision(logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize("order", [None, range(90)])
def test_with_many_classes_no_logit_is_kept_and_every_score_is_the_same(monkeypatch, order):
    x, y = np.random.default_rng(0).normal(size=(90, 4)), np.arange(90) % 5
    data = icrm.Domains.from_arrays(x, y, np.arange(90) % 3, order=order, test=[0, 1])
    model = icrm.fit("ICRM", data, steps=3)
    whole = icrm.evaluate(model, data, [0, 7])
    monkeypatch.setattr(scores, "MAX_LOGITS", 0)
    pooled = []
    monkeypatch.setattr(Classification, "curves", lambda _, kept, *rest: pooled.append(kept) or {})
    np.testing.assert_allclose(icrm.evaluate(model, data, [0, 7]).value, whole.value, 1e-6)
    assert {type(kept) for kept in pooled} == {Condensed}
    assert icrm.evaluate(model, data, [0], metrics=lambda logits, _: logits.size).value[0] == 150
