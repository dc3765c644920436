"""What is pooled, what is kept apart, and how rows are named."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbed_icrm.report.setups import distinct_labels
from tests.report.sweeps import (
    arguments,
    collect,
    evaluation,
    host_record,
    means,
    record,
    routed,
    text,
    tidy,
    write_job,
)

HIGH = ((0.7, 0.8), (0.7, 0.8))
HEADLINE = {"metric": "avg", "context": 10}


@pytest.mark.parametrize(
    ("flags", "recorded", "label"),
    [
        ({}, {"preset": "paper"}, "ICRM [preset=paper]"),
        ({}, {"backbone": "resnet"}, "ICRM [backbone=resnet]"),
        ({}, {"precision": "bf16"}, "ICRM [precision=bf16]"),
        ({}, {"host": "b93c22a"}, "ICRM [host=b93c22a]"),
        ({}, {"n_steps": 9}, "ICRM [n_steps=9]"),
        ({}, {"form": "batch"}, "ICRM (batch form)"),
        ({"chosen": {"lr": 0.5}}, {}, "ICRM [lr=0.5]"),
        ({"steps": 1}, {}, "ICRM [--steps=1]"),
        ({"task": "domain_adaptation"}, {}, "ICRM [--task=domain_adaptation]"),
        ({"holdout_fraction": 0.5}, {}, "ICRM [--holdout_fraction=0.5]"),
        ({}, {"fingerprint": "other"}, "Toy [fingerprint=other]"),
        ({}, {"variant": "generated"}, "Toy [variant=generated]"),
        ({}, {"environments": list("vwxyz")}, "Toy [split="),
        ({}, {"roles": ["val", "train", "train", "test", "test"]}, "Toy [split="),
    ],
)
def test_runs_that_differ_are_kept_apart(tmp_path, flags, recorded, label):
    write_job(tmp_path, record())
    write_job(tmp_path, record(arguments(trial=1, **flags), test=HIGH, **recorded))
    low, high = sorted(tidy(tmp_path, **HEADLINE), key=lambda row: float(row["mean"]))
    assert [(float(row["mean"]), row["n_trials"]) for row in (low, high)] == [(30, "1"), (80, "1")]
    assert (low["dataset"], low["algorithm"]) != (high["dataset"], high["algorithm"])
    assert label in f"{high['dataset']} {high['algorithm']}"


def test_hparams_are_compared_parsed(tmp_path):
    write_job(tmp_path, record(arguments(hparams='{"a": 1, "b": 1e-2}')))
    write_job(tmp_path, record(arguments(trial=1, hparams='{"b":0.01,"a":1.0}'), test=HIGH))
    assert means(tmp_path, **HEADLINE) == {"ICRM": 55}


def test_a_label_names_what_differs_and_not_a_default_that_was_spelt_out(tmp_path):
    spelt = {"context_variety": 0, "env_augmentation": 0}
    for chosen in ({}, spelt):
        used = {"hparams": {"context_variety": 0.0, "env_augmentation": 1.0} | chosen}
        args = arguments(chosen=chosen)
        shifted = evaluation(args)
        shifted["icrm"]["evaluation"]["scenario"] = "skewed"
        write_job(tmp_path, record(args) | used, evaluations=[shifted | used])
    shown = text(tmp_path)
    assert "by scenario" in shown
    assert "ICRM [env_augmentation=0]" in shown
    assert "The rows differ in env_augmentation: 0 (" in shown
    assert "context_variety" not in shown


def test_differences_between_algorithms_are_noted(tmp_path):
    write_job(tmp_path, record(backbone="wide", uses_labels=True, repeated_context=[3]))
    write_job(tmp_path, record(arguments("ERM")))
    assert list(means(tmp_path, **HEADLINE)) == ["ERM", "ICRM"]
    shown = text(tmp_path)
    assert "The rows differ in backbone: mlp (ERM), wide (ICRM)." in shown
    assert "ICRM (uses labels)" in shown
    assert "ICRM: some environments have too few examples" in shown


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.sampled_from(["1", "default"]))))
def test_labels_are_always_distinct(facets):
    assert len(set(distinct_labels(["ERM"] * len(facets), facets))) == len(facets)


@pytest.mark.parametrize(
    ("flags", "recorded", "expected"),
    [
        ({}, {}, {"ERM": 30}),
        ({"steps": 1}, {}, {"ERM [run by=DomainBed]": 20, "ERM [run by=domainbed-icrm]": 40}),
        (
            {},
            {"uses_context": True},
            {"ERM [run by=DomainBed]": 20, "ERM [run by=domainbed-icrm]": 40},
        ),
    ],
)
def test_the_hosts_records_pool_with_ours(tmp_path, flags, recorded, expected):
    write_job(tmp_path, host_record(arguments("ERM", test_envs=[0], **flags), [0.2, 1], [1, 1]))
    ours = host_record(arguments("ERM", trial=1, test_envs=[0]), [0.4, 1], [1, 1])
    write_job(tmp_path, routed(ours, **recorded))
    for size in (0, 10):
        where = {"metric": "env", "test_env": "e0", "context": size}
        assert means(tmp_path, selection="training-domain", **where) == expected


def test_evaluations_add_sizes_but_no_trial(tmp_path):
    more = evaluation(context_sizes=[5, 10], test=HIGH)
    stale = evaluation(context_sizes=[7, 10], step=5)
    other_rule = evaluation(rule="last", context_sizes=[3, 10], test=HIGH)
    write_job(tmp_path, record(), evaluations=[more, more, stale, other_rule])
    assert means(tmp_path, by="context", metric="avg", n_trials=1) == {"0": 20, "5": 70, "10": 30}
    last = means(tmp_path, "--selection", "last", by="context", metric="avg")
    assert last == {"0": 20, "3": 70, "10": 30}
    assert "step 5 is left out" in collect(tmp_path).err
    assert "further evaluations are shown by --selection last" in text(tmp_path)


def test_controls_and_overrides_get_their_own_rows(tmp_path):
    tent = {"args": arguments("TENT"), "trained_as": "ERM"}
    write_job(tmp_path, record(), evaluations=[evaluation(context_from="other", test=HIGH)])
    write_job(
        tmp_path,
        record(arguments("ERM")),
        evaluations=[
            evaluation(**tent),
            evaluation(**tent, overrides={"tent_lr": 0.5}, test=HIGH),
            evaluation(**tent, form="batch", test=HIGH),
        ],
    )
    assert means(tmp_path, **HEADLINE) == {
        "ERM": 30,
        "ICRM": 30,
        "ICRM (other environment's context)": 80,
        "TENT (batch form)": 80,
        "TENT [evaluated tent_lr=0.5]": 80,
        "TENT [evaluated tent_lr=default]": 30,
    }
    assert set(means(tmp_path, "--selection", "oracle", **HEADLINE)) == {"ERM", "ICRM"}


def test_a_method_on_erms_weights(tmp_path):
    for draw, (val, test) in enumerate([(0.9, HIGH), (0.1, ((0, 0), (0, 0)))]):
        tent = evaluation(arguments("TENT", draw=draw), trained_as="ERM", val=val, test=test)
        write_job(tmp_path, record(arguments("ERM", draw=draw)), evaluations=[tent])
    assert means(tmp_path, **HEADLINE) == {"ERM": 30, "TENT": 80}
    assert "TENT: applied to ERM's weights" in text(tmp_path)
    write_job(tmp_path, record(arguments("TENT")))
    write_job(tmp_path, record(arguments("ERM", draw=2)))
    assert means(tmp_path, **HEADLINE) == {"ERM": 30, "TENT": 30, "TENT (on ERM)": 80}
    assert "only 2 of 3 jobs were re-scored" in text(tmp_path)


def test_a_size_that_a_row_lacks_is_explained(tmp_path):
    write_job(tmp_path, record())
    write_job(tmp_path, record(arguments("ARM_CML"), context_sizes=[0, 20]))
    assert "X: not scored at this context size" in text(tmp_path)
    assert "No row: not scored" in collect(tmp_path, "--format", "csv").err


def test_official_metrics_have_their_own_table(tmp_path):
    write_job(tmp_path, record(official={"F1": [0.11, 0.12]}))
    assert "F1: ICRM 11.0 +/- 0.0 12.0 +/- 0.0" in text(tmp_path)
    assert not [row for row in tidy(tmp_path) if "F1" in row["metric"]]


def test_an_evaluation_of_the_hosts_job_names_its_own_context_size(tmp_path):
    erm = host_record(arguments("ERM", test_envs=[0]), [0.2, 1], [1, 1])
    tent = routed(
        erm | {"args": erm["args"] | {"algorithm": "TENT"}, "hparams": {"context_sizes": [0, 10]}},
        uses_context=True,
        context_acc={"0": [0.2, 0.6]},
        evaluation={
            "trained_as": "ERM",
            "selection": "last",
            "context_from": "same",
            "overrides": {},
        },
    )
    write_job(tmp_path, erm, evaluations=[tent])
    found = means(tmp_path, "--selection", "last", metric="ood", context=10)
    assert found == {"ERM": 20, "TENT": 60}
