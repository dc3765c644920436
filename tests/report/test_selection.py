import itertools
import random
import shutil
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbed_icrm.core import records
from domainbed_icrm.host.domainbed.checkout import Checkout
from domainbed_icrm.report.results import load_results
from domainbed_icrm.report.scores import estimate
from tests.report.sweeps import (
    arguments,
    collect,
    host_record,
    means,
    record,
    routed,
    text,
    tidy,
    write_job,
)

FLAT = ((0.5, 0.5), (0.5, 0.5))


def at(accuracy):
    return ((accuracy / 2, accuracy), (accuracy / 2, accuracy))


@pytest.fixture
def sweep(tmp_path):
    """Each rule picks another checkpoint: the test accuracy names it."""
    first, second = arguments(draw=0), arguments(draw=1)
    write_job(
        tmp_path,
        record(first, 0, val=0.9, iid=0.1, test=at(0.10)),
        record(first, 1, val=0.7, iid=0.1, test=at(0.20)),
    )
    write_job(
        tmp_path,
        record(second, 0, val=0.8, iid=0.9, test=at(0.90)),
        record(second, 1, val=0.6, iid=0.1, test=at(0.40)),
    )
    return tmp_path


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("validation", 10), ("last", 20), ("oracle", 40), ("training-domain", 90)],
)
def test_one_checkpoint_fills_every_column(sweep, rule, expected):
    found = means(sweep, "--selection", rule, by="context", metric="avg", selection=rule)
    assert found == {"0": expected / 2, "10": expected}


def test_a_fixed_split_shows_its_own_rule_and_refuses_leave_one_out(sweep):
    assert {row["selection"] for row in tidy(sweep)} == {"validation"}
    assert "Report the numbers under --selection validation" in text(sweep)
    collect(sweep, "--selection", "leave-one-out").refused("are fixed", "Use validation")


@given(
    scores=st.lists(st.sampled_from([0.0, 0.5, 0.7]), min_size=1, max_size=6), seed=st.integers()
)
def test_validation_takes_the_trainers_step_whatever_the_test_data(tmp_path_factory, scores, seed):
    folder, rng = tmp_path_factory.mktemp("sweep"), random.Random(seed)
    lines = [record(step=i, val=val, test=at(rng.random())) for i, val in enumerate(scores)]
    write_job(folder, *rng.sample(lines, len(lines)))
    (choice,) = load_results(folder).scores[0].rows[0].choices.values()
    assert choice.checkpoint.step == max(lines, key=records.selection_score)["step"]


def test_worst_and_harmonic_mean_are_taken_in_each_trial(tmp_path):
    write_job(tmp_path, record(arguments(trial=0), iid=0.9, test=((0, 0.2), (0, 0.8))))
    write_job(tmp_path, record(arguments(trial=1), iid=0.3, test=((0, 0.8), (0, 0.4))))
    found = means(tmp_path, by="metric", context=10, test_env="")
    hm = 50 * (statistics.harmonic_mean([0.9, 0.5]) + statistics.harmonic_mean([0.3, 0.6]))
    assert found == pytest.approx({"avg": 55, "worst": 30, "iid": 60, "ood": 55, "hm": hm})
    (worst,) = tidy(tmp_path, metric="worst", context=10)
    assert (float(worst["stderr"]), worst["n_trials"]) == (pytest.approx(10 / 2**0.5), "2")
    assert not tidy(tmp_path, metric="hm", context=0)


def test_without_a_held_out_part_iid_is_one_line(tmp_path):
    write_job(tmp_path, record(iid=None))
    assert "No IID accuracy" in text(tmp_path)
    assert " HM " not in text(tmp_path)
    assert "X: nothing to choose by" in text(tmp_path, "--selection", "training-domain")


def test_shifts_without_validation_environments(tmp_path):
    layout = {"roles": ["train"] * 2 + ["test"] * 3, "environments": [*"ab", "0.1", "0.5", "0.9"]}
    test = [[0.1] * 2, [0.5] * 2, [0.9] * 2]
    write_job(tmp_path, record(test=test, uses_context=False, **layout))
    assert "0.1 0.5 0.9 Avg ICRM 10.0 +/- 0.0 50.0 +/- 0.0 90.0 +/- 0.0 50.0" in text(tmp_path)
    assert {row["selection"] for row in tidy(tmp_path)} == {"training-domain"}
    collect(tmp_path, "--selection", "validation").refused("no validation environments")


def test_one_test_environment_of_a_host_dataset(tmp_path):
    args = arguments("ERM", test_envs=[2])
    write_job(tmp_path, host_record(args, [0.99, 0.99, 0.2], [0.9, 0.7, 0.01]))
    found = means(tmp_path, by="metric", selection="training-domain", test_env="env2")
    assert found == {"env": 20, "avg": 20, "worst": 20, "iid": 80, "ood": 20, "hm": 32}
    assert not tidy(tmp_path, test_env="")
    shown = text(tmp_path)
    assert "X (env0, env1): no job has this test environment" in shown
    assert "--single_test_envs" in shown
    assert "20.0 +/- 0.0~" in shown


def test_a_trial_that_lacks_an_environment_is_not_averaged(tmp_path):
    for trial, env in [(0, 0), (0, 1), (1, 1)]:
        args = arguments("ERM", trial=trial, test_envs=[env])
        write_job(tmp_path, host_record(args, [0.2, 0.8], [0.5, 0.5]))
    (average,) = tidy(tmp_path, selection="training-domain", metric="avg")
    assert (float(average["mean"]), average["n_trials"]) == (50, "1")
    assert "20.0 +/- 0.0 (n=1)" in text(tmp_path)


def write_ties(folder, n_envs, wrap):
    """Validation accuracies from a few values, so steps and draws tie; some jobs are missing."""
    rng = random.Random(n_envs)
    sets = [[i] for i in range(n_envs)]
    sets += map(list, itertools.combinations(range(n_envs), 2)) if n_envs < 5 else []
    for trial, draw, envs in itertools.product(range(2), range(3), sets):
        args = arguments("ERM", trial=trial, draw=draw, test_envs=envs)
        outs = [rng.choice([0.1, 0.7]) for _ in range(n_envs)]
        lines = []
        for step in range(rng.choice([2, 3, 3])):
            ins = [rng.random() if len(envs) == 1 else rng.choice([0.1, 0.7]) for _ in outs]
            lines.append(wrap(host_record(args, ins, rng.sample(outs, n_envs), step)))
        if rng.random() < 0.95:
            write_job(folder, *lines)


@pytest.mark.parametrize(("n_envs", "wrap"), [(3, dict), (4, routed), (10, dict), (10, routed)])
def test_ties_break_as_in_the_host(host, tmp_path, n_envs, wrap):
    from domainbed import model_selection
    from domainbed.lib import reporting

    write_ties(tmp_path, n_envs, wrap)
    groups = reporting.get_grouped_records(reporting.load_records(tmp_path))
    methods = [
        model_selection.IIDAccuracySelectionMethod,
        model_selection.LeaveOneOutSelectionMethod,
        model_selection.OracleSelectionMethod,
    ]
    for method, scores in zip(methods, load_results(tmp_path).scores, strict=True):
        theirs = {(g["trial_seed"], g["test_env"]): method.sweep_acc(g["records"]) for g in groups}
        ours = {
            (trial, env): accuracy
            for env in range(n_envs)
            for trial, accuracy in scores.rows[0].get("env", env=env).items()
        }
        assert ours == {key: value for key, value in theirs.items() if value is not None}
        assert ours or (n_envs == 10 and scores.rule == "leave-one-out")


def test_the_hosts_own_sweep_gives_the_hosts_tables(host, tmp_path, capsys):
    from domainbed import datasets, model_selection
    from domainbed.lib import reporting
    from domainbed.scripts import collect_results

    folder = shutil.copytree(host / "domainbed/misc/test_sweep_data", tmp_path / "sweep")
    ours = text(folder)
    for name in ["IIDAccuracy", "LeaveOneOut", "Oracle"]:
        method = getattr(model_selection, f"{name}SelectionMethod")
        collect_results.print_results_tables(reporting.load_records(folder), method, latex=False)
    tables = capsys.readouterr().out.strip().split("\n\n")
    assert len(tables) == 6
    for table in tables:
        assert " ".join(table.split()) in ours
    values = [0.1, 0.25, 0.7]
    assert estimate(dict(enumerate(values)))[:2] == collect_results.format_mean(values, False)[:2]
    names = Checkout(host).environment_names()
    for name in [name for name in datasets.DATASETS if hasattr(datasets, name) and name in names]:
        assert names[name] == list(getattr(datasets, name).ENVIRONMENTS)


def test_environment_names_are_inherited_but_never_computed(tmp_path):
    (tmp_path / "domainbed").mkdir()
    (tmp_path / "domainbed" / "datasets.py").write_text(
        "DATASETS = []\n"
        "class A:\n ENVIRONMENTS = None\n"
        "class B(A):\n ENVIRONMENTS = ['x', 1]\n"
        "class C(B):\n pass\n"
        "class D(B):\n ENVIRONMENTS = list(range(3))\n"
    )
    assert Checkout(tmp_path).environment_names() == {"B": ["x", "1"], "C": ["x", "1"]}
