"""From a notebook: classes, modules and functions serve with nothing installed or registered."""

import logging
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError, registry
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.evaluation.scenarios import Skewed
from domainbed_icrm.methods.base import Method
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.methods.icrm import ICRM
from domainbed_icrm.settings import JobSettings, Setting, number
from tests import encoders
from tests.builders import same
from tests.helpers import cli, sampled
from tests.noise import noise, of_csv, of_frame
from tests.pictures import write_pictures
from tests.plugins import Centre

SHORT = {"preset": "quick", "steps": 60, "context_sizes": [0, 20]}
RNG = np.random.default_rng(0)
SITE, Y = np.arange(800) // 100, np.arange(800) % 2
#: Each site has an offset that hides the label, unless it is taken away.
X = (Y + 3 * SITE)[:, None] + RNG.normal(0, 0.2, (800, 3))


@pytest.fixture(scope="module")
def data():
    return Domains.from_arrays(X, Y, SITE, test=[0, 7])


class Options(JobSettings):
    gain = Setting(10.0, number(0))


class Centred(Method):
    """Its `answer` has no parameter for labels."""

    settings = Options()

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.head = nn.Linear(input_shape[0], num_classes)

    def loss(self, batch):
        x = torch.cat([x - x.mean(0) for x in batch.groups(batch.x)])
        return F.cross_entropy(self.head(self.settings.gain * x), batch.y)

    def answer(self, queries, context, sizes):
        means = [context[:size].sum(0) / max(1, size) for size in sizes]
        return torch.stack([self.head(self.settings.gain * (queries - m)) for m in means])


def accuracy(model, data, **more):
    table = icrm.evaluate(model, data, metrics="accuracy", **more)
    return table.groupby("context").value.mean().tolist()


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_a_class_trains_with_its_settings_and_is_loaded_given_that_class(
    data, in_a_folder, tmp_path
):
    folder = tmp_path / "job" if in_a_folder else None
    model = icrm.fit(Centred, data, gain=50, lr=0.05, output_dir=folder, **SHORT)
    alone, with_context = accuracy(model, data)
    assert alone < 60 < 95 < with_context
    assert model.hparams["gain"] == 50
    model.save(tmp_path / "m.safetensors")
    for path in filter(None, [tmp_path / "m.safetensors", folder]):
        again = icrm.load(path, algorithm=Centred)
        assert again.predict(X[:5], X[5:50]).equal(model.predict(X[:5], X[5:50]))
        with pytest.raises(UserError, match="algorithm=Centred"):
            icrm.load(path)
        with pytest.raises(UserError, match="trained by Centred"):
            icrm.load(path, algorithm=ERM)
    if folder:
        assert set(icrm.results(folder).algorithm) == {"Centred"}
        cli("evaluate", "--input_dir", folder).refused("Centred")
    assert "Centred" not in registry.names("algorithm")
    with pytest.raises(UserError, match="gain must be"):
        icrm.fit(Centred, data, gain=-1, **SHORT)


def test_a_subclass_has_its_parents_defaults_and_a_registered_class_is_its_name(data):
    class Same(ICRM):
        pass

    by_name, by_class, inherited = (
        icrm.fit(method, data, **SHORT | {"steps": 3}) for method in ("ICRM", ICRM, Same)
    )
    assert same(by_name.state_dict(), by_class.state_dict())
    assert same(by_name.state_dict(), inherited.state_dict())
    assert (by_class.args["algorithm"], inherited.args["algorithm"]) == ("ICRM", "Same")


def test_a_class_is_not_taken_for_its_namesake_nor_given_a_sample_of_the_domains(data):
    kind = type("ERM", (ERM,), {"__module__": "__main__"})
    model = icrm.fit(kind, data, **SHORT | {"steps": 1})
    assert (model.args["algorithm"], model.hparams["envs_per_step"]) == ("__main__.ERM", 0)


def test_an_edit_to_a_class_without_a_file_is_noticed(data, tmp_path):
    def fit(weight):
        code = f"class Mine(ERM):\n def loss(self, b): return {weight} * super().loss(b)"
        exec(code, names := {"ERM": ERM, "__name__": "a_notebook"})
        icrm.fit(names["Mine"], data, output_dir=tmp_path, **SHORT | {"steps": 1})

    with warnings.catch_warnings():
        warnings.simplefilter("error", icrm.IcrmWarning)
        fit(1), fit(1)
        with pytest.raises(icrm.IcrmWarning, match="has changed since"):
            fit(2)


@pytest.mark.parametrize(
    ("algorithm", "words"),
    [(nn.Linear, "`update`"), (Method, "`loss`"), (nn.Linear(1, 1), "a name or a class")],
)
def test_what_is_no_algorithm_is_refused(data, algorithm, words):
    with pytest.raises(UserError, match=words):
        icrm.fit(algorithm, data)


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, width, 3), nn.BatchNorm2d(width)

    def forward(self, x):
        return self.norm(self.conv(x)).view(len(x), -1)


@pytest.fixture(scope="module")
def pictures():
    return Domains.from_arrays(RNG.random((160, 1, 6, 6)), Y[:160], SITE[::5], test=7)


@pytest.mark.parametrize("name", sampled(["ERM", "ICRM", "TENT", "ERM_MAP"], 3))
def test_a_module_is_a_backbone_that_stays_as_it_is_and_is_needed_to_load(name, pictures, tmp_path):
    module, x = Net(), RNG.random((9, 1, 6, 6))
    before = {key: value.clone() for key, value in module.state_dict().items()}
    chosen = SHORT | {"steps": 3, "context_sizes": [0, 4], "output_dir": tmp_path / "job"}
    model = icrm.fit(name, pictures, backbone=module, **chosen)
    assert same(before, dict(module.state_dict()))
    [trained] = {part for part in model.modules() if isinstance(part, Net)}
    assert not trained.conv.weight.equal(module.conv.weight)
    model.save(tmp_path / "m.safetensors")
    for like_it in (Net(), Net):
        again = icrm.load(tmp_path / "m.safetensors", backbone=like_it)
        assert again.predict(x[:3], x[3:]).equal(model.predict(x[:3], x[3:]))
    with pytest.raises(UserError, match="a Net of your own"):
        icrm.load(tmp_path / "m.safetensors")
    with pytest.raises(UserError, match="do not fit"):
        icrm.load(tmp_path / "m.safetensors", backbone=Net(5))
    with pytest.raises(UserError, match="another hparams"):
        icrm.fit(name, pictures, backbone=Net(), **chosen)


def test_a_modules_weights_are_the_start_and_can_be_frozen(pictures):
    module = Net()
    module(torch.rand(8, 1, 6, 6))
    for name in ("ERM", "ICRM"):
        model = icrm.fit(
            name, pictures, backbone=module, freeze_backbone=True, **SHORT | {"steps": 3}
        )
        [frozen] = {part for part in model.modules() if isinstance(part, Net)}
        assert same(dict(frozen.state_dict()), dict(module.state_dict()))
    assert model.hparams["freeze_bn"]
    for module, words in (
        (nn.Linear(9, 2), "cannot take inputs"),
        (nn.Flatten(0), "a row for each"),
    ):
        with pytest.raises(UserError, match=words):
            icrm.fit("ERM", pictures, backbone=module, **SHORT)


def test_a_timm_module_gets_its_own_normalisation(tmp_path):
    import timm

    write_pictures(tmp_path)
    module = timm.create_model("resnet10t", num_classes=0)
    module.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "input_size": (3, 32, 32)}
    data = Domains.from_folder(tmp_path, test="a")
    model = icrm.fit("ERM", data, backbone=module, preset="quick", steps=1, context_sizes=[0])
    assert model.preprocessing.mean == pytest.approx((0.1, 0.2, 0.3), abs=1e-3)
    logged = model.record["icrm"]["context_acc"]["0"][0]
    assert accuracy(model, data) == pytest.approx([100 * logged])


class Centring(Centre):
    settings = Options()


def test_an_adapter_class_adapts_any_model(data):
    model = nn.Linear(3, 1, bias=False)
    nn.init.ones_(model.weight)
    adaptation = icrm.adapt(model, Centring, gain=2)
    assert adaptation.adapter.settings.gain == 2
    assert adaptation.predict(X[700:702], X[702:]).argmax(1).tolist() == [0, 1]
    alone = 100 * ((X.sum(1) > 0) == Y)[np.isin(SITE, [0, 7])].mean()
    assert accuracy(adaptation, data, context_sizes=[0, 50]) == pytest.approx([alone, 100], abs=1)
    with pytest.raises(UserError, match="subclass of Adapter"):
        icrm.adapt(model, Centred)


class OnlyClass(Scenario):
    def __init__(self, label):
        self.wanted = label

    def context(self, scene, queries, outside):
        return outside[scene.labels[outside] == self.wanted]


def test_a_scenario_object_and_plain_functions_score_a_model(data):
    def ones(logits, labels):
        return logits.argmax(1).mean()

    model = icrm.fit(Centred, data, gain=50, lr=0.05, **SHORT)
    low, high = (icrm.evaluate(model, data, [20], OnlyClass(c), ones) for c in (1, 0))
    assert set(low.scenario) | set(low.metric) == {"OnlyClass", "ones"}
    assert low.value.mean() < 0.4 < 0.6 < high.value.mean() <= 1
    named, given = (
        icrm.evaluate(model, data, [20], s) for s in ("skewed:alpha=2", Skewed({"alpha": 2}))
    )
    assert named.value.equals(given.value)
    assert set(given.scenario) == {"Skewed:alpha=2"}
    table = icrm.evaluate(model, data, [0], metrics={"n": lambda z, y: len(y), "right": "accuracy"})
    assert table.groupby("metric").value.mean().to_dict() == {"n": 100, "right": 50}
    for more, words in (
        ({"metrics": [lambda z, y: 0, lambda z, y: 1]}, "names each"),
        ({"scenario": Skewed({"alpha": -1})}, "alpha must be"),
        ({"scenario": 3}, "name or a Scenario"),
    ):
        with pytest.raises(UserError, match=words):
            icrm.evaluate(model, data, **more)


def test_domains_of_every_kind_pickle(data, tmp_path):
    write_pictures(tmp_path / "pictures", domains="abc")
    texts = Domains.from_texts(*encoders.reviews(), test="toy")
    folder = Domains.from_folder(tmp_path / "pictures", test="a", val="b")
    tables = [of_frame(noise()), of_csv(noise(), tmp_path)]
    for original in (data, texts, folder, *tables, Domains.from_name("GaussianShift")):
        again = pickle.loads(pickle.dumps(original))
        assert (again.fingerprint, again.roles) == (original.fingerprint, original.roles)
    first, second = (icrm.fit("ERM", d, **SHORT) for d in (data, pickle.loads(pickle.dumps(data))))
    assert same(first.state_dict(), second.state_dict())


def test_warnings_are_pythons_and_a_fit_prints_nothing(data, tmp_path, capsys, caplog):
    with pytest.warns(icrm.Caveat, match="'row' .* left out") as caught:
        of_frame(pd.concat([noise(), pd.Series(range(len(noise())), name="row")], axis=1))
    assert caught[0].filename.endswith("noise.py")
    with (
        pytest.warns(icrm.IcrmWarning, match="n_layer is not used"),
        caplog.at_level(logging.INFO, "domainbed_icrm"),
    ):
        icrm.fit("ERM", data, n_layer=1, output_dir=tmp_path, **SHORT)
    assert capsys.readouterr() == ("", "")
    assert "step 59/59" in caplog.text
    assert "step 59/59" in (tmp_path / "out.txt").read_text()
    assert "warning: The hyperparameter n_layer" in (tmp_path / "err.txt").read_text()
