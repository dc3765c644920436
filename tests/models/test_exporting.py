"""A model as a graph, which runs without this package."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm.models.exporting import Graph, _description, _lgamma
from domainbed_icrm.reading.columns import Columns
from tests.builders import inputs, of_patients, patients
from tests.helpers import cold_python, sampled

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="export needs torch 2.8")
SIZES = (0, 1, 100)
EXPORTED = ["BoostedTrees", "LinearModel", "Constant", "ERM", "IRM", "VREx", "ContextNorm", "ICRM"]
EXPORTED += ["CentredLinear", "ICRM_Gaussian", "ICRM_Mix", "ICRM_MAP", "ARM_CML", "ARM_Plus"]
EXPORTED += ["ERM_Plus"]
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["domainbed_icrm"] = None
import numpy as np, onnxruntime
session, x = onnxruntime.InferenceSession("m.onnx"), np.load("x.npy")
print(session.get_modelmeta().custom_metadata_map["icrm.json"])
for n in (0, 1, 9):
    for k in (0, 1, 100):
        np.save(f"{n}_{k}.npy", session.run(None, {"x": x[:n], "context": x[len(x) - k :]})[0])
"""


def messy(seed=0):
    """With gaps, a code for them, and categories of texts and of numbers."""
    frame = patients(seed=seed).assign(stage=np.arange(180) % 3 * 5.0)
    frame.loc[::7, "age"], frame.loc[1::11, "pressure"], frame.loc[2::9, "stage"] = None, -999, None
    return frame


def trained(name, label="outcome", **hparams):
    columns = {"features": ["ward", "stage", "pressure", "age"], "categorical": ["stage"]}
    return icrm.fit(name, of_patients(messy(), label, **columns), steps=20, **hparams)


def as_numbers(frame, about):
    """As the manual says."""
    rows = frame[about["columns"]].copy()
    for name, codes in about["categories"].items():
        rows[name] = frame[name].astype(str).map(codes).fillna(np.inf).mask(frame[name].isna())
    for name in about["dates"]:
        rows[name] = (pd.to_datetime(frame[name]) - pd.Timestamp(0)).dt.total_seconds()
    return rows.to_numpy(about["dtype"])


def awkward(seed, n=120):
    """Gaps, codes, categories, dates, ties and float32; and a label that depends on them all."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "weight": rng.normal(70, 10, n).round(1),
            "single": rng.normal(1e5, 3, n).round(1).astype(np.float32),
            "coded": np.where(rng.random(n) < 0.1, -9999, rng.integers(9, size=n)),
            "pool": rng.choice(["good", "fair", "NA", None], n),
            "flag": rng.random(n) < 0.5,
            "stage": rng.choice([0, 5, 10, np.nan], n),
            "when": pd.Timestamp("2023") + pd.to_timedelta(rng.integers(9000, size=n), "h"),
        }
    )
    frame[["weight", "when"]] = frame[["weight", "when"]].mask(rng.random((n, 2)) < 0.1)
    parts = [frame.weight > 70, frame.pool.isna(), frame.when.dt.hour > 11, frame.coded < 0]
    return frame.assign(label=sum(parts) + (frame.single > 1e5) + frame.stage.isna() > 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(EXPORTED, 8))
def test_an_onnx_file_agrees_with_the_model_on_awkward_rows(tmp_path, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    frame = awkward(0, 600).assign(site=np.arange(600) % 4)
    data = icrm.Domains.from_frame(frame, "label", "site", categorical=["stage"])
    model = icrm.fit(name, data, steps=20)
    assert model.readers[0].columns["coded"]["missing"] == [-9999]
    about = icrm.export(model, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")

    @given(st.integers(0, 999), st.sampled_from(SIZES), st.booleans())
    def agrees(seed, size, has_typo):
        rows = awkward(seed)
        rows.loc[3, "pool"], rows.loc[119, "weight"] = "a new one", 70_000 if has_typo else 70
        x = as_numbers(rows, about)
        [found] = session.run(None, {"x": x[:119], "context": x[120 - size :]})
        np.testing.assert_allclose(found, model.predict(rows[:119], rows[120 - size :]), 1e-3, 1e-3)

    agrees()


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["ICRM", "ERM", "ICRM_Gaussian"], 3))
def test_onnxruntime_without_torch_gives_the_models_outputs(tmp_path, name):
    pytest.importorskip("onnxruntime")
    model, frame = trained(name, gaussian_trust=1), messy(1).drop(columns="hospital")
    frame.loc[3, "ward"], frame.loc[4, "age"] = "a new one", 9999
    about = icrm.export(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", as_numbers(frame, about))
    assert json.loads(cold_python("-c", WITHOUT_TORCH, cwd=tmp_path).ok().out) == about
    assert about["classes"] == ["ill", "well"]
    for size in SIZES:
        expected = model.predict(frame[:9], frame[180 - size :])
        for count in (0, 1, 9):
            found = np.load(tmp_path / f"{count}_{size}.npy")
            np.testing.assert_allclose(found, expected[:count], 1e-4, 1e-4)
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.slow
def test_a_pt2_file_of_regression_gives_targets(tmp_path):
    model, frame = trained("ICRM", "dose"), messy(1).drop(columns="hospital")
    x = torch.from_numpy(as_numbers(frame, icrm.export(model, tmp_path / "m.pt2")).copy())
    program = torch.export.load(tmp_path / "m.pt2").module()
    for size in SIZES:
        expected = model.predict(frame[:1], frame[180 - size :])
        torch.testing.assert_close(program(x[:1], x[180 - size :]), expected)
        assert 1000 < expected < 1300


@pytest.mark.slow
def test_signals_go_in_raw_up_to_the_longest_context_of_learned_positions(tmp_path):
    x = 50 + 9 * inputs(60, shape=(3, 16))
    data = icrm.Domains.from_arrays(x, [0, 1] * 30, [0, 1, 2] * 20)
    sizes = {"context_length": 9, "context_sizes": [9], "positions": "learned"}
    model = icrm.fit("ICRM", data, preset="quick", steps=2, **sizes)
    assert icrm.export(model, tmp_path / "m.pt2")["max_context"] == 9
    program = torch.export.load(tmp_path / "m.pt2").module()
    torch.testing.assert_close(program(x[:4], x[4:13]), model.predict(x[:4], x[4:13]))


@pytest.mark.parametrize(
    "name",
    ["ContextNorm", "ARM_CML", "ARM_Plus", "ERM_Plus", "BoostedTrees", "ICRM_Mix", "ICRM_MAP"],
)
def test_each_methods_graph_is_the_method(name):
    model, frame = trained(name), messy(1).drop(columns="hospital")
    about = _description(model, name, torch.zeros(1, dtype=torch.float64))
    graph, x = Graph(model.method, model.readers, name), torch.tensor(as_numbers(frame, about))
    for size in SIZES:
        expected = model.predict(frame[:9], frame[180 - size :])
        torch.testing.assert_close(graph(x[:9], x[180 - size :]), expected, atol=1e-4, rtol=1e-4)


@given(st.floats(1e-3, 1e4))
def test_the_series_is_lgamma(value):
    x = torch.tensor(value, dtype=torch.float64)
    assert float(_lgamma(x)) == pytest.approx(float(x.lgamma()), abs=1e-5)


@pytest.mark.slow
def test_what_cannot_be_exported_is_refused_and_nothing_is_written(tmp_path, monkeypatch):
    model = trained("ERM")
    for given_model, name, cause in [
        (model, "m.h5", "must end in .onnx or .pt2"),
        (torch.nn.Linear(2, 2), "m.pt2", "must come from `fit`"),
        (icrm.adapt(model, "LAME"), "m.pt2", "LAME cannot be exported"),
        (trained("ICRM_Supervised"), "m.pt2", "reads labels"),
    ]:
        with pytest.raises(icrm.UserError, match=cause):
            icrm.export(given_model, tmp_path / name)
    with monkeypatch.context() as patch:
        traceable = Columns.traceable
        read = traceable(model.readers[0])
        patch.setattr(Columns, "traceable", lambda self: lambda x: read(x.nan_to_num()))
        with pytest.raises(icrm.UserError, match="differs from the model"):
            icrm.export(model, tmp_path / "m.pt2")
    forward = Graph.forward
    monkeypatch.setattr(Graph, "forward", lambda self, x, context: forward(self, x, context) + 1)
    with pytest.raises(icrm.UserError, match="differs from the model"):
        icrm.export(model, tmp_path / "m.pt2")
    assert not list(tmp_path.iterdir())
