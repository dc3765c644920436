"""Tables of any library are read by name, and labels come back as they were given."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from tests.helpers import cli
from tests.noise import fit, noise, of_csv, of_frame

pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
LIBRARIES = {"polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


def visits():
    frame = noise(30).assign(label=lambda f: np.where(f.f0 > 0, "ill", "well"))
    return (
        frame.assign(
            f1=frame.f1.mask(frame.index % 9 == 0),
            kind=pd.Categorical(np.resize([1, 2, 3], 120)),
            ward=np.resize(["x", "y", None, "y", "x"], 120),
            seen=pd.date_range("2024-03-28", periods=120, freq="h", tz="Europe/Oslo"),
        )
        .astype({"kind": str})
        .astype({"kind": "category"})
    )


@pytest.fixture(scope="module")
def model():
    return fit(of_frame(visits()), "ContextNorm", steps=3)


@pytest.mark.parametrize("library", LIBRARIES)
def test_other_libraries_tables_are_read_as_pandas_are(model, library):
    frame = visits()

    def other(rows):
        return LIBRARIES[library](rows.iloc[:, ::-1].reset_index(drop=True))

    table, first = other(frame), frame[:30]
    expected = of_frame(frame).dataset.fingerprint
    assert Domains.from_frame(table, "label", "domain", test="D").dataset.fingerprint == expected
    x = other(frame.drop(columns=["label", "domain"]))
    from_arrays = Domains.from_arrays(x, table["label"], table["domain"], test="D")
    assert from_arrays.dataset.fingerprint == expected
    assert model.predict(table, domain="domain").equal(model.predict(frame, domain="domain"))
    assert model.predict(other(first), other(first)).equal(model.predict(first, first))
    assert model.stream().predict(other(first)).equal(model.stream().predict(first))
    assert set(model.shifted(other(frame.assign(f0=99))).domain) == set("ABCD")
    with pytest.raises(UserError, match="several domains"):
        model.observe(table)


@pytest.mark.parametrize("library", LIBRARIES)
def test_estimators_read_them_by_name(library):
    pytest.importorskip("sklearn", "1.6")
    frame = visits()
    x, other = frame.drop(columns="label"), LIBRARIES[library]
    ours = icrm.ContextClassifier("LinearModel", groups="domain").fit(other(x), frame.label)
    assert (ours.predict(other(x)) == ours.predict(x)).all()
    assert ours.score(other(x), frame.label) > 0.9
    theirs = LogisticRegression().fit(frame[["f0", "f2"]], frame.label)
    data = of_frame(frame, features=["f0", "f2"])
    adapted = icrm.adapt(theirs, "ICRM_Gaussian", source=data)
    assert adapted.predict(other(x[:9])).equal(adapted.predict(x[:9]))


@pytest.mark.parametrize(
    "classes", [("1", "2"), (1, 2), (1.0, 2.5), ("True", "False"), (True, False), (" <=5", " >5")]
)
def test_labels_come_back_as_the_users_own_values(tmp_path, classes):
    frame = noise(30).assign(label=lambda f: [classes[int(v > 0)] for v in f.f0])
    icrm.fit("LinearModel", of_frame(frame, task="classification")).save(tmp_path / "model")
    found = icrm.load(tmp_path / "model").predict_labels(frame)
    assert (found == frame.label).mean() > 0.9
    assert type(found.tolist()[0]) is type(classes[0])


def test_bytes_are_texts():
    texts = visits()
    frame = texts.assign(**{name: texts[name].str.encode("utf-8") for name in ("label", "domain")})
    frame["ward"] = [ward.encode() if isinstance(ward, str) else b"?" for ward in texts.ward]
    data = of_frame(frame, test=b"D")
    assert data.dataset.fingerprint == of_frame(texts).dataset.fingerprint
    assert set(fit(data, steps=30).predict_labels(frame)) == {"ill", "well"}


def test_several_columns_make_a_domain(tmp_path):
    frame = noise(30).rename(columns={"domain": "site"}).assign(ward=np.resize([1, 2], 120))
    data = Domains.from_frame(frame, "label", ["site", "ward"], test=[("D", 2)])
    assert data.dataset.ENVIRONMENTS[-2:] == ["D / 1", "D / 2"]
    assert data.dataset.feature_names == ["f0", "f1", "f2", "f3"]
    file = of_csv(frame, tmp_path, domain_column=["site", "ward"], test="D / 2")
    assert file.dataset.fingerprint == data.dataset.fingerprint
    fit(data, "ContextNorm", steps=3).save(tmp_path / "model")
    model, joined = icrm.load(tmp_path / "model"), frame.site + frame.ward.astype(str)
    assert model.predict(frame, domain=["site", "ward"]).equal(model.predict(frame, domain=joined))
    with pytest.raises(UserError, match="A / 1, A / 2"):
        model.observe(frame[:30])
    with pytest.raises(UserError, match="row 3: the domain is missing"):
        Domains.from_frame(
            frame.assign(ward=frame.ward.mask(frame.index == 3)), "label", ["site", "ward"]
        )


def test_the_command_takes_them_too_and_answers_a_refusal(tmp_path):
    frame = noise(40).assign(ward=np.resize([1, 2], 160), hint=lambda f: f.label.mask(f.index < 9))
    frame.assign(n=frame.index).to_csv(tmp_path / "t.csv", index=False)
    flags = (
        tmp_path / "t.csv",
        "--domain",
        "domain",
        "ward",
        "--methods",
        "LinearModel",
        "--jobs",
        1,
    )
    cli("compare", *flags).refused("'hint'", "--drop", "--keep")
    assert "over 8 held-out domains" in cli("compare", *flags, "--drop", "hint").ok().out
    assert "'hint' alone explains" in cli("compare", *flags, "--keep", "hint").ok().out
