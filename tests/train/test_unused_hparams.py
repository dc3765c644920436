"""Nothing is accepted and then ignored."""

import json
import os
import re
from functools import cache

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import TensorDataset

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.data.torch_dataset import adopt
from domainbed_icrm.entries import BackboneEntry
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.registry import hparams
from domainbed_icrm.settings import Hparam
from tests.builders import inputs, same
from tests.forks import ALGORITHMS, DATASETS
from tests.helpers import TINY, cli, records, sampled, sweep, tiny, train
from tests.pictures import train_on, write_pictures
from tests.plugins import STEPLESS
from tests.report.sweeps import means, record, text, write_job

SCORED = ("context_sizes", "context_acc", "selection", "metrics")
#: `wandb` starts a service, so it is tested in a process of its own.
SPECS = {k: spec for k, spec in hparams.plugin_specs().items() if k != "wandb"}
#: These act on copies, doubtful labels, stored jobs, tables and a CLIP, and are tested with those.
ELSEWHERE = ("drop_copies", "missing_labels", "task", "select_last")
ELSEWHERE += ("clip_template", "clip_class_names")
#: Likewise, on vectors and streams.
ELSEWHERE += ("vector_inputs", "extended_inputs", "gaussian_window")
SETTING = TINY | {"image_size": 16, "context_length": 3, "steps": 3, "checkpoint_freq": 2}
SETTING |= {"context_sizes": [0, 3], "backbone": "small_convnet"}
#: Values for the keys whose rule does not suggest one.
TEXTS = {
    "backbone": "resnet8",
    "weights": "none",
    "images": "../other",
    "encoding": "cp1251",
    "decimal": ",",
    "file": "other.csv",
    **{f"{meaning}_column": "other" for meaning in ("input", "label", "domain", "split", "order")},
    "env_transforms": "warp",
    "context_sizes": [0, 2],
    "select_by": "nll",
    **dict.fromkeys(("keep_optimizer", "adapter_search", "train_holdout"), False),
    "eata_fisher_weight": 1e6,
    "sar_margin": 0.01,
    "sar_reset_below": 32,
}
UNSEARCHED = {"adapter_search": False}
#: What the keys that begin so need beside them, to have any effect on so small a job.
BESIDE = {
    "examples_per_pass": {"freeze_bn": True},
    "freeze_backbone": {"freeze_backbone": False},
    "mirror": {"data_augmentation": True},
    "env_transforms": {"env_augmentation": 1},
    "keep_optimizer": {"lr_schedule": "constant"},
    "eata_": UNSEARCHED | {"eata_margin": 2, "eata_similarity": 2, "eata_steps": 2},
    "sar_": UNSEARCHED | {"sar_margin": 2, "sar_reset_below": 0, "sar_steps": 2},
    "cotta_": UNSEARCHED | {"cotta_views": 3, "cotta_momentum": 0.9, "cotta_steps": 2},
    **dict.fromkeys(("roid_", "tent_"), UNSEARCHED),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains with one value changed. Gives all that can be seen of the job, and its warnings."""
    root = tmp_path_factory.mktemp("pictures")
    write_pictures(root / "data", domains="abc")
    write_pictures(root / "other", domains="abc", seed=1)

    @cache
    def run(algorithm, change="{}", with_host=False):
        folder, passes = tmp_path_factory.mktemp("job"), []
        chosen = SETTING | json.loads(change)
        if "examples_per_step" in change:
            del chosen["batch_size"]
        job = ("--algorithm", algorithm, "--dataset", "ImageDomains", "--data_dir", root / "data")
        with (
            pytest.MonkeyPatch.context() as patch,
            register_module_forward_pre_hook(lambda *_: passes.append("forward")),
        ):
            patch.setattr(torch.nn.Module, "compile", lambda _: passes.append("compile"))
            shown = cli("train", *job, "--hparams", json.dumps(chosen), "--output_dir", folder)
        if shown.code:
            shown.refused()
            return None, shown.err
        model, x = icrm.load(folder, "last"), inputs(6, shape=(3, *[chosen["image_size"]] * 2))
        labels = torch.arange(3) % 2 if model.method.uses_labels else None
        logits = model.predict(x[:3], x[3:], labels)
        scores = [[str(r["icrm"].get(key)) for key in SCORED] for r in records(folder)]
        return [
            logits,
            model.state_dict(),
            scores,
            len(passes),
            sorted(os.listdir(folder)),
        ], shown.err

    return run


def other_values(name, current, rule):
    named = [json.loads(word) for word in re.findall(r'"\w+"', rule.expected)] if rule else []
    options = (
        [not current] if isinstance(current, bool) else [*named, TEXTS.get(name), 0.5, 1, 2, 32]
    )
    return [v for v in options if v not in (None, current) and (not rule or rule.accepts(v))]


def check_takes_effect_or_warns(run, algorithm, name, **context):
    beside = next((more for start, more in BESIDE.items() if name.startswith(start)), {})
    values = hparams.resolve(algorithm, "ImageDomains", SETTING | beside)
    spec = SPECS.get(name, Hparam(None))
    for value in other_values(name, values.get(name, spec.default), spec.rule):
        if name == "images" and value != TEXTS[name]:
            continue
        seen, warnings = run(algorithm, json.dumps(beside | {name: value}), **context)
        if seen is not None:  # Else it was refused, which is not silent either.
            warned = f"hyperparameter {name} is not used" in warnings
            warned |= name == "cuda_graph" and "without a CUDA graph" in warnings
            usual = run(algorithm, json.dumps(beside), **context)[0]
            assert warned == same(seen, usual), (algorithm, value, warnings)
            return
    pytest.fail(f"No other value of {name} was accepted.")


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(sorted(SPECS.keys() - ELSEWHERE), 3))
@pytest.mark.parametrize("algorithm", sampled(["its owner", "ERM", "ICRM"], 3))
def test_every_hyperparameter_takes_effect_or_draws_a_warning(run, name, algorithm):
    algorithms = [*registry.names("algorithm"), "ERM_MAP"]
    owners = [a for a in algorithms if name in hparams.resolve(a, "ImageDomains", SETTING)]
    owners = [a for a in owners if a not in STEPLESS]
    owners.sort(key="ICRM_Gaussian".__eq__)  # It has too few domains here to search on.
    if algorithm == "its owner":
        algorithm = owners[0] if owners else "ERM"
    check_takes_effect_or_warns(run, algorithm, name)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ERM", "DANN"])
def test_so_does_each_of_the_hosts(host, run, algorithm):
    for name in host_names(algorithm):
        check_takes_effect_or_warns(run, algorithm, name, with_host=True)


def host_names(algorithm):
    names = registry.host().hparams(algorithm, "PACS", None).keys()
    # DANN trains its backbone in every second step only, and its discriminator's rates are slow.
    return sorted(names if algorithm == "ERM" else names & {"lr", "lr_g", "weight_decay", "lambda"})


def test_the_hosts_backbone_keys_point_to_backbone(host, tmp_path):
    write_pictures(tmp_path / "data")
    shown = train_on(tmp_path / "data", tmp_path / "job", resnet18=True, vit=True, dinov2=True).ok()
    assert shown.err.count('"backbone" is') == 3
    assert "vit=true was set, but is not used" in text(tmp_path / "job")
    overridden = registry.ask(
        "domainbed_unused_hparams",
        "ERM",
        "PACS",
        hparams=icrm.default_hparams("ERM", "PACS", resnet18=True),
    )
    assert any("resnet50_augmix overrides" in answer.get("resnet18", "") for answer in overridden)


def test_a_sweep_warns_once_and_only_of_what_no_algorithm_uses(tmp_path, in_process):
    shown = sweep(tmp_path, "--hparams", tiny(tent_steps=2, freeze_backbone=True)).ok()
    assert re.findall(r"hyperparameter (\w+) is not used", shown.err) == ["tent_steps"]
    assert list(means(tmp_path, metric="avg", context=0)) == ["ERM", "ICRM"]
    assert "not comparable" not in text(tmp_path)
    planned = sweep(tmp_path / "d", "--hparams", tiny(tent_lr=1), "--command_launcher", "dummy")
    assert re.findall(r"hyperparameter (\w+) is not used", planned.ok().err) == ["tent_lr"]


def test_the_batch_form_in_older_records_of_erm_is_read_as_what_it_was(tmp_path):
    write_job(tmp_path, record(form="batch", uses_context=False))
    assert list(means(tmp_path, metric="avg", context=0)) == ["ICRM"]


def test_a_flag_that_overrides_a_hyperparameter_is_named(tmp_path):
    shown = train(tmp_path, "ICRM", "GaussianShift", "--checkpoint_freq", 2, checkpoint_freq=1)
    assert "--checkpoint_freq overrides it" in shown.ok().err


@pytest.mark.slow
def test_evaluate_hands_a_wrapper_its_bases_settings_and_warns_of_others(tmp_path):
    write_pictures(tmp_path / "data")
    train_on(tmp_path / "data", tmp_path / "job", "TENT_MAP").ok()
    chosen = json.dumps({"tent_steps": 1, "bn_prior_strength": 3})
    shown = cli("evaluate", "--input_dir", tmp_path / "job", "--hparams", chosen).ok()
    assert "bn_prior_strength is not used by TENT_MAP" in shown.err
    assert records(tmp_path / "job", "evaluations.jsonl")[0]["hparams"]["tent_steps"] == 1


def test_a_plugins_backbone_is_frozen_only_if_pretrained_and_a_wrapper_can_have_defaults():
    class Plugin:
        @hookimpl
        def domainbed_backbones(self):
            return [BackboneEntry("raw", print), BackboneEntry("ripe", print, pretrained=True)]

        @hookimpl
        def domainbed_hparams(self, algorithm):
            return {"lr": Hparam(0.25)} if algorithm == "VREx_MAP" else {}

    registry.plugins().register(Plugin(), "mine")
    try:
        frozen = [
            icrm.default_hparams("ICRM", "NICO", backbone=name, weights="pretrained")
            for name in ("raw", "ripe")
        ]
        assert [values["freeze_bn"] for values in frozen] == [False, True]
        assert icrm.default_hparams("VREx_MAP", "FEMNIST")["lr"] == 0.25
    finally:
        registry.plugins().unregister(name="mine")


def test_integer_inputs_reach_a_method_as_they_are(fork, tmp_path):
    embedding = """
class Embedding(ERM):
    def predict(self, x):
        return super().predict(torch.nn.functional.one_hot(x[:, 0], 2).float())
"""
    codes = DATASETS.replace("torch.randn(20, 2)", "torch.randint(2, (20, 2))")
    fork({"algorithms.py": ALGORITHMS + embedding, "datasets.py": codes})
    train(tmp_path / "own", "Embedding", "Debug2").ok()
    assert icrm.load(tmp_path / "own").predict(torch.tensor([[0, 1]])).shape == (1, 2)
    assert (
        "inputs are torch.int64"
        in train(tmp_path / "ours", "ICRM", "Debug2", backbone="mlp").ok().err
    )


def test_fractional_labels_are_not_rounded_down():
    class Soft(list):
        input_shape, num_classes = (1,), 2

    with pytest.raises(icrm.UserError, match="not whole numbers"):
        adopt(Soft([TensorDataset(torch.zeros(2, 1), torch.tensor([0.2, 0.9]))]), False)
