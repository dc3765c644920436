"""A plugin can do all that a built-in does."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.data.feed import Feed
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import AdapterEntry, AlgorithmEntry, FeedEntry, MetricEntry, TrainerEntry
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.rescoring import reload_data
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.methods.icrm import ICRM, ICRMSettings
from domainbed_icrm.settings import Setting, number
from domainbed_icrm.train.trainers import GradientTrainer
from domainbed_icrm.train.training import Training
from tests.builders import (
    all_logits,
    build,
    inputs,
    minibatches,
    plan_blocks,
    same,
    split_of,
    trained,
)
from tests.helpers import ROOT, cli, records, tiny, train
from tests.plugins import Centre, example, offering
from tests.report.sweeps import means, text


@pytest.fixture
def smooth(monkeypatch):
    with example("smooth_icrm", monkeypatch):
        yield "SmoothICRM"


def test_the_example_that_extends_icrm_has_under_25_lines():
    files = (ROOT / "examples" / "smooth_icrm").glob("*/*.py")
    assert 10 < sum(len(path.read_text().splitlines()) for path in files) < 25


@pytest.mark.parametrize("preset", ["paper", "release", "quick", "tuned"])
def test_it_has_icrms_hyperparameters_and_checks(smooth, preset):
    for suffix in ("", "_MAP"):
        ours, its = (
            icrm.random_hparams(n + suffix, "FEMNIST", 3, preset=preset) for n in (smooth, "ICRM")
        )
        assert ours == its
    with pytest.raises(UserError, match="multiple"):
        icrm.default_hparams(smooth, "FEMNIST", preset=preset, n_head=3)


def test_it_descends_its_own_loss_and_accumulates(smooth):
    whole, in_parts = (build(smooth, freeze_bn=True, sequences_per_pass=n) for n in (0, 1))
    x, y = (torch.stack(part) for part in zip(*minibatches(), strict=True))
    expected = F.cross_entropy(whole.network(x, y).flatten(0, 1), y.flatten(), label_smoothing=0.1)
    passes = []
    in_parts.featurizer.register_forward_hook(lambda _, given, __: passes.append(len(given[0])))
    for model in (whole, in_parts):
        assert model.update(minibatches())["loss"] == pytest.approx(expected.item(), rel=1e-6)
    assert passes == [8, 8, 8]
    assert_close(*([p.grad for p in m.parameters() if p.requires_grad] for m in (whole, in_parts)))


def test_map_wraps_it(smooth):
    still = trained(f"{smooth}_MAP", map_lr=0, map_init="identity", map_init_scale=0)
    assert same(still.base.state_dict(), trained(smooth).state_dict())
    assert not same(still.base.state_dict(), trained("ICRM").state_dict())


@pytest.mark.slow
def test_the_report_draws_its_attention(smooth, tmp_path):
    train(tmp_path / "job", smooth, "RotatedDigits", steps=1).ok()
    cli("report", "--input_dir", tmp_path).ok()
    assert (tmp_path / "report" / f"attention_RotatedDigits_{smooth}.png").is_file()


class ScaledSettings(ICRMSettings):
    scale = Setting(2.0, number(0), quick=3.0)
    n_head = Setting(2)


class Scaled(ICRM):
    settings = ScaledSettings()

    def __init__(self, *args):
        super().__init__(*args)
        self.shift = nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return self.settings.scale * super().loss(batch) + self.shift


@pytest.mark.slow
def test_a_subclass_adds_typed_settings_and_weights(tmp_path):
    with offering(algorithms=[AlgorithmEntry("Scaled", Scaled, extends="ICRM")]):
        model = build("Scaled")
        assert (model.settings.scale, model.network.head.n_head) == (3, 2)
        plain = build("ICRM", n_head=2).update(minibatches())["loss"]
        assert model.update(minibatches())["loss"] == pytest.approx(3 * plain)
        assert model.shift < 0
        train(tmp_path, "Scaled", scale=-1).refused("scale must be")
        train(tmp_path, "Scaled", n_head=0).refused("n_head must be")
        assert "not used" not in train(tmp_path, "Scaled", scale=1, lr=0.1).ok().err


def test_abilities_are_inherited_unless_said():
    entries = [
        AlgorithmEntry("Child", ICRM, extends="ICRM-Mix"),
        AlgorithmEntry("Grandchild", ICRM, extends="Child", any_envs=False),
        AlgorithmEntry("Loop", ICRM, extends="Loop"),
        AlgorithmEntry("Orphan", ICRM, extends="ICMR"),
    ]
    with offering(algorithms=entries):
        found = registry.algorithm("Grandchild")
        assert (found.sampling, found.distributed, found.any_envs) == ("pooled", True, False)
        assert icrm.default_hparams("Grandchild", "FEMNIST")["envs_per_step"] == 0
        for name, words in (("Loop", "extends itself"), ("Orphan", "Orphan extends ICMR.*ICRM")):
            with pytest.raises(UserError, match=words):
                registry.algorithm(name)


def test_extending_one_of_the_hosts_brings_its_values_and_limits(host):
    entries = [AlgorithmEntry(f"My{base}", ERM, extends=base) for base in ("CORAL", "Fish")]
    with offering(algorithms=entries):
        assert icrm.random_hparams("MyCORAL", "PACS", 2) == icrm.random_hparams("CORAL", "PACS", 2)
        with pytest.raises(UserError, match="clone"):
            registry.algorithm("MyFish_MAP")


class FirstRows(Feed):
    def rows(self, split, rng):
        return np.arange(self.batch_size)


class Signs(GradientTrainer):
    def descend(self):
        for weight in self.algorithm.parameters():
            weight.data -= weight.grad.sign() / 4


def test_an_entry_chooses_its_feed_and_trainer():
    entry = AlgorithmEntry("Odd", ERM, extends="ERM", sampling="first", trainer="signs")
    parts = {"feeds": [FeedEntry("first", FirstRows)], "trainers": [TrainerEntry("signs", Signs)]}
    with offering(algorithms=[entry], **parts):
        args = JobArgs(None, "GaussianShift", "Odd", hparams=tiny(envs_per_step=0))
        training = Training(args.experiment(), torch.device("cpu"))
        first = training.data.parts("train", "in")[0]
        assert torch.equal(training.feeds[0].batch(5).x[:8], first.env.load(first.indices[:8]))
        before = training.algorithm.classifier.bias.detach().clone()
        training.step(0)
        assert (training.algorithm.classifier.bias - before).abs().tolist() == pytest.approx(
            [0.25] * 2
        )
        with pytest.raises(UserError, match="trainer 'signs'"):
            registry.algorithm("Odd_MAP")


class Peek(Centre):
    def predict(self, x):
        return super().predict(x - x.mean(0) / 2)


@pytest.fixture
def adapters():
    with offering(adapters=[AdapterEntry(kind.__name__, kind) for kind in (Centre, Peek)]):
        yield


def test_an_adapter_is_also_an_algorithm_and_cannot_let_queries_meet(adapters):
    x, context, erm = inputs(6), inputs(4, seed=1), trained("ERM")
    assert_close(trained("Centre").predict(x, context), erm.predict(x - context.mean(0)))
    assert_close(trained("Peek").predict(x, context), erm.predict(x / 2 - context.mean(0)))
    logits = all_logits(trained("Centre"), split_of(x), [0, 2])
    assert_close(logits[0], erm.predict(x))


@pytest.mark.slow
def test_an_adapter_applies_to_the_checkpoint_of_any_algorithm(adapters, tmp_path):
    for name in ("ERM", "ICRM", "VREx_MAP"):
        train(tmp_path / name, name, steps=20).ok()
    evaluate = ("evaluate", "--input_dir", tmp_path, "--algorithms", "Centre")
    cli(*evaluate).ok()
    assert [path.parent.name for path in tmp_path.glob("*/evaluations.jsonl")] == ["ERM"]
    cli(*evaluate, "--on", "ICRM", "VREx_MAP").ok()
    alone, adapted = (means(tmp_path, metric="avg", context=size) for size in (0, 4))
    for name in ("ERM", "ICRM", "VREx_MAP"):
        model, right = icrm.load(tmp_path / name), []
        for split in reload_data(model.args, model.hparams).parts("test", "in"):
            x = split.env.load(split.indices)
            for block in plan_blocks(split, [4], 0):
                logits = model.predict(x[block.queries] - x[block.context].mean(0))
                right += list(logits.argmax(1).numpy() == split.labels[block.queries])
        assert alone[f"Centre (on {name})"] == alone[name] != adapted[f"Centre (on {name})"]
        assert adapted[f"Centre (on {name})"] == pytest.approx(100 * np.mean(right), abs=0.02)
    cli(*evaluate, "--on", "IRM").refused("no finished job of IRM")
    cli(*evaluate[:-1], "ERM", "--on", "ICRM").refused("--algorithms names none")


@pytest.mark.slow
def test_a_scenario_and_a_metric_from_outside_reach_the_tables(monkeypatch, tmp_path):
    with example("one_class", monkeypatch):
        train(tmp_path, steps=150, batch_size=32).ok()
        for spelling in ("one_class", " one_class: rank=0", "one_class:rank=1"):
            cli("evaluate", "--input_dir", tmp_path, "--scenario", spelling).ok()
        assert len(records(tmp_path, "evaluations.jsonl")) == 2
        found = means(tmp_path, metric="avg", context=4)
        assert list(found) == ["ICRM", "ICRM (one_class:rank=0)", "ICRM (one_class:rank=1)"]
        assert found["ICRM (one_class:rank=0)"] < found["ICRM"] - 3

        model, briers = icrm.load(tmp_path), []
        for split in reload_data(model.args, model.hparams).parts("test", "in"):
            p = softmax(model.predict(split.env.load(split.indices)).numpy(), axis=1)
            briers.append(np.mean(2 * p[np.arange(len(p)), 1 - split.labels] ** 2))
        for summary, expected in (("avg", np.mean(briers)), ("worst", max(briers))):
            shown = means(tmp_path, "--metrics", "brier", metric=f"{summary}_brier", context=0)
            assert shown["ICRM"] == pytest.approx(expected, abs=1e-5)
        assert f"ICRM {np.mean(briers):.3f} +/-" in text(tmp_path, "--metrics", "brier")
        assert not means(tmp_path, metric="avg_brier")
        for spelling, words in (
            ("one_class:rnk=1", "'rank'"),
            ("one_class:rank=x", "whole number"),
        ):
            cli("evaluate", "--input_dir", tmp_path, "--scenario", spelling).refused(words)


def test_a_failing_metric_costs_a_warning_and_older_jobs_are_told_how_to_get_one(tmp_path):
    train(tmp_path / "old", "ERM").ok()
    failing, constant = MetricEntry("odd", lambda *_: 1 / 0), MetricEntry("half", lambda *_: 0.5)
    with offering(metrics=[failing, constant]):
        assert train(tmp_path / "new").ok().err.count("The metric odd failed") == 1
        assert means(tmp_path, "--metrics", "half", metric="avg_half", context=0) == {"ICRM": 50}
        warned = cli("collect", "--input_dir", tmp_path, "--metrics", "half").ok().err
        assert "ERM lack half" in warned
        cli("evaluate", "--input_dir", tmp_path / "old").ok()
        assert len(means(tmp_path, "--metrics", "half", metric="avg_half", context=0)) == 2
