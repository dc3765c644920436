import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.reading import columns
from tests.data.layouts import open_dataset, put
from tests.helpers import TINY, cli, python, records, sweep, tiny, train

CLEAN = """domain,label,dose,colour,smoker
north,ill,1.5,red,true
north,well,,blue,false
north,ill,3.5,red,false
north,well,2.5,blue,true
south,ill,102.5,green,true
south,well,2.5,,false
"""
#: With north for training. dose has the mean 2.5 there, and the deviation sqrt(2/3).
STEP = 1.5**0.5
INPUTS = [
    [[0, 1, -STEP, 0, 1], [1, 0, 0, 1, -1], [0, 1, STEP, 0, -1], [1, 0, 0, 0, 1]],
    [[0, 0, 100 * STEP, 0, 1], [0, 0, 0, 0, -1]],
]


def frame_of(text=CLEAN):
    return pd.read_csv(io.StringIO(text))


def parquet():
    pytest.importorskip("pyarrow")
    return frame_of().set_index("domain").to_parquet()


SAVED = {
    "clean.csv": lambda: CLEAN,
    "zipped.csv.gz": lambda: gzip.compress(CLEAN.encode()),
    "columnar.parquet": parquet,
    "german.csv": lambda: CLEAN.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
    "excel.tsv": lambda: CLEAN.replace(",", "\t").replace("true", "TRUE").encode("utf-16"),
    "spaces.csv": lambda: CLEAN.replace(",", " , ").replace("\n", " \r\n"),
    "from R.csv": lambda: CLEAN.replace(",,", ",NA,"),
    "from UCI.csv": lambda: CLEAN.replace(",,", ",?,"),
    "title.csv": lambda: "Trial 7\n\n" + CLEAN + ",,,,\n\n",
    "joined.csv": lambda: CLEAN.replace("south", CLEAN.split()[0] + "\nsouth", 1),
    "index.csv": lambda: frame_of().to_csv(),
    "reversed.csv": lambda: frame_of().iloc[:, ::-1].to_csv(index=False),
    "last comma.csv": lambda: CLEAN.replace("\n", ",\n"),
    "old Mac.csv": lambda: CLEAN.replace("\n", "\r"),
}


def table(path, test_envs=(1,), **hparams):
    values = icrm.default_hparams("ERM", "TableDomains", **hparams)
    return icrm.get_dataset_class("TableDomains")(str(path), list(test_envs), values)


def inputs(dataset):
    return [env.load(np.arange(len(env))).numpy() for env in dataset]


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_give_the_same_inputs_fitted_on_training_alone(tmp_path, name):
    put(tmp_path / "own" / name, SAVED[name]())
    dataset = table(tmp_path / "own")
    for found, expected in zip(inputs(dataset), INPUTS, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert [env.labels.tolist() for env in dataset] == [[0, 1, 0, 1], [0, 1]]
    assert dataset.fingerprint == table(put(tmp_path / "c.csv", CLEAN), [0]).fingerprint


def test_a_frame_is_read_as_its_file_is(tmp_path):
    data = Domains.from_frame(frame_of(), "label", "domain", test="south")
    dataset = table(put(tmp_path / "c.csv", CLEAN), test_domains="south")
    assert data.dataset.fingerprint == dataset.fingerprint
    assert [x.tolist() for x in inputs(data.dataset)] == [x.tolist() for x in inputs(dataset)]
    assert (
        table(
            put(tmp_path / "d.csv", CLEAN.replace("102", "103")), test_domains="south"
        ).fingerprint
        != dataset.fingerprint
    )


def test_validation_domains_are_not_fitted_on(tmp_path):
    path = put(tmp_path / "c.csv", CLEAN + "west,ill,9e9,pink,true\nwest,well,9e9,pink,true\n")
    data = Domains.from_name("TableDomains", path, test="south", val="west")
    model = icrm.fit("ERM", data, steps=1, **TINY)
    assert model.readers[0].columns["dose"]["mean"] == 2.5
    assert model.readers[0].columns["colour"] == {"categories": ["blue", "red"]}


def with_doses(*doses):
    return "domain;label;dose\n" + "".join(
        f"{i // 2 % 2};{i % 2};{d}\n" for i, d in enumerate(doses)
    )


@pytest.mark.parametrize(
    ("doses", "options", "mean"),
    [
        (["1,000.5", "999.5", 1, 1], {}, 1000),
        (["1.000,5", "999,5", 1, 1], {}, 1000),
        (["1 200", "2\N{NO-BREAK SPACE}800", 1, 1], {}, 2000),
        (["1.200", "2.800", "0,5", 1], {}, 2000),
        (["1.200", "2.800", "0.5", 1], {}, 2),
        (["1,000", "3,000", 1, 1], {"decimal": "."}, 2000),
        (["1,000", "3,000", 1, 1], {"decimal": ","}, 2),
        (["1.000", "3.000", 1, 1], {"decimal": ","}, 2000),
        (["\N{MINUS SIGN}3", "-1", "-", 1], {}, -2),
    ],
)
def test_numbers_as_people_write_them(tmp_path, doses, options, mean):
    dataset = table(put(tmp_path / "t.csv", with_doses(*doses)), **options)
    assert dataset.readers[0].columns["dose"]["mean"] == mean


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", {}, "empty file"),
        ("domain,label,x\n", {}, "no rows"),
        ("domain,label\na,b\nc,d\n", {}, "no column of features"),
        (CLEAN.replace("domain", "site"), {}, "domain_column"),
        (CLEAN.replace("colour", "dose"), {}, "two columns 'dose'"),
        (CLEAN + "south,,1,red,true\n", {}, "row 8: the label is missing"),
        (CLEAN + "south,ill,<5,red,true\n", {}, "row 8: the column 'dose' holds '<5'"),
        (CLEAN + "south,ill,inf,red,true\n", {}, "row 8.*no finite number"),
        (CLEAN + "south,ill,1,5,red,true\n", {}, "row 8 has more cells"),
        (CLEAN + "south,ill,1,5,5,red,true\n", {}, "separator"),
        (CLEAN + 'south,ill,1,"red,true\n', {}, "quote"),
        (CLEAN + "South,ill,1,red,true\n", {}, "one spelling"),
        (CLEAN, {"test_domains": "suth"}, "test_domains names.*'south'"),
        (CLEAN, {"val_domains": "south"}, "needs test_domains"),
        (CLEAN, {"feature_columns": ["label"]}, "none of the features"),
        (CLEAN, {"categorical_columns": "color"}, "Did you mean 'colour'"),
        (with_doses("1,000", "2,000", 3, 4), {}, "fraction or thousands"),
        (with_doses("1.200", "2.000", 3, 4), {}, "row 2.*fraction or thousands"),
        (with_doses("1.5", 2, 3, 4), {"decimal": ","}, "no number with a decimal comma"),
        (with_doses("1%", "2%", "3%", "4%"), {}, "Leave out units"),
        ("domain,label,x\n" + "".join(f"{i % 2},{i}.5,1\n" for i in range(30)), {}, "measurements"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, content, options, words):
    with pytest.raises(UserError, match=words):
        table(put(tmp_path / "t.csv", content), **options)


def test_limits_and_damaged_files(tmp_path, monkeypatch):
    for name, content in (("t.csv.gz", gzip.compress(CLEAN.encode())[:-9]), ("t.parquet", CLEAN)):
        with pytest.raises(UserError, match=f"Cannot read .*{name}|pyarrow"):
            table(put(tmp_path / name, content))
    with pytest.raises(UserError, match=r"has t\.csv\.gz, t\.parquet"):
        table(tmp_path)
    monkeypatch.setattr(columns, "MAX_VALUES", 29)
    with pytest.raises(UserError, match="6 rows of 5 inputs"):
        table(put(tmp_path / "t.csv", CLEAN))
    monkeypatch.setattr("domainbed_icrm.reading.csv_files.MAX_BYTES", 1000)
    with pytest.raises(UserError, match="limit"):
        table(put(tmp_path / "t.csv.gz", gzip.compress(CLEAN.encode() * 100)))


@given(st.text('ab1.,;"\n\r -', max_size=40))
def test_any_text_gives_finite_inputs_or_a_message(tmp_path_factory, tail):
    path = put(tmp_path_factory.getbasetemp() / "any table.csv", CLEAN + tail)
    try:
        outcome = all(np.isfinite(x).all() for x in inputs(table(path, [])))
    except UserError as error:
        outcome = str(path) in str(error)
    assert outcome


@given(st.lists(st.sampled_from([1, 2.0, "3", "03", 4.5, "x", True, None]), min_size=1, max_size=8))
def test_a_row_is_read_alike_among_any_others(values):
    reader = columns.Columns({"c": {"categories": ["", "2", "3", "4.5", "x"]}})
    together = reader(pd.DataFrame({"c": values}), "x")
    assert torch.equal(together, torch.cat([reader(pd.DataFrame({"c": [v]}), "x") for v in values]))
    assert together.sum() == sum(value not in (1, True, "03") for value in values)


def patients(n=240):
    rng = np.random.default_rng(0)
    y = np.arange(n) % 2
    dose = np.where(rng.random(n) < 0.1, np.nan, 500 + 100 * y + 10 * rng.normal(size=n))
    known = {"site": np.arange(n) // 60, "outcome": np.array(["ill", "well"])[y], "dose": dose}
    return pd.DataFrame(known | {"ward": rng.choice(["a", "b", "NA"], n), "noise": rng.random(n)})


NAMED = {"domain_column": "site", "label_column": "outcome"}


def test_columns_that_give_the_label_away_or_say_nothing_are_named(tmp_path):
    frame = patients().assign(number=range(240), code=lambda f: f.outcome == "ill")
    frame.assign(name=[f"patient {i}" for i in range(240)]).to_csv(tmp_path / "t.csv", index=False)
    shown = cli(
        "prepare", "TableDomains", "--data_dir", tmp_path, "--hparams", json.dumps(NAMED)
    ).ok()
    for words in ("'number' numbers the rows", "'code' repeats the label", "'name', such as"):
        assert words in shown.err
    assert "4 domains, 2 classes" in shown.out
    assert "columns of categories: ward, name" in shown.out


@pytest.mark.slow
def test_a_saved_model_predicts_from_a_raw_frame_in_a_new_process(tmp_path):
    patients().to_csv(tmp_path / "t.csv", index=False)
    train(
        tmp_path / "job",
        "ICRM",
        "TableDomains",
        "--data_dir",
        tmp_path / "t.csv",
        steps=150,
        **NAMED,
    ).ok()
    icrm.load(tmp_path / "job").save(tmp_path / "m.safetensors")
    code = """
import pandas as pd, domainbed_icrm as icrm
model, frame = icrm.load("m.safetensors"), pd.read_csv("t.csv").iloc[:, ::-1].dropna(subset="dose")
predicted = model.predict(frame[:40], context=frame[frame.site == 0][-4:]).argmax(1)
print([model.class_names[c] for c in predicted] == list(frame.outcome[:40]))
"""
    assert python("-c", code, cwd=tmp_path).ok().out == "True\n"


@pytest.mark.slow
def test_new_data_is_read_as_in_training():
    frame = patients()
    model = icrm.fit("ICRM", Domains.from_frame(frame, "outcome", "site", test=3), steps=60, **TINY)
    new = frame[frame.site == 3].assign(dose=lambda f: f.dose + 100).iloc[:, ::-1]
    right = model.predict_labels(new, domain=False) == new.outcome
    scores = icrm.evaluate(
        model, Domains.from_frame(new, "outcome", "site"), [0], metrics="accuracy"
    )
    assert scores.value.item() == pytest.approx(100 * right.mean())
    assert right.mean() < 0.7  # Fitted again, the shift would vanish.
    stream, expected = model.stream(), model.predict(new[1:2], context=new[:1])
    stream.predict(new.iloc[0])
    torch.testing.assert_close(stream.predict(new.iloc[1].to_dict()), expected[0])
    assert model.attention(new.iloc[0], new[1:4]).shape[-1] == 4
    adapted = icrm.adapt(model, "T3A").predict(new, domain=False)
    torch.testing.assert_close(adapted, model.predict(new, domain=False))
    with pytest.raises(UserError, match="lacks the columns dose"):
        model.predict(new.drop(columns="dose"))
    with pytest.raises(UserError, match="has 6 columns, but the model takes 3"):
        icrm.evaluate(model, Domains.from_arrays(np.eye(6), [0, 1] * 3, [0] * 6))


@pytest.mark.slow
def test_a_sweep_holds_out_each_domain_and_reports(tmp_path, in_process):
    patients(180).to_csv(tmp_path / "t.csv", index=False)
    flags = ("--datasets", "TableDomains", "--data_dir", tmp_path / "t.csv", "--single_test_envs")
    sweep(tmp_path / "out", *flags, "--hparams", tiny(**NAMED)).ok()
    assert len(in_process) == 6
    cli("evaluate", "--input_dir", tmp_path / "out", "--scenario", "other").ok()
    cli("report", "--input_dir", tmp_path / "out").ok()
    assert (tmp_path / "out/report/probe_TableDomains.png").exists()


def signals(path, **changes):
    rng = np.random.default_rng(0)
    y, subject = np.arange(120) % 2, np.arange(120) // 40
    x = np.sin(np.arange(32) * (1 + y[:, None, None]) / 2 + rng.random((120, 2, 1))) * [[1], [50]]
    arrays = {
        "x": (x + 7 * (subject == 2)[:, None, None]).astype("f2"),
        "label": y,
        "domain": subject,
    }
    np.savez(path, **arrays | {"class_names": ["slow", "fast"]} | changes)
    return path


def test_arrays_are_standardised_by_channel_on_the_training_domains(tmp_path):
    dataset = open_dataset("ArrayDomains", signals(tmp_path / "s.npz"), test_domains=2)
    *trained, tested = inputs(dataset)
    np.testing.assert_allclose(np.concatenate(trained).mean((0, 2)), 0, atol=1e-4)
    np.testing.assert_allclose(np.concatenate(trained).std((0, 2)), 1, atol=1e-4)
    assert tested[:, 0].mean() > 9
    assert dataset.class_names == ["slow", "fast"]


@pytest.mark.parametrize("name", ["ICRM", "ARM_CML", "VREx_MAP", "TENT"])
@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.slow
def test_signals_and_features_train_and_predict_from_raw_values(tmp_path, name, vectors):
    raw = np.load(signals(tmp_path / "s.npz"))["x"]
    raw = raw[:, 1] if vectors else raw
    signals(tmp_path / "s.npz", x=raw)
    shown = train(tmp_path / "job", name, "ArrayDomains", "--data_dir", tmp_path, steps=40)
    if vectors and name == "TENT":
        shown.refused("BatchNorm")
        return
    shown.ok()
    model = icrm.load(tmp_path / "job", "last")
    right = model.predict(raw[40:80], context=raw[40:44]).argmax(1).numpy() == np.arange(40) % 2
    assert right.mean() > 0.9
    assert records(tmp_path / "job")[-1]["env1_out_acc"] > 0.8


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"label": np.zeros(3)}, "label has 3 rows, but x has 120"),
        ({"label": np.array([0, "a"] * 60, object)}, "astype"),
        ({"label": np.arange(120) % 2 + 1}, "2 class_names"),
        ({"x": np.full((120, 3, 9), np.nan)}, "s.npz: x holds NaN"),
    ],
)
def test_bad_arrays_name_the_cause(tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        open_dataset("ArrayDomains", signals(tmp_path / "s.npz", **changes))
