"""`compare`, from data to scores."""

import html
import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import domainbed_icrm as icrm
from domainbed_icrm.comparison import pieces
from domainbed_icrm.comparison.folds import folds_of
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.runtime.files import cache_root
from tests.builders import of_patients, patients
from tests.data import layouts
from tests.helpers import cli

FRAME = patients(8, 40)
QUICK = {"steps": 3, "jobs": 1, "context": 10}


def test_each_domain_is_held_out_once_and_is_no_part_of_its_folds_statistics(tmp_path):
    split = np.where((FRAME.hospital == "h7") | (FRAME.index < 16), "test", "train")
    FRAME.assign(split=split).drop(columns="dose").to_csv(tmp_path / "t.csv", index=False)
    columns = {"label_column": "outcome", "domain_column": "hospital"}
    folds = folds_of(icrm.Domains.from_name("TableDomains", tmp_path / "t.csv", **columns), 3, 0)
    assert sorted(name for fold in folds for name in fold.held_out) == [f"h{i}" for i in range(7)]
    for fold in folds:
        data, usable = icrm.Domains.of(fold.source), FRAME[split == "train"]
        assert [data.environments[i].name for i in data.indices("test")] == fold.held_out
        assert sum(map(len, data.environments)) == len(usable)
        mean = usable.pressure[~usable.hospital.isin(fold.held_out)].mean()
        assert data.dataset.readers[0].columns["pressure"]["mean"] == pytest.approx(mean)


def test_tiny_domains_leave_the_others_in_their_folds():
    tiny = FRAME[:4].assign(hospital=["a", "a", "z", "z"], age=[1.5, 2.5, 3.5, 4.5])
    plain, more = (folds_of(of_patients(f), 3, 0) for f in (FRAME, pd.concat([FRAME, tiny])))
    assert [set(fold.held_out) - {"a", "z"} for fold in more] == [set(f.held_out) for f in plain]


def test_names_classes_and_estimators_are_scored_as_they_would_be_alone():
    class Mine(ERM):
        pass

    scaled = make_column_transformer((StandardScaler(), ["age", "pressure"]))
    pipeline = make_pipeline(scaled, LogisticRegression())
    found = icrm.compare(of_patients(FRAME), ["ICRM_Gaussian", Mine, pipeline], 8, **QUICK)
    assert list(found.cells.index) == ["Constant", "ICRM_Gaussian", "Mine", "Pipeline"]
    assert found.with_context == ["ICRM_Gaussian"]
    held, rest = FRAME[FRAME.hospital == "h3"], FRAME[FRAME.hospital != "h3"]
    expected = 100 * pipeline.fit(rest, rest.outcome).score(held, held.outcome)
    assert found.by_domain.loc["h3", ("Pipeline", "plain", 0)] == pytest.approx(expected)


@pytest.mark.slow
def test_it_finds_a_real_gain_in_other_processes_and_best_is_what_fit_takes():
    data = of_patients(patients(16, 60))
    found = icrm.compare(data, ["LinearModel", "ContextNorm"], 2, steps=150, jobs=2)
    assert "Context helps." in str(found)
    assert icrm.fit(found.best, data, steps=1).args["algorithm"] == "ContextNorm"


@pytest.mark.parametrize("options", [{}, {"preset": "quick", "checkpoint_freq": 5, "lr": 0.3}])
def test_a_folds_model_is_the_same_though_its_checkpoints_score_only_validation(options):
    source = folds_of(of_patients(FRAME), 2, 0)[0].source
    spared, whole = (
        icrm.fit("ERM", icrm.Domains.of(replace(source, is_fold=is_fold)), steps=30, **options)
        for is_fold in (True, False)
    )
    assert "test@0" in whole.history
    assert "test@0" not in spared.history
    assert ("validation" in spared.history) == bool(options)
    assert spared.predict(FRAME).equal(whole.predict(FRAME))


def test_the_quick_methods_rows_show_first_and_agree_with_the_table(capsys):
    data, methods = of_patients(FRAME), ["ERM", "CentredLinear"]
    cells = icrm.compare(data, methods, 2, progress=True, **QUICK).cells
    rows = re.findall(r"(\w+) +accuracy: (.*)", capsys.readouterr().err)
    assert [name for name, _ in rows] == ["Constant", "CentredLinear", "ERM"]
    for name, text in rows:
        shown = cells.loc[name].iloc[:-1]
        assert text == ", ".join(f"{title} {cell}" for title, cell in shown.items() if cell)
    icrm.compare(data, ["LinearModel"], 2, **QUICK)
    assert capsys.readouterr() == ("", "")


def test_after_an_interruption_only_the_unfinished_folds_run(monkeypatch):
    ran, run = [], pieces.Piece.run

    def interrupted(piece):
        if len(ran) == 3 and stops.pop():
            raise KeyboardInterrupt
        ran.append(piece)
        return run(piece)

    data, stops = of_patients(FRAME), [False, True]
    calm = icrm.compare(data, ["LinearModel", "ERM"], 2, **QUICK)
    monkeypatch.setattr(pieces.Piece, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        icrm.compare(data, ["LinearModel", "ERM"], 2, **QUICK)
    assert icrm.compare(data, ["LinearModel", "ERM"], 2, **QUICK).table.equals(calm.table)
    assert len(ran) == 6
    assert not list((cache_root() / "compare").iterdir())


@pytest.mark.slow
def test_the_command_reads_a_file_of_amounts_in_order_and_writes_a_page(tmp_path):
    FRAME.assign(day=FRAME.index // 8).to_csv(tmp_path / "t.csv", index=False)
    columns = ("--label", "dose", "--domain", "hospital", "--order", "day", "--task", "regression")
    flags = ("--folds", 2, "--jobs", 1, "--hparams", '{"steps": 2}', "--html", tmp_path / "p.html")
    shown = cli("compare", tmp_path / "t.csv", *columns, *flags).ok().out
    assert "Mean rmse over 8 held-out domains (320 examples, 2 folds). Lower is better." in shown
    assert "no evidence that context helps" in shown
    assert shown.count("\nICRM") == 1  # ICRM_Gaussian needs classes.
    assert "Skewed" not in shown
    assert "Use LinearModel." in (tmp_path / "p.html").read_text()
    cli("compare", tmp_path / "t.csv", "--html", tmp_path / "t.csv").refused("an .html file")
    cli("compare", tmp_path / "none.csv").refused("There is no")


def test_image_folders_are_compared_without_their_test_domain(tmp_path):
    layouts.domains(tmp_path, "abcd", each=4)
    data = icrm.Domains.from_folder(tmp_path, test="d")
    found = icrm.compare(data, ["ERM"], image_size=16, **QUICK)
    assert list(found.by_domain.index) == ["a", "b", "c"]
    assert 'The preset is "quick"' in str(found)
    assert set(icrm.evaluate(found.fit("ERM"), data).environment) == {"d"}


def test_a_published_test_set_takes_no_part_even_under_the_same_names():
    data = icrm.Domains.from_name("RotatedDigits")
    for fold in folds_of(data, 2, 0):
        sizes = map(len, icrm.Domains.of(pickle.loads(pickle.dumps(fold.source))).environments)
        assert sorted(sizes) == [300] * 12 + [4200] * 12


def test_a_hyperparameter_is_called_unused_only_if_no_method_uses_it():
    found = icrm.compare(
        of_patients(FRAME), ["LinearModel", "ERM"], 2, linear_penalty=1, n_layer=1, **QUICK
    )
    assert [note for note in found.notes if "not used" in note] == [
        "The hyperparameter n_layer is not used by any of the methods."
    ]


def test_a_rare_class_is_judged_by_average_precision_and_two_domains_try_only_centring():
    frame = patients(2, 200)
    frame = frame[(frame.outcome == "well") | (frame.index % 25 < 2)]
    found = icrm.compare(of_patients(frame), **QUICK)
    assert found.metric.name == "average_precision"
    assert found.with_context == ["CentredLinear"]


def test_domains_without_a_score_are_named_and_count_in_a_pooled_figure():
    frame = patients(5, 200)
    frame = frame[(frame.outcome == "well") | ((frame.index % 35 < 5) & (frame.hospital < "h3"))]
    found = icrm.compare(of_patients(frame), ["LinearModel"], 5, jobs=1)
    assert "over 3 of 5 held-out domains" in str(found)
    assert "undefined in 2 domains: h3, h4" in found.notes[0]
    chances = np.zeros(len(frame))
    for name, own in frame.groupby("hospital").indices.items():
        model = icrm.fit("LinearModel", of_patients(frame, test=name), train_holdout=False)
        chances[own] = model.predict_proba(frame.iloc[own])[:, 0]
    expected = 100 * average_precision_score(frame.outcome == "ill", chances)
    assert float(found.cells.Pooled["LinearModel"]) == pytest.approx(expected, abs=0.06)


def test_a_rare_class_of_one_domain_is_judged_by_accuracy():
    frame = FRAME[(FRAME.outcome == "well") | (FRAME.index % 16 == 0)]
    assert icrm.compare(of_patients(frame), ["ERM"], **QUICK).metric.name == "accuracy"


def test_the_verdict_and_the_page_show_what_was_compared(tmp_path):
    frame = FRAME.drop(columns="age").assign(patient_id=FRAME.index, part=FRAME.age.round(-1))
    frame.to_csv(tmp_path / "wards.csv", index=False)
    columns = {"label_column": "dose", "domain_column": "hospital", "task": "regression"}
    data = icrm.Domains.from_name("TableDomains", tmp_path / "wards.csv", drop=["ward"], **columns)
    found = icrm.compare(data, ["LinearModel"], jobs=1)
    score = f"{found.domains.LinearModel['h3']:.3f}"
    page = html.unescape(found.to_html(tmp_path / "page.html").read_text())
    for shown in (" ".join(str(found).split()), page):
        assert "Data: wards.csv" in shown
        assert "Label: 'dose'" in shown
        assert "Features (3): 'pressure', 'outcome', 'part'" in shown
        assert "'ward' is dropped, 'patient_id' is headed as an identifier" in shown
        assert "The column 'part' alone explains 9" in shown
        assert re.search(rf"h3\D+40\D.*{score}", shown)


def test_the_final_fit_is_on_every_training_row_with_the_settings_that_were_measured(tmp_path):
    FRAME.drop(columns="dose").to_csv(tmp_path / "t.csv", index=False)
    columns = {"label_column": "outcome", "domain_column": "hospital"}
    for test, n_rows in ((None, 320), ("h7", 280)):
        data = icrm.Domains.from_name("TableDomains", tmp_path / "t.csv", test=test, **columns)
        found = icrm.compare(data, ["LinearModel"], seed=3, jobs=1, linear_penalty=50)
        rows = FRAME[FRAME.hospital != test]
        options = {"train_holdout": False, "linear_penalty": 50}
        alone = icrm.fit("LinearModel", of_patients(rows), **options)
        assert len(rows) == n_rows
        np.testing.assert_allclose(found.fit().predict(FRAME), alone.predict(FRAME), atol=1e-5)


@pytest.mark.parametrize(
    ("frame", "given", "cause"),
    [
        (patients(1), {}, "at least 2"),
        (FRAME, {"folds": 1}, "folds must be"),
        (FRAME, {"methods": ["ICRN"]}, "ICRM"),
        (FRAME, {"methods": [3]}, "a name, a class or an estimator"),
        (FRAME, {"metric": "rmse"}, "is for regression"),
        (FRAME, {"stepz": 3}, "steps"),
        (FRAME, {"methods": ["BN_Adapt"]}, "BN_Adapt: .* BatchNorm"),
    ],
)
def test_bad_input_is_refused(frame, given, cause):
    with pytest.raises(icrm.UserError, match=cause):
        icrm.compare(of_patients(frame), **QUICK | given)
