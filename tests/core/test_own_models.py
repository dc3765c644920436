"""A user's own model gives the same figures in whichever form it comes."""

import copy
from collections import namedtuple
from functools import cache

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from torch import nn
from torch.nn.utils import prune
from torchvision import transforms

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError, registry
from domainbed_icrm.adapt.sar import SAR
from tests import encoders
from tests.helpers import sampled
from tests.noise import noise, of_frame
from tests.pictures import write_pictures

CENTRES = 1.5 * torch.randn(5, 16, generator=torch.Generator().manual_seed(0))


def draw(count, seed=1):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(5, (count,), generator=generator)
    return CENTRES[y] + torch.randn(count, 16, generator=generator), y


@cache
def trained():
    """With weights that both kinds of half precision can hold exactly."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 5))
    optimizer = torch.optim.Adam(net.parameters(), 3e-2)
    for seed in range(30):
        x, y = draw(64, 100 + seed)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net.eval().half().bfloat16().float()


def scores(model, x, y, metrics="accuracy", size=0, scenario=None, **more):
    data = Domains.from_arrays(x, y, ["new"] * len(y))
    return icrm.evaluate(model, data, [size], scenario, metrics, **more).value.tolist()


def giving(form, predict=None):
    """The network, with `form` from its logits and features to what it gives."""

    class Model(nn.Sequential):
        def forward(self, x):
            features = self[2](self[1](self[0](x)))
            return form(self[3](features), features)

    if predict:
        Model.predict = torch.no_grad()(lambda self, x: predict(self(x)))
    return lambda net: Model(*net)


def compiled(net):
    return torch.compile(net, backend="eager")


def with_compiled_forward(net):
    net.forward = compiled(net.forward)
    return net


class OnlyPredict(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def predict(self, x):
        return self.net(x)


class FeaturesForward(OnlyPredict):
    def forward(self, x):
        return self.net[0](x)


FORMS = {
    "compiled": compiled,
    "a compiled part": lambda net: nn.Sequential(compiled(net[:2]), net[2:]),
    "a compiled forward": with_compiled_forward,
    "parallel": lambda net: compiled(nn.DataParallel(net)),
    "in training mode": lambda net: net.train(),
    "without gradients": lambda net: net.requires_grad_(False),
    "float16": lambda net: net.half(),
    "bfloat16": lambda net: net.bfloat16(),
    "float64": lambda net: net.double(),
    "softmax": lambda net: nn.Sequential(*net, nn.Softmax(1)),
    "log softmax": giving(lambda z, _: z.log_softmax(1)),
    "sigmoid in place": giving(lambda z, _: z.sigmoid_()),
    "logits first": giving(lambda z, f: (z, f)),
    "features first": giving(lambda z, f: [f, z.softmax(1)]),
    "a dict": giving(lambda z, f: {"features": f, "logits": z, "loss": None}),
    "a named tuple": giving(lambda z, f: namedtuple("Output", "hidden logits")(f, z)),
    "a predict of labels": giving(lambda z, _: z, lambda z: z.argmax(1).numpy()),
    "a predict of probabilities": giving(lambda z, _: z, lambda z: z.softmax(1)),
    "only a predict": OnlyPredict,
    "a forward of features": FeaturesForward,
}


def in_form(name):
    return FORMS[name](copy.deepcopy(trained()))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_network_scores_alike(form):
    x, y = draw(100)
    metrics, rounding = ["accuracy", "nll", "ece"], 0.05 if "float16" in form else 1e-4
    expected = scores(trained(), x, y, metrics)
    assert expected[0] > 95
    assert scores(in_form(form), x, y, metrics) == pytest.approx(expected, rel=rounding)


@pytest.mark.parametrize("form", sampled(FORMS, 3))
@settings(max_examples=2)
@given(st.integers(0, 999), st.booleans())
def test_every_adapter_predicts_alike_for_every_form_of_a_network(form, seed, inference):
    x = draw(60, seed)[0] + CENTRES[seed % 5] / 2
    model = in_form(form)
    scores(model, x, torch.arange(60) % 5)  # The baseline first, which compiles it.
    for name in registry.names("adapter"):
        learns = registry.find("adapter", name).load().learns
        source = icrm.Domains.from_arrays(*draw(90), np.arange(90) % 2) if learns else x
        plain = icrm.adapt(trained(), name, source=source)
        expected = [plain.step(x[:20]), plain.step(x[20:40]), plain.predict(x[40:])]
        with torch.inference_mode(inference):
            other, own = icrm.adapt(model, name, source=source), x.clone()
            found = [other.step(own[:20]), other.step(own[20:40]), other.predict(own[40:])]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("form", ["compiled", "bfloat16", "softmax"])
@pytest.mark.parametrize("name", ["BN_Adapt", "TENT", "T3A"])
def test_an_adaptation_scores_alike_in_any_form(form, name):
    x, y = draw(100)
    found, expected = (
        scores(icrm.adapt(model, name), x + 4 * CENTRES[0], y, ["accuracy", "nll"], 50)
        for model in (in_form(form), trained())
    )
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_sigmoid_is_the_probability_of_the_second_class():
    x, y = draw(100)
    layer, y = nn.Linear(16, 1), y % 2
    expected = nn.functional.binary_cross_entropy_with_logits(layer(x)[:, 0], y.float()).item()
    for model in (layer, nn.Sequential(layer, nn.Sigmoid(), nn.Flatten(0))):
        assert scores(model, x, y, "nll") == pytest.approx([expected])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_module_without_parameters_is_scored_by_its_logits_or_probabilities():
    x, y = draw(100)
    nearest = [
        Function(lambda x: -torch.cdist(x, CENTRES)),
        Function(lambda x: (-torch.cdist(x, CENTRES)).softmax(1)),
    ]
    first, second = (scores(model, x, y, ["accuracy", "nll"]) for model in nearest)
    assert first == pytest.approx(second)
    assert first[0] == 100


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Function(lambda x: x.argmax(1)), "a score for each class.*torch.int64"),
        (Function(lambda x: (x, x[:, :5])), "may be its logits"),
        (nn.Linear(3, 5), r"cannot take inputs of shape \(n, 16\)"),
        (nn.Module(), "no forward"),
        (LogisticRegression(), "no fitted classifier"),
        (LinearRegression().fit([[0], [1]], [0, 1]), "model is for regression"),
        (len, "torch module or a scikit-learn estimator"),
    ],
)
def test_what_is_no_classifier_is_refused_with_the_cause(model, words):
    with pytest.raises(UserError, match=words):
        scores(model, *draw(20))


def perfect(columns, names=None, **more):
    y = np.resize(columns, 60)
    labels = y if names is None else np.array(names)[y]
    x = np.eye(12)[y] + np.random.default_rng(0).random((60, 12)) / 10
    return scores(nn.Identity(), x, labels, **more)


def test_whole_numbers_are_the_models_columns_and_other_labels_need_one_reading():
    letters = list("abcdefghijkl")
    assert perfect(range(1, 12)) == perfect([0, 7]) == [100]
    assert perfect(range(12), list(map(str, range(12)))) == [100]
    assert perfect(range(12), range(1, 13)) == perfect(range(12), letters) == [100]
    assert perfect([0, 7], letters[::-1], class_names=letters[::-1]) == [100]
    assert perfect(
        [0, 7], [f"A_{n}" for n in letters], class_names=[f"a {n}" for n in letters]
    ) == [100]
    assert perfect([0, 7], range(1, 13), class_names=range(1, 13)) == [100]
    with pytest.raises(UserError, match=r"12 outputs.*2 classes.*class_names"):
        perfect([0, 7], letters)
    with pytest.raises(UserError, match="cannot predict"):
        perfect([0, 7], letters, class_names=list("mnopqrstuvwx"))
    with pytest.raises(UserError, match="3 class names for 12"):
        perfect([0, 7], letters, class_names=letters[:3])


def test_a_forward_that_takes_context_gets_it():
    class Centred(OnlyPredict):
        def forward(self, x, context=None):
            return self.net(x if context is None else x - context.mean(0) + CENTRES.mean(0))

    x, y = draw(200)
    without, given = (scores(Centred(trained()), x + 4 * CENTRES[0], y, size=n) for n in (0, 50))
    assert without[0] < 60 < 95 < given[0]


def test_a_model_whose_rows_meet_is_told_how_to_be_scored_in_batches():
    x, y = draw(100)
    model = nn.Sequential(Function(lambda x: x - x.mean(0) + CENTRES.mean(0)), trained())
    table = icrm.evaluate(model, Domains.from_arrays(x, y, [0] * 100), [0], metrics="accuracy")
    assert table.value.item() < 40
    assert any('scenario="batch"' in note for note in table.attrs["notes"])
    own = 100 * (model(x).argmax(1) == y).float().mean().item()
    for scenario in ("batch", "online"):
        assert scores(model, x, y, size=100, scenario=scenario) == pytest.approx([own])


@pytest.mark.parametrize("name", ["BN_Adapt", "TENT", "EATA", "SAR", "ROID", "CoTTA"])
@pytest.mark.parametrize("scenario", ["iid", "online"])
def test_the_stored_statistics_serve_for_a_batch_of_one_row(name, scenario):
    x, y = draw(30)
    assert scores(icrm.adapt(trained(), name), x, y, size=1, scenario=scenario)[0] > 90


def tiny_vit(layers=1, **more):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 32}
    config = transformers.ViTConfig(num_hidden_layers=layers, **sizes, **more)
    return transformers.ViTForImageClassification(config).eval()


def test_sar_leaves_the_top_of_every_librarys_vit_alone():
    vits = [
        tiny_vit(12),
        timm.create_model("vit_tiny_patch16_224", embed_dim=6, img_size=32),
        torchvision.models.VisionTransformer(32, 16, 12, 2, 8, 8),
    ]
    assert [len(SAR.moving(model)) for model in vits] == [36] * 3


def test_image_files_pass_the_models_own_transform(tmp_path):
    rows = write_pictures(tmp_path / "data", domains="a")
    paths, labels = ([tmp_path / "data" / row[0] for row in rows], [row[1] for row in rows])
    data, names = Domains.from_folder(tmp_path / "data"), sorted(set(labels), reverse=True)
    y = torch.tensor([names.index(label) for label in labels])
    pictures = [Image.open(path).convert("RGB") for path in paths]

    tiny_vit(id2label=dict(enumerate(names))).save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size=32, image_mean=0.1, image_std=0.2)
    processor.save_pretrained(tmp_path / "vit")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "vit")
    timms = timm.create_model(
        "resnet10t",
        num_classes=2,
        pretrained_cfg_overlay={
            "mean": (0, 0, 0),
            "input_size": (3, 32, 32),
            "test_input_size": None,
        },
    ).eval()
    timms_own = timm.data.create_transform(**timm.data.resolve_model_data_config(timms))
    plain = nn.Sequential(nn.Flatten(), nn.LayerNorm(192), nn.Linear(192, 2))
    small = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    for model, logits, transform in (
        (theirs, theirs(**processor(pictures, return_tensors="pt")).logits, None),
        (timms, timms(torch.stack([*map(timms_own, pictures)])), None),
        (plain, plain(torch.stack([*map(small, pictures)])), small),
    ):
        adaptation = icrm.adapt(model, "TENT", transform=transform)
        torch.testing.assert_close(adaptation.predict(paths), logits, atol=1e-5, rtol=1e-4)
        assert adaptation.step(pictures).shape == logits.shape
        more = {} if model is theirs else {"class_names": names}
        for scored, own in ((model, transform), (adaptation, None)):
            table = icrm.evaluate(scored, data, [0], None, "nll", transform=own, **more)
            assert table.value.item() == pytest.approx(
                nn.functional.cross_entropy(logits, y).item(), 1e-4
            )
    with pytest.raises(UserError, match="Pass its transform"):
        icrm.evaluate(plain, data)
    assert len(icrm.evaluate(plain, Domains.from_folder(tmp_path / "data", image_size=8), [0]))


def test_a_hugging_face_classifier_reads_texts_with_its_own_tokenizer(tmp_path):
    folder = encoders.bert(tmp_path / "bert")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    texts, y = ["good", "bad bad film", "good film", "bad"], torch.tensor([1, 0, 1, 0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=y).loss.item()
    data = Domains.from_texts(texts, y, [0] * 4)
    assert icrm.evaluate(model, data, [0], None, "nll").value.item() == pytest.approx(expected)


def test_scikit_learns_classifiers_score_as_they_do_themselves():
    frame = noise(50).assign(label=lambda f: np.digitize(f.f0 + f.f1, [-1, 1]) + 1)
    frame["colour"] = np.where(frame.f1 > 0, "red", "blue")
    known, new = frame[:150], frame[150:].query("label != 2")
    columns = make_column_transformer((OneHotEncoder(), ["colour"]), ("passthrough", ["f0"]))
    numbers, texts = ["f3", "f1", "f0"], lambda f: f.colour + " " + (f.f0 > 0).astype(str)
    for estimator, inputs, data in (
        (
            make_pipeline(columns, LogisticRegression()),
            lambda f: f[["colour", "f0"]],
            of_frame(new),
        ),
        (LinearSVC(dual=False), lambda f: f[numbers], of_frame(new)),
        (
            LogisticRegression(),
            lambda f: f[numbers].to_numpy(),
            Domains.from_arrays(new[numbers].to_numpy(), new.label, new.domain),
        ),
        (
            make_pipeline(CountVectorizer(), LogisticRegression()),
            texts,
            Domains.from_texts(texts(new), new.label, new.domain),
        ),
    ):
        expected = 100 * estimator.fit(inputs(known), known.label).score(inputs(new), new.label)
        table = icrm.evaluate(estimator, data, [0], metrics="accuracy")
        assert table.value.item() == pytest.approx(expected)
        assert expected > 50


def test_a_few_labels_that_count_up_are_not_taken_for_the_first_of_many_outputs():
    y = torch.arange(60) % 7
    data = Domains.from_arrays(
        nn.functional.one_hot(y, 100)[..., None], y, y * 0, channels_last=False
    )
    model = nn.Flatten()
    with pytest.raises(UserError, match=r"100 outputs.*range\(100\)"):
        icrm.evaluate(model, data, [0], metrics="accuracy")
    table = icrm.evaluate(model, data, [0], metrics="accuracy", class_names=range(100))
    assert list(table.value) == [100]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "computed",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")],
    ids=["weight_norm", "spectral_norm", "prune"],
)
def test_a_module_whose_weights_are_computed_adapts_as_a_plain_one(computed):
    plain = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 5)).eval()
    model, (x, y) = copy.deepcopy(plain), draw(60)
    computed(model[0])
    model(x)
    plain[0].weight.data = model[0].weight.detach().clone()
    for name in ("TENT", "T3A"):
        found, expected = (icrm.adapt(m, name).predict(x[:5], x[5:]) for m in (model, plain))
        torch.testing.assert_close(found, expected)
    data = Domains.from_arrays(x, y, np.arange(60) % 3, test=[2])
    fitted = icrm.fit("ERM", data, backbone=model, steps=2, progress=False)
    assert icrm.adapt(fitted, "TENT").predict(x[:5], x[5:]).shape == (5, 5)
    exported = fitted.export().eval().predict(fitted.inputs(x, "x"))
    torch.testing.assert_close(exported, fitted.predict(x))


def test_every_adapter_runs_on_a_cpu_for_a_model_that_was_trained_in_bf16():
    x, y = draw(120)
    data = Domains.from_arrays(x, y, np.arange(120) % 4, test=[3])
    backbone = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8))
    fitted = icrm.fit("ERM", data, backbone=backbone, precision="bf16", steps=2, progress=False)
    for _, entry in registry.owned_entries("adapter"):
        adapted = icrm.adapt(fitted, entry.name, source=data, adapter_search=False)
        assert all(value.dtype != torch.bfloat16 for value in adapted.source.learnt.values())
        assert adapted.predict(x[:3], x[3:20]).isfinite().all(), entry.name
        icrm.evaluate(adapted, data, [8])
