"""Names, hyperparameters, and a life cycle for every registered algorithm."""

import json
import re
import sys
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.data.torch_dataset import adopt
from domainbed_icrm.errors import UserError
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.foreign.predictors import as_predictor
from domainbed_icrm.jobs.rescoring import reload_data
from domainbed_icrm.registry import hparams
from domainbed_icrm.runtime import state
from domainbed_icrm.settings import PRESETS
from domainbed_icrm.storage import checkpoints
from tests.builders import SHAPE, build, inputs, minibatches, same, split_of, trained
from tests.helpers import cli, cold_python, records, sampled
from tests.pictures import train_on, write_pictures
from tests.plugins import ALGORITHMS, WRAPPED, registered

HOSTS = [
    "ERM",
    "ERMPlusPlus",
    "Fish",
    "IRM",
    "GroupDRO",
    "Mixup",
    "MLDG",
    "CORAL",
    "MMD",
    "DANN",
    "CDANN",
    "MTL",
    "SagNet",
    "ARM",
    "VREx",
    "RSC",
    "SD",
    "ANDMask",
    "SANDMask",
    "IGA",
    "SelfReg",
    "TRM",
    "IB_ERM",
    "IB_IRM",
    "CAD",
    "CondCAD",
    "Transfer",
    "CausIRL_CORAL",
    "CausIRL_MMD",
    "EQRM",
    "RDM",
    "ADRMX",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ALGORITHMS, *WRAPPED])
def test_train_save_load_and_reproduce_the_logged_scores(name, tmp_path):
    write_pictures(tmp_path / "data", domains="abc")
    brief = {"tent_steps": 1, "cotta_views": 1, "adapter_search": False, "context_sizes": [0, 2]}
    train_on(tmp_path / "data", tmp_path / "job", name, steps=1, **brief).ok()
    model, (record,) = icrm.load(tmp_path / "job"), records(tmp_path / "job")
    assert not model.training
    assert model.class_names == ["dark", "light"]
    data = reload_data(model.args, model.hparams)
    (split,) = data.parts("test", "in")
    metrics = {"nll": data.metric(registry.metric("nll"))}
    (score,) = Evaluator(model.method).score_all([split], [0, 2], metrics=metrics)
    assert score.values == record["icrm"]["context_acc"]["0"]
    assert score.metrics["nll"] == pytest.approx(record["icrm"]["metrics"]["nll"]["0"], rel=1e-4)
    assert model.predict(split.env.load(split.indices[:3])).shape == (3, 2)


def check_resumes_exactly(name, path, **chosen):
    """From a file, into a fresh object, across the steps where optimizers are replaced."""
    first = trained(name, steps=3, **chosen)
    checkpoints.save(path, {"algorithm": state.capture(first), "random": state.random_state()})
    for step in (3, 4):
        first.update(minibatches(step))
    second, saved = build(name, seed=1, **chosen), checkpoints.load(path)
    state.restore(second, saved["algorithm"])
    state.set_random_state(saved["random"])
    for step in (3, 4):
        second.update(minibatches(step))
    assert same(first.state_dict(), second.state_dict())
    return second


@pytest.mark.parametrize("name", [*ALGORITHMS, *WRAPPED])
def test_every_algorithm_resumes_exactly(name, tmp_path):
    check_resumes_exactly(
        name, tmp_path / "state", vrex_penalty_anneal_iters=1, irm_penalty_anneal_iters=4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled([*HOSTS, "TRM_MAP", "GroupDRO_MAP", "CDANN_MAP"], 3))
def test_the_hosts_algorithms_resume_exactly_and_keep_queries_apart(host, name, tmp_path):
    phases = ("irm", "vrex", "ib", "rdm")
    early = {f"{prefix}_penalty_anneal_iters": 1 for prefix in phases}
    early |= {"iters": 1, "eqrm_burnin_iters": 1, "linear_steps": 1}
    method = as_predictor(check_resumes_exactly(name, tmp_path / "state", **early), SHAPE)
    x, context = inputs(6), inputs(4, seed=1)
    together, alone = method.predict(x, context), method.predict(x[2:3], context)
    torch.testing.assert_close(together[2:3], alone, atol=1e-4, rtol=1e-3)
    assert method.uses_context == (name == "ARM")
    assert Evaluator(method).score(split_of(x), [0, 2]).predictions.min() >= 0


def test_the_list_above_covers_the_host_and_the_rest_explain_themselves(host):
    assert set(registry.host().default_sweep("algorithm")) <= {*HOSTS, "URM", "Fishr"}
    with pytest.raises(UserError, match='backbone to "host"'):
        build("URM")
    assert trained("URM", shape=(1, 28, 28), backbone="host").discriminator
    with pytest.raises(UserError, match="backpack"):
        build("Fishr")


@pytest.mark.parametrize("name", ["GroupDRO", "DANN", "CDANN", "ADRMX", "TRM", "MTL", "TRM_MAP"])
def test_algorithms_that_count_on_position_get_every_environment(host, name):
    assert icrm.default_hparams(name, "FEMNIST")["envs_per_step"] == 0
    with pytest.raises(UserError, match="position"):
        icrm.default_hparams(name, "FEMNIST", envs_per_step=10)


@pytest.mark.parametrize("name", registered("dataset"))
def test_a_dataset_is_what_its_entry_says_or_names_the_folder_that_it_searched(name, tmp_path):
    entry, values = registry.dataset(name), icrm.default_hparams("ERM", name, preset="quick")
    if entry.needs_data_dir:
        with pytest.raises(UserError, match=re.escape(str(tmp_path))):
            entry.load()(str(tmp_path), [0], values)
        return
    first, second = (adopt(entry.load()(None, [0], values), False) for _ in range(2))
    assert (first.fingerprint, first.fixed_split) == (second.fingerprint, entry.fixed_split)
    for env, twin in zip(first, second, strict=True):
        x = env.load(np.arange(2))
        assert (x.shape[1:], x.dtype) == (first.input_shape, torch.float32)
        assert torch.equal(x, twin.load(np.arange(2)))
        assert 0 <= env.labels.min() <= env.labels.max() < first.num_classes


def test_the_presets_hold_the_papers_values():
    paper = icrm.default_hparams("ICRM", "FEMNIST")
    expected = {"n_layer": 12, "n_head": 4, "n_embd": 128, "context_length": 100, "lr": 1e-4}
    expected |= {"batch_size": 101, "envs_per_step": 10, "backbone": "convnet", "freeze_bn": False}
    assert expected.items() <= paper.items()
    assert (
        icrm.default_hparams("ICRM", "FEMNIST", preset="release")["backbone"] == "release_convnet"
    )
    assert icrm.default_hparams("ERM", "FEMNIST", preset="release")["backbone"] == "convnet"
    assert icrm.default_hparams("ICRM", "CIFAR10C")["freeze_bn"]
    assert not icrm.default_hparams("ICRM", "CIFAR10C", weights="none")["freeze_bn"]


@pytest.mark.parametrize("preset", ["quick", "tuned"])
@pytest.mark.parametrize("dataset", registered("dataset"))
def test_a_preset_for_a_cpu_gives_the_baselines_icrms_budget_and_help(dataset, preset):
    shared = ("backbone", "steps", "batch_size", "envs_per_step", "lr", "lr_schedule")
    shared += ("env_augmentation", "env_transforms", "feature_dropout")
    # Extended inputs bring a rate and new environments that are of no use without them.
    chosen = {"preset": preset, "extended_inputs": False}
    ours, *baselines = (
        [hparams.values(name, dataset, chosen)[key] for key in shared]
        for name in ("ICRM", "ERM", "ARM_CML")
    )
    assert baselines == [ours, ours]


@pytest.mark.parametrize("dataset", registered("dataset"))
def test_only_tuned_makes_new_environments_and_it_is_quick_where_nothing_was_searched(dataset):
    found = {preset: hparams.values("ICRM", dataset, {"preset": preset}) for preset in PRESETS}
    of_erm = hparams.values("ERM", dataset, {"preset": "tuned"})["context_variety"]
    is_corrupted = dataset in ("CIFAR10C", "TinyImageNetC")
    usual = 0.25 if found["tuned"]["vector_inputs"] else 0.15
    variety = 0 if found["tuned"]["task"] or is_corrupted else usual
    assert (found["tuned"]["context_variety"], of_erm) == (variety, 0)
    tuned = found.pop("tuned")
    assert not any(v["env_augmentation"] or v["context_variety"] for v in found.values())
    searched = dataset in ("FEMNIST", "RareGroupRotatedMNIST", "RotatedDigits", "ArrayDomains")
    searched |= tuned["vector_inputs"] or is_corrupted
    assert bool(tuned["env_augmentation"]) == searched
    if not searched and dataset != "ColoredMNISTShift":
        assert (
            tuned | {"preset": "quick", "context_variety": 0, "precision": "fp32"} == found["quick"]
        )


@given(st.integers(0, 2**31 - 1))
def test_the_search_stays_within_table_6(seed):
    for dataset, low, high in (("FEMNIST", -4.5, -2.5), ("TinyImageNetC", -5, -3.5)):
        drawn = icrm.random_hparams("ICRM", dataset, seed)
        assert 10**low <= drawn["lr"] <= 10**high
        assert 1e-6 <= drawn["weight_decay"] <= 1e-2
        assert json.loads(json.dumps(drawn)) == drawn == icrm.random_hparams("ICRM", dataset, seed)


def test_stand_ins_draw_as_the_host_does(request):
    alone = icrm.random_hparams("IRM", "FEMNIST", 7)
    request.getfixturevalue("host")
    assert alone.items() <= icrm.random_hparams("IRM", "FEMNIST", 7).items()
    assert type(icrm.random_hparams("MLDG", "FEMNIST", 7)["n_meta_test"]) is int


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@given(st.sampled_from(sorted(hparams.plugin_specs())), JSON, st.text(max_size=12))
def test_any_hparams_text_gives_values_or_a_clear_error(name, value, noise):
    for text in (json.dumps({name: value}), noise):
        try:
            chosen = hparams.parse(text)
            resolved = hparams.resolve("ICRM_MAP", "FEMNIST", chosen)
        except UserError:
            continue
        assert all(resolved[key] == chosen[key] for key in chosen.keys() - {"context_sizes"})


def test_help_and_list_import_neither_torch_nor_transformers(tmp_path):
    code = """
import contextlib, sys
from domainbed_icrm.cli.main import COMMANDS, main
for argv in [["list"], ["--help"], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(argv)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    shown = cold_python("-c", code, cwd=tmp_path).ok().out
    for kind in set(get_args(registry.Kind)) - {"wrapper"}:
        for _, entry in registry.owned_entries(kind):
            assert re.search(rf"^  {entry.name} +{re.escape(entry.summary)}", shown, re.M)


def test_doctor_reports_the_hook_and_the_host(host, monkeypatch):
    report = cli("doctor").ok().out
    assert "hook:    active" in report
    assert str(host) in report
    monkeypatch.delitem(sys.modules, "_domainbed_icrm_boot")
    assert cli("doctor").code == 1
    assert "--target" in cli("doctor").out


def test_the_hosts_plugin_is_loaded_only_once_there_is_a_checkout(tmp_path):
    (tmp_path / "fork" / "domainbed").mkdir(parents=True)
    (tmp_path / "fork" / "domainbed" / "algorithms.py").write_text(
        "ALGORITHMS = ['TENT']\nclass TENT: pass"
    )
    script = """
import os, sys
from domainbed_icrm import registry
assert not registry.algorithm("TENT").from_host and registry.host() is None
assert "domainbed_icrm.host" not in sys.modules
os.chdir("fork")
assert registry.algorithm("TENT").from_host
"""
    cold_python("-c", script, cwd=tmp_path, env={"PYTHONPATH": ""}).ok()


@pytest.mark.parametrize("dataset", ["CIFAR10C", "TinyImageNetC"])
def test_on_corruptions_tuned_gives_every_method_one_network_and_budget(dataset):
    shared = (
        "backbone",
        "steps",
        "lr",
        "weight_decay",
        "batch_size",
        "env_transforms",
        "freeze_bn",
    )
    erm, ours = (icrm.default_hparams(name, dataset, preset="tuned") for name in ("ERM", "ICRM"))
    assert [erm[name] for name in shared] == [ours[name] for name in shared]
    assert ours["extended_inputs"]
    # Adam's decay would leave the attention's weights near 0.
    assert not ours["weight_decay"]
    assert ours["image_size"] == icrm.default_hparams("ERM", dataset)["image_size"]
    assert not icrm.default_hparams("ICRM", dataset)["extended_inputs"]


def test_on_imagenet_r_tuned_freezes_an_encoder_but_no_untrained_backbone():
    usual = icrm.default_hparams("ERM", "ImageNetR", preset="tuned")
    assert usual["freeze_backbone"] is usual["vector_inputs"] is True
    untrained = icrm.default_hparams("ERM", "ImageNetR", preset="tuned", backbone="small_convnet")
    assert not untrained["freeze_backbone"]
